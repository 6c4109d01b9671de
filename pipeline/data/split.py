"""One split of a preprocessed dataset, in the same format for every source."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from ..core.io import hash_images, read_json
from .images.transform import ImageTransform, apply_dihedral_transform

METADATA_FILE, IMAGES_FILE = "classes.json", "images.npy"
MAX_HASHED_IMAGES = 1_000_000  # bounds the hashes that a model stores for leakage detection
HASH_BATCH_SIZE = 256

type ClassSplit = dict[str, list[str]]  # the class names of "train", "val" and "test"
type LazyArray = np.ndarray | ConcatArray | SubsetArray


@dataclass
class ConcatArray:
    """The concatenation of two arrays, which reads only the rows that are indexed."""

    first: LazyArray
    second: LazyArray

    def __len__(self) -> int:
        return len(self.first) + len(self.second)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        is_in_second = indices >= len(self.first)
        values = self.first[np.where(is_in_second, 0, indices)]
        values[is_in_second] = self.second[indices[is_in_second] - len(self.first)]
        return values


@dataclass
class SubsetArray:
    """A subset of an array's rows, which reads only the rows that are indexed."""

    array: LazyArray
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self.array[self.indices[indices]]


@dataclass
class Split:
    """Preprocessed images, ordered by class, with class augmentation by rotation and mirroring.

    A view is a dihedral transform: 0 to 3 are rotations by multiples of 90 degrees, and 4 to 7 are the
    same rotations, mirrored. Each view of a class is a separate class. With C stored classes and N stored
    images, label `v * C + c` is class c in `views[v]`, and item `v * N + n` is image n in that view.
    Views are computed on access, and are not stored.
    """

    images: LazyArray  # uint8 [N, size, size, channels], memory-mapped
    class_names: list[str]  # [C] class names
    image_counts: list[int]  # [C] images per class
    views: list[int]
    transform: ImageTransform
    title: str
    is_private: bool = False  # a user's images, which are never uploaded to a tracking server
    within_groups: bool = False  # whether an episode's classes must share a group, such as an alphabet
    has_fixed_episodes: bool = False  # whether each class group is one predefined episode
    training_classes_hash: str = ""  # the hash of the dataset's training and validation class names
    # Only in a split by image, where the training and test splits have the same classes:
    paths: list[str] | None = None  # [N] relative paths
    content_hash: str = ""  # the hash of the files, in the split that is evaluated
    image_groups: list[str] | None = None  # [N] declared groups, or ""; None if no image has one
    group_sources: list[str] = field(default_factory=list)
    groups_enabled: bool = True  # False for `data.groups: none`

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Open a directory that `write_splits` wrote, without reading its pixels."""
        metadata = read_json(directory / METADATA_FILE)
        return cls(
            images=np.load(directory / IMAGES_FILE, mmap_mode="r"),
            class_names=metadata["names"],
            image_counts=metadata["counts"],
            views=metadata["views"],
            transform=ImageTransform.model_validate(metadata["preparation"]),
            title=metadata["title"],
            is_private=metadata.get("private", False),
            within_groups=metadata.get("within_groups", False),
            has_fixed_episodes=metadata.get("fixed", False),
            training_classes_hash=metadata.get("training_classes", ""),
            paths=metadata.get("files"),
            content_hash=metadata.get("content", ""),
            image_groups=metadata.get("image_groups"),
            group_sources=metadata.get("group_sources", []),
            groups_enabled=metadata.get("groups_enabled", True),
        )

    def __len__(self) -> int:
        return len(self.images) * len(self.views)

    @property
    def is_split_by_image(self) -> bool:
        """Whether the dataset is split by image, as opposed to by class."""
        return self.paths is not None

    @cached_property
    def label_sizes(self) -> np.ndarray:
        """The item count of each label, [len(views) * C]."""
        return np.tile(self.image_counts, len(self.views))

    @cached_property
    def label_offsets(self) -> np.ndarray:
        """The first item of each label, [len(views) * C]."""
        return np.cumsum(self.label_sizes) - self.label_sizes

    @cached_property
    def class_groups(self) -> list[np.ndarray]:
        """The labels of each class group in each view. A class's group is its name up to the last slash."""
        labels_by_group: dict[tuple[int, str], list[int]] = {}
        for label in range(len(self.label_sizes)):
            view_index, class_index = divmod(label, len(self.class_names))
            group = self.class_names[class_index].rpartition("/")[0]
            labels_by_group.setdefault((view_index, group), []).append(label)
        return [np.array(labels) for labels in labels_by_group.values()]

    def get_labels(self, items: np.ndarray) -> np.ndarray:
        """Return the label of each item, in the shape of `items`."""
        return np.searchsorted(self.label_offsets, items, side="right") - 1

    def format_class_name(self, label: int) -> str:
        """Return the display name of a label, including its view."""
        view_index, class_index = divmod(label, len(self.class_names))
        is_mirrored, rotation_count = divmod(self.views[view_index], 4)
        rotation = f", rotated {90 * rotation_count}°" if rotation_count else ""
        return self.class_names[class_index] + rotation + ", mirrored" * is_mirrored

    def load_pixels(self, items: np.ndarray) -> np.ndarray:
        """Return the images of `items` in their views, as uint8 [len(items), size, size, channels]."""
        view_indices, image_indices = np.divmod(items, len(self.images))
        pixels = np.asarray(self.images[image_indices])
        for view_index, view in enumerate(self.views):
            if view:
                mask = view_indices == view_index
                pixels[mask] = apply_dihedral_transform(pixels[mask], view)
        return pixels

    def iter_batches_to_hash(self) -> Iterator[np.ndarray]:
        """Yield the first `MAX_HASHED_IMAGES` stored images, in batches."""
        indices = np.arange(min(len(self.images), MAX_HASHED_IMAGES))
        for start in range(0, len(indices), HASH_BATCH_SIZE):
            yield self.images[indices[start : start + HASH_BATCH_SIZE]]

    def compute_pixel_hashes(self) -> list[int]:
        """Return the pixel hashes of the first `MAX_HASHED_IMAGES` stored images."""
        return [pixel_hash for pixels in self.iter_batches_to_hash() for pixel_hash in hash_images(pixels)]

    def select_images(self, mask: np.ndarray, least: int = 0) -> Split:
        """Return a subset of the stored images, without copying pixels.

        Args:
            mask: bool [N], the images to keep.
            least: The minimum class size. Classes with fewer selected images are dropped.
        """
        labels = self.get_labels(np.arange(len(self.images)))
        counts = np.bincount(labels[mask], minlength=len(self.class_names))
        is_class_kept = counts >= least
        indices = np.flatnonzero(mask & is_class_kept[labels])
        return replace(
            self,
            images=SubsetArray(self.images, indices),
            class_names=[
                name for name, is_kept in zip(self.class_names, is_class_kept, strict=True) if is_kept
            ],
            image_counts=counts[is_class_kept].tolist(),
            paths=self.paths and [self.paths[index] for index in indices],
            image_groups=self.image_groups and [self.image_groups[index] for index in indices],
        )

    def concatenate(self, other: Split) -> Split:
        """Return a split with the classes of both, in this split's views, without copying pixels."""
        return Split(
            ConcatArray(self.images, other.images),
            self.class_names + other.class_names,
            self.image_counts + other.image_counts,
            self.views,
            self.transform,
            self.title,
        )
