"""Sampling N-way K-shot episodes, and the stored episode index on which every model is evaluated."""

import hashlib
import logging
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save

from ..core.config import Auto, resolve_auto
from ..core.errors import InputError
from ..core.formatting import format_list
from ..core.io import hash_values, write_atomically
from .config import EpisodeParams
from .split import Split

logger = logging.getLogger(__name__)

MAX_INDEX_ITEMS = 200_000_000
MAX_LISTED_CLASSES = 20  # in one message
DIRICHLET_CONCENTRATION = 2  # of the class proportions of imbalanced queries
SETTING_PATTERN = re.compile(r"(?:(.+)/)?(\d+)way_(\d+)shot(_transductive)?(_imbalanced)?")


@dataclass(frozen=True)
class Setting:
    """An episodic evaluation protocol. Its `name` is a key in stored files, JSON output and MLflow."""

    way: int
    shot: int
    transductive: bool = False
    imbalanced: bool = False
    dataset: str = ""  # set for the data sets of `evaluate.also_on`

    @classmethod
    def parse(cls, name: str) -> Setting | None:
        """Invert `name`. Return None for any other string, such as "all_classes"."""
        if not (match := SETTING_PATTERN.fullmatch(name)):
            return None
        dataset, way, shot, transductive, imbalanced = match.groups("")
        return cls(int(way), int(shot), bool(transductive), bool(imbalanced), dataset)

    @property
    def name(self) -> str:
        """For example, "flowers/5way_1shot_transductive"."""
        name = "_".join([f"{self.way}way", f"{self.shot}shot", *self.variant])
        return f"{self.dataset}/{name}" if self.dataset else name

    @property
    def variant(self) -> tuple[str, ...]:
        """The names of the flags that are set."""
        return ("transductive",) * self.transductive + ("imbalanced",) * self.imbalanced

    @property
    def inductive(self) -> Setting:
        """This setting without its variant."""
        return replace(self, transductive=False, imbalanced=False)

    def format_title(self, include_shot: bool = True) -> str:
        """Return a title such as "flowers: 5-way 1-shot transductive"."""
        title = " ".join([f"{self.way}-way", *[f"{self.shot}-shot"] * include_shot, *self.variant])
        return f"{self.dataset}: {title}" if self.dataset else title


@dataclass(frozen=True)
class Episodes:
    """Episodes of one setting. The first `shot` items of each class are its support, the rest its queries."""

    items: np.ndarray  # [episodes, way, shot + query], indices into a `Split`
    shot: int
    transductive: bool = False  # whether the method classifies an episode's queries jointly
    query_indices: np.ndarray | None = None  # if imbalanced: [episodes, Q], into the Q = way * query queries

    @property
    def name(self) -> str:
        """The setting's name, such as "5way_1shot_transductive"."""
        return Setting(self.items.shape[1], self.shot, self.transductive, self.query_indices is not None).name

    @property
    def targets(self) -> np.ndarray:
        """Each query's class index within its episode: [Q], or [episodes, Q] if imbalanced."""
        _, way, images_per_class = self.items.shape
        targets = np.arange(way).repeat(images_per_class - self.shot)
        return targets if self.query_indices is None else targets[self.query_indices]

    def resample_imbalanced_queries(self) -> Episodes:
        """Resample the queries with Dirichlet-distributed class proportions (Veilleux et al. 2021).

        The query count is unchanged. A class that needs more queries than it has cycles through them.
        """
        episode_count, way, images_per_class = self.items.shape
        query = images_per_class - self.shot
        rng = np.random.default_rng([way, self.shot])
        proportions = rng.dirichlet([DIRICHLET_CONCENTRATION] * way, episode_count)
        # Rounding the cumulative sums keeps each episode's total exact.
        counts = np.diff((proportions.cumsum(1) * way * query).round().astype(int), prepend=0).ravel()
        classes = np.tile(np.arange(way), episode_count).repeat(counts)
        indices_in_class = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        query_indices = classes * query + indices_in_class % query
        return replace(self, query_indices=query_indices.reshape(episode_count, -1))

    def compute_hash(self, split: Split) -> str:
        """Return a hash of the episodes and of the classes of `split`. Equal hashes allow paired tests."""
        content = self.items.tobytes() + (b"" if self.query_indices is None else self.query_indices.tobytes())
        return hash_values(
            split.class_names, split.image_counts, split.views, hashlib.sha256(content).hexdigest()
        )


def sample_without_replacement(
    rng: np.random.Generator, population_sizes: np.ndarray, sample_size: int
) -> np.ndarray:
    """Sample distinct integers from `range(n)`, in random order, for each n in `population_sizes`.

    This is Floyd's algorithm, vectorized over the populations. Its cost is independent of their sizes.

    Returns:
        int64 [*population_sizes.shape, sample_size].
    """
    samples = np.empty((*population_sizes.shape, sample_size), np.int64)
    for step in range(sample_size):
        max_values = population_sizes - sample_size + step
        candidates = rng.integers(max_values + 1)
        is_duplicate = (samples[..., :step] == candidates[..., None]).any(-1)
        samples[..., step] = np.where(is_duplicate, max_values, candidates)
    return rng.permuted(samples, axis=-1)


def sample_episodes(
    split: Split, rng: np.random.Generator, episode_count: int, way: int, images_per_class: int
) -> np.ndarray:
    """Sample episodes of distinct classes, each from one class group if `split.within_groups` is set.

    Returns:
        Item indices, [episode_count, way, images_per_class].
    """
    pools: list[np.ndarray | int] = [len(split.label_sizes)]
    if split.within_groups:
        pools = [group for group in split.class_groups if len(group) >= way]
    labels = np.stack(
        [rng.choice(pools[rng.integers(len(pools))], way, replace=False) for _ in range(episode_count)]
    )
    return _sample_items(split, labels, rng, images_per_class)


def sample_grouped_episode(
    split: Split, rng: np.random.Generator, way: int, images_per_class: int, classes_per_group: int
) -> np.ndarray:
    """Sample one episode, taking `classes_per_group` classes at a time from the same class group.

    The classes of a group, such as an alphabet, are hard negatives that uniform sampling seldom combines.

    Returns:
        Item indices, [way, images_per_class].
    """
    if classes_per_group == 1:
        return sample_episodes(split, rng, 1, way, images_per_class)[0]
    group_sizes = np.array([len(group) for group in split.class_groups])
    group_count = math.ceil(way / classes_per_group)
    candidates = [
        rng.choice(split.class_groups[index], min(classes_per_group, group_sizes[index]), replace=False)
        for index in rng.choice(len(group_sizes), group_count, p=group_sizes / group_sizes.sum())
    ]
    # Small or repeated groups can give fewer than `way` distinct classes.
    candidates.append(rng.choice(len(split.label_sizes), way, replace=False))
    labels = list(dict.fromkeys(np.concatenate(candidates)))[:way]
    return _sample_items(split, np.array(labels), rng, images_per_class)


def _sample_items(
    split: Split, labels: np.ndarray, rng: np.random.Generator, images_per_class: int
) -> np.ndarray:
    offsets = sample_without_replacement(rng, split.label_sizes[labels], images_per_class)
    return split.label_offsets[labels][..., None] + offsets


class RequestedEpisodeShape(NamedTuple):
    """An `EpisodeShape` whose values may be "auto"."""

    ways: list[int] | Auto = "auto"
    shots: list[int] | Auto = "auto"
    query: int | Auto = "auto"


class EpisodeShape(NamedTuple):
    """Classes per episode, and support and query images per class. Each (way, shot) pair is a setting."""

    ways: list[int]
    shots: list[int]
    query: int


DEFAULT_VALIDATION_SHAPE = EpisodeShape(ways=[20], shots=[1, 5], query=15)


def resolve_episode_shape(
    split: Split,
    split_name: str,
    requested: RequestedEpisodeShape,
    default: EpisodeShape,
    parameter_names: tuple[str, ...] = ("", "", ""),
) -> EpisodeShape:
    """Replace each "auto" with its default, reduced if necessary to fit the split.

    Args:
        split: The split to sample from.
        split_name: Its name in messages, such as "test".
        requested: The user's values.
        default: The values of "auto" for a split that is large enough.
        parameter_names: The names of the ways, the shots and the query count in error messages.

    Raises:
        InputError: With every explicit value for which the split is too small.
    """
    class_count = max(map(len, split.class_groups)) if split.within_groups else len(split.label_sizes)
    min_class_size = min(split.image_counts)
    max_shot = min_class_size - resolve_auto(requested.query, 1)
    ways = resolve_auto(requested.ways, [min(way, class_count) for way in default.ways])
    shots = resolve_auto(requested.shots, [max(1, min(shot, max_shot)) for shot in default.shots])
    query = resolve_auto(requested.query, max(1, min(default.query, min_class_size - max(shots))))
    shape = EpisodeShape(sorted(set(ways)), sorted(set(shots)), query)
    _validate_episode_shape(shape, split, split_name, class_count, parameter_names)

    preferred_shot = max(resolve_auto(requested.shots, default.shots))
    small_classes = _list_small_classes(split, preferred_shot + resolve_auto(requested.query, default.query))
    if small_classes or ways != resolve_auto(requested.ways, default.ways):
        logger.info(
            f"Episodes fitted to the {class_count} {split_name} classes: "
            f"ways {shape.ways}, shots {shape.shots}, query {query}."
        )
    if small_classes:
        logger.info(
            "These classes have too few images for larger episodes:"
            + format_list(small_classes, MAX_LISTED_CLASSES)
        )
    return shape


def _validate_episode_shape(
    shape: EpisodeShape, split: Split, split_name: str, class_count: int, parameter_names: tuple[str, ...]
) -> None:
    way, shot, errors = max(shape.ways), max(shape.shots), []
    if way > class_count:
        errors.append(
            f"{parameter_names[0]}: {way} is more than the {class_count} {split_name} classes; "
            f"use at most {class_count}"
        )
    if small_classes := _list_small_classes(split, shot + shape.query):
        errors.append(
            f"{parameter_names[1]} + {parameter_names[2]}: {shot} + {shape.query} exceeds the image count of "
            f"{len(small_classes)} {split_name} class(es); make the sum at most {min(split.image_counts)}, "
            f"or add images to:{format_list(small_classes, MAX_LISTED_CLASSES)}"
        )
    if errors:
        raise InputError("\n".join(errors))


def _list_small_classes(split: Split, min_size: int) -> list[str]:
    counts = zip(split.class_names, split.image_counts, strict=True)
    return [f"{name} ({count})" for name, count in counts if count < min_size]


def sample_episode_index(
    split: Split, seeds: list[int], episode_count: int, ways: list[int], shots: list[int], query: int
) -> list[Episodes]:
    """Sample `episode_count` episodes for each (way, shot) setting.

    Each setting has its own random stream, so adding a setting does not change the others.

    Raises:
        InputError: If the index would have more than `MAX_INDEX_ITEMS` items.
    """
    settings = [(way, shot) for way in ways for shot in shots]
    if episode_count * sum(way * (shot + query) for way, shot in settings) > MAX_INDEX_ITEMS:
        raise InputError(
            f"{episode_count:,} episodes with ways {ways}, shots {shots} and query {query} would index "
            f"more than {MAX_INDEX_ITEMS:,} images; use fewer or smaller episodes"
        )
    index = []
    for way, shot in settings:
        rng = np.random.default_rng([*seeds, way, shot])
        index.append(Episodes(sample_episodes(split, rng, episode_count, way, shot + query), shot))
    return index


def sample_validation_index(split: Split, params: EpisodeParams) -> list[Episodes]:
    """Sample the validation episodes. The first setting selects the model; each calibrates its own shot."""
    shape = resolve_episode_shape(split, "validation", RequestedEpisodeShape(), DEFAULT_VALIDATION_SHAPE)
    return sample_episode_index(split, [params.seed, 0], params.validation, *shape)


def save_episode_index(path: Path, index: list[Episodes]) -> None:
    """Write a safetensors file with one int32 tensor for each setting."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(
            save({episodes.name: episodes.items.astype(np.int32) for episodes in index})
        )


def load_episode_index(path: Path) -> list[Episodes]:
    """Read the file of `save_episode_index`, with the settings sorted by way, then by shot."""
    tensors = load_file(path).items()
    index = [Episodes(items, setting.shot) for name, items in tensors if (setting := Setting.parse(name))]
    return sorted(index, key=lambda episodes: (episodes.items.shape[1], episodes.shot))
