"""The tables of `fewshot compare`: each run group's accuracy, and its difference from a baseline."""

import csv
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..core.formatting import escape_csv_formula, format_count
from ..data.episodes import Setting
from .estimates import STORED_DECIMALS, Estimate, estimate_accuracy, estimate_difference
from .run_groups import MIN_SEED_COUNT, MISSING_VALUE, RunGroup, Scores
from .tables import (
    NOT_SIGNIFICANT_MARK,
    UNPAIRED_MARK,
    Table,
    format_difference,
    format_estimate,
    format_setting,
)

ASYMMETRIC_INTERVAL_NOTE = "An interval over images is asymmetric; ± gives its longer side."
SECOND_INTERVAL_NOTE = (
    "The first interval is over episodes, as few-shot papers report it. "
    "The one in parentheses accounts for the variance between seeds or test classes."
)


class Section(Protocol):
    """The part of `fewshot compare`'s output for one protocol: a `Comparison` or a `Ranking`."""

    title: str
    run_groups: list[RunGroup]

    def build_tables(self) -> list[Table]:
        """Build the tables for Markdown, LaTeX and HTML."""

    def build_csv_rows(self) -> list[dict[str, object]]:
        """Build one row for each run group."""

    def format_conclusion(self) -> str:
        """State the conclusion in a sentence."""


@dataclass
class Comparison:
    """Run groups that were tested with the same protocol."""

    title: str  # such as "Test classes"
    run_groups: list[RunGroup]
    baseline: RunGroup

    @property
    def setting_names(self) -> list[str]:
        return list(dict.fromkeys(name for group in self.run_groups for name in group.runs[0].scores))

    def estimate_accuracies(self, group: RunGroup) -> dict[str, Estimate]:
        """Return the accuracy of `group`, by setting."""
        return {name: estimate_accuracy(scores) for name, scores in group.scores.items()}

    def estimate_differences(self, group: RunGroup) -> dict[str, Estimate]:
        """Return `group` minus the baseline, for each setting in which both have the same task."""
        return {} if group is self.baseline else _estimate_group_differences(self.baseline, group)

    def format_conclusion(self) -> str:
        """Compare the two groups with the highest mean accuracy, among those with the baseline's task."""
        groups = [
            group for group in self.run_groups if group is self.baseline or self.estimate_differences(group)
        ]
        scores = [group.scores for group in groups]
        names = [
            name
            for name, baseline in self.baseline.scores.items()
            if all(name in item and item[name].task == baseline.task for item in scores)
        ]
        if len(groups) == 1 or not names:
            name, estimate = next(iter(self.estimate_accuracies(self.baseline).items()))
            return (
                f"{self.baseline.name} scores {estimate.value:.2%} ({format_setting(name)}); "
                "no setting is shared by several configurations, so none is the best."
            )
        means = [sum(item[name].values.mean() for name in names) for item in scores]
        best, second, *_ = (groups[index] for index in sorted(range(len(groups)), key=lambda i: -means[i]))
        all_differences = _estimate_group_differences(second, best)
        differences = [all_differences[name] for name in names]
        lead = 100 * sum(difference.value for difference in differences) / len(names)
        win_count = sum(difference.value > difference.half_width for difference in differences)
        verdict = "which is not significant"
        if win_count:
            verdict = f"and is significantly better in {win_count} of {format_count(len(names), 'setting')}"
            if not all("seeds" in difference.variance_sources for difference in differences):
                verdict += ", if the variance between trainings is ignored"
        return (
            f"{best.name} has the highest mean test accuracy, "
            f"{lead:.2f} points above {second.name}, {verdict}."
        )

    def build_csv_rows(self) -> list[dict[str, object]]:
        """Build one row for each run group, with each number as a fraction in a column of its own."""
        return [_build_csv_row(self, group) for group in self.run_groups]

    def build_tables(self) -> list[Table]:
        """Build the accuracy tables, and a table of differences if there are several groups."""
        # Transductive accuracies are not comparable to inductive ones, so each variant has its own table.
        columns_by_variant: dict[tuple[str, ...], dict[str, str]] = {}
        for name in self.setting_names:
            setting = Setting.parse(name)
            columns = columns_by_variant.setdefault(setting.variant if setting else (), {})
            columns[name] = format_setting(setting.inductive.name if setting else name)
        tables = [self._build_accuracy_table(*item) for item in columns_by_variant.items()]
        return [*tables, self._build_difference_table()] if len(self.run_groups) > 1 else tables

    def _build_accuracy_table(self, variant: tuple[str, ...], columns: dict[str, str]) -> Table:
        groups = [group for group in self.run_groups if not group.scores.keys().isdisjoint(columns)]
        accuracies = [self.estimate_accuracies(group) for group in groups]
        # Validation is inductive.
        splits = dict.fromkeys(
            name for group in groups for name in group.validation_accuracies if not variant
        )
        keys, validation_headings = (
            self.baseline.distinguishing_params,
            (f"{name} validation" for name in splits),
        )
        rows = [
            [*keys, *columns.values(), "over", *map(str.strip, validation_headings), "seeds", "experiments"]
        ]
        for group, estimates in zip(groups, accuracies, strict=True):
            values = group.validation_accuracies
            rows.append(
                [
                    *_format_row(group, estimates, list(columns), _format_accuracy_cell),
                    *(f"{100 * values[name]:.2f}" if name in values else MISSING_VALUE for name in splits),
                    str(len(group.runs_by_seed)),
                    " ".join(group.experiment_names),
                ]
            )
        notes = list_seed_notes(groups, next(iter(columns)))
        if any(estimate.has_second_interval for row in accuracies for estimate in row.values()):
            notes.insert(0, SECOND_INTERVAL_NOTE)
        if any(scores.image_half_width for group in groups for scores in group.scores.values()):
            notes.append(ASYMMETRIC_INTERVAL_NOTE)
        best_cells = {
            (row, column)
            for column, name in enumerate(columns, len(keys))
            for row in find_best_rows([group.scores.get(name) for group in groups])
        }
        title = ", ".join([self.title, *variant, "accuracy % and its 95% interval"])
        return Table(title, rows, notes, range(len(keys), len(keys) + len(columns)), best_cells)

    def _build_difference_table(self) -> Table:
        groups = [group for group in self.run_groups if group is not self.baseline]
        differences = [self.estimate_differences(group) for group in groups]
        names = [name for name in self.setting_names if any(name in row for row in differences)]
        rows = [[*self.baseline.distinguishing_params, *map(format_setting, names), "over"]]
        for group, row in zip(groups, differences, strict=True):
            rows.append(_format_row(group, row, names, _format_difference_cell))
        estimates, notes = [estimate for row in differences for estimate in row.values()], []
        if any(estimate.includes_zero for estimate in estimates):
            notes.append(f"{NOT_SIGNIFICANT_MARK} Not significant: the interval includes 0.")
        if not all(estimate.paired for estimate in estimates):
            notes.append(f"{UNPAIRED_MARK} Unpaired: the episodes or images may differ from the baseline's.")
        if not all("seeds" in estimate.variance_sources for estimate in estimates):
            notes.append(
                "An interval that is not over seeds excludes training variance, "
                f"which requires {MIN_SEED_COUNT} seeds of both."
            )
        notes += [note for group in groups if (note := self._describe_task_mismatch(group))]
        key_count = len(self.baseline.distinguishing_params)
        return Table(
            f"Difference from {self.baseline.name}", rows, notes, range(key_count, key_count + len(names))
        )

    def _describe_task_mismatch(self, group: RunGroup) -> str | None:
        baseline = self.baseline.scores
        for name, scores in group.scores.items():
            if name in baseline and scores.task != baseline[name].task:
                return (
                    f"{group.name} is not compared: it was tested on other classes than the baseline "
                    f"({scores.task.description}, against {baseline[name].task.description})."
                )
        return None


def _estimate_group_differences(baseline: RunGroup, candidate: RunGroup) -> dict[str, Estimate]:
    baseline_scores = baseline.scores
    return {
        name: estimate_difference(baseline_scores[name], scores)
        for name, scores in candidate.scores.items()
        if name in baseline_scores and scores.task == baseline_scores[name].task
    }


def find_best_rows(column: Sequence[Scores | None]) -> list[int]:
    """Return the rows, counted from 1, with the highest mean; none unless several rows share one task."""
    means = {row: round(scores.values.mean(), 4) for row, scores in enumerate(column, 1) if scores}
    if len(means) < 2 or len({scores.task for scores in column if scores}) > 1:
        return []
    return [row for row, mean in means.items() if mean == max(means.values())]


def list_seed_notes(groups: list[RunGroup], setting_name: str) -> list[str]:
    """Return notes on groups with too few seeds, and on seeds that were run in different environments."""
    notes, two_seed_results = [], []
    for group in groups:
        if (scores := group.scores.get(setting_name)) and 1 < len(scores.values) < MIN_SEED_COUNT:
            accuracies = " and ".join(f"{100 * mean:.2f}" for mean in scores.seed_means)
            two_seed_results.append(f"{accuracies} for {group.name}")
        if confounders := group.list_confounders():
            notes.append(
                f"The runs of {group.name} are treated as seeds of one configuration, but differ in "
                f"{' and '.join(confounders)}. To test for an effect, run one seed in both environments."
            )
    if two_seed_results:
        notes.append(
            f"Two seeds are too few for an interval over seeds, which requires {MIN_SEED_COUNT}. "
            f"Their {format_setting(setting_name)} accuracies are {'; '.join(two_seed_results)}."
        )
    return notes


def _format_row(
    group: RunGroup, estimates: dict[str, Estimate], names: list[str], format_cell: Callable[[Estimate], str]
) -> list[str]:
    cells = [format_cell(estimates[name]) if name in estimates else MISSING_VALUE for name in names]
    units = ", ".join(dict.fromkeys(estimate.interval_label for estimate in estimates.values()))
    return [*group.distinguishing_params.values(), *cells, units or MISSING_VALUE]


def _format_accuracy_cell(accuracy: Estimate) -> str:
    # Round twice, as the run's own report does, so that the last digits agree.
    value = round(accuracy.value, STORED_DECIMALS)
    if accuracy.episode_half_width is None or not accuracy.has_second_interval:
        return format_estimate(value, accuracy.half_width)
    return f"{format_estimate(value, accuracy.episode_half_width)} (± {100 * accuracy.half_width:.2f})"


def _format_difference_cell(difference: Estimate) -> str:
    marks = NOT_SIGNIFICANT_MARK * difference.includes_zero + UNPAIRED_MARK * (not difference.paired)
    return f"{format_difference(difference.value, difference.half_width)} {marks}".rstrip()


def format_markdown(sections: Sequence[Section]) -> str:
    """Format all tables as Markdown."""
    return "\n\n".join(table.to_markdown() for section in sections for table in section.build_tables())


def format_latex(sections: Sequence[Section]) -> str:
    """Format all tables as LaTeX."""
    tables = [table.to_latex() for section in sections for table in section.build_tables()]
    return "% Requires \\usepackage{booktabs}\n" + "\n\n".join(tables)


def format_csv(sections: Sequence[Section]) -> str:
    """Format the rows of all sections as one CSV table."""
    rows = [row for section in sections for row in section.build_csv_rows()]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, dict.fromkeys(key for row in rows for key in row), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue().removesuffix("\n")


def build_group_cells(group: RunGroup, is_baseline: bool) -> dict[str, object]:
    """Build the CSV cells that identify a run group."""
    texts = {"recipe": group.name, "experiments": " ".join(group.experiment_names)}
    cells: dict[str, object] = {
        key: text if text == MISSING_VALUE else escape_csv_formula(text)
        for key, text in (texts | group.distinguishing_params).items()
    }
    return cells | {"seeds": len(group.runs_by_seed), "baseline": is_baseline}


def round_csv_number(value: float) -> float | str:
    """Round as metrics.json does. NaN becomes an empty cell."""
    return "" if math.isnan(value) else round(value, STORED_DECIMALS)


def format_validation_column(split_name: str) -> str:
    """Return the CSV column of a key of `Run.validation_accuracies`."""
    return f"{split_name}.val_accuracy" if split_name else "val_accuracy"


def _build_csv_row(comparison: Comparison, group: RunGroup) -> dict[str, object]:
    row = build_group_cells(group, group is comparison.baseline)

    def add_estimate(estimate: Estimate, column: str, prefix: str) -> None:
        row[column] = round_csv_number(estimate.value)
        row[f"{prefix}ci95"] = round_csv_number(estimate.half_width)
        row[f"{prefix}over"] = estimate.interval_unit
        if estimate.episode_half_width is not None:
            row[f"{prefix}ci95_episodes"] = estimate.episode_half_width

    for name, accuracy in comparison.estimate_accuracies(group).items():
        add_estimate(accuracy, f"{name}.accuracy", f"{name}.")
    for name, value in group.validation_accuracies.items():
        row[format_validation_column(name)] = round_csv_number(value)
    for name, difference in comparison.estimate_differences(group).items():
        add_estimate(difference, f"{name}.difference", f"{name}.difference_")
        row[f"{name}.paired"] = difference.paired
    return row


FORMATTERS: dict[str, Callable[[Sequence[Section]], str]] = {
    "markdown": format_markdown,
    "csv": format_csv,
    "latex": format_latex,
}
