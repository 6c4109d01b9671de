"""Sampling the test episodes. The `episodes` stage imports this module, so it uses only `data` and `core`."""

import numpy as np

from ..core.errors import InputError
from ..data.episodes import (
    Episodes,
    EpisodeShape,
    RequestedEpisodeShape,
    resolve_episode_shape,
    sample_episode_index,
)
from ..data.split import Split
from .config import EvaluateParams

SHAPE_PARAMETER_NAMES = ("evaluate.ways", "evaluate.shots", "evaluate.query")
DEFAULT_TEST_SHAPE = EpisodeShape([5, 20], [1, 5], 15)
TEST_RANDOM_STREAM = 1  # validation episodes use stream 0


def sample_test_episodes(
    split: Split, params: EvaluateParams, parameter_names: tuple[str, ...] = SHAPE_PARAMETER_NAMES
) -> list[Episodes]:
    """Sample the episodes of each (way, shot) setting, or return a benchmark's fixed episodes.

    Args:
        split: The test classes.
        params: The episode shape, count and seed.
        parameter_names: The names of ways, shots and query in error messages.

    Raises:
        InputError: If `split` cannot provide episodes of the requested shape.
    """
    requested_shape = RequestedEpisodeShape(params.ways, params.shots, params.query)
    if split.has_fixed_episodes:
        fixed_shape = EpisodeShape([len(split.class_groups[0])], [1], 1)
        for name, value, expected in zip(parameter_names, requested_shape, fixed_shape, strict=True):
            if value not in ("auto", expected):
                raise InputError(f"{name}: this data set has fixed episodes; use auto or {expected}")
        return [Episodes(split.label_offsets[np.stack(split.class_groups)][..., None] + np.arange(2), shot=1)]
    shape = resolve_episode_shape(split, "test", requested_shape, DEFAULT_TEST_SHAPE, parameter_names)
    return sample_episode_index(split, [params.seed, TEST_RANDOM_STREAM], params.episodes, *shape)


def validate_image_split_params(params: EvaluateParams) -> None:
    """Raise `InputError` for episode parameters, which a split by image would silently ignore."""
    if params.also_on:
        raise InputError("evaluate.also_on requires episodes; use [], or set data.split to classes")
    for name, value in zip(SHAPE_PARAMETER_NAMES, (params.ways, params.shots, params.query), strict=True):
        if value != "auto":
            raise InputError(
                f"{name}: the data is split by image, so all classes are scored at once; use auto, "
                "or set data.split to classes for episodes"
            )
