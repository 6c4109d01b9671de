"""The format-independent dataset that every reader returns, and splitting by class."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...core.errors import InputError
from ...core.io import hash_values
from ..labeled_images import NamedImage
from ..layouts.filesystem import SPLIT_NAMES
from ..spec import DatasetSpec
from ..split import ClassSplit

HOLDOUT_FRACTIONS = {"test": 0.2, "val": 0.16}  # miniImageNet's 64 : 16 : 20
MIN_CLASSES_PER_SPLIT = 2


@dataclass
class ImageSplit:
    """A split by image, in which training and test have the same classes."""

    root_directory: Path
    test_paths: set[str]  # if empty, all images are cross-validated
    content_hash: str  # of the evaluated files, independent of preprocessing
    groups: dict[str, str]  # by path, for the images with a declared group
    group_sources: list[str]


@dataclass
class DataSource:
    """An opened dataset, whose images are decoded later."""

    classes: dict[str, list[str]]  # image names by class name
    iter_images: Callable[
        [], Iterator[NamedImage]
    ]  # yields every image, in the order that is fastest to read
    splits: dict[str, ClassSplit]
    attributes: dict[str, list[float]] = field(default_factory=dict)  # by class name, for zero-shot learning
    attribute_names: list[str] = field(default_factory=list)
    crop: str = ""  # how the images are cropped, if that is configurable; reported with every result
    has_fixed_episodes: bool = False  # whether each group of test classes is one predefined episode
    image_split: ImageSplit | None = None

    def format_title(self, spec: DatasetSpec) -> str:
        """Return the dataset's title, followed by its crop mode if it has one."""
        return spec.title + (f" ({self.crop})" if self.crop else "")

    def get_class_split(self, spec: DatasetSpec) -> ClassSplit:
        """Return the class split for few-shot learning: `spec.few_shot_split`, or else the first."""
        return self.splits[spec.few_shot_split or next(iter(self.splits))]

    def get_evaluation_views(self, spec: DatasetSpec, split_name: str) -> list[int]:
        """Return the protocol's views for the "val" or "test" split. Predefined episodes are not rotated."""
        is_fixed = self.has_fixed_episodes and split_name == "test"
        return [0, 1, 2, 3] if spec.rotations and not is_fixed else [0]

    def list_class_images(self, class_name: str, split_name: str) -> list[str]:
        """Return the names of a class's images in one split."""
        if not self.image_split:
            return self.classes[class_name]
        test_paths, is_test = self.image_split.test_paths, split_name == "test"
        return [path for path in self.classes[class_name] if (path in test_paths) == is_test]


def hash_training_classes(class_split: ClassSplit) -> str:
    """Hash the names of the training and validation classes, which a model may have been trained on."""
    return hash_values(class_split["train"], class_split["val"])


def partition_classes(class_names: Iterable[str], get_split_name: Callable[[str], str]) -> ClassSplit:
    """Assign each class to the split that `get_split_name` returns for it, preserving the order."""
    assignments = {name: get_split_name(name) for name in class_names}
    return {
        split_name: [name for name in assignments if assignments[name] == split_name]
        for split_name in SPLIT_NAMES
    }


def complete_class_split(provided: ClassSplit, seed: int) -> ClassSplit:
    """Fill a missing validation or test split with training classes, by `HOLDOUT_FRACTIONS`.

    Classes are ordered by a seeded hash of their name, so adding a class moves at most three others.

    Raises:
        InputError: If a split would have fewer than `MIN_CLASSES_PER_SPLIT` classes.
    """
    remaining = sorted(provided["train"], key=lambda name: hash_values(seed, name))
    class_split = dict(provided)
    for split_name, fraction in HOLDOUT_FRACTIONS.items():
        if not class_split.get(split_name):
            count = max(MIN_CLASSES_PER_SPLIT, round(fraction * len(provided["train"])))
            class_split[split_name], remaining = sorted(remaining[:count]), remaining[count:]
    class_split["train"] = sorted(remaining)
    if min(map(len, class_split.values())) < MIN_CLASSES_PER_SPLIT:
        raise InputError(
            f"data.source has {sum(map(len, provided.values()))} classes, but training, validation and test "
            f"need at least {MIN_CLASSES_PER_SPLIT} each. Add classes, or set data.split to images, "
            "which needs only 2."
        )
    return {split_name: class_split[split_name] for split_name in SPLIT_NAMES}
