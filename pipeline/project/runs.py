"""Reading the runs that a snapshot contains, for MLflow, the report and `fewshot compare`."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.constants import CURVE_NAMES, CurvePoint
from ..core.io import hash_values
from .legacy import read_locked_params
from .paths import EVALUATE_DIRECTORY, MODEL_DIRECTORY, TRAIN_DIRECTORY, ZERO_SHOT_DIRECTORY
from .revisions import Snapshot

METADATA_FILENAME = "run.json"


@dataclass
class StoredRun:
    """A model and its evaluation, if it has one, as the stages wrote them. Files are read on demand."""

    snapshot: Snapshot
    training_metadata: dict[str, Any]  # the model's run.json
    model_directory: Path
    stage: str  # the stage that evaluates the model
    evaluation_metadata: dict[str, Any] | None = None  # that stage's run.json

    @property
    def is_zero_shot(self) -> bool:
        return self.model_directory != MODEL_DIRECTORY

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return self._read_evaluation("metrics.json", zero_shot_key="metrics")

    @cached_property
    def samples(self) -> dict[str, Any]:
        """The per-episode or per-class accuracies from which each metric is computed."""
        return self._read_evaluation("episodes.json", zero_shot_key="splits")

    @cached_property
    def verification(self) -> dict[str, Any]:
        path = EVALUATE_DIRECTORY / "verification.json"
        return (
            self.snapshot.read_json(path) if not self.is_zero_shot and self.snapshot.has_output(path) else {}
        )

    @cached_property
    def curves(self) -> dict[str, list[CurvePoint]]:
        if self.is_zero_shot:
            return {}
        return {name: self.snapshot.read_json(TRAIN_DIRECTORY / f"{name}.json") for name in CURVE_NAMES}

    @cached_property
    def validation_accuracy(self) -> float | None:
        """The validation accuracy of a few-shot model; None if it was not validated."""
        return get_validation_accuracy(self.training_metadata, self.curves.get("val_accuracy", []))

    @cached_property
    def result_hash(self) -> str:
        """The hash of the training key and the scores, regardless of the code and machine that evaluated."""
        return hash_values(self.training_metadata["key"], self.metrics, self.samples)

    @cached_property
    def weights_hash(self) -> str:
        weights_file = self.model_directory / "model.safetensors"
        return self.training_metadata.get("weights") or self.hash_file(weights_file)

    @cached_property
    def requested_params(self) -> dict[str, Any]:
        """The values of params.yaml that produced the run, with `auto` unresolved."""
        if "asked" not in self.training_metadata:
            return read_locked_params(self.snapshot, self.stage)
        params = dict(self.training_metadata["asked"])
        for name, value in (self.evaluation_metadata or {}).get("asked", {}).items():
            params[name] = params.get(name, {}) | value if isinstance(value, dict) else value
        return params

    def hash_file(self, path: Path) -> str:
        """Return the SHA-256 of a file in the run's snapshot."""
        with self.snapshot.open(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    def _read_evaluation(self, filename: str, zero_shot_key: str) -> dict[str, Any]:
        if not self.evaluation_metadata:
            return {}
        if self.is_zero_shot:
            return self.evaluation_metadata[zero_shot_key]
        return self.snapshot.read_json(EVALUATE_DIRECTORY / filename)


def get_validation_accuracy(training_metadata: dict[str, Any], curve: list[CurvePoint]) -> float | None:
    """Return the validation accuracy of the weights that training kept, or None without validation.

    That is the curve's maximum, unless pretrained weights were kept because training gained too little.
    """
    points = [point for point in curve if "val_accuracy" in point]
    if not points:
        return None
    weights_hash = training_metadata.get("weights")
    if weights_hash and weights_hash == training_metadata["provenance"].get("initial_weights"):
        return points[0]["val_accuracy"]
    return max(point["val_accuracy"] for point in points)


def read_stored_runs(snapshot: Snapshot) -> list[StoredRun]:
    """Read the few-shot run, if there is one, and the zero-shot runs."""
    runs = [read_few_shot_run(snapshot)] if snapshot.has_output(TRAIN_DIRECTORY / METADATA_FILENAME) else []
    return runs + [
        read_zero_shot_run(snapshot, name)
        for name in snapshot.list_outputs(ZERO_SHOT_DIRECTORY)
        if "." not in name and snapshot.has_output(ZERO_SHOT_DIRECTORY / name / METADATA_FILENAME)
    ]


def read_few_shot_run(snapshot: Snapshot) -> StoredRun:
    """Read the outputs of the `train` and `evaluate` stages."""
    training = snapshot.read_json(TRAIN_DIRECTORY / METADATA_FILENAME)
    evaluation_file = EVALUATE_DIRECTORY / METADATA_FILENAME
    evaluation = snapshot.read_json(evaluation_file) if snapshot.has_output(evaluation_file) else {}
    # A pipeline that stops after `train` leaves the evaluation of the previous model.
    is_same_model = all(evaluation.get(key) == training.get(key) for key in ("key", "weights"))
    return StoredRun(snapshot, training, MODEL_DIRECTORY, "evaluate", evaluation if is_same_model else None)


def read_zero_shot_run(snapshot: Snapshot, dataset_name: str) -> StoredRun:
    """Read the outputs of the `zero_shot` stage, which both fits and evaluates a model."""
    directory = ZERO_SHOT_DIRECTORY / dataset_name
    metadata = snapshot.read_json(directory / METADATA_FILENAME)
    return StoredRun(snapshot, metadata, directory / "model", f"zero_shot@{dataset_name}", metadata)
