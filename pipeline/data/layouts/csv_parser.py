"""Parsing CSV, TSV and JSON Lines into rows of strings, with detection of the delimiter and the header."""

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ...core.errors import InputError
from ...core.formatting import format_list
from .filesystem import IMAGE_EXTENSIONS, SPREADSHEET_EXTENSIONS, get_extension, normalize_unicode

MAX_TABLE_BYTES = 500_000_000
MAX_JSON_COLUMNS = 200
SAMPLE_LINE_COUNT = 200  # enough to detect the delimiter, the header and the columns' roles
DELIMITERS = "\t;,|"  # ties go to the earlier one, which is less likely to occur inside a cell
SAVE_AS_CSV_HINT = 'save it as "CSV UTF-8"'
TOTAL_PATTERN = re.compile(r"(grand |sub-? ?)?totals?( ?[:(].*)?", re.IGNORECASE)
BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

type NumberedRows = list[tuple[int, list[str]]]  # line numbers and cells


@dataclass
class Table:
    """A parsed table. Every row has as many cells as the header."""

    path: Path
    header: list[str]
    rows: NumberedRows
    delimiter: str


def normalize_column_name(name: str) -> str:
    """Remove case and punctuation, so that `File Name`, `file_name` and `filename` are equal."""
    return re.sub(r"[\W_]", "", name.lower())


def normalize_spaces(text: str) -> str:
    """Replace no-break spaces, which are common in text pasted from a web page."""
    return text.replace("\N{NO-BREAK SPACE}", " ")


def parse_number(cell: str) -> float:
    """Parse a boolean, or a number with a decimal point or comma. Return NaN for anything else."""
    try:
        return math.nan if "_" in cell else float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return BOOLEAN_VALUES.get(cell.lower(), math.nan)


def read_table(path: Path, known_columns: Collection[str], max_lines: int | None = None) -> Table:
    """Read a table, skipping empty rows and any title above the header.

    Args:
        path: A UTF-8 file of delimited text, or a `.jsonl` file.
        known_columns: Normalized column names that identify the header row.
        max_lines: If given, only this many lines are read.

    Raises:
        InputError: The file is a spreadsheet, too large or malformed, or has no data row.
    """
    extension = get_extension(path.name)
    if extension in SPREADSHEET_EXTENSIONS:
        raise InputError(f"{path} is a spreadsheet; {SAVE_AS_CSV_HINT}, and pass that file")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path} exceeds the size limit for tables, {MAX_TABLE_BYTES:,} bytes")
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = [normalize_unicode(line) for line in islice(file, max_lines)]
        if any("\0" in line for line in lines[:SAMPLE_LINE_COUNT]):
            raise csv.Error("it contains null bytes")
        if extension == ".jsonl":
            delimiter, rows = ",", _parse_json_lines(path, lines)
        else:
            delimiter = _detect_delimiter(lines[:SAMPLE_LINE_COUNT])
            rows = _parse_delimited_lines(lines, delimiter)
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"cannot read {path} ({error}); {SAVE_AS_CSV_HINT}") from None
    rows = rows[_find_header_index(rows[:SAMPLE_LINE_COUNT], known_columns) :]
    if len(rows) < 2:
        raise InputError(f"{path} must have a header and at least one row")
    return _build_table(path, rows[0][1], rows[1:], delimiter)


def _detect_delimiter(lines: list[str]) -> str:
    """Select the delimiter that splits the most lines into the same number of cells."""

    def count_consistent_rows(delimiter: str) -> int:
        return _compute_modal_width(row for _, row in _parse_delimited_lines(lines, delimiter))[1]

    return max(DELIMITERS, key=count_consistent_rows)


def _parse_delimited_lines(lines: Iterable[str], delimiter: str) -> NumberedRows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, cells) for row in reader if any(cells := [*map(str.strip, row)])]


def _parse_json_lines(path: Path, lines: list[str]) -> NumberedRows:
    """The first row of the result is a header made of the records' keys."""
    records = {}
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records[line_number] = {**json.loads(line)}
        except ValueError, TypeError, RecursionError:
            raise InputError(f"{path} must have one JSON object per line; fix line {line_number}") from None
    header = list(dict.fromkeys(key for record in records.values() for key in record))[:MAX_JSON_COLUMNS]
    rows = [
        (line_number, [_format_json_value(record.get(key)) for key in header])
        for line_number, record in records.items()
    ]
    return [(0, header), *rows]


def _format_json_value(value: object) -> str:
    if isinstance(value, str):
        return normalize_unicode(value.strip())
    return "" if value is None else json.dumps(value)


def _compute_modal_width(rows: Iterable[list[str]]) -> tuple[int, int]:
    """Return the most frequent row length above 1 (the largest, in a tie), and its frequency."""
    frequencies = Counter(len(row) for row in rows if len(row) > 1)
    return max(frequencies.items(), key=lambda item: item[::-1], default=(1, 0))


def _find_header_index(rows: NumberedRows, known_columns: Collection[str]) -> int:
    """Select the text row with the most known column names, or else the first row of about full width."""
    compact_rows = [[cell for cell in row if cell] for _, row in rows]
    modal_width, _ = _compute_modal_width(compact_rows)
    min_full_width = max(2, modal_width - 1)
    first_full_index = next((i for i, cells in enumerate(compact_rows) if len(cells) >= min_full_width), 0)
    match_counts = {}
    for index, cells in enumerate(compact_rows):
        if index >= first_full_index and any(get_extension(cell) in IMAGE_EXTENSIONS for cell in cells):
            break  # the data rows have begun
        numeric_count = sum(math.isfinite(parse_number(cell)) for cell in cells)
        if index > first_full_index and numeric_count >= len(cells) / 2:
            continue
        match_count = sum(normalize_column_name(cell) in known_columns for cell in cells)
        if match_count and len(cells) >= min(modal_width, 2):
            match_counts[index] = match_count
    return max(match_counts, key=match_counts.__getitem__, default=first_full_index)


def _build_table(path: Path, header: list[str], rows: NumberedRows, delimiter: str) -> Table:
    """Pad or trim each row to the header's width."""
    rows = [item for item in rows if item[1] != header]  # concatenated tables repeat their header
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    ragged_rows = [(line_number, row) for line_number, row in rows if len(row) != width]
    if long_lines := [f"line {line_number}" for line_number, row in ragged_rows if any(row[width:])]:
        raise InputError(
            f"{path} has rows with more cells than its header, {','.join(header)!r:.80}. "
            f"Name every column, and quote cells that contain {delimiter!r}:{format_list(long_lines, 5)}"
        )
    for _, row in ragged_rows:
        row[:] = row[:width] + [""] * (width - len(row))
    return Table(path, header[:width], rows, delimiter)
