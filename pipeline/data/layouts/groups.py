"""Declared groups: images that are not independent, such as those of one patient.

The sources are table columns, a class's subdirectories and Roboflow's file names.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...core.errors import InputError, format_argument
from ...core.formatting import format_count, format_truncated_list
from ..labeled_images import PROBABILITY_PREFIX
from .columns import KNOWN_COLUMNS, SPLIT_COLUMNS, find_file_column, find_group_columns
from .csv_parser import SAMPLE_LINE_COUNT, Table, normalize_column_name, read_table
from .filesystem import (
    TABLE_EXTENSIONS,
    get_extension,
    is_container_name,
    match_split_name,
    normalize_name,
    normalize_unicode,
    search_split_name,
)
from .path_resolver import PathResolver
from .scan_result import GroupMemberships, LayoutScanResult

MAX_METADATA_TABLES = 20  # some data sets have a CSV file for each image
# For columns whose name is not a known entity. A finer category also determines the label, and is no group.
CATEGORY_NAME = re.compile("label|class|categor|type|kind|species|breed|variety|genus|diagnos|grade")
MAX_CANDIDATE_COLUMNS = 50  # a wider table holds features or one-hot labels
MIN_OBJECTS_PER_CLASS = 3  # on average
MIN_SINGLE_LABEL_FRACTION = 0.9
SUBDIRECTORY_SOURCE, ROBOFLOW_SOURCE = "subdirectories", "Roboflow file names"
# The optional prefix is the probability that --sort-into prepends.
ROBOFLOW_NAME = re.compile(rf"(?:{PROBABILITY_PREFIX.pattern})?(.+?)\.rf\.\w+\.")

type GroupKey = tuple[int, str]  # the index of a source, and a normalized name in it


def read_metadata_groups(scan: LayoutScanResult, paths: list[str], root: str, groups: str) -> None:
    """Add group columns to `scan`, by their names or else by their values, unless it has some.

    Args:
        scan: The labeled images. Its `group_columns` and `metadata_tables` are updated.
        paths: The data set's files that are not images.
        root: The data set's directory.
        groups: "auto", "none" or a column name.

    Raises:
        InputError: `groups` is a column name, and no table of these images has that column.
    """
    if groups == "none" or scan.group_columns:
        return
    table_paths = [path for path in paths if get_extension(path) in TABLE_EXTENSIONS and os.path.isfile(path)]
    table_paths = sorted(
        dict.fromkeys([*scan.label_tables, *table_paths]), key=lambda path: path.count(os.sep)
    )
    samples, descriptions = [], []
    for path in table_paths[:MAX_METADATA_TABLES]:
        try:
            samples.append(sample := read_table(Path(path), KNOWN_COLUMNS, SAMPLE_LINE_COUNT))
        except InputError as error:
            descriptions.append(str(error))
            continue
        descriptions.append(
            f"{format_truncated_list([path], root)} has the columns "
            f"{format_truncated_list(sample.header, max_count=20)}"
        )
        if path not in scan.label_tables and (indexes := find_group_columns(sample.header, groups)):
            for column, image, value in _iter_cells(scan, sample, indexes, root, groups):
                scan.add_group_value(column, image, value)
                scan.metadata_tables.add(path)
    if scan.group_columns:
        return
    if groups != "auto":
        raise InputError(
            f"{format_argument('groups', groups)} must be 'auto', 'none' or a column of a table that "
            "lists the images; " + ("; ".join(descriptions) or f"{root} has no table")
        )
    _infer_group_columns(scan, samples, root)


def _infer_group_columns(scan: LayoutScanResult, samples: list[Table], root: str) -> None:
    """Add the columns of any name whose values identify objects, such as `tile` or `leaf`."""
    candidates, table_paths = LayoutScanResult(), defaultdict(set)
    for sample in samples:
        names = enumerate(map(normalize_column_name, sample.header))
        indexes = [
            i for i, name in names if name and name not in SPLIT_COLUMNS and not CATEGORY_NAME.search(name)
        ]
        if 1 < len(indexes) <= MAX_CANDIDATE_COLUMNS:  # one is the file column
            for column, image, value in _iter_cells(scan, sample, indexes, root, "auto"):
                candidates.add_group_value(column, image, value)
                table_paths[column].add(str(sample.path))
    labels = scan.get_labels_by_path()
    for column, memberships in candidates.group_columns.items():
        if _identifies_objects(memberships, labels):
            scan.group_columns[column] = memberships
            scan.metadata_tables |= table_paths[column] - scan.label_tables.keys()


def _identifies_objects(memberships: GroupMemberships, labels: dict[str, str]) -> bool:
    """Whether the values repeat and determine the label, so that a model could score by recognizing them."""
    labels_by_value = defaultdict(list)
    for image, value in dict(memberships).items():
        labels_by_value[value].append(labels[image])
    repeated = [value_labels for value_labels in labels_by_value.values() if len(value_labels) > 1]
    single_label_count = sum(len(set(value_labels)) == 1 for value_labels in repeated)
    return (
        sum(map(len, repeated)) >= len(labels) / 2
        and len(labels_by_value) >= MIN_OBJECTS_PER_CLASS * len(set(labels.values()))
        and single_label_count >= MIN_SINGLE_LABEL_FRACTION * len(repeated)
    )


def _iter_cells(
    scan: LayoutScanResult, sample: Table, indexes: list[int], root: str, groups: str
) -> Iterator[tuple[str, str, str]]:
    """Yield (column name, labeled image, value) for the columns `indexes` of the whole table."""
    # File names may repeat across splits, so test.csv must not be matched with the training images.
    split_name = search_split_name(os.path.relpath(sample.path, root))
    if split_name in ("val", "test") and split_name not in scan.splits:
        return
    labels = scan.get_labels_by_path()
    resolver, directory = PathResolver(root, labels.keys), os.path.dirname(sample.path)
    try:
        file_index = find_file_column(
            sample, lambda cell: bool(cell and resolver.resolve(cell, directory)), groups
        )
    except InputError:
        return  # not a table of images; the summary lists it as unused
    for _, row in read_table(sample.path, KNOWN_COLUMNS).rows:
        matches = resolver.resolve(row[file_index], directory, split_name=split_name)
        images = [image for image in matches if image in labels]
        # Of several files with one name, the row applies to those whose label it contains, or else to all.
        for image in [image for image in images if labels[image] in row] or images:
            yield from ((sample.header[i], image, row[i]) for i in indexes if i != file_index)


def find_groups(
    scan: LayoutScanResult, root: str, groups: str, originals: Mapping[str, str]
) -> tuple[dict[str, str], list[str], list[str]]:
    """Combine the sources of groups by connected components.

    Args:
        scan: The labeled images, with the values of their tables' group columns.
        root: The data set's directory.
        groups: "auto", "none" or a column name.
        originals: For each exact duplicate that was dropped, the path that was kept.

    Returns:
        The group name of each image that has one, the sources' descriptions, and notes for the summary.
    """
    if groups == "none":
        return {}, [], []
    labels = scan.get_labels_by_path()
    sources: dict[str, GroupMemberships] = {}
    notes = []
    for column, memberships in sorted(_merge_equivalent_columns(scan.group_columns).items()):
        if groups == "auto" and _is_taxonomy(memberships, labels):
            notes.append(f"Column {column} is constant within each class, so it does not define groups")
            continue
        sources[f"column {column}"] = memberships
        if missing_count := len(labels.keys() - {image for image, _ in memberships}):
            notes.append(f"Column {column} has no value for {format_count(missing_count, 'image')}")
    if len(sources) > 1:
        notes.append(
            f"A shared value in {' or '.join(sources)} links images; "
            f"{format_argument('groups')} selects one column"
        )
    if groups == "auto":
        sources[SUBDIRECTORY_SOURCE] = _find_subdirectory_groups(scan, root)
        sources[ROBOFLOW_SOURCE] = list(_find_roboflow_groups(labels))
    sources = {source: memberships for source, memberships in sources.items() if memberships}
    return _connect_groups(sources, originals), list(sources), notes


def _merge_equivalent_columns(columns: dict[str, GroupMemberships]) -> dict[str, GroupMemberships]:
    """Merge columns with equivalent names, such as `Patient` in train.csv and `patient_id` in test.csv."""
    spellings: dict[str, str] = {}
    merged: dict[str, GroupMemberships] = defaultdict(list)
    for column in sorted(columns):
        merged[spellings.setdefault(normalize_column_name(column).removesuffix("id"), column)] += columns[
            column
        ]
    return merged


def _is_taxonomy(memberships: GroupMemberships, labels: dict[str, str]) -> bool:
    """Whether the column only repeats or coarsens the label, as in label=kiwi, group=fruit."""
    values = dict(memberships)
    pairs = {(label, values.get(image)) for image, label in labels.items()}
    return bool(values) and len(pairs) == len(dict(pairs))


def _find_subdirectory_groups(scan: LayoutScanResult, root: str) -> GroupMemberships:
    """Group each class's images by the first directory level at which they differ."""
    images_by_label: dict[str, dict[tuple[str, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
    for split in scan.splits.values():
        for label, images in split.items():
            images_by_directory = defaultdict(list)
            for image in images:
                images_by_directory[image.rpartition(os.sep)[0]].append(image)
            for directory, members in images_by_directory.items():
                images_by_label[label][_list_subdirectories(directory, label, scan, root)] += members
    memberships: GroupMemberships = []
    candidates: GroupMemberships = []
    for images_by_path in images_by_label.values():
        for depth in range(max(map(len, images_by_path))):
            names = {path: path[depth] for path in images_by_path if len(path) > depth}
            level = [(image, name) for path, name in names.items() for image in images_by_path[path]]
            if len(set(names.values())) > 1:
                memberships += level
                break
            candidates += level
    # A class's only subdirectory may be a wrapper. It is a group if another class has a group of that name.
    group_names = {normalize_name(name) for _, name in memberships}
    return memberships + [(image, name) for image, name in candidates if normalize_name(name) in group_names]


def _list_subdirectories(directory: str, label: str, scan: LayoutScanResult, root: str) -> tuple[str, ...]:
    """The components of `directory` that name neither the class, a split nor a container."""
    parent = directory
    while parent and parent not in scan.class_directories:
        parent = parent.rpartition(os.sep)[0]
    names = normalize_unicode(directory.removeprefix(parent or root)).split(os.sep)
    if not parent:  # the label is from a table, so any level may name the class or the split
        names = [name for name in names if not (len(scan.splits) > 1 and search_split_name(name))]
        if label in names:
            names.remove(label)
    return tuple(name for name in names if name and not (is_container_name(name) or match_split_name(name)))


def _find_roboflow_groups(labels: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Augmentation keeps the label, so the same stem in two classes (`1_jpg`) is two source images."""
    for image, label in labels.items():
        if ".rf." in image and (match := ROBOFLOW_NAME.match(os.path.basename(image))):
            yield image, f"{label}/{match[1]}"


def _connect_groups(sources: dict[str, GroupMemberships], originals: Mapping[str, str]) -> dict[str, str]:
    """Union-find. A component is named after its smallest key, so the input order has no effect."""
    parents: dict[GroupKey, GroupKey] = {}
    spellings: dict[GroupKey, str] = {}
    image_keys: dict[str, GroupKey] = {}

    def find_root(key: GroupKey) -> GroupKey:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[parent]
        return key

    for source_index, memberships in enumerate(sources.values()):
        for image, name in memberships:
            key = source_index, normalize_name(name)
            spellings[key] = min(name, spellings.get(key, name))
            if (first_key := image_keys.setdefault(originals.get(image, image), key)) != key:
                smaller, larger = sorted((find_root(key), find_root(first_key)))
                parents[larger] = smaller
    roots = {key: find_root(key) for key in spellings}
    names = {root: spellings[root] for root in roots.values()}
    # Two sources may use one name for unrelated groups, such as patient 1 and session 1.
    name_counts, source_names = Counter(names.values()), list(sources)
    for root, name in names.items():
        if name_counts[name] > 1:
            names[root] = f"{name} ({source_names[root[0]]})"
    return {image: names[roots[key]] for image, key in sorted(image_keys.items())}
