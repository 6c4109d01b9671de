"""Tables in memory: a pandas DataFrame or a Hugging Face data set, with the column rules of a label table.

Both are recognized by their attributes, so that neither library has to be imported.
"""

import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from ..core.errors import InputError
from ..core.formatting import format_count, format_truncated_list
from ..data.labeled_images import Label
from ..data.layouts.columns import ColumnRoles, find_file_column, infer_column_roles
from ..data.layouts.csv_parser import SAMPLE_LINE_COUNT, Table, normalize_spaces, parse_number
from ..data.layouts.filesystem import SPLIT_NAMES, match_split_name, normalize_unicode
from ..data.layouts.groups import find_groups
from ..data.layouts.label_tables import parse_label
from ..data.layouts.reader import LabeledFiles
from ..data.layouts.scan_result import LayoutScanResult
from .arrays import is_missing, unwrap_scalar

logger = logging.getLogger(__name__)

IMAGE_PLACEHOLDER = "<image>.png"  # the text of a cell that holds an image, for the column rules


class TableRow(NamedTuple):
    """A labeled row. `position` counts from 0, whatever the DataFrame's index is."""

    position: int
    image: object
    label: Label
    group: str
    is_test: bool


def is_table(data: object) -> bool:
    """Return True for a DataFrame or a Hugging Face data set."""
    return hasattr(data, "itertuples") or hasattr(data, "cast_column")


def iter_table_images(data: Any) -> Iterator[object]:
    """Yield the cells of a table's image column, in constant memory."""
    header, rows = _read_rows(data)
    if sample := list(itertools.islice(rows, SAMPLE_LINE_COUNT)):
        index = find_file_column(_create_text_table(data, header, sample), _is_image_reference, "auto")
        yield from (row[index] for row in itertools.chain(sample, rows))


def read_table_rows(data: Any, groups: str) -> tuple[list[TableRow], list[str]]:
    """Return a table's labeled rows, and descriptions of the columns that define their groups."""
    header, row_iterator = _read_rows(data)
    if not (rows := list(row_iterator)):
        raise InputError(f"the {type(data).__name__} has no rows")
    table = _create_text_table(data, header, rows)
    sample = dataclasses.replace(table, rows=table.rows[:SAMPLE_LINE_COUNT])
    columns = infer_column_roles(sample, _is_image_reference, groups)
    if groups not in ("auto", "none") and not columns.groups:
        raise InputError(
            f"groups={groups!r} must be 'auto', 'none' or a column of {table.path}: "
            f"{format_truncated_list(header, max_count=20)}"
        )
    scan = _scan_table(table, columns)
    group_names, group_sources, notes = find_groups(scan, "", groups, {})
    splits = {name: scan.splits[name] for name in ("", *SPLIT_NAMES) if name in scan.splits}
    _, tests = LabeledFiles(Path(), splits, {}, []).get_examples_and_tests()
    test_keys = set(itertools.chain(*tests.values()))

    labeled_rows = []
    for key, text in sorted(scan.get_labels_by_path().items(), key=lambda item: int(item[0])):
        row = rows[int(key)]
        is_integer = len(columns.labels) == 1 and isinstance(row[columns.labels[0]], int)
        label = row[columns.labels[0]] if is_integer else text
        labeled_rows.append(
            TableRow(int(key), row[columns.file], label, group_names.get(key, ""), key in test_keys)
        )
    summary = (
        f"{format_count(len(labeled_rows), 'labeled image')} in column {header[columns.file]}, with labels "
        f"from {format_truncated_list([header[index] for index in columns.labels])}"
    )
    logger.info(f"In {table.path}: {'. '.join([summary, *notes])}.")
    return labeled_rows, group_sources


def _scan_table(table: Table, columns: ColumnRoles) -> LayoutScanResult:
    """Collect the rows by split, label and group. A row's position, as text, takes the role of its path."""
    scan, incomplete_rows = LayoutScanResult(), []
    for position, cells in table.rows:
        label = normalize_spaces(parse_label(table, columns.labels, position, cells))
        split_name = "" if columns.split is None else match_split_name(cells[columns.split])
        if columns.split is not None and label and not split_name:
            raise InputError(
                f"{table.path}, row {position}: the split {cells[columns.split]!r} is not train, val or "
                "test; fix it, or remove that column"
            )
        is_negative = any(parse_number(cells[index]) == 0 for index in columns.presence)
        if is_negative or (not label and (split_name == "test" or len(columns.labels) > 1)):
            continue
        if not (label and cells[columns.file]):
            incomplete_rows.append(str(position))
        scan.splits.setdefault(split_name, {}).setdefault(label, []).append(str(position))
        for index in columns.groups:
            scan.add_group_value(table.header[index], str(position), cells[index])
    if incomplete_rows:
        raise InputError(
            f"{table.path} has no image or no label in row {format_truncated_list(incomplete_rows)} "
            "(counting from 0); complete or remove those rows"
        )
    return scan


def _read_rows(data: Any) -> tuple[list[str], Iterator[list[Any]]]:
    if isinstance(data, Mapping):
        raise InputError(
            f"a {type(data).__name__} has the splits {format_truncated_list(list(map(str, data)))}; "
            f"pass one of them, such as dataset[{next(iter(data), 'train')!r}]"
        )
    if hasattr(data, "itertuples"):
        rows = data.itertuples(index=False, name=None)
        return list(map(str, data.columns)), (list(map(_convert_cell, row)) for row in rows)

    features = data.features or {}
    if getattr(data, "format", {}).get("type") != "custom":  # a transform expects decoded images
        data = data.with_format(None)
        for name, feature in features.items():
            if type(feature).__name__ == "Image":  # our decoder is parallel, and handles color profiles
                data = data.cast_column(name, type(feature)(decode=False))
    header = list(next(iter(data), {}))
    class_names = [getattr(features.get(name), "names", ()) for name in header]  # of each ClassLabel
    return header, (
        list(map(_convert_cell, map(record.get, header), class_names, strict=True)) for record in data
    )


def _convert_cell(value: Any, class_names: Sequence[str] = ()) -> Any:
    value = unwrap_scalar(value)
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # an image, as Parquet stores it
        return value["bytes"] or value["path"]
    if isinstance(value, float) and value.is_integer():  # pandas converts a column with gaps to floats
        return int(value)
    if class_names and isinstance(value, int):
        return class_names[value] if value >= 0 else None  # -1 means unlabeled
    return value


def _create_text_table(data: object, header: list[str], rows: list[list[Any]]) -> Table:
    text_rows = [list(map(_format_cell, row)) for row in rows]
    if IMAGE_PLACEHOLDER in text_rows[0]:  # a `filename` column would take precedence over the images
        header = [
            "name" if name.lower().replace("_", "") == "filename" and cell != IMAGE_PLACEHOLDER else name
            for name, cell in zip(header, text_rows[0], strict=True)
        ]
    return Table(Path(f"the {type(data).__name__}"), header, list(enumerate(text_rows)), delimiter="")


def _format_cell(value: object) -> str:
    is_array = isinstance(value, np.ndarray | Tensor)
    if isinstance(value, Image.Image | bytes) or (is_array and getattr(value, "ndim", 0) > 1):
        return IMAGE_PLACEHOLDER
    if isinstance(value, list | np.ndarray | Tensor):  # two elements suffice to detect a multi-label row
        return json.dumps([str(element)[:100] for element in value[:2]])
    return "" if is_missing(value) else normalize_unicode(str(value).strip())


def _is_image_reference(cell: str) -> bool:
    return cell == IMAGE_PLACEHOLDER or os.path.isfile(os.path.expanduser(cell))
