"""The layout of a project. The constants are relative to the directory that contains dvc.yaml."""

import os
from pathlib import Path

from ..core.constants import ENCODER_ALIASES

DVC_FILE = Path("dvc.yaml")
PARAMS_FILE = Path("params.yaml")
INPUTS_DIRECTORY = Path("data/fewshot_inputs")
DOWNLOADS_DIRECTORY = Path("data/fewshot_downloads")
PREPARED_DIRECTORY = Path("data/prepared")
UNLABELED_FILE = PREPARED_DIRECTORY / "train/unlabeled.npy"  # only with `data.unlabeled`
VALIDATION_EPISODES_FILE = Path("data/episodes/val.safetensors")
TEST_EPISODES_FILE = Path("data/episodes/test.safetensors")
FEATURES_DIRECTORY = Path("data/features")

MODEL_DIRECTORY = Path("results/model")
TRAIN_DIRECTORY = Path("results/train")
EVALUATE_DIRECTORY = Path("results/evaluate")
ZERO_SHOT_DIRECTORY = Path("results/zero_shot")
REPORT_DIRECTORY = Path("results/report")
CACHE_DIRECTORY = Path(".fewshot")


def find_project_root() -> Path:
    """Return the real project's directory, even inside the temporary copy of a queued experiment."""
    if "DVC_ROOT" in os.environ:
        return Path(os.environ["DVC_ROOT"]).resolve()
    current = Path.cwd()
    return next((path for path in (current, *current.parents) if (path / DVC_FILE).exists()), current)


def get_cache_directory(name: str) -> Path:
    """Return a git-ignored directory that survives DVC's removal of a stage's outputs, and create it."""
    directory = find_project_root() / CACHE_DIRECTORY / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def resolve_project_path(value: str) -> str:
    """Resolve a value of params.yaml that may name a file or a directory.

    The temporary copy of an experiment has only the files in Git, so data is looked up in the real project.
    """
    path, project_root = os.path.expanduser(value), find_project_root()
    if (value.endswith(".yaml") and os.path.exists(path)) or project_root == Path.cwd():
        return path
    return str(project_root / path) if os.path.exists(project_root / path) else path


def resolve_encoder_path(value: str) -> str:
    """As `resolve_project_path`, but an alias such as `photos` takes precedence over a directory."""
    return ENCODER_ALIASES.get(value) or resolve_project_path(value)
