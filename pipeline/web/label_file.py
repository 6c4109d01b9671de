"""Editing a label table in place, beside other processes, without changing its other rows and columns.

A label table has no row for a skipped image or a class without images, so a hidden sidecar file has those.
"""

import csv
import functools
import io
import json
import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from ..core.errors import InputError
from ..core.formatting import escape_csv_formula, format_truncated_list
from ..core.io import lock_directory, sync_directory, write_durably
from ..data.layouts.columns import FILE_COLUMNS, KNOWN_COLUMNS, LABEL_COLUMNS, infer_column_roles
from ..data.layouts.csv_parser import (
    DELIMITERS,
    TOTAL_PATTERN,
    Table,
    normalize_column_name,
    normalize_spaces,
    parse_number,
    read_table,
)
from ..data.layouts.filesystem import get_extension, match_split_name, normalize_unicode
from ..data.layouts.groups import find_groups
from ..data.layouts.label_tables import parse_label, resolve_table_path
from ..data.layouts.path_resolver import PathResolver
from ..data.layouts.scan_result import LayoutScanResult

logger = logging.getLogger(__name__)

HEADERS = {".csv": b"path,label\n", ".tsv": b"path\tlabel\n"}

type Mark = Literal["skipped", "reviewed"]


class Decision(NamedTuple):
    """What the user decided about one image."""

    label: str | None = None  # None without a row, and "" in a row whose label cell is empty
    mark: Mark | None = None


class Row(NamedTuple):
    """A row of the table."""

    lines: slice  # a quoted cell may span several
    cells: list[str]  # as in the file
    label: str
    group_values: dict[str, str]  # by column name
    is_test: bool


class Sidecar(BaseModel):
    """The contents of the hidden file beside the table."""

    classes: list[str] = []  # in the order of the page
    initial_classes: list[str] = []  # of earlier commands, which a restart must not add again
    marks: dict[str, Mark] = {}
    saved_classifier_hash: str = ""


class LabelFile:
    """A label table and its sidecar. An image's name is its path relative to the table's directory.

    Use the attributes and `write` inside `with lock()`.

    Args:
        path: A .csv or .tsv file, which is created if it does not exist.
        image_paths: The images to label.
        groups: "auto", "none" or the name of the group column.

    Attributes:
        names: Those of `image_paths`, without repetitions.
        rows: By image name. They include images outside `image_paths`, and missing ones.

    Raises:
        InputError: If the file is not a writable label table with one label column.
    """

    def __init__(self, path: Path, image_paths: Iterable[str], groups: str = "auto") -> None:
        if get_extension(path.name) not in HEADERS or path.is_dir():
            raise InputError(f"--output must be a .csv or .tsv file, not {path}")
        self.path, self.groups = resolve_table_path(path), groups
        self.directory = self.path.parent
        self.directory.mkdir(parents=True, exist_ok=True)
        if not all(os.access(each, os.W_OK) for each in (self.directory, self.path) if each.exists()):
            raise InputError(f"{path} or its directory is read-only; choose another --output")
        self._sidecar_path = self.path.with_name(f".{self.path.name}.session.json")
        self._resolver = PathResolver(str(self.directory))
        self._resolve_directory = functools.cache(os.path.realpath)
        self._resolve_cell = functools.cache(self._find_name)
        self._names_by_real_path = self._assign_names(image_paths)
        self.names = list(self._names_by_real_path.values())
        self.rows: dict[str, list[Row]] = {}
        self.sidecar, self._content, self._thread_lock = Sidecar(), b"", threading.Lock()
        with self.lock():
            if groups not in ("auto", "none") and not self._columns.groups:
                raise InputError(f"--groups must be auto, none or a column of {path}, not {groups!r}")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other threads and processes, and read what they or a spreadsheet have changed."""
        with self._thread_lock, lock_directory(self.directory):
            if not self.path.exists():  # deleting the table starts over
                self._sidecar_path.unlink(missing_ok=True)
            if not self.path.exists() or not self.path.stat().st_size:
                write_durably(self.path, HEADERS[get_extension(self.path.name)])
            self._read_table()
            try:
                has_sidecar = self._sidecar_path.exists()
                self.sidecar = Sidecar.model_validate_json(
                    self._sidecar_path.read_bytes() if has_sidecar else "{}"
                )
            except ValidationError:
                raise InputError(
                    f"{self._sidecar_path} is damaged; delete it, which loses no label"
                ) from None
            yield

    def get_decision(self, name: str) -> Decision:
        """Return an image's current label and mark."""
        return Decision(self.rows[name][0].label if name in self.rows else None, self.sidecar.marks.get(name))

    def get_labels(self) -> dict[str, str]:
        """Return the label of each labeled image, in the order of the rows."""
        return {name: row.label for name, (row, *_) in self.rows.items() if row.label}

    def list_classes(self) -> list[str]:
        """List all classes, including those without images."""
        return list(dict.fromkeys(self.sidecar.classes + sorted(set(self.get_labels().values()))))

    def has_other_cells(self, name: str) -> bool:
        """Return whether removing an image's rows would lose more than its label."""
        own_columns = (self._columns.file, *self._columns.labels, self._columns.split)
        rows = self.rows.get(name, [])
        return any(cell for row in rows for index, cell in enumerate(row.cells) if index not in own_columns)

    def find_declared_groups(self, rows: Mapping[str, Row]) -> tuple[list[str], list[str]]:
        """Return the group of each of `rows` or "", and the groups' sources, as `fewshot fit` finds them."""
        scan, paths = LayoutScanResult({"": {}}), [os.path.join(self.directory, name) for name in rows]
        for path, row in zip(paths, rows.values(), strict=True):
            scan.splits[""].setdefault(row.label, []).append(path)
            for column, value in row.group_values.items():
                scan.add_group_value(column, path, value)
        groups, sources, _ = find_groups(scan, str(self.directory), self.groups, {})
        return [groups.get(path, "") for path in paths], sources

    def write(self, decisions: Mapping[str, Decision]) -> None:
        """Write `decisions` and the sidecar atomically and durably."""
        lines, new_lines = list(self._lines), []
        for name, (label, mark) in decisions.items():
            self.sidecar.marks.pop(name, None)
            self.sidecar.marks |= {name: mark} if mark else {}
            if name not in self.rows and label is not None:
                cells = {self._columns.file: _escape_path(name), self._columns.split: "train"}
                new_lines.append(self._format_row([cells.get(i, "") for i in range(self._width)], label))
            for row in self.rows.get(name, []):
                if row.label != label:
                    is_removed = label is None and not self.has_other_cells(name)
                    text = "" if is_removed else self._format_row(row.cells, label or "")
                    lines[row.lines] = [text] + [""] * (row.lines.stop - row.lines.start - 1)
        text = "".join(lines)
        separator = self._newline if new_lines and not text.endswith(("\r", "\n")) else ""
        if (content := (text + separator + "".join(new_lines)).encode()) != self._content:
            mode = self.path.stat().st_mode
            write_durably(self.path, content)
            self.path.chmod(mode)
        write_durably(self._sidecar_path, self.sidecar.model_dump_json().encode())
        sync_directory(self.directory)
        self._read_table()

    def _format_row(self, cells: list[str], label: str) -> str:
        cells = cells + [""] * (self._width - len(cells))
        cells[self._columns.labels[0]] = _escape_label(label)
        # The writer quotes the characters of its line terminator, so that must include both.
        csv.writer(buffer := io.StringIO(), delimiter=self._delimiter, lineterminator="\r\n").writerow(cells)
        return buffer.getvalue().removesuffix("\r\n") + self._newline

    def _read_table(self) -> None:
        if (content := self.path.read_bytes()) == self._content:
            return
        # `read_table` reports another encoding. A byte order mark stays in the first line.
        lines = list(io.StringIO(content.decode(errors="replace"), newline=""))
        table = _parse_empty_table(self.path, lines) or read_table(self.path, KNOWN_COLUMNS)
        columns = infer_column_roles(
            table, lambda cell: bool(cell and self._resolver.resolve(cell, str(self.directory))), self.groups
        )
        if len(columns.labels) > 1:
            raise InputError(f"{self.path} has a column for each class; only one label column can be edited")
        records = _split_records(self.path, lines, table.delimiter)
        rows: dict[str, list[Row]] = {}
        for line_number, cells in table.rows:
            file_cell = cells[columns.file]
            is_negative = any(parse_number(cells[index]) == 0 for index in columns.presence)
            if file_cell and not is_negative and not TOTAL_PATTERN.fullmatch(file_cell):
                label = normalize_spaces(parse_label(table, columns.labels, line_number, cells))
                group_values = {table.header[index]: cells[index] for index in columns.groups}
                is_test = columns.split is not None and match_split_name(cells[columns.split]) == "test"
                row = Row(*records[line_number], label, group_values, is_test)
                rows.setdefault(self._resolve_cell(file_cell), []).append(row)
        self.rows, self._content, self._lines, self._columns = rows, content, lines, columns
        self._delimiter, self._width = table.delimiter, len(table.header)
        self._newline = lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"

    def _assign_names(self, paths: Iterable[str]) -> dict[str, str]:
        @functools.cache
        def get_relative_directory(directory: str) -> str:
            """Keep symbolic links, unless the resolved path is closer to the table."""
            candidates = [self._resolve_directory(directory)]
            if self._resolve_directory(absolute := os.path.abspath(directory)) == candidates[0]:
                candidates.insert(0, absolute)
            return min(map(self._get_relative_path, candidates), key=lambda path: path.split("/").count(".."))

        names: dict[str, str] = {}
        invalid_paths = []
        for path in paths:
            directory, file_name = os.path.split(path)
            name = f"{get_relative_directory(directory)}/{file_name}".removeprefix("./")
            # What the reader of tables makes of the name.
            cell = normalize_unicode(name).replace("\r", "\n").rstrip()
            is_unchanged = cell == name and "\\" not in name
            matches = [path] if is_unchanged else self._resolver.resolve(cell, str(self.directory))
            if list(map(self._get_real_path, matches)) == [self._get_real_path(path)] and _is_utf8(name):
                names.setdefault(self._get_real_path(path), name)
            else:
                invalid_paths.append(path)
        if invalid_paths:
            logger.warning(
                "Excluded these images, whose names a label table cannot hold; rename them: "
                f"{format_truncated_list(invalid_paths)}"
            )
        return names

    def _find_name(self, cell: str) -> str:
        if len(matches := self._resolver.resolve(cell, str(self.directory))) != 1:
            return cell
        real_path = self._get_real_path(matches[0])
        return self._names_by_real_path.get(real_path) or self._get_relative_path(real_path)

    def _get_real_path(self, path: str) -> str:
        """The file itself is not resolved: it may be a link into DVC's cache."""
        directory, file_name = os.path.split(path)
        return os.path.join(self._resolve_directory(directory), file_name)

    def _get_relative_path(self, path: str) -> str:
        is_same_drive = Path(path).drive == self.directory.drive
        return (os.path.relpath(path, self.directory) if is_same_drive else path).replace(os.sep, "/")


def _parse_empty_table(path: Path, lines: list[str]) -> Table | None:
    """Return the table if its last line is its header, which `read_table` refuses."""
    last_line = next((line for line in reversed(lines) if line.strip(f"{DELIMITERS} \r\n")), "")
    delimiter = max(DELIMITERS, key=last_line.count)
    header = [cell.strip('" \r\n\ufeff') for cell in last_line.split(delimiter)]
    names = set(map(normalize_column_name, header))
    is_header = names & set(FILE_COLUMNS) and names & LABEL_COLUMNS and "\ufffd" not in "".join(lines)
    return Table(path, header, [], delimiter) if is_header else None


def _split_records(path: Path, lines: list[str], delimiter: str) -> dict[int, tuple[slice, list[str]]]:
    """Return each record's lines and unstripped cells, by the number of its last line."""
    # Without `strict`, an unclosed quote would swallow every appended row.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    records, start = {}, 0
    try:
        for cells in reader:
            records[reader.line_num], start = (slice(start, reader.line_num), cells), reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {start + 1}: {error}; fix its quotes") from None
    return records


def _is_utf8(name: str) -> bool:
    return name.encode(errors="replace").decode() == name


def _escape_path(name: str) -> str:
    """A leading ./ keeps a spreadsheet from evaluating the name, and the reader from stripping it."""
    return name if name == escape_csv_formula(name).lstrip() else f"./{name}"


def _escape_label(label: str) -> str:
    """Write what a spreadsheet would evaluate, or the reader would parse, as a JSON list of one label."""
    is_formula = escape_csv_formula(label) != label and not re.fullmatch(r"[-+][\d.]+", label)
    return json.dumps([label], ensure_ascii=False) if is_formula or label.startswith(("[", "{")) else label
