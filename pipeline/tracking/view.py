"""Arranging the runs for MLflow's UI: their names, the columns of the table, and the charts."""

import json

from mlflow.entities import Run, RunTag

from ..core.constants import CURVE_NAMES
from .names import RunConfiguration, create_name_tags, has_generated_name, list_swept_keys, list_varied_keys
from .records import EXPERIMENT_TAG
from .runs import VALIDATION_METRIC, Tracker

VIEW_NAME = "fewshot"
MAX_VIEW_COLUMNS = 30  # the view is stored in a tag, which holds a few thousand characters
NAME_COLUMN_WIDTH, CHARACTER_WIDTH, CELL_PADDING = 240, 7, 35  # in pixels
MAX_VALUE_LENGTH = 16  # a column is not widened for longer values


def update_run_names(tracker: Tracker) -> None:
    """Move the swept params to the start of each run's name, unless the user renamed the run."""
    with tracker.store.lock():
        for runs in _group_by_kind(tracker.list_active_runs()):
            swept_keys = list_swept_keys(runs)
            for run in filter(has_generated_name, runs):
                experiment = run.data.tags.get(EXPERIMENT_TAG, "")
                name = RunConfiguration.from_run(run).format_name(swept_keys, experiment)
                if name != run.info.run_name:
                    tags = [RunTag(*item) for item in create_name_tags(name).items()]
                    tracker.client.log_batch(run.info.run_id, tags=tags)


def _group_by_kind(runs: list[Run]) -> list[list[Run]]:
    """Return the few-shot runs and the zero-shot runs, whose params are not comparable."""
    return [[run for run in runs if key in run.data.params] for key in ("model.method", "zero_shot.method")]


def create_runs_view(tracker: Tracker) -> str:
    """Save a shared view of the varied params, the accuracies and the curves, and return its URL path."""
    experiment_id = tracker.experiment.experiment_id
    if tracker.experiment.lifecycle_stage == "deleted":
        return "/#/experiments"
    widths = _select_columns(tracker.list_active_runs())
    columns = {"selectedColumns": [*widths], "columnOrder": [*widths], "columnWidths": widths}
    view = json.dumps(columns | _create_chart_layout())
    tracker.client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{VIEW_NAME}", view)
    return f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={VIEW_NAME}"


def _select_columns(runs: list[Run]) -> dict[str, int]:
    """Return the column widths in pixels, in display order."""
    metric_keys = {key for run in runs for key in run.data.metrics}
    accuracy_keys = sorted(key for key in metric_keys if key.endswith(".accuracy"))
    swept_keys = [key for group in _group_by_kind(runs) for key in list_swept_keys(group)]
    # At 1366 pixels with MLflow's assistant open, only the name, one param and one accuracy fit.
    columns = [
        *(("params", key) for key in swept_keys[:1]),
        *(("metrics", key) for key in (*metric_keys & {VALIDATION_METRIC}, *accuracy_keys)),
        *(("params", key) for key in (*swept_keys, "model.method", "seed", *list_varied_keys(runs))),
    ]
    widths = {"attributes.`Run Name`": NAME_COLUMN_WIDTH}
    for kind, key in columns:
        value_lengths = (min(len(run.data.params.get(key, "")), MAX_VALUE_LENGTH) for run in runs)
        widths[f"{kind}.`{key}`"] = CELL_PADDING + CHARACTER_WIDTH * max([len(key), *value_lengths])
    return dict(list(widths.items())[:MAX_VIEW_COLUMNS])


def _create_chart_layout() -> dict[str, object]:
    """Put the curves first, one to a row: with MLflow's three to a row, a legend shows eight characters."""
    section = {"uuid": "curves", "name": "Learning curves", "display": True, "columns": 1}
    chart = {"type": "LINE", "xAxisKey": "step", "lineSmoothness": 0, "metricSectionId": section["uuid"]}
    charts = [chart | {"uuid": name, "metricKey": name} for name in CURVE_NAMES]
    return {"compareRunSections": [section], "compareRunCharts": charts, "isAccordionReordered": True}
