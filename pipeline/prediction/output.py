"""The `Prediction` type, and streaming writers for CSV and JSON."""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np

from ..core.formatting import escape_csv_formula
from ..data.images.batching import report_failures

COLUMNS = ("path", "label", "probability")
REJECTED_LABEL = ""


@dataclass(init=False, eq=False)
class Prediction:
    """The result for one image. Two predictions are equal if all attributes are, with NaN equal to NaN.

    Attributes:
        path: The image's file, or for an image in memory its position, as in "image 0".
        label: The most probable class, or "" if open-set rejection or the target precision rejected it.
        probability: The probability of that class, among the classifier's classes.
        similarity: The similarity to that class's nearest example, from -1 to 1. NaN if it has none.
        top: The `top_k` pairs (label, probability), most probable first. A rejected image has one.
        similarities: The similarity for each entry of `top`.
        anomaly_map: For the model `anomaly`, each patch's cosine distance to the nearest normal patch, as
            [rows, columns] over the preprocessed image; otherwise None.
        error: With `errors="return"`, why the image is unreadable; otherwise "". An unreadable image has
            the label "", a NaN probability and an empty `top`.

    Example:
        >>> Prediction("a.jpg", [("kiwi", 0.9), ("lime", 0.1)]).label
        'kiwi'
    """

    # Only scalars are fields, so that `pandas.DataFrame(predictions)` has these four columns.
    path: str
    label: Any
    probability: float
    similarity: float
    error = ""

    def __init__(
        self,
        path: str,
        top: list[tuple[Any, float]],
        similarities: Sequence[float] = (),
        known: bool = True,
        anomaly_map: np.ndarray | None = None,
    ) -> None:
        self.path, self.anomaly_map = path, anomaly_map
        self.top = top if known else [(REJECTED_LABEL, top[0][1])]
        self.similarities = list(similarities or [math.nan] * len(top))[: len(self.top)]
        self.label, self.probability = self.top[0]
        self.similarity = self.similarities[0]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Prediction):
            return NotImplemented
        return self._get_comparison_key() == other._get_comparison_key()

    def _get_comparison_key(self) -> tuple[Any, ...]:
        top = [(self.label, self.probability), *self.top]
        return (
            self.path,
            self.error,
            [(label, _replace_nan(probability)) for label, probability in top],
            [_replace_nan(similarity) for similarity in (self.similarity, *self.similarities)],
        )


@dataclass(init=False, eq=False)
class FailedPrediction(Prediction):
    """The result for an unreadable image. Here `error` is a field, and so a column of a DataFrame."""

    error: str

    def __init__(self, path: str, error: str) -> None:
        super().__init__(path, [(REJECTED_LABEL, math.nan)])
        self.top, self.similarities, self.error = [], [], error


def raise_after_successes(predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    """Yield the predictions of the readable images, then raise one InputError for any others."""
    failures = []
    for prediction in predictions:
        if prediction.error:
            failures.append(f"{prediction.path}: {prediction.error}")
        else:
            yield prediction
    report_failures(failures)


def write_csv(predictions: Iterable[Prediction], file: TextIO, with_similarity: bool = False) -> int:
    """Write a header and one row for each entry of each prediction's `top`, and return the row count."""
    columns = _list_columns(with_similarity)
    file.write(format_csv_row(columns))
    row_count = 0
    for row in _iter_rows(predictions):
        file.write(format_csv_row(list(map(format_csv_cell, row[: len(columns)]))))
        row_count += 1
    return row_count


def write_json(predictions: Iterable[Prediction], file: TextIO, with_similarity: bool = False) -> int:
    """Write the rows of `write_csv` as a JSON array of objects, and return the row count."""
    return write_json_rows(_list_columns(with_similarity), _iter_rows(predictions), file)


def write_json_rows(columns: Sequence[str], rows: Iterable[Sequence[str | float]], file: TextIO) -> int:
    """Write a JSON array with an object of `columns` for each row, and return the row count. NaN is null."""
    row_count = 0
    file.write("[")
    try:
        for row in rows:
            values = (value if isinstance(value, str) else _replace_nan(value) for value in row)
            file.write((",\n" if row_count else "\n") + json.dumps(dict(zip(columns, values, strict=False))))
            row_count += 1
    finally:  # keep the JSON valid if `rows` raises for unreadable images
        file.write("\n]\n")
    return row_count


def format_csv_cell(value: str | float) -> str:
    """Escape text so that a spreadsheet does not evaluate it, or round a number. NaN is an empty cell."""
    if isinstance(value, str):
        return escape_csv_formula(value)
    return "" if math.isnan(value) else f"{value:.6f}"


def format_csv_row(cells: Sequence[str]) -> str:
    """Return one CSV record, with its line terminator."""
    # Readers end a row at a carriage return, but the writer only quotes its own line terminator.
    buffer, has_return = io.StringIO(), "\r" in "".join(cells)
    writer = csv.writer(
        buffer, lineterminator="\n", quoting=csv.QUOTE_ALL if has_return else csv.QUOTE_MINIMAL
    )
    writer.writerow(cells)
    return buffer.getvalue()


def _list_columns(with_similarity: bool) -> tuple[str, ...]:
    return (*COLUMNS, "similarity") if with_similarity else COLUMNS


def _iter_rows(predictions: Iterable[Prediction]) -> Iterator[tuple[str, str, float, float]]:
    for prediction in predictions:
        for (label, probability), similarity in zip(prediction.top, prediction.similarities, strict=True):
            yield prediction.path, str(label), probability, similarity


def _replace_nan(value: float) -> float | None:
    return None if math.isnan(value) else value
