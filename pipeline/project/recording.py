"""Logging a project's runs to MLflow. This module imports MLflow, which is slow, so import it lazily.

Stage outputs must be identical between identical runs, so they cannot name their source commit. Instead,
a stage saves that provenance in the project's cache. For pulled results it comes from the Git history.
"""

import io
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from ..core.config import flatten_dict
from ..core.constants import CurvePoint
from ..core.errors import InputError
from ..core.io import hash_values, read_json, write_json
from ..tracking.records import DatasetRecord, EvaluationRecord, Provenance, RunRecord, TrainingRecord
from ..tracking.runs import Tracker
from ..tracking.store import TrackingStore
from ..tracking.view import update_run_names
from .defaults import select_changed_params
from .git import Git
from .legacy import contains_metrics
from .paths import (
    CACHE_DIRECTORY,
    FEATURES_DIRECTORY,
    MODEL_DIRECTORY,
    PARAMS_FILE,
    PREPARED_DIRECTORY,
    REPORT_DIRECTORY,
    TRAIN_DIRECTORY,
    find_project_root,
    get_cache_directory,
)
from .revisions import LOCK_FILE, CommitSnapshot, ExperimentIndex, Snapshot
from .runs import METADATA_FILENAME, StoredRun, read_stored_runs

logger = logging.getLogger(__name__)

CODE_PATHSPECS = ("pipeline/*.py", "stages/*.py", "sources/*.yaml", "dvc.yaml")
# A run's name shows the method in any case, and a zero-shot run has only one of the data sets.
TITLE_KEYS = ("model.method", "zero_shot.method", "zero_shot.datasets")
DIGEST_LENGTH = 8  # as in MLflow's own dataset digests


def get_tracking_store() -> TrackingStore:
    project = find_project_root()
    return TrackingStore(project, project / CACHE_DIRECTORY / "locks/mlflow")


@contextmanager
def record_training(metadata: dict[str, Any]) -> Iterator[Callable[[CurvePoint], None]]:
    """Log a training while it runs. The body must write the outputs of the `train` stage.

    Args:
        metadata: The content of the stage's run.json, as far as it is known before training.

    Yields:
        A function that logs a point of the learning curves.
    """
    _save_provenance(metadata["key"])
    run, tracker = StoredRun(Snapshot(), metadata, MODEL_DIRECTORY, "evaluate"), Tracker(get_tracking_store())
    with tracker.track_training(_create_training_record(run)) as log_point:
        yield log_point
    run.training_metadata = run.snapshot.read_json(TRAIN_DIRECTORY / METADATA_FILENAME)
    with _warn_on_input_error():
        tracker.log_runs([_create_run_record(run)])


def record_evaluation(run: StoredRun) -> None:
    """Log a run that the calling stage has just evaluated."""
    _save_provenance(run.result_hash)
    if run.is_zero_shot:
        _save_provenance(run.training_metadata["key"])
    else:
        with suppress(InputError, OSError):  # the copy is optional, and must not fail the stage
            ExperimentIndex(Path()).save_last_repro()
    record_runs([run])


def record_runs(runs: list[StoredRun]) -> None:
    """Log the parts of `runs` that are not yet in MLflow. A failure is only a warning."""
    with _warn_on_input_error():
        Tracker(get_tracking_store()).log_runs(map(_create_run_record, runs))


def record_project(project: Path) -> Tracker:
    """Log the runs of all DVC experiments and of the workspace, except those that the user deleted.

    Then update the runs' names, which depend on the params that vary between them.

    Raises:
        InputError: If `project` is not a project, or the store fails.
    """
    tracker = Tracker(get_tracking_store(), restore_deleted=False)

    def record_snapshot(snapshot: Snapshot, commit: str = "") -> None:
        if tracker.is_enabled and not (commit and tracker.is_recorded(commit)):
            with _warn_on_input_error():
                tracker.log_runs([_create_run_record(run) for run in read_stored_runs(snapshot)], commit)

    # Experiments first, so that a run which is also in the workspace is named after its experiment.
    for name, commit, _ in ExperimentIndex(project).experiments:
        record_snapshot(CommitSnapshot(project, name, commit), commit)
    record_snapshot(Snapshot(project))
    if tracker.is_enabled:
        with tracker.suppress_store_errors():
            update_run_names(tracker)
    if not tracker.is_enabled:
        raise InputError("some runs were not recorded; see the warning above")
    return tracker


@contextmanager
def _warn_on_input_error() -> Iterator[None]:
    """An unreadable run must neither fail a stage nor prevent the recording of other runs."""
    try:
        yield
    except InputError as error:
        logger.warning(str(error))


def _create_run_record(run: StoredRun) -> RunRecord:
    def copy_model(output_directory: Path) -> None:
        run.snapshot.copy_directory(run.model_directory, output_directory / "model")
        run.snapshot.copy_directory(Path("pipeline"), output_directory / "library")

    return RunRecord(
        training=_create_training_record(run),
        weights_hash=run.weights_hash,
        copy_model=copy_model,
        curve=[point for curve in run.curves.values() for point in curve],
        validation_accuracy=run.validation_accuracy,
        evaluation=_create_evaluation_record(run),
        report_files=_read_report_files(run),
    )


def _create_training_record(run: StoredRun) -> TrainingRecord:
    params, environment = run.training_metadata["params"], run.training_metadata["provenance"]
    datasets = []
    if not run.is_zero_shot:
        for context, split_name in (("training", "train"), ("validation", "val")):
            path = (PREPARED_DIRECTORY / split_name).as_posix()
            digest = environment["data"][path][:DIGEST_LENGTH]
            datasets.append(DatasetRecord(f"{params['data.source']}, {context}", digest, path, context))
    requested_params = run.training_metadata.get("asked") or run.requested_params
    return TrainingRecord(
        key=run.training_metadata["key"],
        params=params,
        changed_params=select_changed_params(requested_params, TITLE_KEYS),
        tags=flatten_dict(environment),
        datasets=datasets,
        commands=_list_reproduction_commands(run, run.stage if run.is_zero_shot else "train"),
        get_provenance=lambda: _find_provenance(run, lambda other: other.training_metadata["key"]),
    )


def _create_evaluation_record(run: StoredRun) -> EvaluationRecord | None:
    if not run.evaluation_metadata:
        return None
    params = run.training_metadata["params"]
    if run.is_zero_shot:
        path, name = FEATURES_DIRECTORY / run.model_directory.parent.name, params["zero_shot.data"]
        digest = run.training_metadata["provenance"]["features"]
    else:
        path, name = PREPARED_DIRECTORY / "test", f"{params['data.source']}, test"
        digest = hash_values([(sample["episodes"], sample.get("pixels")) for sample in run.samples.values()])
    return EvaluationRecord(
        key=run.result_hash,
        # The requested params add those without a resolved value, such as evaluate.seed, for sorting runs.
        params=flatten_dict(run.requested_params) | params | run.evaluation_metadata["params"],
        changed_params=select_changed_params(run.requested_params, TITLE_KEYS),
        metrics=flatten_dict(run.metrics | {"verification": run.verification}),
        dataset=DatasetRecord(name, digest[:DIGEST_LENGTH], path.as_posix(), "testing"),
        commands=_list_reproduction_commands(run, run.stage),
        get_provenance=lambda: _find_provenance(run, lambda other: other.result_hash),
    )


def _list_reproduction_commands(run: StoredRun, stage: str) -> list[str]:
    if (process_count := run.training_metadata["provenance"].get("processes", 1)) == 1:
        return [f"dvc repro {stage}"]
    train_command = f"torchrun --nproc-per-node {process_count} -m stages.train"
    return ["dvc repro episodes", train_command, "dvc commit --force train", f"dvc repro {stage}"]


def _read_report_files(run: StoredRun) -> dict[str, bytes]:
    """Read the shareable report, unless it belongs to another run."""
    metadata_file = REPORT_DIRECTORY / METADATA_FILENAME
    if not (run.evaluation_metadata and run.snapshot.has_output(metadata_file)):
        return {}
    metadata = run.snapshot.read_json(metadata_file)
    html = run.snapshot.read_bytes(REPORT_DIRECTORY / metadata["shareable"])
    if "shows" in metadata:
        shows_run = run.result_hash in metadata["shows"]
    else:
        shows_run = metadata["key"] == run.training_metadata["key"] and contains_metrics(html, run.metrics)
    return {metadata["shareable"]: html} if shows_run else {}


def _get_provenance_file(key: str) -> Path:
    return get_cache_directory("origins") / f"{key}.json"


def _save_provenance(key: str) -> None:
    """Save the state of the working directory as the provenance of the result with this key."""
    commit = patch = ""
    with suppress(InputError), tempfile.TemporaryDirectory() as directory:  # DVC also works without Git
        git = Git(Path(), GIT_INDEX_FILE=f"{directory}/index")
        commit = git("rev-parse", os.environ.get("DVC_EXP_BASELINE_REV", "HEAD"))
        git("read-tree", commit)
        git("add", "--all", "--", *CODE_PATHSPECS)
        patch = _diff_code(git, commit, git("write-tree"))
    provenance = Provenance(PARAMS_FILE.read_text("utf-8"), commit, patch, os.environ.get("DVC_EXP_NAME", ""))
    with suppress(OSError):  # the file is optional, and must not fail the stage
        write_json(_get_provenance_file(key), provenance._asdict())


def _find_provenance(run: StoredRun, get_key: Callable[[StoredRun], str]) -> Provenance:
    """Find the provenance of a run's training or evaluation, whichever `get_key` identifies."""
    key = get_key(run)
    if (path := _get_provenance_file(key)).exists():
        provenance = Provenance(**read_json(path))
    else:
        provenance = _search_history(run.snapshot, lambda other: get_key(other) == key)
    # params.yaml may have been edited between the run and its commit.
    return provenance._replace(params=_update_params_text(provenance.params, run.requested_params))


def _search_history(snapshot: Snapshot, is_match: Callable[[StoredRun], bool]) -> Provenance:
    """Find the commit that introduced a result or, if that is an experiment, its base commit and diff."""
    git, source = Git(snapshot.project), None
    for commit in git.run_unchecked("rev-list", snapshot.commit, "--", str(LOCK_FILE)).stdout.split():
        candidate = (
            snapshot if commit == snapshot.commit else _open_commit(snapshot.project.resolve(), commit)
        )
        try:
            if not any(map(is_match, read_stored_runs(candidate))):
                break
        except InputError:  # outputs that have not been fetched belong to another result
            break
        source = candidate
    params_text = (source or snapshot).read_bytes(PARAMS_FILE).decode()
    if not source:
        return Provenance(params_text)
    if experiment := ExperimentIndex(snapshot.project).find_by_commit(source.commit):
        patch = _diff_code(git, experiment.base_commit, source.commit)
        return Provenance(params_text, experiment.base_commit, patch, experiment.name)
    return Provenance(params_text, source.commit)


@lru_cache(maxsize=8)
def _open_commit(project: Path, commit: str) -> CommitSnapshot:
    """Cached: DVC is slow to index a commit, and all the experiments of a sweep share their ancestors."""
    return CommitSnapshot(project, commit, commit)


def _diff_code(git: Git, base: str, revision: str) -> str:
    return git.run_unchecked("diff-tree", "--patch", base, revision, "--", *CODE_PATHSPECS).stdout


def _update_params_text(text: str, params: dict[str, Any]) -> str:
    """Set values in the text of a params.yaml, and preserve its comments."""
    yaml, output = YAML(), io.StringIO()
    yaml.width, yaml.default_flow_style = 1000, None
    document = yaml.load(text)
    for name, values in params.items():
        if isinstance(values, dict):
            section = document.setdefault(name, {})
            section.update({key: value for key, value in values.items() if section.get(key) != value})
        else:
            document[name] = values
    yaml.dump(document, output)
    return output.getvalue()
