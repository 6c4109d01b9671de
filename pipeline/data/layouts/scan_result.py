"""The result of scanning a directory or label table, and notes on the files that the scan skipped."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...core.errors import InputError
from ...core.formatting import format_count, format_truncated_list
from .csv_parser import SAVE_AS_CSV_HINT, normalize_spaces
from .filesystem import (
    ARCHIVE_EXTENSIONS,
    SIDECAR_EXTENSIONS,
    SPREADSHEET_EXTENSIONS,
    TABLE_EXTENSIONS,
    Directory,
    get_extension,
    is_image,
    iter_files,
)

logger = logging.getLogger(__name__)

MISSING_VALUES = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"}
MAX_DESCRIBED_FILES = 10_000  # further skipped files are only counted, since each image may have a sidecar

type PathsByLabel = dict[str, list[str]]
type GroupMemberships = list[tuple[str, str]]  # (image path, group name)


class MissingLabelsError(InputError):
    """A directory or table is well-formed, but provides no labels."""


class MissingImagesError(MissingLabelsError):
    """A table does not refer to any image."""


@dataclass
class LayoutScanResult:
    """The labeled images of a directory or table, before deduplication."""

    splits: dict[str, PathsByLabel] = field(default_factory=dict)  # the key is "" if there is no split
    empty_classes: list[str] = field(default_factory=list)
    label_tables: dict[str, str] = field(default_factory=dict)  # path to a description of its label columns
    notes: list[str] = field(default_factory=list)  # sentences for the summary line
    nested_labels: set[str] = field(default_factory=set)  # the labels that `nested=True` would yield
    class_directories: set[str] = field(default_factory=set)
    group_columns: dict[str, GroupMemberships] = field(default_factory=dict)  # by column name
    metadata_tables: set[str] = field(default_factory=set)  # those that provide groups but no labels
    unreviewed_images: set[str] = field(default_factory=set)  # excluded predictions of --sort-into

    def update(self, other: LayoutScanResult) -> None:
        """Merge in the result of another split or label table."""
        for split_name, paths_by_label in other.splits.items():
            for label, paths in paths_by_label.items():
                self.splits.setdefault(split_name, {}).setdefault(label, []).extend(paths)
        self.empty_classes += other.empty_classes
        self.label_tables |= other.label_tables
        self.notes += other.notes
        self.nested_labels |= other.nested_labels
        self.class_directories |= other.class_directories
        self.unreviewed_images |= other.unreviewed_images
        for column, memberships in other.group_columns.items():
            self.group_columns.setdefault(column, []).extend(memberships)

    def add_group_value(self, column: str, image: str, value: str) -> None:
        """Record one cell of a group column. A missing value declares no group."""
        memberships = self.group_columns.setdefault(column, [])
        if value not in MISSING_VALUES:
            memberships.append((image, normalize_spaces(value)))

    def get_labels(self) -> set[str]:
        """Return the distinct labels of all splits."""
        return set().union(*self.splits.values())

    def get_labels_by_path(self) -> dict[str, str]:
        """Return the label of each image."""
        return {
            path: label for split in self.splits.values() for label, paths in split.items() for path in paths
        }


def describe_skipped_files(paths: Sequence[str], root: str) -> list[str]:
    """Return notes that list files which are not images, by type and relative to `root`."""
    paths_by_extension: dict[str, list[str]] = {}
    for path in paths:
        paths_by_extension.setdefault(get_extension(path), []).append(path)

    def pop_paths(extensions: set[str]) -> list[str]:
        return [path for extension in sorted(extensions) for path in paths_by_extension.pop(extension, [])]

    notes = []
    if tables := pop_paths(TABLE_EXTENSIONS):
        noun = "table" if len(tables) == 1 else "tables"
        notes.append(f"Did not use the {noun} {format_truncated_list(tables, root)}")
    if spreadsheets := pop_paths(SPREADSHEET_EXTENSIONS):
        names = format_truncated_list(spreadsheets, root)
        notes.append(f"Did not read {names}: to use a spreadsheet, {SAVE_AS_CSV_HINT}")
    if archives := pop_paths(ARCHIVE_EXTENSIONS):
        notes.append(f"Did not open {format_truncated_list(archives, root)}: to use archives, unzip them")
    # List one file of each type first, so that truncation does not hide a video behind 1,000 captions.
    extensions = sorted(paths_by_extension, key=lambda extension: extension in SIDECAR_EXTENSIONS)
    other_files = [paths_by_extension[extension][0] for extension in extensions]
    other_files += [path for extension in extensions for path in paths_by_extension[extension][1:]]
    if other_files:
        notes.append(f"Skipped each file that is not an image: {format_truncated_list(other_files, root, 8)}")
    return notes


def describe_unlabeled_images(directories: Sequence[Directory], labeled: set[str], root: str) -> list[str]:
    """Return notes that list the images not in `labeled`: entire directories first, then single files."""
    unlabeled_directories: list[str] = []
    unlabeled_files: list[str] = []

    def visit_directory(directory: Directory) -> None:
        if directory.images and labeled.isdisjoint(directory.images):
            unlabeled_directories.append(f"{directory.path}/")
        else:
            unlabeled_files.extend(image for image in directory.direct_images if image not in labeled)
            for child in directory.children:
                visit_directory(child)

    for directory in directories:
        visit_directory(directory)
    notes = []
    if unlabeled_directories:
        predicate = "has no labels and is" if len(unlabeled_directories) == 1 else "have no labels and are"
        notes.append(f"{format_truncated_list(unlabeled_directories, root)} {predicate} excluded")
    if unlabeled_files:
        notes.append(
            f"Excluded {format_count(len(unlabeled_files), 'image')} with no label: "
            f"{format_truncated_list(unlabeled_files, root, 3)}"
        )
    return notes


def expand_image_paths(paths: Iterable[Path]) -> Iterator[str]:
    """Yield each file of `paths`, and the images under each directory."""
    for path in paths:
        yield from iter_image_files(path) if path.is_dir() else [str(path)]


def iter_image_files(directory: str | Path) -> Iterator[str]:
    """Yield every image under `directory`, then log one line that lists the skipped files."""
    skipped_files: list[str] = []
    further_count = 0
    for path in iter_files(directory):
        if is_image(path):
            yield path
        elif len(skipped_files) < MAX_DESCRIBED_FILES:
            skipped_files.append(path)
        else:
            further_count += 1
    notes = describe_skipped_files(skipped_files, os.fspath(directory))
    if further_count:
        notes.append(f"Skipped {format_count(further_count, 'further file')}")
    if notes:
        logger.info(f"{directory}: {'. '.join(notes)}.")
