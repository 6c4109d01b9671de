"""Reading a labeled data set from a directory or a label table: deduplication, validation and a summary."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field
from pathlib import Path

from ...core.errors import InputError, format_argument
from ...core.formatting import format_count, format_list, format_truncated_list
from ...core.io import expand_user_path
from ..hashes import FileHashCache
from ..labeled_images import LabeledImage, LabeledImages, validate_label_consistency
from .detection import scan_directory_layout, scan_table_layout
from .filesystem import SPLIT_NAMES, normalize_name
from .groups import SUBDIRECTORY_SOURCE, find_groups
from .label_tables import resolve_table_path
from .scan_result import LayoutScanResult, PathsByLabel

logger = logging.getLogger(__name__)


@dataclass
class LabeledFiles:
    """The image files of a data set, without exact duplicates. Paths are absolute."""

    root_directory: Path  # the directory that a manifest's paths are relative to
    splits: dict[str, PathsByLabel]  # by split name: "train", and "val" and "test" if provided
    hashes: dict[str, str]  # image path to content hash, which is empty for an empty file
    empty_classes: list[str]  # the labels of class directories without images
    groups: dict[str, str] = field(default_factory=dict)  # image path to group name, where one is declared
    group_sources: list[str] = field(default_factory=list)  # such as "column patient"

    @property
    def is_split_by_class(self) -> bool:
        """Whether there are several splits, and their classes are disjoint."""
        return len(self.splits) > 1 and sum(map(len, self.splits.values())) == len(self.merge_splits())

    def merge_splits(self) -> PathsByLabel:
        """Return each label's images from all splits."""
        return _merge_splits(self.splits.values())

    def get_examples_and_tests(self) -> tuple[PathsByLabel, PathsByLabel]:
        """Return the examples, including the empty classes, and the test images.

        In a split by image, the last split is the test set. Otherwise, all images are examples.
        """
        splits = list(self.splits.values())
        tests = splits.pop() if len(splits) > 1 and not self.is_split_by_class else {}
        return {label: [] for label in self.empty_classes} | _merge_splits(splits), tests

    def validate_no_empty_classes(self) -> None:
        """Raise an `InputError` if a class directory has no images."""
        if self.empty_classes:
            raise InputError(
                f"these classes in {self.root_directory} have no images; add images or remove the "
                f"classes:{format_list(self.empty_classes)}"
            )


def read_labeled_files(
    path: str | os.PathLike[str],
    hashes: FileHashCache | None = None,
    nested: bool = False,
    groups: str = "auto",
) -> LabeledFiles:
    """Read a labeled data set, and log a one-line summary. The caller validates the class sizes.

    Args:
        path: A directory or a label table.
        hashes: A cache of content hashes, which also records the files that were read.
        nested: Whether each subdirectory of a class directory is a class of its own.
        groups: "auto" for groups from known column names, subdirectories and Roboflow's file names;
            "none"; or the name of the one column that defines them.

    Returns:
        The images by split and label, without exact duplicates, and their declared groups.

    Raises:
        InputError: The layout is ambiguous or unsupported, an image has two labels or is in two splits, or
            `groups` is not a column.
    """
    source, hashes = expand_user_path(path), hashes or FileHashCache()
    if not source.exists():
        raise InputError(
            f"{path} does not exist; expected a directory of class directories, or a label table"
        )
    if source.is_dir():
        scan = scan_directory_layout(str(source.resolve()), nested, groups)
    else:
        scan = scan_table_layout(str(resolve_table_path(source)), groups)
    for table_path in [*scan.label_tables, *scan.metadata_tables]:
        hashes(table_path)  # records the table as an input, so that a change to it is detected
    splits = {name: scan.splits[name] for name in ("", *SPLIT_NAMES) if scan.splits.get(name)}
    if len(splits) < 2:
        splits = {"train": next(iter(splits.values()), {})}
    splits, image_hashes, originals = _deduplicate_images(splits, hashes)
    empty_classes = sorted(set(scan.empty_classes).difference(*splits.values()))
    dataset = LabeledFiles(get_dataset_directory(source), {"train": {}} | splits, image_hashes, empty_classes)
    dataset.groups, dataset.group_sources, group_notes = find_groups(
        scan, str(dataset.root_directory), groups, originals
    )
    logger.info(f"{path}: {'. '.join(_describe_dataset(dataset, scan, list(originals)) + group_notes)}.")
    return dataset


def get_dataset_directory(path: Path) -> Path:
    """Return the absolute directory that the images of a directory or label table are relative to."""
    return resolve_table_path(path).parent if path.is_file() else path.resolve()


def validate_split_by_image(examples: Mapping[str, Sized], tests: Mapping[str, Sized]) -> None:
    """Raise an `InputError` unless accuracy can be measured on a split by image.

    Args:
        examples: Each label's training images.
        tests: Each label's test images. If empty, the examples are cross-validated.
    """
    unseen_labels = [label for label in tests if label not in examples]
    if len(examples) == 1 and unseen_labels:  # they are anomalies
        return
    if unseen_labels:
        raise InputError(
            "these test classes have no examples; add examples or remove the "
            f"classes:{format_list(unseen_labels)}"
        )
    if len(examples) < 2:
        raise InputError(
            f"found {format_count(len(examples), 'class')}, but accuracy needs at least 2. For one-class "
            f"classification, predict with {format_argument('unknown', 0.05)}"
        )
    if not tests and max(map(len, examples.values())) < 2:
        raise InputError("no class has 2 distinct images, so none can be held out for evaluation; add images")


def _merge_splits(splits: Iterable[PathsByLabel]) -> PathsByLabel:
    merged: PathsByLabel = {}
    for split in splits:
        for label, paths in split.items():
            merged.setdefault(label, []).extend(paths)
    return merged


def _deduplicate_images(
    splits: dict[str, PathsByLabel], hashes: FileHashCache
) -> tuple[dict[str, PathsByLabel], dict[str, str], dict[str, str]]:
    """Keep the first of identical files, since a duplicate of a support image would leak into the queries.

    Returns:
        The deduplicated splits, the hash of each remaining path, and the original of each duplicate.
    """
    first_occurrences: dict[str, tuple[str, str, str]] = {}
    unique_splits: dict[str, PathsByLabel] = {name: {} for name in splits}
    image_hashes, originals, leaks, duplicates = {}, {}, [], []
    for split_name, split in splits.items():
        for label, paths in split.items():
            unique_paths = unique_splits[split_name][label] = []
            for path in paths:
                content_hash = hashes(path)
                key = content_hash or path  # empty files are not duplicates of each other
                if key not in first_occurrences:
                    first_occurrences[key] = split_name, label, path
                    image_hashes[path] = content_hash
                    unique_paths.append(path)
                    continue
                first_split, first_label, first_path = first_occurrences[key]
                if first_split != split_name:
                    leaks.append(f"{first_path} ({first_split}) and {path} ({split_name})")
                duplicates += [(key, first_label, first_path), (key, label, path)]
                originals[path] = first_path
    if leaks:
        raise InputError(f"the same image is in two splits; remove one of each pair:{format_list(leaks)}")
    validate_label_consistency(duplicates)
    return unique_splits, image_hashes, originals


def _describe_dataset(dataset: LabeledFiles, scan: LayoutScanResult, duplicates: list[str]) -> list[str]:
    """Return the sentences of the summary line."""
    root, labels = str(dataset.root_directory), list(dataset.merge_splits())
    split_sizes = [f"{name} {sum(map(len, split.values())):,}" for name, split in dataset.splits.items()]
    notes = [
        f"{format_count(len(labels), 'class')}, {format_count(len(dataset.hashes), 'image')}"
        + (f" ({', '.join(split_sizes)})" if len(split_sizes) > 1 else ", no split")
    ]
    if scan.label_tables:
        columns = format_truncated_list(list(dict.fromkeys(scan.label_tables.values())))
        notes.append(f"Labels from {format_truncated_list(list(scan.label_tables), root)} ({columns})")
    elif len(scan.nested_labels) > len(labels):
        role = "groups within" if SUBDIRECTORY_SOURCE in dataset.group_sources else "part of"
        notes.append(
            f"Subdirectories are {role} their class; with {format_argument('nested', True)} each is "
            f"a class of its own, for a total of {len(scan.nested_labels):,} classes"
        )
    name_counts = Counter(map(normalize_name, labels))
    similar_labels = [label for label in labels if name_counts[normalize_name(label)] > 1]
    if similar_labels:
        names = format_truncated_list(sorted(similar_labels, key=normalize_name))
        notes.append(f"These labels are nearly identical, but are different classes: {names}")
    if dataset.empty_classes:
        notes.append(
            f"No images yet in {format_truncated_list(dataset.empty_classes)}, so only the class name is used"
        )
    if duplicates:
        notes.append(
            f"Excluded exact duplicates within a class: {format_truncated_list(duplicates, root, 3)}"
        )
    return notes + list(dict.fromkeys(scan.notes))


def read_train_and_test_images(
    path: str | os.PathLike[str], nested: bool, groups: str
) -> tuple[LabeledImages, LabeledImages]:
    """Read a directory or label table. The second result is its test split, and is empty if it has none."""
    dataset = read_labeled_files(path, nested=nested, groups=groups)
    train_paths, test_paths = dataset.get_examples_and_tests()
    return _select_images(dataset, train_paths), _select_images(dataset, test_paths)


def _select_images(dataset: LabeledFiles, paths_by_label: PathsByLabel) -> LabeledImages:
    items = [
        LabeledImage(path, path, label, dataset.groups.get(path, ""))
        for label, paths in paths_by_label.items()
        for path in paths
    ]
    return LabeledImages(items, list(paths_by_label), dataset.group_sources)
