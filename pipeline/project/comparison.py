"""Loading the stored runs of DVC experiments, for `fewshot compare`."""

import hashlib
import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save

from ..core.config import flatten_dict
from ..core.errors import InputError
from ..core.formatting import format_count, format_list, format_truncated_list
from ..core.io import hash_values
from ..data.episodes import Setting
from ..evaluation.results import ALL_CLASSES_SETTING, Samples
from ..reporting.comparison import Comparison
from ..reporting.ranking import VALIDATION_SETTING, Ranking
from ..reporting.run_groups import SHORT_HASH_LENGTH, InputHash, Run, RunGroup, Scores, Task, group_runs
from .paths import EVALUATE_DIRECTORY, MODEL_DIRECTORY, PREPARED_DIRECTORY, VALIDATION_EPISODES_FILE
from .revisions import LAST_REPRO, WORKSPACE, ExperimentIndex, Snapshot
from .runs import StoredRun, read_stored_runs

logger = logging.getLogger(__name__)

ENCODER_MANIFEST = "data/fewshot_inputs/encoder.json"
EMPTY_MANIFEST_HASH = hashlib.sha256(b"{}\n").hexdigest()  # if the encoder is not a local directory
EMPTY_EPISODE_INDEX_HASH = hashlib.sha256(save({})).hexdigest()  # in a split by image
SEPARATE_RANKING_NOTE = "Runs that were validated on other episodes or classes are ranked separately."
IMAGE_VALIDATION_NOTE = (
    "Validation holds out whole groups of near-duplicates, so its images can differ between encoders."
)

# The prefixes of the parameters, and the names of the other inputs, on which an input depends.
IMAGE_PREFIXES = ("data.", "cub.")
TEST_EPISODE_PREFIXES = (*IMAGE_PREFIXES, "evaluate.", "episodes.seed", "test images")
FEATURE_PREFIXES = (
    *IMAGE_PREFIXES,
    *(f"zero_shot.{key}" for key in ("encoder", "names", "size", "ten_crops", "crop")),
    "encoder weights",
)
# The column name and those prefixes for each dependency of the `train` stage.
TRAINING_INPUTS = {
    "data/prepared/train": ("training images", IMAGE_PREFIXES),
    "data/prepared/val": ("validation images", IMAGE_PREFIXES),
    "data/episodes/val.safetensors": (
        "validation episodes",
        (*IMAGE_PREFIXES, "episodes.", "validation images"),
    ),
    ENCODER_MANIFEST: ("encoder files", ("model.encoder",)),
}


def load_comparisons(
    project_root: Path, names: list[str], baseline: str | None
) -> tuple[list[Comparison], list[str]]:
    """Load experiments, and group their runs into one comparison for each evaluation protocol.

    Args:
        project_root: The directory of dvc.yaml.
        names: Experiments or revisions. If empty: HEAD, its experiments, the last repro and the workspace.
        baseline: An experiment's name, or a row's `key=value`. By default, the first row.

    Returns:
        The comparisons, and an error message for each experiment that could not be included.

    Raises:
        InputError: If there are no results, or `baseline` does not identify exactly one row.
    """
    stored_runs, errors = _load_stored_runs(project_root, names, baseline, require_evaluation=True)
    runs_by_title: dict[str, list[Run]] = {}
    for stored_run in stored_runs:
        runs_by_title.setdefault(_get_protocol_title(stored_run), []).append(_convert_test_run(stored_run))
    comparisons, has_baseline = [], False
    for title, runs in runs_by_title.items():
        groups = group_runs(runs)
        baseline_group = _find_baseline(groups, baseline)
        has_baseline |= baseline_group is not None
        comparisons.append(Comparison(title, groups, baseline_group or groups[0]))
    _validate_baseline(baseline, has_baseline, errors)
    return comparisons, errors


class _ValidationSet(NamedTuple):
    """Runs are ranked together only if they have the same validation set."""

    title: str
    digest: str
    split_name: str = ""  # for zero-shot runs
    notes: tuple[str, ...] = ()


def load_rankings(
    project_root: Path, names: list[str], baseline: str | None
) -> tuple[list[Ranking], list[str]]:
    """Like `load_comparisons`, with one ranking for each validation set. The runs need not be evaluated."""
    stored_runs, errors = _load_stored_runs(project_root, names, baseline, require_evaluation=False)
    entries_by_title: dict[str, list[tuple[_ValidationSet, Run]]] = {}
    for stored_run in stored_runs:
        try:
            for validation_set, run in _iter_validation_runs(stored_run):
                entries_by_title.setdefault(validation_set.title, []).append((validation_set, run))
        except InputError as error:
            errors.append(str(error))
    rankings = [item for entries in entries_by_title.values() for item in _build_rankings(entries, baseline)]
    _validate_baseline(baseline, any(ranking.baseline for ranking in rankings), errors)
    return rankings, errors


def _build_rankings(entries: list[tuple[_ValidationSet, Run]], baseline: str | None) -> list[Ranking]:
    """Group across validation sets, so that the columns also show what distinguishes the sets."""
    sets_by_run = {id(run): validation_set for validation_set, run in entries}
    groups_by_set: dict[_ValidationSet, list[RunGroup]] = {}
    for group in group_runs([run for _, run in entries]):
        groups_by_set.setdefault(sets_by_run[id(group.runs[0])], []).append(group)
    rankings = []
    for number, ((title, _, split_name, notes), groups) in enumerate(groups_by_set.items(), 1):
        if len(groups_by_set) > 1:
            title, notes = f"{title} (set {number} of {len(groups_by_set)})", (*notes, SEPARATE_RANKING_NOTE)
        rankings.append(Ranking(title, groups, _find_baseline(groups, baseline), notes, split_name))
    return rankings


def _load_stored_runs(
    project_root: Path, names: list[str], baseline: str | None, require_evaluation: bool
) -> tuple[list[StoredRun], list[str]]:
    """Return the runs, few-shot ones first, and an error message for each unusable experiment."""
    experiments = ExperimentIndex(project_root)
    runs: list[StoredRun] = []

    def load_new_runs(revision: str) -> list[StoredRun]:
        """Return the runs of an implicit revision that are not yet in `runs`."""
        hashes = {run.result_hash for run in runs}
        with suppress(InputError):
            candidates = read_stored_runs(experiments.get_snapshot(revision))
            usable_runs = [run for run in candidates if run.samples or not require_evaluation]
            return [run for run in usable_runs if run.result_hash not in hashes]
        return []

    selected_names = list(names) or [experiment.name for experiment in experiments.list_for_head()]
    if baseline and "=" not in baseline and baseline not in selected_names:
        selected_names.insert(0, baseline)
    failed_names = [name for name in experiments.list_failed_names() if name in names or not names]
    errors = [
        f"{name} failed in the queue; `dvc queue logs {name}` shows why, and "
        f"`dvc queue remove {name}` clears it"
        for name in failed_names
    ]
    if not names:
        runs += load_new_runs("HEAD")
    selected_names = [name for name in dict.fromkeys(selected_names) if name not in failed_names]
    unevaluated_names = []
    for snapshot in list(map(experiments.get_snapshot, selected_names)):
        try:
            snapshot_runs = _load_snapshot_runs(snapshot)
        except InputError as error:
            errors.append(str(error))
            continue
        if require_evaluation and not all(run.samples for run in snapshot_runs):
            unevaluated_names.append(snapshot.name)
        else:
            runs += snapshot_runs
    if not names:
        runs += load_new_runs(WORKSPACE)
        runs = load_new_runs(LAST_REPRO) + runs
    if unevaluated_names:
        message = f"{format_truncated_list(unevaluated_names)} stopped before `evaluate`; use --split val"
        if runs and not names and baseline not in unevaluated_names:
            logger.info(message)  # expected after a sweep, which evaluates only its winner
        else:
            errors.append(message)
    if not (runs or errors):
        raise InputError("there are no results yet; run `dvc exp run -S KEY=VALUE` first")
    return sorted(runs, key=lambda run: run.is_zero_shot), errors


def _validate_baseline(baseline: str | None, is_found: bool, errors: list[str]) -> None:
    if baseline and not is_found:
        raise InputError(errors[0] if errors else f"--baseline: no experiment or row is called {baseline}")


def _load_snapshot_runs(snapshot: Snapshot) -> list[StoredRun]:
    # Computing `result_hash` reads the metrics, so that a missing file is reported for this snapshot.
    runs = [run for run in read_stored_runs(snapshot) if run.result_hash]
    if not runs:
        raise InputError(f"{snapshot.name} stopped before `train`, so it has no metrics of its own")
    return runs


def _find_baseline(groups: list[RunGroup], name: str | None) -> RunGroup | None:
    matches = [
        group for group in groups if name in (*group.experiment_names, group.name, *group.name.split(", "))
    ]
    if len(matches) > 1:
        candidates = format_list([group.experiment_names[0] for group in matches])
        raise InputError(
            f"--baseline: {name} matches several rows; pass one of their experiments:{candidates}"
        )
    return matches[0] if matches else None


def _get_protocol_title(run: StoredRun) -> str:
    if run.is_zero_shot:
        return f"Zero-shot on {run.training_metadata['params']['zero_shot.data']}"
    return "Your classes" if ALL_CLASSES_SETTING in run.samples else "Test classes"


def _create_run(run: StoredRun, scores: dict[str, Scores], evaluation_metadata: dict[str, Any]) -> Run:
    """With an empty `evaluation_metadata`, the parameters and environment are those of training alone."""
    training = run.training_metadata["provenance"]
    evaluation = evaluation_metadata.get("provenance", training)
    params = run.training_metadata["params"] | evaluation_metadata.get("params", {})
    params["processes"] = training.get("processes", 1)
    environment = {
        key: hash_values(training[key], evaluation[key])[:SHORT_HASH_LENGTH] for key in ("code", "versions")
    }
    environment["hardware"] = "; ".join(dict.fromkeys([training["hardware"], evaluation["hardware"]]))
    inputs = _read_zero_shot_inputs(run) if run.is_zero_shot else _read_training_inputs(run)
    if digest := params.pop("zero_shot.encoder_sha256", None):
        inputs = {"encoder weights": InputHash(digest, ("zero_shot.encoder", "zero_shot.names"))} | inputs
    seed, requested_params = params.pop("seed"), flatten_dict(run.requested_params)
    return Run(
        run.snapshot.name,
        seed,
        params,
        scores,
        inputs,
        requested_params,
        environment,
        run.curves,
        _read_validation_accuracies(run),
    )


def _convert_test_run(stored_run: StoredRun) -> Run:
    assert stored_run.evaluation_metadata
    if stored_run.is_zero_shot:
        return _create_run(stored_run, _read_zero_shot_scores(stored_run), stored_run.evaluation_metadata)
    scores, test_inputs = _read_few_shot_scores(stored_run)
    run = _create_run(stored_run, scores, stored_run.evaluation_metadata)
    run.inputs |= test_inputs
    return run


def _iter_validation_runs(run: StoredRun) -> Iterator[tuple[_ValidationSet, Run]]:
    """Yield a run once for each validation set. Raise `InputError` if it has none."""
    if not (accuracies := _read_validation_accuracies(run)):
        reason = "a split by image is validated only if weights are trained"
        if run.training_metadata["params"].get("train.include_validation"):
            reason = "train.include_validation trains on the validation data"
        raise InputError(f"{run.snapshot.name} has no validation accuracy: {reason}")
    for split_name, accuracy in accuracies.items():
        scores = {VALIDATION_SETTING: Scores(np.array([[accuracy]]), "seeds", "")}
        yield _identify_validation_set(run, split_name), _create_run(run, scores, {})


def _identify_validation_set(run: StoredRun, split_name: str) -> _ValidationSet:
    """Preprocessing, such as `data.size`, is a hyperparameter, so the pixels are not part of the identity."""
    params, data_params = run.training_metadata["params"], run.requested_params.get("data", {})
    digest = hash_values(data_params.get("source"), data_params.get("split_seed", 0))
    if run.is_zero_shot:
        # One split's validation classes can be another's test classes, so the splits are never pooled.
        title = f"Zero-shot on {params['zero_shot.data']}, validation classes of the {split_name} split"
        return _ValidationSet(title, digest, split_name)
    source = params["data.source"]
    index_hash = run.training_metadata["provenance"]["data"][VALIDATION_EPISODES_FILE.as_posix()]
    if index_hash == EMPTY_EPISODE_INDEX_HASH:
        digest += _read_class_task(run).digest
        return _ValidationSet(f"Validation images of {source}", digest, notes=(IMAGE_VALIDATION_NOTE,))
    return _ValidationSet(f"Validation episodes of {source}", digest + index_hash)


def _read_validation_accuracies(run: StoredRun) -> dict[str, float]:
    if run.is_zero_shot:
        return {
            name: values["val_accuracy"] for name, values in run.metrics.items() if "val_accuracy" in values
        }
    return {} if run.validation_accuracy is None else {"": run.validation_accuracy}


def _create_class_task(labels: Collection[object]) -> Task:
    return Task(format_count(len(labels), "class"), hash_values(sorted(map(str, labels))))


def _read_class_task(run: StoredRun) -> Task:
    """Identify the classes of a split by image. The last `dvc repro` is kept without its model."""
    if not run.evaluation_metadata:
        return _create_class_task(run.snapshot.read_json(MODEL_DIRECTORY / "classes.json")["labels"])
    details = run.snapshot.read_json(EVALUATE_DIRECTORY / "mistakes.json")
    labels = [*details["classes"], *details.get("unscored", [])]
    if detection := details.get("detection"):  # rejecting the other classes is not the task of naming them
        labels = [label if label == detection["normal_label"] else f"{label} (anomaly)" for label in labels]
    return _create_class_task(labels)


def _identify_test_task(run: StoredRun, setting_name: str) -> Task:
    if setting_name == ALL_CLASSES_SETTING:
        return _read_class_task(run)
    setting = Setting.parse(setting_name)
    return Task(
        setting.dataset if setting and setting.dataset else run.training_metadata["params"]["data.source"]
    )


def _read_training_inputs(run: StoredRun) -> dict[str, InputHash]:
    inputs = {}
    for path, digest in run.training_metadata["provenance"]["data"].items():
        name, prefixes = TRAINING_INPUTS.get(path, (path, ()))
        if (path, digest) != (ENCODER_MANIFEST, EMPTY_MANIFEST_HASH):
            inputs[name] = InputHash(digest, prefixes)
    return inputs


def _read_few_shot_scores(run: StoredRun) -> tuple[dict[str, Scores], dict[str, InputHash]]:
    """Return the test scores, and the hashes of the test images and episodes."""
    samples_by_setting = {name: Samples.model_validate(values) for name, values in run.samples.items()}
    has_pixel_hashes = all(samples.pixel_hash is not None for samples in samples_by_setting.values())
    default_pixel_hash = "" if has_pixel_hashes else _hash_test_images(run)
    scores, pixel_hashes, episode_hashes = {}, set(), {}
    for name, samples in samples_by_setting.items():
        pixel_hashes.add(pixel_hash := samples.pixel_hash or default_pixel_hash)
        # Transductive episodes derive from the inductive ones, and exist only for some methods.
        if not ((setting := Setting.parse(name)) and setting.transductive):
            episode_hashes[name] = samples.selection_hash
        scores[name] = Scores(
            np.array([samples.accuracies]),
            samples.unit,
            pairing_key=samples.selection_hash + pixel_hash,
            image_half_width=samples.ci95,
            class_recalls=None if samples.class_recalls is None else np.array([samples.class_recalls]),
            image_groups=samples.groups,
            task=_identify_test_task(run, name),
        )
    return scores, {
        "test images": InputHash(hash_values(sorted(pixel_hashes)), IMAGE_PREFIXES),
        "test episodes": InputHash(hash_values(episode_hashes), TEST_EPISODE_PREFIXES),
    }


def _hash_test_images(run: StoredRun) -> str:
    """Releases up to 0.2.0 stored no pixel hash. If the images are missing too, the run is unpaired."""
    with suppress(InputError):
        return run.hash_file(PREPARED_DIRECTORY / "test/images.npy")
    return run.result_hash


def _read_zero_shot_scores(run: StoredRun) -> dict[str, Scores]:
    metadata = run.training_metadata
    pixel_hash, scores = metadata.get("pixels", metadata["provenance"]["features"]), {}
    for split_name, details in run.samples.items():
        recalls = details["per_class"]
        values, pairing_key = np.array([list(recalls.values())]), hash_values(pixel_hash, list(recalls))
        scores[split_name] = Scores(values, "classes", pairing_key, task=_create_class_task(recalls))
    return scores


def _read_zero_shot_inputs(run: StoredRun) -> dict[str, InputHash]:
    metadata = run.training_metadata
    feature_hash, attribute_hash = metadata["provenance"]["features"], metadata["provenance"]["attributes"]
    inputs = {"features": InputHash(feature_hash, FEATURE_PREFIXES)}
    # Releases up to 0.2.0, which have no "asked" key, also stored a hash for built-in attributes.
    if attribute_hash and ("asked" in metadata or run.model_directory.parent.name == "own"):
        inputs["attributes"] = InputHash(attribute_hash, ("zero_shot.attributes",))
    return inputs
