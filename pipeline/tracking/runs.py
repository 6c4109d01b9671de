"""Idempotent logging of runs.

A run is identified by its training key and its evaluation key, and receives only the data that it lacks.
Recording a result again therefore changes nothing, and an interrupted recording can be resumed.
"""

import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Experiment, InputTag, Metric, Param, Run, RunTag, ViewType
from mlflow.utils.mlflow_tags import MLFLOW_DATASET_CONTEXT, MLFLOW_RUN_NOTE
from mlflow.utils.time import get_current_time_millis

from ..core.constants import CURVE_NAMES, CurvePoint
from ..core.errors import InputError
from .environment import apply_default_settings, extend_timeout
from .models import link_logged_model, upload_logged_model, upload_model_to_run
from .names import CHANGED_PARAMS_TAG, RunConfiguration, create_name_tags, has_generated_name
from .records import DatasetRecord, EvaluationRecord, Provenance, RunRecord, TrainingRecord, stringify_values
from .store import TrackingStore

logger = logging.getLogger(__name__)

TRAINING_KEY_TAG = "key"
EVALUATION_KEY_TAG = "evaluation"
# These tags are set after their upload, so they also mark it as complete.
WEIGHTS_TAG = "model_sha256"
REPORT_TAG = "report"
LEGACY_REPORT_TAG = "report_sha256"  # up to release 0.2.0

VALIDATION_METRIC = "validation_accuracy"  # the curve val_accuracy shows only its last point as a column
PATCH_FILENAME = "code.patch"
FLUSH_INTERVAL_SECONDS = 5  # for the curves that are logged during training


class Tracker:
    """Logs runs to a store. The first store error disables it, so an outage costs one timeout.

    Args:
        store: The tracking store.
        restore_deleted: Whether to restore a run or experiment that the user deleted, or to skip it.
    """

    def __init__(self, store: TrackingStore, restore_deleted: bool = True) -> None:
        self.store = store
        self.restore_deleted = restore_deleted
        self.is_enabled = True

    @contextmanager
    def suppress_store_errors(self) -> Iterator[None]:
        """Turn a store error into a warning, and disable the tracker."""
        try:
            with apply_default_settings():
                yield
        except InputError:  # caused by the result, not by the store
            raise
        except Exception as error:
            self.is_enabled = False
            logger.warning(
                f"MLflow could not record the run ({self.store.format_error(error)}). "
                f"{self.store.suggest_fix()}. The results are in DVC; `fewshot record` records them later."
            )

    @cached_property
    def client(self) -> MlflowClient:
        return self.store.connect()

    @cached_property
    def experiment(self) -> Experiment:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "fewshot-pipeline")
        with self.store.lock():
            if not (experiment := self.client.get_experiment_by_name(name)):
                tags = {"mlflow.experimentKind": "custom_model_development"}  # the UI shows runs, not traces
                experiment_id = self.client.create_experiment(name, self.store.artifact_location, tags)
                return self.client.get_experiment(experiment_id)
        if experiment.lifecycle_stage == "deleted" and self.restore_deleted:
            self.client.restore_experiment(experiment.experiment_id)
        return experiment

    def list_runs(self, query: str = "", max_results: int = 1000) -> list[Run]:
        """List the matching runs, including deleted ones, newest first."""
        return self.client.search_runs([self.experiment.experiment_id], query, ViewType.ALL, max_results)

    def list_active_runs(self) -> list[Run]:
        """List the runs that the user has not deleted, newest first."""
        return [run for run in self.list_runs() if not _is_deleted(run)]

    @contextmanager
    def track_training(self, training: TrainingRecord) -> Iterator[Callable[[CurvePoint], None]]:
        """Start or resume the run of a training, and yield a function that logs a point of its curves."""
        run_id, logged_steps = None, set[int]()
        with self.suppress_store_errors(), self.store.lock():
            runs = self._list_runs_of(training)
            is_rerun = any(WEIGHTS_TAG in run.data.tags or _has_evaluation(run) for run in runs)
            if not is_rerun:
                run = self._prepare_run(runs[0] if runs else None, training, None)
                run_id, logged_steps = run.info.run_id, self._get_logged_steps(run)
                self.client.update_run(run_id, "RUNNING")
        pending_points: list[CurvePoint] = []
        next_flush_time = 0.0

        def flush(final_status: str | None = None) -> None:
            if run_id and self.is_enabled:
                with self.suppress_store_errors():
                    self.client.log_batch(run_id, metrics=_create_curve_metrics(pending_points, logged_steps))
                    if final_status:
                        self.client.set_terminated(run_id, final_status)
            pending_points.clear()

        def log_point(point: CurvePoint) -> None:
            nonlocal next_flush_time
            pending_points.append(point)
            if time.monotonic() >= next_flush_time:
                flush()
                next_flush_time = time.monotonic() + FLUSH_INTERVAL_SECONDS

        try:
            yield log_point  # on success, `log_runs` adds the remaining points and finishes the run
        except BaseException as error:
            flush("FAILED" if isinstance(error, Exception) else "KILLED")
            raise

    def log_runs(self, records: Iterable[RunRecord], commit: str = "") -> None:
        """Log the parts of `records` not yet stored, and mark `commit`, if given, as recorded."""
        if self.is_enabled:
            with self.suppress_store_errors(), self.store.lock():
                runs = [run for record in records if (run := self._log_run(record))]
                if commit and runs:
                    self.client.set_tag(runs[0].info.run_id, f"dvc.{commit}", "recorded")

    def is_recorded(self, commit: str) -> bool:
        """Check whether `log_runs` has completed for a commit. True after a store error, to skip it."""
        with self.suppress_store_errors():
            return bool(self.list_runs(f"tags.`dvc.{commit}` = 'recorded'", max_results=1))
        return True

    def _list_runs_of(self, training: TrainingRecord) -> list[Run]:
        return self.list_runs(f"tags.{TRAINING_KEY_TAG} = '{training.key}'")

    def _log_run(self, record: RunRecord) -> Run | None:
        # Training on a GPU can be nondeterministic, so the key alone does not identify the model.
        model_runs = [
            run
            for run in self._list_runs_of(record.training)
            if run.data.tags.get(WEIGHTS_TAG, record.weights_hash) == record.weights_hash
        ]
        candidates = [run for run in model_runs if _matches_evaluation(run, record.evaluation)]
        candidates += [run for run in model_runs if not _has_evaluation(run)]
        existing_run = candidates[0] if candidates else None
        if not self.restore_deleted and (
            self.experiment.lifecycle_stage == "deleted" or (existing_run and _is_deleted(existing_run))
        ):
            return None
        run = self._prepare_run(existing_run, record.training, record.evaluation)
        self._log_metrics_and_model(run, model_runs, record)
        if record.report_files and not {REPORT_TAG, LEGACY_REPORT_TAG} & run.data.tags.keys():
            self._upload_files(run.info.run_id, record.report_files)
            self.client.set_tag(run.info.run_id, REPORT_TAG, min(record.report_files))
        return run

    def _prepare_run(
        self, run: Run | None, training: TrainingRecord, evaluation: EvaluationRecord | None
    ) -> Run:
        """Create or restore the run, assign it to `evaluation`, and log its metadata."""
        if not run:
            name = RunConfiguration.from_values(training.params, training.changed_params).format_name()
            tags = {TRAINING_KEY_TAG: training.key} | create_name_tags(name)
            run = self.client.create_run(self.experiment.experiment_id, tags=tags)
        if _is_deleted(run):
            self.client.restore_run(run.info.run_id)
        if evaluation and not _has_evaluation(run):
            self.client.set_tag(run.info.run_id, EVALUATION_KEY_TAG, evaluation.key)
        if not _is_legacy(run) and (evaluation or training).params.keys() - run.data.params.keys():
            self._log_metadata(run, training, evaluation)
        return run

    def _log_metadata(self, run: Run, training: TrainingRecord, evaluation: EvaluationRecord | None) -> None:
        """Log the source files, datasets, tags and params. The params go last, and mark it as complete."""
        run_id, last_stage = run.info.run_id, evaluation or training
        provenance = last_stage.get_provenance()
        texts = {"params.yaml": provenance.params}
        if provenance.patch:
            texts[PATCH_FILENAME] = provenance.patch
        self._upload_files(
            run_id, {name: text.encode(errors="surrogateescape") for name, text in texts.items()}
        )
        datasets = [*training.datasets, *([evaluation.dataset] if evaluation else [])]
        self.client.log_inputs(run_id, [_create_dataset_input(dataset) for dataset in datasets])

        configuration = RunConfiguration.from_values(
            training.params | last_stage.params, last_stage.changed_params
        )
        tags = stringify_values(training.tags) | provenance.to_tags()
        tags[CHANGED_PARAMS_TAG] = json.dumps(configuration.changed_params)
        if has_generated_name(run):
            tags |= create_name_tags(configuration.format_name(experiment=provenance.experiment))
        tags[MLFLOW_RUN_NOTE] = _format_description(run_id, provenance, texts, last_stage.commands)
        self.client.log_batch(run_id, tags=[RunTag(*item) for item in tags.items()])
        self.client.log_batch(run_id, params=[Param(*item) for item in configuration.params.items()])

    def _log_metrics_and_model(self, run: Run, model_runs: list[Run], record: RunRecord) -> None:
        """The metrics go first, since the upload can be slow."""
        run_id, evaluation = run.info.run_id, record.evaluation
        has_model = WEIGHTS_TAG in run.data.tags
        lacks_metrics = (
            evaluation and not _is_legacy(run) and evaluation.metrics.keys() - run.data.metrics.keys()
        )
        if has_model and not lacks_metrics:
            return
        model = link_logged_model(self.client, run, model_runs, record.training)
        metrics = _create_curve_metrics(record.curve, self._get_logged_steps(run))
        if record.validation_accuracy is not None and VALIDATION_METRIC not in run.data.metrics:
            metrics.append(
                Metric(VALIDATION_METRIC, record.validation_accuracy, get_current_time_millis(), 0)
            )
        if evaluation and lacks_metrics:
            metrics += _create_evaluation_metrics(evaluation, model.model_id if model else None)
        self.client.log_batch(run_id, metrics=metrics)
        self.client.set_terminated(run_id)
        if model:
            upload_logged_model(self.client, model, record)
        elif not has_model:
            upload_model_to_run(self.client, run, record)
        self.client.set_tag(run_id, WEIGHTS_TAG, record.weights_hash)

    def _upload_files(self, run_id: str, files: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as directory, extend_timeout():
            for name, content in files.items():
                Path(directory, name).write_bytes(content)
            self.client.log_artifacts(run_id, directory)

    def _get_logged_steps(self, run: Run) -> set[int]:
        names = run.data.metrics.keys() & CURVE_NAMES
        return {
            metric.step for name in names for metric in self.client.get_metric_history(run.info.run_id, name)
        }


def _is_deleted(run: Run) -> bool:
    return run.info.lifecycle_stage == "deleted"


def _is_legacy(run: Run) -> bool:
    """Releases up to 0.2.0 wrote every evaluation of a model into one run, without an evaluation key."""
    has_accuracy = any(name.endswith(".accuracy") for name in run.data.metrics)
    return has_accuracy and EVALUATION_KEY_TAG not in run.data.tags


def _has_evaluation(run: Run) -> bool:
    return EVALUATION_KEY_TAG in run.data.tags or _is_legacy(run)


def _matches_evaluation(run: Run, evaluation: EvaluationRecord | None) -> bool:
    if not evaluation:
        return True
    if _is_legacy(run):
        return _is_deleted(run) or evaluation.metrics.items() <= run.data.metrics.items()
    return run.data.tags.get(EVALUATION_KEY_TAG) == evaluation.key


def _create_curve_metrics(curve: list[CurvePoint], logged_steps: set[int]) -> list[Metric]:
    timestamp = get_current_time_millis()
    return [
        Metric(name, value, timestamp, int(point["episode"]))
        for point in curve
        for name, value in point.items()
        if name != "episode" and point["episode"] not in logged_steps
    ]


def _create_evaluation_metrics(evaluation: EvaluationRecord, model_id: str | None) -> list[Metric]:
    """Link the metrics to the logged model and the test data, if the server supports logged models."""
    links = (model_id, evaluation.dataset.name, evaluation.dataset.digest) if model_id else ()
    timestamp = get_current_time_millis()
    return [Metric(name, value, timestamp, 0, *links) for name, value in evaluation.metrics.items()]


def _create_dataset_input(record: DatasetRecord) -> DatasetInput:
    dataset = Dataset(record.name, record.digest, "local", json.dumps({"uri": record.path}))
    return DatasetInput(dataset, [InputTag(MLFLOW_DATASET_CONTEXT, record.context)])


def _format_description(
    run_id: str, provenance: Provenance, filenames: Iterable[str], commands: list[str]
) -> str:
    """Format the commands that reproduce a run, as Markdown."""
    setup = [f"git checkout {provenance.commit}"] if provenance.commit else []
    setup += [f"mlflow artifacts download -r {run_id} -a {name} -d ." for name in filenames]
    setup += [f"git apply {PATCH_FILENAME}"] if provenance.patch else []
    introduction = (
        "To reproduce this run, commit your work and run in the project directory:"
        if provenance.commit
        else "The source commit is unknown. To reproduce this run, run in the project directory:"
    )
    return "\n".join([introduction, "```sh", *setup, *commands, "```"])
