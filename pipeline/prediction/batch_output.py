"""Output with one row for each query, and a CSV file that resumes after its process is killed.

A hidden journal beside the file holds the job's fingerprint, then a checksum of each row and of its input.
An entry is written before its row (write-ahead logging), so every complete row can be verified on resumption.
"""

import logging
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, tee
from pathlib import Path
from typing import BinaryIO, TextIO

from filelock import FileLock, Timeout

from ..core.errors import InputError
from ..core.formatting import format_count
from .batch_inputs import Query, QueryImage, has_byte_order_mark
from .output import Prediction, format_csv_cell, format_csv_row, write_json_rows

logger = logging.getLogger(__name__)

CLASH_PREFIX = "predicted_"
JOURNAL_ENTRY = struct.Struct("<II")  # CRC-32 of a row, and of its input
RESTART_HINT = "delete it to start again, or choose another --output"

type ClassifyFunction = Callable[[Iterable[QueryImage]], Iterable[Prediction]]  # one for each, in order


class RowFormat:
    """The columns of a table of queries, if any, followed by those of the prediction.

    The table's names and cells are copied exactly, so that the output joins to it on any column.
    """

    def __init__(self, table_header: Sequence[str], top_k: int) -> None:
        self.top_k = top_k
        taken_names = {name.strip().casefold() for name in table_header}
        self.has_path = "path" not in taken_names
        names = ["path"] * self.has_path + ["label", "probability", "similarity"]
        names += [f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "probability")]
        self.columns = list(table_header)
        for name in [*names, "error"]:
            column = name
            while column in taken_names:
                column = CLASH_PREFIX + column
            if column != name:
                logger.info(f"The table has a column {name!r}, so the prediction's is named {column!r}.")
            self.columns.append(column)

    def list_values(self, query: Query, prediction: Prediction) -> list[str | float]:
        """Return the values of the columns after the table's."""
        values: list[str | float] = [query.path] if self.has_path else []
        values += [str(prediction.label), prediction.probability, prediction.similarity]
        for rank in range(1, self.top_k):
            label, probability = prediction.top[rank] if rank < len(prediction.top) else ("", math.nan)
            values += [str(label), probability]
        return [*values, prediction.error]

    def format_row(self, query: Query, prediction: Prediction) -> str:
        """Return one CSV record."""
        return format_csv_row([*query.cells, *map(format_csv_cell, self.list_values(query, prediction))])


def write_rows(
    queries: Iterable[Query], classify: ClassifyFunction, row_format: RowFormat, file: TextIO, is_json: bool
) -> None:
    """Classify `queries`, and write the rows to a stream as CSV or JSON."""
    results = _classify_queries(queries, classify)
    if is_json:
        rows = ([*query.cells, *row_format.list_values(query, prediction)] for query, prediction in results)
        write_json_rows(row_format.columns, rows, file)
    else:
        file.write(format_csv_row(row_format.columns))
        file.writelines(row_format.format_row(*result) for result in results)


class ResumableOutput:
    """A CSV file to which each run of one job appends the missing rows.

    Args:
        path: A new or empty file, or the output of an earlier run.
        query_paths: The arguments of the job.

    Raises:
        InputError: If `path` is any other file, or does not end in .csv.
    """

    def __init__(self, path: Path, query_paths: Sequence[Path]) -> None:
        self.path, self.resolved_path = path, path.resolve()
        self.journal_path = self.resolved_path.with_name(f".{self.resolved_path.name}.journal")
        self.header_prefix = "\N{BYTE ORDER MARK}" * any(map(has_byte_order_mark, query_paths[:1]))
        if path.suffix.lower() != ".csv" or (path.exists() and not path.is_file()):
            raise InputError(f"--output must be a file that ends in .csv, not {path}")
        if path.exists() and any(map(path.samefile, query_paths)):
            raise InputError(f"--output {path} is the table of queries; choose another file")
        if path.exists() and path.stat().st_size and not self.journal_path.exists():
            raise InputError(
                f"--output {path} exists, and has no {self.journal_path.name} from an earlier run; choose "
                "another file"
            )

    def write_missing_rows(
        self, queries: Iterator[Query], classify: ClassifyFunction, row_format: RowFormat, fingerprint: str
    ) -> None:
        """Verify the existing rows against the first queries, then classify the others and append them.

        Args:
            fingerprint: A hash of the classifier and of the options that affect the rows.

        Raises:
            InputError: If there is no query, another run is writing the file, or its rows are of another job.
                The file is then unchanged.
        """
        if not (first_query := next(queries, None)):
            raise InputError("QUERY contains no images")
        queries = chain([first_query], queries)
        with self._open_locked() as (file, journal):
            header = _encode_text(self.header_prefix + format_csv_row(row_format.columns))
            self._start_job(file, journal, header, fingerprint.encode())
            row_count, error_count = self._skip_finished_rows(file, journal, queries)
            if row_count:
                logger.info(f"Resuming {self.path} after {format_count(row_count, 'row')}.")
            for query, prediction in _classify_queries(queries, classify):
                row = _encode_text(row_format.format_row(query, prediction))
                _append_bytes(journal, JOURNAL_ENTRY.pack(zlib.crc32(row), _compute_input_checksum(query)))
                _append_bytes(file, row)
                row_count += 1
                error_count += bool(prediction.error)
        logger.info(f"{self.path} is complete, with {format_count(row_count, 'row')}.")
        if error_count:
            logger.warning(
                f"{format_count(error_count, 'image')} could not be read; see the column "
                f"{row_format.columns[-1]!r}."
            )

    @contextmanager
    def _open_locked(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        self.resolved_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.journal_path.with_suffix(".lock")).acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"another run is writing to {self.path}; wait for it, or choose another --output"
            ) from None
        with lock, self.journal_path.open("a+b") as journal, self.resolved_path.open("a+b") as file:
            journal.seek(0)
            file.seek(0)
            yield file, journal

    def _start_job(self, file: BinaryIO, journal: BinaryIO, header: bytes, fingerprint: bytes) -> None:
        """Verify or write the header and the fingerprint, and leave both files positioned after them."""
        stored_header = file.read(len(header))
        if stored_header and journal.read(len(fingerprint)) != fingerprint:
            raise InputError(f"{self.path} was written with another classifier or options; {RESTART_HINT}")
        if not header.startswith(stored_header):
            raise InputError(f"{self.path} has other columns than this job writes; {RESTART_HINT}")
        if stored_header != header:
            for target, content in ((journal, fingerprint), (file, header)):
                _truncate_file(target, 0)
                _append_bytes(target, content)

    def _skip_finished_rows(
        self, file: BinaryIO, journal: BinaryIO, queries: Iterator[Query]
    ) -> tuple[int, int]:
        """Consume the query of each complete row, and remove a partial one. Count the rows and the errors."""
        row_count, error_count, byte_count = 0, 0, file.tell()
        for row in _iter_complete_rows(file):
            row_count += 1
            entry = journal.read(JOURNAL_ENTRY.size)
            if len(entry) < JOURNAL_ENTRY.size or JOURNAL_ENTRY.unpack(entry)[0] != zlib.crc32(row):
                raise InputError(f"{self.path} was edited at row {row_count:,}; {RESTART_HINT}")
            query = next(queries, None)
            if not query or JOURNAL_ENTRY.unpack(entry)[1] != _compute_input_checksum(query):
                cause = f"is new, moved or modified ({query.path})" if query else "is missing"
                raise InputError(
                    f"the queries have changed since {self.path} was written: input {row_count:,} {cause}; "
                    "delete that output to start again, or choose another --output"
                )
            byte_count += len(row)
            error_count += not row.endswith((b",\n", b',""\n'))  # `error` is the last column
        _truncate_file(file, byte_count)
        _truncate_file(journal, journal.tell())
        return row_count, error_count


def _classify_queries(
    queries: Iterable[Query], classify: ClassifyFunction
) -> Iterator[tuple[Query, Prediction]]:
    queries, lookahead = tee(queries)
    return zip(queries, classify(query.image for query in lookahead), strict=True)


def _iter_complete_rows(file: BinaryIO) -> Iterator[bytes]:
    """A record ends at a newline after an even number of quotes. A quoted cell may span lines."""
    lines, quote_count = [], 0
    for line in file:
        lines.append(line)
        quote_count += line.count(b'"')
        if line.endswith(b"\n") and quote_count % 2 == 0:
            yield b"".join(lines)
            lines.clear()


def _compute_input_checksum(query: Query) -> int:
    """Identify a file by its size and modification time, since reading it would make resumption slow."""
    try:
        status = os.stat(query.path)
        version = f"{status.st_size} {status.st_mtime_ns}"
    except OSError, ValueError:
        version = ""
    return zlib.crc32(_encode_text("\0".join([query.path, version, *query.cells])))


def _encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")  # a file name may not be valid UTF-8


def _append_bytes(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()


def _truncate_file(file: BinaryIO, size: int) -> None:
    if file.seek(0, os.SEEK_END) != size:  # a finished output keeps its modification time
        file.truncate(file.seek(size))
