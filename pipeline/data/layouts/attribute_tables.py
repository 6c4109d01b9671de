"""Reading tables of class attributes, for zero-shot classification."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from ...core.errors import InputError
from ...core.formatting import format_list
from ...core.io import expand_user_path
from .csv_parser import (
    TOTAL_PATTERN,
    Table,
    normalize_column_name,
    normalize_spaces,
    parse_number,
    read_table,
)

logger = logging.getLogger(__name__)

LABEL_COLUMNS = ("label", "class")
COMMENT_COLUMNS = {"note", "notes", "remark", "remarks", "comment", "comments", "description"}
AGGREGATE_PATTERN = re.compile(r"(sum|mean|average):?", re.IGNORECASE)
AGGREGATE_TOLERANCE = 0.02  # relative; spreadsheets export rounded values
NUMBER_WITH_SEPARATOR = re.compile(r"[-+\N{MINUS SIGN}]?\d*[.,]\d+")
AMBIGUOUS_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is 1.234 or 1234


def read_attributes(path: Path) -> tuple[list[str], dict[str, list[float]]]:
    """Read a table with one row per class and one numeric column per attribute.

    The labels are in the column `label` or `class`, or else in the first one. Comment columns and rows of
    totals or means are skipped.

    Returns:
        The attribute names, and each label's attribute values in the same order.

    Raises:
        InputError: The header is missing, a label is empty or repeated, or a value is not a plain number.
    """
    table = read_table(expand_user_path(path), LABEL_COLUMNS)
    label_index, attribute_indexes = _select_columns(table)
    labels = [normalize_spaces(row[label_index]) for _, row in table.rows]
    attribute_names = [normalize_spaces(table.header[index]) for index in attribute_indexes]
    _validate_header(table, label_index, labels, attribute_names)
    _validate_decimal_separators(table, attribute_indexes)
    values = [[parse_number(row[index]) for index in attribute_indexes] for _, row in table.rows]
    aggregate_rows = _find_aggregate_rows(labels, values)
    for index in aggregate_rows:
        logger.info(f"{table.path}: skipped the summary row {labels[index]} on line {table.rows[index][0]}.")
    class_rows = [index for index in range(len(labels)) if index not in aggregate_rows]

    if empty_lines := [f"line {table.rows[index][0]}" for index in class_rows if not labels[index]]:
        raise InputError(
            f"{table.path} has rows without a class name; complete or remove them:{format_list(empty_lines)}"
        )
    row_counts = Counter(labels[index] for index in class_rows)
    if duplicates := [label for label, count in row_counts.items() if count > 1]:
        raise InputError(
            f"{table.path} has more than one row for these classes; keep one:{format_list(duplicates)}"
        )
    if invalid_cells := [
        f"line {table.rows[index][0]}, {table.header[column]}: {table.rows[index][1][column]!r}"
        for index in class_rows
        for column, value in zip(attribute_indexes, values[index], strict=True)
        if not math.isfinite(value)
    ]:
        raise InputError(
            f"{table.path} must contain plain numbers, such as 0.5 or 1234, without units, thousands "
            f"separators or other text:{format_list(invalid_cells, 10)}"
        )
    return attribute_names, {labels[index]: values[index] for index in class_rows}


def _select_columns(table: Table) -> tuple[int, list[int]]:
    """Return the indexes of the label column and of the attribute columns."""
    names = [normalize_column_name(name) for name in table.header]
    non_empty = [i for i, name in enumerate(table.header) if name or any(row[i] for _, row in table.rows)]
    label_index = next((names.index(name) for name in LABEL_COLUMNS if name in names), non_empty[0])
    attribute_indexes = []
    for index in non_empty:
        is_pandas_index = index == 0 and not table.header[index]
        if index == label_index or is_pandas_index:
            continue
        if names[index] in COMMENT_COLUMNS and not any(_is_number(row[index]) for _, row in table.rows):
            logger.info(f"{table.path}: skipped the comment column {table.header[index]}.")
        else:
            attribute_indexes.append(index)
    return label_index, attribute_indexes


def _validate_header(table: Table, label_index: int, labels: list[str], attribute_names: list[str]) -> None:
    # Numeric labels may be an attribute column, and numeric attribute names may be a data row.
    is_ambiguous = normalize_column_name(table.header[label_index]) not in LABEL_COLUMNS and (
        all(map(_is_number, attribute_names)) or all(map(_is_number, labels))
    )
    has_duplicates = len(set(attribute_names)) < len(attribute_names)
    if is_ambiguous or has_duplicates or not attribute_names or not all(attribute_names):
        raise InputError(
            f"{table.path} must start with a header: label, then a distinct name for each attribute"
        )


def _validate_decimal_separators(table: Table, indexes: list[int]) -> None:
    """Reject a number such as 1,234, unless other numbers (0,5) show that its separator is decimal."""
    numbers = {
        cell for _, row in table.rows for i in indexes if NUMBER_WITH_SEPARATOR.fullmatch(cell := row[i])
    }
    ambiguous = {cell for cell in numbers if AMBIGUOUS_NUMBER.fullmatch(cell)}
    decimal_separators = _collect_separators(numbers - ambiguous)
    if not decimal_separators:  # locales with a decimal comma use semicolons as the delimiter
        uses_comma = table.delimiter == ";" and "," in _collect_separators(ambiguous)
        decimal_separators = {"," if uses_comma else "."}
    ambiguous = {cell for cell in ambiguous if _collect_separators([cell]) != decimal_separators}
    if not ambiguous:
        return
    for line_number, row in table.rows:
        for index in indexes:
            if row[index] in ambiguous:
                raise InputError(
                    f"{table.path}, line {line_number}, {table.header[index]}: {row[index]!r} may be a "
                    "decimal or have a thousands separator; save the table with decimal points and without "
                    "thousands separators"
                )


def _collect_separators(numbers: Iterable[str]) -> set[str]:
    return {"," if "," in number else "." for number in numbers}


def _find_aggregate_rows(labels: list[str], values: list[list[float]]) -> list[int]:
    """Return the indexes of rows such as Total and Average.

    A class may have such a name too, so the row's position or values must confirm it.
    """
    candidates = [
        index
        for index, label in enumerate(labels)
        if TOTAL_PATTERN.fullmatch(label) or AGGREGATE_PATTERN.fullmatch(label)
    ]
    class_rows = sorted(set(range(len(labels))).difference(candidates))
    if not candidates or not class_rows:
        return []
    sums = [sum(column) for column in zip(*(values[index] for index in class_rows), strict=True)]

    def is_aggregate(index: int) -> bool:
        label = labels[index]
        if TOTAL_PATTERN.fullmatch(label) and (index > class_rows[-1] or label.lower().startswith("sub")):
            return True
        return any(
            all(
                math.isclose(value, total / divisor, rel_tol=AGGREGATE_TOLERANCE)
                for value, total in zip(values[index], sums, strict=True)
            )
            for divisor in (1, len(class_rows))  # the sums, or the means
        )

    return list(filter(is_aggregate, candidates))


def _is_number(cell: str) -> bool:
    return math.isfinite(parse_number(cell))
