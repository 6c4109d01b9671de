"""The inputs of `fewshot predict`, as a stream: image files, directories, or the rows of a table."""

import csv
import os
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..core.errors import InputError
from ..core.formatting import escape_csv_formula
from ..data.images.batching import InvalidImage
from ..data.layouts.columns import KNOWN_COLUMNS, find_file_column
from ..data.layouts.csv_parser import SAMPLE_LINE_COUNT, SAVE_AS_CSV_HINT, Table, read_table
from ..data.layouts.filesystem import get_extension
from ..data.layouts.scan_result import expand_image_paths

DELIMITED_EXTENSIONS = (".csv", ".tsv")

type QueryImage = str | InvalidImage


class Query(NamedTuple):
    """One input. `cells` is its row, if it is from a table."""

    path: str
    image: QueryImage
    cells: Sequence[str] = ()


def open_queries(paths: Sequence[Path]) -> tuple[list[str], Iterator[Query]]:
    """Return the table's header, which is empty without a table, and the queries in order.

    Raises:
        InputError: If a table is not the only path, or does not refer to images.
    """
    tables = [path for path in paths if get_extension(path.name) in DELIMITED_EXTENSIONS and path.is_file()]
    if not tables:
        return [], (Query(file, file) for file in expand_image_paths(paths))
    if len(paths) > 1:
        raise InputError(f"the table {tables[0]} must be the only QUERY; run the others separately")
    table = _QueryTable(tables[0])
    return table.header, table.iter_queries()


def has_byte_order_mark(path: Path) -> bool:
    """Return whether `path` is a file that starts with the mark by which Excel recognizes UTF-8."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(BOM_UTF8)) == BOM_UTF8


class _QueryTable:
    """A delimited file with a header. Unlike `read_table`, this streams it and normalizes no cell."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.delimiter = read_table(path, KNOWN_COLUMNS, SAMPLE_LINE_COUNT).delimiter
        self.header, *sample = islice(self._iter_rows(), SAMPLE_LINE_COUNT)
        # Label tables are relative to their own directory, and the output of `predict` to the working one.
        directory = os.path.dirname(path)
        directories = [directory, os.path.join(directory, "images"), ""]

        def is_image_reference(cell: str) -> bool:
            return any(os.path.isfile(_resolve_cell(cell, base)) for base in directories)

        table = Table(path, self.header, list(enumerate(sample)), self.delimiter)
        self.file_index = find_file_column(table, is_image_reference, "auto")
        if is_image_reference(column := self.header[self.file_index]):
            raise InputError(f"{path} has no header; add a first line that names the image column `filename`")
        cells = [row[self.file_index] for row in sample]
        if not any(map(is_image_reference, cells)):
            raise InputError(
                f"{path}: the first paths in column {column!r}, such as {cells[0]!r}, do not exist; make "
                "them absolute, or relative to the table's directory"
            )
        self.base_directory = max(
            directories, key=lambda base: sum(os.path.isfile(_resolve_cell(cell, base)) for cell in cells)
        )

    def iter_queries(self) -> Iterator[Query]:
        for cells in islice(self._iter_rows(), 1, None):
            path = _resolve_cell(cells[self.file_index], self.base_directory)
            if path and not os.path.isdir(path):
                yield Query(path, path, cells)
            else:
                yield Query(path, InvalidImage("a directory, not an image" if path else "no path"), cells)

    def _iter_rows(self) -> Iterator[list[str]]:
        """Yield the header, then each row at the header's width."""
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            reader, width = csv.reader(file, delimiter=self.delimiter, strict=True), 0
            try:
                for cells in filter(any, reader):
                    width = width or len(cells)
                    if any(cells[width:]):
                        raise csv.Error("more cells than the header has")
                    yield cells[:width] + [""] * (width - len(cells))
            except csv.Error as error:
                raise InputError(f"{self.path}, line {reader.line_num}: {error}; fix that row") from None
            except UnicodeDecodeError:
                raise InputError(f"{self.path} is not in UTF-8; {SAVE_AS_CSV_HINT}") from None


def _resolve_cell(cell: str, base_directory: str) -> str:
    if escape_csv_formula(cell[1:]) == cell:  # an earlier output escaped it
        cell = cell[1:]
    cell = cell.strip()
    path = cell and os.path.join(base_directory, os.path.expanduser(cell))
    return path.replace("\\", "/") if "\\" in cell and not os.path.lexists(path) else path  # saved on Windows
