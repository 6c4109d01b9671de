"""A user's directory, label table or .npz arrays, split by image or by class."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ...core.config import resolve_auto
from ...core.errors import InputError
from ...core.formatting import format_list
from ...core.io import hash_values
from ..config import DataParams
from ..hashes import FileHashCache
from ..labeled_images import NamedImage
from ..layouts.reader import LabeledFiles, get_dataset_directory, read_labeled_files, validate_split_by_image
from ..layouts.scan_result import PathsByLabel
from ..split import ClassSplit
from .arrays import iter_array_images, list_array_files, read_labeled_arrays
from .base import DataSource, ImageSplit, complete_class_split


@dataclass
class ImageManifest:
    """A user's image files and their split. Paths are relative to the dataset's directory."""

    file_hashes: dict[str, dict[str, str]]  # by class name, then by path
    class_split: ClassSplit
    tests: list[str] | None = None  # the test images of a split by image; None in a split by class
    groups: dict[str, str] = field(default_factory=dict)  # by path, for the images with a declared group
    group_sources: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        return {
            "classes": self.file_hashes,
            "split": self.class_split,
            "tests": self.tests,
            "groups": self.groups,
            "group_sources": self.group_sources,
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Parse the result of `to_json`."""
        return cls(
            file_hashes=values["classes"],
            class_split=values["split"],
            tests=values.get("tests"),
            groups=values.get("groups", {}),
            group_sources=values.get("group_sources", []),
        )

    def create_source(self, source_path: Path) -> DataSource:
        """Resolve the relative paths against `source_path`, the user's directory or label table."""
        directory = get_dataset_directory(source_path)
        classes = {
            name: [os.path.join(directory, path) for path in paths]
            for name, paths in self.file_hashes.items()
        }

        def iter_images() -> Iterator[NamedImage]:
            if list_array_files(source_path):
                return iter_array_images(source_path, {path for paths in classes.values() for path in paths})
            return ((path, path) for paths in classes.values() for path in paths)

        source = DataSource(classes, iter_images, {"own": self.class_split})
        if self.tests is not None:
            source.image_split = ImageSplit(
                root_directory=directory,
                test_paths={os.path.join(directory, path) for path in self.tests},
                content_hash=self._hash_evaluated_files(),
                groups={os.path.join(directory, path): group for path, group in self.groups.items()},
                group_sources=self.group_sources,
            )
        return source

    def _hash_evaluated_files(self) -> str:
        """Hash the test images, or all images if there are none."""
        test_paths = set(self.tests or ())
        return hash_values(
            {
                name: [digest for path, digest in digests.items() if path in test_paths or not test_paths]
                for name, digests in self.file_hashes.items()
            }
        )


def scan_user_images(path: Path, params: DataParams, hash_cache: FileHashCache) -> ImageManifest:
    """Scan a directory or label table, and split it as `params.split` specifies.

    "auto" splits by image, unless the data has its own splits with disjoint classes.

    Raises:
        InputError: If the layout is invalid, or the images cannot be split in that way.
    """
    dataset = _read_dataset(path, hash_cache, params.nested, params.groups)
    if resolve_auto(params.split, "classes" if dataset.is_split_by_class else "images") != "classes":
        return _split_by_image(dataset)
    if params.groups not in ("auto", "none"):
        raise InputError("data.groups has no effect on episodes; use auto, or set data.split to images")
    return _split_by_class(dataset, params.split_seed)


def scan_test_images(path: Path, nested: bool, hash_cache: FileHashCache) -> ImageManifest:
    """Scan images for evaluation only: the last split if the data is split by class, otherwise all."""
    dataset = _read_dataset(path, hash_cache, nested, "auto")
    dataset.validate_no_empty_classes()
    classes = [*dataset.splits.values()][-1] if dataset.is_split_by_class else dataset.merge_splits()
    return ImageManifest(
        _get_file_hashes(dataset, classes), {"train": [], "val": [], "test": sorted(classes)}
    )


def _read_dataset(path: Path, hash_cache: FileHashCache, nested: bool, groups: str) -> LabeledFiles:
    if list_array_files(path):
        return read_labeled_arrays(path, hash_cache, groups)
    return read_labeled_files(path, hash_cache, nested, groups)


def _split_by_image(dataset: LabeledFiles) -> ImageManifest:
    train_paths, test_paths = dataset.get_examples_and_tests()
    validate_split_by_image(train_paths, test_paths)
    class_names = sorted(train_paths | test_paths)  # with one training class, the others are anomalies
    classes = {name: train_paths.get(name, []) + test_paths.get(name, []) for name in class_names}
    return ImageManifest(
        file_hashes=_get_file_hashes(dataset, classes),
        class_split={"train": sorted(train_paths), "val": [], "test": class_names},
        tests=[path for paths in _get_file_hashes(dataset, test_paths).values() for path in paths],
        groups={_get_relative_path(path, dataset): group for path, group in dataset.groups.items()},
        group_sources=dataset.group_sources,
    )


def _split_by_class(dataset: LabeledFiles, seed: int) -> ImageManifest:
    dataset.validate_no_empty_classes()
    if not dataset.splits["train"]:
        raise InputError(
            f"{dataset.root_directory} has val and test splits but no train split; add one, "
            "or give only val or test"
        )
    _validate_disjoint_classes(dataset)
    provided = {split_name: sorted(classes) for split_name, classes in dataset.splits.items()}
    class_split = complete_class_split(provided, seed)
    paths_by_class = dataset.merge_splits()
    classes = {name: paths_by_class[name] for names in class_split.values() for name in names}
    if small_classes := [name for name, paths in classes.items() if len(paths) < 2]:
        raise InputError(
            "a class needs at least 2 distinct images; "
            f"add images to these classes, or remove them:{format_list(small_classes)}"
        )
    return ImageManifest(_get_file_hashes(dataset, classes), class_split)


def _validate_disjoint_classes(dataset: LabeledFiles) -> None:
    splits_by_class = defaultdict(list)
    for split_name, classes in dataset.splits.items():
        for name in classes:
            splits_by_class[name].append(split_name)
    overlaps = [
        f"{name}: {' and '.join(splits)}" for name, splits in splits_by_class.items() if len(splits) > 1
    ]
    if overlaps:
        raise InputError(
            "a split by class needs disjoint classes, but these are in at least two splits. "
            f"Keep each in one split, or set data.split to images:{format_list(overlaps)}"
        )


def _get_file_hashes(dataset: LabeledFiles, classes: PathsByLabel) -> dict[str, dict[str, str]]:
    return {
        name: {_get_relative_path(path, dataset): dataset.hashes[path] for path in paths}
        for name, paths in classes.items()
    }


def _get_relative_path(path: str, dataset: LabeledFiles) -> str:
    prefix = os.path.join(dataset.root_directory, "")  # os.path.relpath is slow for 300,000 files
    return path.removeprefix(prefix) if path.startswith(prefix) else os.path.relpath(path, prefix)
