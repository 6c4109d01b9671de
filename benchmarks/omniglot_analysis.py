"""Two error analyses of trained Omniglot models, for `benchmarks.accuracy`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from torch import Tensor

from benchmarks.tables import ROOT, Row
from pipeline.data.episodes import load_episode_index, sample_episode_index
from pipeline.data.images.transform import ImageTransform
from pipeline.data.preprocessing import create_split_from_source
from pipeline.data.sources.omniglot import read_omniglot
from pipeline.data.spec import DatasetSpec, fetch_dataset_archives
from pipeline.data.split import Split
from pipeline.evaluation.leakage import validate_unseen_classes
from pipeline.model.model import Model
from pipeline.model.scoring import SplitEmbeddings, predict_episodes
from pipeline.project.paths import (
    MODEL_DIRECTORY,
    PREPARED_DIRECTORY,
    TEST_EPISODES_FILE,
    get_cache_directory,
)

# Every image of the 20 official runs (Lake et al. 2015) is from one of these, pixel for pixel.
LAKE_ALPHABETS = (
    *("Atlantean", "Ge_ez", "Glagolitic", "Gurmukhi", "Kannada", "Malayalam", "Manipuri"),
    *("Old_Church_Slavonic_(Cyrillic)", "Tengwar", "Tibetan"),
)
N_WAY, N_QUERY, EPISODE_COUNT = 20, 15, 1000
ROTATION_COUNT = 4
MIN_DISTINGUISHABLE_ACCURACY = 0.75  # halfway between chance and a perfect score


@cache
def _load_lake_alphabets(transform: ImageTransform) -> Split:
    spec = DatasetSpec.from_yaml(ROOT / "sources/omniglot.yaml")
    source = read_omniglot(fetch_dataset_archives(spec, "", get_cache_directory("downloads")), spec)
    class_names = [name for name in source.classes if name.split("/")[0] in LAKE_ALPHABETS]
    split = create_split_from_source(source, class_names, transform, "the alphabets of Lake's runs")
    return replace(split, within_groups=True)


@cache
def measure_within_alphabet_error(project: Path) -> tuple[float, float]:
    """Return the error on random episodes of Lake's alphabets, and the half-width of its 95% interval."""
    model = Model.load(project / MODEL_DIRECTORY)
    split = _load_lake_alphabets(model.config.preparation)
    validate_unseen_classes(model, split)
    [episodes] = sample_episode_index(split, [0], EPISODE_COUNT, [N_WAY], [1], N_QUERY)
    metrics = predict_episodes(SplitEmbeddings(model, split), episodes).compute_metrics()
    return 1 - metrics["accuracy"], metrics["ci95"]


def find_rotational_symmetries(embeddings: Tensor) -> np.ndarray:
    """Find the characters that a leave-one-out nearest-centroid classifier confuses with their rotations.

    Args:
        embeddings: [4 rotations, characters, drawings, embedding_dim].

    Returns:
        A boolean array [3, characters], for rotations by 90, 180 and 270 degrees.
    """
    centroids = (embeddings.sum(2, keepdim=True) - embeddings) / (embeddings.shape[2] - 1)
    own_distance, *rotated_distances = (
        (embeddings - centroids.roll(shift, 0)).norm(dim=-1) for shift in range(ROTATION_COUNT)
    )
    accuracies = np.stack([(own_distance < distance).float().mean((0, 2)) for distance in rotated_distances])
    return accuracies < MIN_DISTINGUISHABLE_ACCURACY


def tabulate_symmetry_errors(project: Path) -> Iterator[Row]:
    """Split the 20-way 1-shot error into confusions between rotations and between characters."""
    split = Split.load(project / PREPARED_DIRECTORY / "test")
    embeddings = SplitEmbeddings(Model.load(project / MODEL_DIRECTORY), split)
    character_count = len(split.class_names)
    indices = np.arange(len(split)).reshape(ROTATION_COUNT, character_count, -1)
    is_symmetric = find_rotational_symmetries(embeddings[indices])
    # The probability that an indistinguishable class is in the episode, times the error of a random guess.
    irreducible_error = is_symmetric.sum(0).mean() * (N_WAY - 1) / (len(split.label_sizes) - 1) / 2

    settings = {episodes.name: episodes for episodes in load_episode_index(project / TEST_EPISODES_FILE)}
    episodes = settings[f"{N_WAY}way_1shot"]
    predictions = predict_episodes(embeddings, episodes)
    characters = split.get_labels(episodes.items[:, :, 0]) % character_count
    is_same = np.take_along_axis(characters, predictions.predicted, 1) == characters[:, episodes.targets]
    yield ["metric", "value"]
    yield ["rotationally symmetric test characters", f"{is_symmetric.any(0).sum()} of {character_count}"]
    yield ["irreducible error due to symmetry", f"{irreducible_error:.3%}"]
    yield [
        "error of `best`: correct character, wrong rotation",
        f"{(is_same & ~predictions.correct).mean():.3%}",
    ]
    yield ["error of `best`: wrong character", f"{(~is_same).mean():.3%}"]
