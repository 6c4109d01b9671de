"""The content of an MLflow run: one model, with at most one evaluation."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mlflow.utils import mlflow_tags

from ..core.constants import CurvePoint

EXPERIMENT_TAG = "dvc.experiment"


class Provenance(NamedTuple):
    """The code and parameters that produced a result. The field names are keys of stored files."""

    params: str  # the text of params.yaml
    commit: str = ""  # empty if unknown
    patch: str = ""  # the diff of the code against that commit
    experiment: str = ""  # the name of the DVC experiment

    def to_tags(self) -> dict[str, str]:
        """Return MLflow's source tags, without the unknown ones."""
        tags = {
            mlflow_tags.MLFLOW_SOURCE_NAME: "dvc.yaml",
            mlflow_tags.MLFLOW_SOURCE_TYPE: "LOCAL",
            mlflow_tags.MLFLOW_GIT_COMMIT: self.commit,
            mlflow_tags.MLFLOW_GIT_DIRTY: self.commit and json.dumps(bool(self.patch)),
            EXPERIMENT_TAG: self.experiment,
        }
        return {key: value for key, value in tags.items() if value}


class DatasetRecord(NamedTuple):
    name: str
    digest: str
    path: str
    context: str  # training, validation or testing


@dataclass
class TrainingRecord:
    key: str  # hash of the parameters, data, code and environment
    params: dict[str, object]
    changed_params: dict[str, object]  # the values of params.yaml that differ from the defaults
    tags: dict[str, object]
    datasets: list[DatasetRecord]
    commands: list[str]  # reproduce the model
    get_provenance: Callable[[], Provenance]  # lazy: it may search the Git history


@dataclass
class EvaluationRecord:
    key: str  # hash of the training key and the scores
    params: dict[str, object]
    changed_params: dict[str, object]  # including those of the training
    metrics: dict[str, float]
    dataset: DatasetRecord
    commands: list[str]  # reproduce the model and the evaluation
    get_provenance: Callable[[], Provenance]


@dataclass
class RunRecord:
    training: TrainingRecord
    weights_hash: str
    copy_model: Callable[[Path], None]  # writes model/ and its code, library/, into a directory
    curve: list[CurvePoint] = field(default_factory=list)
    evaluation: EvaluationRecord | None = None
    report_files: dict[str, bytes] = field(default_factory=dict)
    validation_accuracy: float | None = None  # of the weights that training kept


def stringify_values(values: Mapping[str, object]) -> dict[str, str]:
    """Convert the values to strings, which MLflow requires of params and tags."""
    return {key: str(value) for key, value in values.items()}
