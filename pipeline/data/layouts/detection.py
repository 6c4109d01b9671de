"""Layout detection: whether a data set's labels are in its tables or in its directory names."""

import os
from pathlib import Path

from ...core.errors import InputError
from ...core.formatting import format_list, format_truncated_list
from .class_directories import find_split_directories, find_wrapper_directory, read_class_directories
from .csv_parser import SAVE_AS_CSV_HINT
from .exclusions import prune_tree, validate_format
from .filesystem import (
    ARCHIVE_EXTENSIONS,
    SPLIT_ALIASES,
    SPREADSHEET_EXTENSIONS,
    TABLE_EXTENSIONS,
    Directory,
    get_extension,
    is_container_name,
    list_visible_entries,
    match_split_name,
    scan_directory,
    search_split_name,
)
from .groups import read_metadata_groups
from .label_tables import LabelTable
from .path_resolver import PathResolver, iter_candidate_files
from .scan_result import (
    LayoutScanResult,
    MissingImagesError,
    MissingLabelsError,
    PathsByLabel,
    describe_skipped_files,
    describe_unlabeled_images,
)

PREDICTIONS_HEADER = ["path", "label", "probability"]  # the output of `fewshot predict`
LABEL_TABLE_STEMS = ("labels", "_classes")  # in order of priority; the second is Roboflow's
MAX_REPORTED_REJECTIONS = 3


def scan_table_layout(path: str, groups: str) -> LayoutScanResult:
    """Read a label table that the user passed explicitly.

    Raises:
        InputError: `path` is not a valid label table, or `groups` is not a column.
    """
    if get_extension(path) in ARCHIVE_EXTENSIONS:
        raise InputError(f"{path} is an archive; unzip it, and pass the directory")
    root = os.path.dirname(path)
    if get_extension(path) not in TABLE_EXTENSIONS | SPREADSHEET_EXTENSIONS:
        validate_format(root, [path], [])
        raise InputError(
            f"{path} is neither a directory nor a .csv, .tsv or .jsonl table; if it contains labels, "
            f"{SAVE_AS_CSV_HINT}"
        )
    result = LabelTable(path, PathResolver(root), groups=groups).read_labels()
    _infer_splits_from_paths(result, root)
    # `root` may be the user's home directory, so scan only the directories of the labeled images.
    labeled_images = set(result.get_labels_by_path())
    parent_paths = sorted({image.rpartition(os.sep)[0] for image in labeled_images})
    parents = [scan_directory(parent, recursive=False) for parent in parent_paths]
    other_files = [file for parent in parents for file in parent.other_files]
    if root not in parent_paths:
        entries = list_visible_entries(root)
        other_files += [entry.path for entry in entries if get_extension(entry.name) in TABLE_EXTENSIONS]
    read_metadata_groups(result, other_files, root, groups)
    used_tables = {path, *result.metadata_tables}
    result.notes += describe_unlabeled_images(parents, labeled_images, root)
    result.notes += describe_skipped_files([file for file in other_files if file not in used_tables], root)
    return result


def scan_directory_layout(path: str, nested: bool, groups: str) -> LayoutScanResult:
    """Detect the layout of a directory, and read its labels.

    Raises:
        InputError: The layout is ambiguous or unsupported, or `groups` is not a column.
    """
    root = scan_directory(path)
    unpruned_files = root.other_files
    exclusions = prune_tree(root)
    detector = _LayoutDetector(nested, groups, exclusions.masks)
    rejected_tables = detector.rejected_tables
    try:
        result = detector.read_directory(root, "")
        read_metadata_groups(result, root.other_files, path, groups)
        _validate_single_class(result, root, rejected_tables)
    except MissingLabelsError as error:
        # The error of an intended label table is more useful than the name of the surrounding format.
        if not any(map(_has_label_table_name, unpruned_files)):
            validate_format(path, unpruned_files, root.images)
        # A skipped file is often the cause: labels in a spreadsheet, or images in archives.
        skipped = [
            file for file in root.other_files if file not in rejected_tables and file not in str(error)
        ]
        hints = [
            *rejected_tables.values(),
            *exclusions.describe_paths(path, ()),
            *describe_skipped_files(skipped, path),
        ]
        raise InputError(f"{error}{format_list(hints, 10)}") from None
    # Such classes are more likely the directories of an unsupported format.
    labels = result.get_labels()
    if not (result.label_tables or root.is_review) and (
        any(map(is_container_name, labels))
        or (len(labels) < 2 and (result.empty_classes or exclusions.paths))
    ):
        validate_format(path, unpruned_files, root.images)
    labeled_images = set(result.get_labels_by_path())
    result.notes += exclusions.describe_paths(path, labeled_images)
    result.notes += describe_unlabeled_images([root], labeled_images | result.unreviewed_images, path)
    result.notes += _describe_unused_files(result, root, rejected_tables)
    return result


def _validate_single_class(
    result: LayoutScanResult, root: Directory, rejected_tables: dict[str, str]
) -> None:
    """Reject a single class directory next to an unusable table, which probably has the real labels."""
    labels = result.get_labels()
    if len(labels) != 1 or result.label_tables or result.empty_classes:
        return
    has_spreadsheet = any(get_extension(file) in SPREADSHEET_EXTENSIONS for file in root.other_files)
    if has_spreadsheet or rejected_tables.keys() - result.metadata_tables:
        raise MissingLabelsError(
            f"{root.path} has only one directory of images, {labels.pop()}/, and no usable label table; "
            "fix the table, or move it out if that directory is the only class"
        )


def _describe_unused_files(
    result: LayoutScanResult, root: Directory, rejected_tables: dict[str, str]
) -> list[str]:
    notes = []
    described_files = {*result.label_tables, *result.metadata_tables}
    for path, reason in list(rejected_tables.items())[:MAX_REPORTED_REJECTIONS]:
        if path not in described_files:
            notes.append(f"Not used: {reason.splitlines()[0].replace(root.path + os.sep, '').rstrip(':')}")
            described_files.add(path)
    remaining_files = [file for file in root.other_files if file not in described_files]
    return notes + describe_skipped_files(remaining_files, root.path)


class _LayoutDetector:
    """A recursive descent through wrapper and split directories. `split_name` is "" outside any split."""

    def __init__(self, nested: bool, groups: str, masks: list[str]) -> None:
        self.nested, self.groups, self.masks = nested, groups, masks
        self.wrapper_names: set[str] = set()
        self.rejected_tables: dict[str, str] = {}  # path to error message

    def read_directory(self, directory: Directory, split_name: str) -> LayoutScanResult:
        """Read the labels from the tables of `directory` or from its subdirectories, whichever applies."""
        tables, is_authoritative = self._select_tables(directory.direct_tables, directory, split_name)
        if not tables:
            paths = [path for child in directory.children if not child.images for path in child.direct_tables]
            tables, is_authoritative = self._select_tables(paths, directory, split_name)
        if not tables:
            return self._read_subdirectories(directory, split_name)
        # Splits must agree on their labels, so a split's metadata overrides its class directories.
        is_metadata = _get_stem(tables[0].path) == "metadata" and not tables[0].columns.is_label_guessed
        if is_authoritative or (split_name and is_metadata):
            return _read_tables(tables, directory)
        try:
            result = self._read_subdirectories(directory, split_name)
        except InputError:
            return _read_tables(tables, directory)
        if result.label_tables:
            return result
        if len(set(result.get_labels_by_path().values())) < 2:
            return _read_tables(tables, directory)
        return _reconcile_labels(result, tables, directory)

    def _read_subdirectories(self, directory: Directory, split_name: str) -> LayoutScanResult:
        if directory.is_review:  # every subdirectory is a label, even `train` or `images`
            return read_class_directories(directory, split_name, self.nested)
        wrapper = find_wrapper_directory(directory)
        # A small val or test split may have only one class, so a wrapper needs more evidence there.
        if wrapper and (split_name in ("", "train") or self._is_known_wrapper(wrapper)):
            self.wrapper_names.add(wrapper.name)
            result = self.read_directory(wrapper, split_name)
            if not (
                result.label_tables or search_split_name(wrapper.name) or is_container_name(wrapper.name)
            ):
                result.notes.insert(0, f"Descended into {wrapper.name}/, which contains all the images")
            return result
        if split_name or not (splits := find_split_directories(directory)):
            return read_class_directories(directory, split_name, self.nested)
        result = LayoutScanResult()
        for name, child in splits.items():
            try:
                result.update(self.read_directory(child, name))
            except MissingLabelsError:  # val and test may be unlabeled, unless no split has labels
                if name == "train" or (not result.splits and name == list(splits)[-1]):
                    raise
        return result

    def _is_known_wrapper(self, directory: Directory) -> bool:
        name = directory.name
        return bool(
            directory.direct_tables
            or name in self.wrapper_names
            or is_container_name(name)
            or search_split_name(name)
        )

    def _select_tables(
        self, paths: list[str], directory: Directory, split_name: str
    ) -> tuple[list[LabelTable], bool]:
        """Return the applicable label tables, and whether their file names make them authoritative."""
        paths = [
            path for path in paths if _get_stem(path) != "attributes" and "submission" not in _get_stem(path)
        ]
        masks = [mask for mask in self.masks if mask.startswith(directory.path + os.sep)]
        resolver = PathResolver(
            directory.path, lambda: directory.images + masks or iter_candidate_files(directory.path)
        )
        split_paths = [] if split_name else _select_split_table_paths(paths)
        if tables := self._open_split_tables(split_paths, resolver, strict=True):
            return tables, True
        for stem in LABEL_TABLE_STEMS:
            matching_paths = [path for path in paths if _get_stem(path) == stem]
            if tables := self._open_tables(matching_paths, resolver, split_name, strict=True):
                return tables, True
        split_paths = [] if split_name else [path for path in paths if search_split_name(Path(path).stem)]
        tables = self._open_split_tables(split_paths, resolver, strict=False)
        return tables or self._open_tables(paths, resolver, split_name, strict=False), False

    def _open_split_tables(self, paths: list[str], resolver: PathResolver, strict: bool) -> list[LabelTable]:
        """Open tables that are named after their splits. Return none unless there is one for train."""
        tables = []
        for path in paths:
            tables += self._open_tables([path], resolver, search_split_name(Path(path).stem), strict)
        train_table = next((table for table in tables if table.split_name == "train"), None)
        if not train_table:
            return []
        # A competition's test.csv has no labels, and its other column must not be mistaken for them.
        return [
            table
            for table in tables
            if not table.columns.is_label_guessed
            or table.label_column_names == train_table.label_column_names
        ]

    def _open_tables(
        self, paths: list[str], resolver: PathResolver, split_name: str, strict: bool
    ) -> list[LabelTable]:
        """Open the tables that label images, and record why the others were rejected.

        If `strict`, an invalid label table raises its error instead.
        """
        tables = []
        for path in paths:
            try:
                if not (os.path.isfile(path) and os.path.getsize(path)):
                    raise MissingImagesError(f"{path} is empty")
                table = LabelTable(path, resolver, split_name, self.groups)
                if table.header == PREDICTIONS_HEADER:
                    raise MissingImagesError(
                        f"{path} contains predictions; to use them as labels, pass the table itself"
                    )
                if not table.refers_to_images and (not strict or table.has_generic_file_column):
                    raise MissingImagesError(f"{path} matches no image under {resolver.root}")
                tables.append(table)
            except InputError as error:
                tolerated_error = MissingLabelsError if split_name in ("val", "test") else MissingImagesError
                if strict and not isinstance(error, tolerated_error):
                    raise
                self.rejected_tables[path] = str(error)
        return tables


def _select_split_table_paths(paths: list[str]) -> list[str]:
    """Return the tables named after a split, if train is among them. train.csv overrides train_labels.csv."""
    split_names = {path: name for path in paths if (name := match_split_name(Path(path).stem))}
    exact_names = {SPLIT_ALIASES[_get_stem(path)] for path in split_names if _get_stem(path) in SPLIT_ALIASES}
    selected = [
        path
        for path, name in split_names.items()
        if _get_stem(path) in SPLIT_ALIASES or name not in exact_names
    ]
    return selected if any(split_names[path] == "train" for path in selected) else []


def _read_tables(tables: list[LabelTable], directory: Directory) -> LayoutScanResult:
    paths_by_split: dict[str, str] = {}
    for table in tables:
        if (first_path := paths_by_split.setdefault(table.split_name, table.path)) != table.path:
            scope = f" for the {table.split_name} split" if table.split_name else ""
            raise InputError(
                f"{directory.path} has more than one label table{scope}, "
                f"{format_truncated_list([first_path, table.path], directory.path)}; "
                "pass one of them instead of the directory, or keep only one"
            )
    result = LayoutScanResult()
    for table in tables:
        try:
            result.update(table.read_labels())
        except MissingLabelsError:
            if table.split_name in ("", "train") or len(tables) == 1:
                raise
    _infer_splits_from_paths(result, directory.path)
    return result


def _reconcile_labels(
    result: LayoutScanResult, tables: list[LabelTable], directory: Directory
) -> LayoutScanResult:
    """Choose between the class directories in `result` and the tables next to them, which usually agree."""
    directory_labels = result.get_labels_by_path()
    for table in tables:
        if table.columns.is_label_guessed:
            continue
        pairs = {(directory_labels.get(path, ""), label) for path, label in table.read_resolvable_labels()}
        if not any(directory_label for directory_label, _ in pairs):  # it labels other images, as in test/
            table.split_name = search_split_name(Path(table.path).stem)
            if table.split_name and "train" in result.splits and table.split_name not in result.splits:
                result.update(table.read_labels())
            continue
        shares_label = any(directory_label == table_label for directory_label, table_label in pairs)
        is_one_to_one = len(pairs) == len(dict(pairs)) == len({table_label for _, table_label in pairs})
        if shares_label or is_one_to_one:
            continue
        if _get_stem(table.path) == "metadata":  # Hugging Face's convention
            return _read_tables([table], directory)
        raise InputError(
            f"{table.path} and the directories next to it assign the images to different classes; pass the "
            "table instead of the directory to use its labels, or move it out to use the directory names"
        )
    return result


def _infer_splits_from_paths(result: LayoutScanResult, root: str) -> None:
    """Split an unsplit `result` in place if all of its images are under train/, val/ or test/."""
    if list(result.splits) != [""]:
        return
    splits: dict[str, PathsByLabel] = {}
    for label, images in result.splits[""].items():
        for image in images:
            parents = image.removeprefix(root).split(os.sep)[:-1]
            split_name = next(
                (match for name in parents if name != label and (match := match_split_name(name))), ""
            )
            if not split_name:
                return
            splits.setdefault(split_name, {}).setdefault(label, []).append(image)
    result.splits = splits


def _has_label_table_name(path: str) -> bool:
    return get_extension(path) in TABLE_EXTENSIONS and _get_stem(path) in ("labels", "train")


def _get_stem(path: str) -> str:
    return Path(path).stem.lower()
