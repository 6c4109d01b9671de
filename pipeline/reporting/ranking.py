"""Ranking run groups by validation accuracy, for model selection. No test metric enters a ranking."""

import math
from dataclasses import dataclass

from ..core.statistics import compute_ci_half_width
from .comparison import (
    build_group_cells,
    find_best_rows,
    format_validation_column,
    list_seed_notes,
    round_csv_number,
)
from .estimates import Estimate
from .run_groups import MIN_SEED_COUNT, MISSING_VALUE, RunGroup, Scores
from .tables import NOT_SIGNIFICANT_MARK, Table, format_difference, format_estimate

VALIDATION_SETTING = "validation"  # the only key of a ranked run's scores, which have one value per seed


@dataclass
class Ranking:
    """Run groups that were validated on the same data, best first. Ties keep their order."""

    title: str  # such as "Validation classes"
    run_groups: list[RunGroup]
    baseline: RunGroup | None = None  # by default, the best group
    notes: tuple[str, ...] = ()
    split_name: str = ""  # the class split, for zero-shot runs

    def __post_init__(self) -> None:
        self.run_groups = sorted(self.run_groups, key=lambda group: -_estimate_accuracy(group).value)

    def format_conclusion(self) -> str:
        """Name the best group, and say whether its lead over the second is significant."""
        best, *others = self.run_groups
        accuracy = _estimate_accuracy(best).value
        if not others:
            return f"The only configuration is {best.name}, with a validation accuracy of {accuracy:.2%}."
        lead = _estimate_difference(others[0], best)
        if math.isnan(lead.half_width):
            verdict = f"a significance test requires {MIN_SEED_COUNT} seeds of each, with different results"
        else:
            verdict = f"that is {'not ' * lead.includes_zero}significant over seeds"
        return (
            f"The best configuration is {best.name}, with a validation accuracy of {accuracy:.2%}, "
            f"{100 * lead.value:.2f} points above {others[0].name}; {verdict}."
        )

    def build_tables(self) -> list[Table]:
        """Build one table, whose last note is the conclusion."""
        baseline, keys = self._get_baseline(), self.run_groups[0].distinguishing_params
        rows = [["rank", *keys, "validation accuracy", "difference", "seeds", "experiments"]]
        for rank, group in enumerate(self.run_groups, 1):
            rows.append(
                [
                    str(rank),
                    *group.distinguishing_params.values(),
                    _format_accuracy_cell(_estimate_accuracy(group)),
                    MISSING_VALUE if group is baseline else _format_difference_cell(baseline, group),
                    str(len(group.runs_by_seed)),
                    " ".join(group.experiment_names),
                ]
            )
        scores = [_get_scores(group) for group in self.run_groups]
        notes = [*self.notes, *list_seed_notes(self.run_groups, VALIDATION_SETTING), self.format_conclusion()]
        if any(_get_scores(group).has_enough_seeds for group in self.run_groups):
            notes.insert(
                0, f"± gives the 95% interval over seeds; {NOT_SIGNIFICANT_MARK} marks one that includes 0."
            )
        column = 1 + len(keys)
        best_cells = {(row, column) for row in find_best_rows(scores)}
        return [
            Table(f"{self.title}, ranked by accuracy %", rows, notes, range(column, column + 2), best_cells)
        ]

    def build_csv_rows(self) -> list[dict[str, object]]:
        """Build one row for each run group. `table` identifies the rows that are ranked together."""
        baseline, column, rows = self._get_baseline(), format_validation_column(self.split_name), []
        for rank, group in enumerate(self.run_groups, 1):
            row = build_group_cells(group, group is baseline) | {"table": self.title, "rank": rank}
            estimates = {column: _estimate_accuracy(group)}
            if group is not baseline:
                estimates[f"{column}.difference"] = _estimate_difference(baseline, group)
            for name, estimate in estimates.items():
                row[name] = round_csv_number(estimate.value)
                row[f"{name}.ci95"] = round_csv_number(estimate.half_width)
            rows.append(row)
        return rows

    def _get_baseline(self) -> RunGroup:
        return self.baseline or self.run_groups[0]


def _get_scores(group: RunGroup) -> Scores:
    return group.scores[VALIDATION_SETTING]


def _compute_seed_half_width(*groups: RunGroup) -> float:
    """NaN if a group has too few seeds."""
    scores = list(map(_get_scores, groups))
    if not all(item.has_enough_seeds for item in scores):
        return math.nan
    return compute_ci_half_width(*(item.seed_means for item in scores))


def _estimate_accuracy(group: RunGroup) -> Estimate:
    return Estimate(float(_get_scores(group).values.mean()), _compute_seed_half_width(group), ["seeds"])


def _estimate_difference(baseline: RunGroup, candidate: RunGroup) -> Estimate:
    value = _estimate_accuracy(candidate).value - _estimate_accuracy(baseline).value
    return Estimate(value, _compute_seed_half_width(baseline, candidate), ["seeds"])


def _format_accuracy_cell(accuracy: Estimate) -> str:
    if math.isnan(accuracy.half_width):
        return f"{100 * accuracy.value:.2f}"
    return format_estimate(accuracy.value, accuracy.half_width)


def _format_difference_cell(baseline: RunGroup, candidate: RunGroup) -> str:
    difference = _estimate_difference(baseline, candidate)
    if math.isnan(difference.half_width):
        return f"{100 * difference.value:+z.2f}"
    mark = f" {NOT_SIGNIFICANT_MARK}" * difference.includes_zero
    return format_difference(difference.value, difference.half_width) + mark
