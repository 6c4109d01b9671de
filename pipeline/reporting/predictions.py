"""The CSV file of `fewshot evaluate --predictions`."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..core.formatting import escape_csv_formula
from ..data.labeled_images import LabeledImage
from ..evaluation.results import ClassResult

COLUMNS = ("path", "label", "predicted_label", "probability", "group", "fold")


def format_predictions(results: Sequence[tuple[str, ClassResult]], images: Sequence[LabeledImage]) -> str:
    """Format one row for each model and held-out image. `images` is indexed by `ClassResult.sample_rows`."""
    buffer, has_model_column = io.StringIO(), len(results) > 1
    writer = csv.writer(buffer, lineterminator="\n")
    has_similarity = any(result.detection for _, result in results)
    writer.writerow([*COLUMNS, *["similarity"] * has_similarity, *["model"] * has_model_column])
    for model_name, result in results:
        for *row, similarity in _iter_rows(result, images):
            row += [similarity] * has_similarity + [model_name] * has_model_column
            writer.writerow(
                cell if isinstance(cell, float) else escape_csv_formula(str(cell)) for cell in row
            )
    return buffer.getvalue()


def has_predictions_header(path: Path) -> bool:
    """Return whether the file starts as the output of `format_predictions` does."""
    header = ",".join(COLUMNS).encode()
    with path.open("rb") as file:
        return file.read(len(header)) == header


def _iter_rows(result: ClassResult, images: Sequence[LabeledImage]) -> Iterator[list[object]]:
    samples = [
        (images[row], group) for row, group in zip(result.sample_rows, result.sample_groups, strict=True)
    ]
    # Near-duplicates can merge declared groups, so a group is named after its first image.
    group_names = {group: image.group or image.path for image, group in reversed(samples)}
    for (image, group), prediction in zip(samples, result.sample_predictions, strict=True):
        label, probability, fold, similarity = prediction
        fold_name = fold + 1 if result.fold_count else "test"
        yield [
            image.path,
            image.label,
            label,
            f"{probability:.6f}",
            group_names[group],
            fold_name,
            "" if similarity is None else round(similarity, 6),
        ]
