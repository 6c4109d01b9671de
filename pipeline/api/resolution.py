"""Resolving the `model` and `device` arguments. Inside a project, their defaults are the project's."""

import os
import tempfile
from pathlib import Path
from typing import Any, Literal

import torch

from ..core.config import read_yaml
from ..core.device import select_device
from ..core.errors import InputError, format_argument
from ..model.config import ModelConfig
from ..model.loading import ensure_on_device, load_or_create_model
from ..model.model import Model
from ..model.serialization import ModelAndHead
from ..project.paths import DVC_FILE, MODEL_DIRECTORY, PARAMS_FILE, ZERO_SHOT_DIRECTORY, find_project_root

type ModelSource = str | os.PathLike[str] | Model | ModelAndHead
type SupportKind = Literal["examples", "names", "attributes"]

DEFAULT_MODEL = "photos"
MLFLOW_SCHEMES = ("runs:/", "models:/", "mlflow-artifacts:/", "file:/")
PROJECT_MARKERS = (DVC_FILE, "stages/train.py", "pipeline/methods")  # other DVC projects may have two


def resolve_model(
    model: ModelSource | None, device: str, support_kind: SupportKind = "examples"
) -> ModelAndHead:
    """Load `model` unless it is already in memory. `support_kind` selects the default for None."""
    if isinstance(model, ModelAndHead):
        return model
    if isinstance(model, Model):
        return ModelAndHead(ensure_on_device(model, device))
    return load_named_model(resolve_model_name(model, support_kind), resolve_device(device))


def resolve_model_name(model: object, support_kind: SupportKind = "examples") -> str:
    """Return a path or name as a string, and for None the name of the default model."""
    if model is None:
        return _find_default_model(support_kind)
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model must be a directory, a name or a Model, not of type {type(model).__name__}")
    return os.path.expanduser(model)


def load_named_model(name: str, device: torch.device) -> ModelAndHead:
    """Load a model directory, a pretrained encoder or an MLflow URI."""
    if not name.startswith(MLFLOW_SCHEMES):
        return load_or_create_model(name, device)

    from ..project.recording import get_tracking_store
    from ..tracking.models import download_model

    with tempfile.TemporaryDirectory() as directory:
        return load_or_create_model(str(download_model(get_tracking_store(), name, Path(directory))), device)


def resolve_device(name: str) -> torch.device:
    """As `select_device`, but "auto" is the CPU inside a project that has `train.device: cpu`."""
    is_cpu_project = name == "auto" and read_project_params().get("train", {}).get("device") == "cpu"
    return select_device("cpu" if is_cpu_project else name, format_argument("device"))


def read_project_params() -> dict[str, Any]:
    """Return the enclosing project's params.yaml, or an empty dict outside a project."""
    return read_yaml(find_project_root() / PARAMS_FILE) if _is_in_project() else {}


def _is_in_project() -> bool:
    return all((find_project_root() / path).exists() for path in PROJECT_MARKERS)


def _find_default_model(support_kind: SupportKind) -> str:
    if support_kind != "attributes" and not _is_in_project():
        return DEFAULT_MODEL
    pattern = f"{ZERO_SHOT_DIRECTORY}/*/model" if support_kind == "attributes" else str(MODEL_DIRECTORY)
    directories = list(find_project_root().glob(pattern)) if _is_in_project() else []
    if support_kind == "names" and not any(map(_has_text_tower, directories)):
        return DEFAULT_MODEL
    if len(directories) != 1:
        cause = "several zero-shot models;" if directories else "no model for this task; run `dvc repro`, or"
        raise InputError(
            f"{find_project_root()} has {cause} set {format_argument('model')} to a directory, an MLflow "
            "URI, or `photos` for the default encoder of photographs"
        )
    return os.path.relpath(directories[0])


def _has_text_tower(directory: Path) -> bool:
    return "text" in (ModelConfig.from_directory(directory).architecture or {})
