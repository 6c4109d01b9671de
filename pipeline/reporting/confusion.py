"""The confusion matrix of a `ClassResult`, in sparse form."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

from ..evaluation.results import ClassResult

MAX_TABLE_CLASSES = 20


@dataclass
class ConfusionMatrix:
    """Image counts by true and predicted class."""

    labels: list[Hashable]  # the scored classes, then any that were only predicted
    counts: dict[tuple[Hashable, Hashable], int]  # the nonzero entries, by (label, predicted label)
    table_labels: list[Hashable]  # all labels if they fit in a table, or else the most confused ones

    @classmethod
    def from_result(cls, result: ClassResult) -> Self:
        counts = {(item.label, item.predicted_label): item.image_count for item in result.confusions}
        confused_labels = list(dict.fromkeys(label for pair in counts for label in pair))
        labels = list(dict.fromkeys([*result.classes, *confused_labels]))
        for label, score in result.classes.items():
            if score.recall:
                counts[label, label] = round(score.recall * score.image_count)
        fits_table = len(labels) <= MAX_TABLE_CLASSES
        return cls(labels, counts, labels if fits_table else confused_labels[:MAX_TABLE_CLASSES])

    def count_table_row(self, label: Hashable) -> int:
        """Return how many images of the class `label` were predicted as one of `table_labels`."""
        return sum(self.counts.get((label, predicted_label), 0) for predicted_label in self.table_labels)

    def list_cells(self) -> list[tuple[int, int, int]]:
        """Return the row index, column index and image count of each nonzero entry."""
        indices = {label: index for index, label in enumerate(self.labels)}
        return [(indices[row], indices[column], count) for (row, column), count in self.counts.items()]
