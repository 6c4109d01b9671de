"""Reading labels, splits and groups from a table with one row per image."""

import json
import os
from collections import defaultdict
from pathlib import Path

from ...core.errors import InputError
from ...core.formatting import format_list, format_truncated_list
from .columns import KNOWN_COLUMNS, infer_column_roles, parse_indicator
from .csv_parser import (
    SAMPLE_LINE_COUNT,
    TOTAL_PATTERN,
    Table,
    normalize_column_name,
    normalize_spaces,
    parse_number,
    read_table,
)
from .filesystem import (
    NON_IMAGE_EXTENSIONS,
    TABLE_EXTENSIONS,
    UNLABELED_NAMES,
    get_extension,
    match_split_name,
    normalize_unicode,
)
from .path_resolver import PathResolver
from .scan_result import LayoutScanResult, MissingLabelsError, PathsByLabel

MAX_REPORTED_ROWS = 20
NON_CLASS_INDICATORS = {"total", *UNLABELED_NAMES}

type LabeledRow = tuple[int, list[str], str, str]  # line number, cells, label, split name


class LabelTable:
    """A table of image labels. The constructor reads only the first rows, to infer the columns' roles.

    Args:
        path: The table's file.
        resolver: Resolves the cells of the file column.
        split_name: The split of all rows, unless the table has a split column.
        groups: "auto", "none" or the name of the group column.

    Raises:
        InputError: The table is malformed, or its file or label column is missing or ambiguous.
    """

    def __init__(self, path: str, resolver: PathResolver, split_name: str = "", groups: str = "auto") -> None:
        self.path, self.resolver, self.split_name = path, resolver, split_name
        self.directory = os.path.dirname(path)
        sample = read_table(Path(path), KNOWN_COLUMNS, SAMPLE_LINE_COUNT)
        self.header = sample.header
        self.columns = infer_column_roles(sample, self._is_image_reference, groups)
        self.label_column_names = [self.header[index] for index in self.columns.labels]
        self.refers_to_images = any(
            self._is_image_reference(row[self.columns.file]) for _, row in sample.rows
        )
        # `id,label` may also be a list of classes.
        self.has_generic_file_column = normalize_column_name(self.header[self.columns.file]) in ("id", "name")

    def read_labels(self) -> LayoutScanResult:
        """Read all rows, and resolve each to an image.

        Raises:
            MissingLabelsError: No row has a label.
            InputError: A row is invalid, or does not match exactly one file.
        """
        rows, notes = self._parse_rows(strict=True)
        splits: dict[str, PathsByLabel] = defaultdict(lambda: defaultdict(list))
        result, errors = LayoutScanResult(notes=notes), []
        for line_number, row, label, split_name in rows:
            file_cell = row[self.columns.file]
            matches = self.resolver.resolve(file_cell, self.directory, label, split_name)
            if len(matches) == 1:
                if get_extension(matches[0]) not in NON_IMAGE_EXTENSIONS:
                    splits[split_name][label].append(matches[0])
                    for index in self.columns.groups:
                        result.add_group_value(self.header[index], matches[0], row[index])
            elif not TOTAL_PATTERN.fullmatch(file_cell):
                details = f" ({format_truncated_list(matches, self.resolver.root, 3)})" if matches else ""
                errors.append(f"line {line_number}, {file_cell}: {len(matches)} files match{details}")
                if len(errors) == MAX_REPORTED_ROWS:
                    errors.append("... later rows were not checked")
                    break
        if errors:
            raise InputError(
                f"each row of {self.path} must match exactly one image under {self.resolver.root}; "
                f"use a path relative to the table's directory, or remove the row:{format_list(errors)}"
            )
        if not splits:
            raise MissingLabelsError(f"{self.path} has no labeled image; fill in its label column")
        result.splits = {name: _sort_in_traversal_order(split) for name, split in splits.items()}
        names = self.label_column_names
        result.label_tables[self.path] = "a column for each class" if len(names) > 1 else f"column {names[0]}"
        return result

    def read_resolvable_labels(self) -> list[tuple[str, str]]:
        """Return the (path, label) pairs of the rows that match one file, or none if a row is invalid."""
        try:
            rows, _ = self._parse_rows(strict=False)
        except InputError:
            return []
        pairs = []
        for _, row, label, split_name in rows:
            matches = self.resolver.resolve(row[self.columns.file], self.directory, label, split_name)
            if len(matches) == 1:
                pairs.append((matches[0], label))
        return pairs

    def _parse_rows(self, strict: bool) -> tuple[list[LabeledRow], list[str]]:
        """Return the labeled rows, and notes on the others. If `strict`, incomplete rows are an error."""
        table, columns = read_table(Path(self.path), KNOWN_COLUMNS), self.columns
        has_indicators, has_splits = len(columns.labels) > 1, columns.split is not None
        # Annotation tools export unlabeled images too. Elsewhere, an empty label is a typo or a merged cell.
        is_export = has_indicators or "annotation_id" in table.header or get_extension(self.path) == ".jsonl"
        rows, incomplete_lines, unlabeled_lines, negative_lines = [], [], [], []
        for line_number, row in table.rows:
            file_cell, split_name = row[columns.file], self.split_name
            if (not file_cell or has_indicators or has_splits) and _is_total_row(row, file_cell):
                continue
            label = normalize_spaces(parse_label(table, columns.labels, line_number, row))
            if columns.split is not None:
                split_name = match_split_name(row[columns.split])
                if label and not split_name:
                    raise InputError(
                        f"{self.path}, line {line_number}: the split {row[columns.split]!r} is not train, "
                        "val or test; fix it, or remove that column"
                    )
            if columns.presence and any(parse_number(row[index]) == 0 for index in columns.presence):
                negative_lines.append(str(line_number))
            elif file_cell and label:
                rows.append((line_number, row, label, split_name))
            elif file_cell and (is_export or (has_splits and split_name == "test")):
                unlabeled_lines.append(str(line_number))
            elif not _is_total_row(row, file_cell):
                incomplete_lines.append(f"line {line_number}")
        if strict and rows and incomplete_lines:
            raise InputError(
                f"{self.path} has rows without a filename or a label; complete or remove "
                f"them:{format_list(incomplete_lines, 10)}"
            )
        notes = self._describe_skipped_rows(table, unlabeled_lines, negative_lines)
        if strict and negative_lines and not rows:
            raise MissingLabelsError(f"{self.path} has only negative labels. {notes[-1]}")
        return rows, notes

    def _describe_skipped_rows(self, table: Table, unlabeled: list[str], negative: list[str]) -> list[str]:
        name = os.path.basename(self.path)
        notes = [f"{name} has no label on line {format_truncated_list(unlabeled)}"] if unlabeled else []
        if negative:
            notes.append(
                f"Excluded line {format_truncated_list(negative)} of {name}: "
                f"{table.header[self.columns.presence[0]]} 0 means that the label is absent"
            )
        return notes

    def _is_image_reference(self, cell: str) -> bool:
        return bool(cell and self.resolver.resolve(cell, self.directory))


def resolve_table_path(path: Path) -> Path:
    """Return the path whose directory a table's images are relative to.

    For a symbolic link that is the end of the chain, unless it is a cache entry (DVC, git-annex, Hugging
    Face), which has no table extension or no images around it.
    """
    chain = [path.parent.resolve() / path.name]
    while chain[-1].is_symlink():
        target = chain[-1].parent / chain[-1].readlink()
        chain.append(target.parent.resolve() / target.name)
    tables = [link for link in reversed(chain) if get_extension(link.name) in TABLE_EXTENSIONS] or chain
    return next(filter(_is_label_table, tables), tables[0]) if len(tables) > 1 else tables[0]


def _is_label_table(path: Path) -> bool:
    try:
        return LabelTable(str(path), PathResolver(str(path.parent))).refers_to_images
    except InputError:
        return False


def _is_total_row(row: list[str], file_cell: str) -> bool:
    return any(TOTAL_PATTERN.fullmatch(cell) for cell in ([file_cell] if file_cell else row))


def parse_label(table: Table, label_indexes: list[int], line_number: int, row: list[str]) -> str:
    """Return the row's label, or "". Labels remain strings, so 007 and NA are preserved."""
    if len(label_indexes) == 1:
        if not (cell := row[label_indexes[0]]).startswith(("[", "{")):
            return cell
        labels = _parse_json_labels(cell)
    else:
        nonzero = [index for index in label_indexes if parse_indicator(row[index]) != 0]
        if invalid := [index for index in nonzero if parse_indicator(row[index]) != 1]:
            raise InputError(
                f"{table.path}, line {line_number}, {table.header[invalid[0]]}: {row[invalid[0]]!r} is "
                "neither 0 nor 1; fix it, or name the column with the classes `label`"
            )
        labels = [
            table.header[index]
            for index in nonzero
            if normalize_column_name(table.header[index]) not in NON_CLASS_INDICATORS
        ]
    if len(labels) > 1:
        raise InputError(
            f"{table.path}, line {line_number}: one image has the labels {format_truncated_list(labels)}; "
            "multi-label data is not supported, so keep one label or remove the row"
        )
    return labels[0] if labels else ""


def _parse_json_labels(cell: str) -> list[str]:
    """Parse a multi-label export: ["cat"], or Label Studio's {"choices": ["cat"]}."""
    try:
        value = json.loads(cell)
    except ValueError, RecursionError:
        return [cell]
    value = value.get("choices") if isinstance(value, dict) else value
    return [normalize_unicode(str(label)) for label in value] if isinstance(value, list) else [cell]


def _sort_in_traversal_order(paths_by_label: PathsByLabel) -> PathsByLabel:
    """Sort as a directory scan does, so that the order of the rows does not affect any result."""
    return {
        label: sorted(paths_by_label[label], key=lambda path: path.replace(os.sep, "\0"))
        for label in sorted(paths_by_label)
    }
