"""The stages of dvc.yaml. Each reads its sections of params.yaml, calls pipeline/, and writes outputs."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.config import ConfigSection, read_yaml
from pipeline.core.errors import use_argument_style
from pipeline.core.io import read_json
from pipeline.core.logging import configure_logging
from pipeline.core.process import exit_on_error, reduce_garbage_collection
from pipeline.project.paths import INPUTS_DIRECTORY, PARAMS_FILE, UNLABELED_FILE
from pipeline.project.stage_dependencies import report_exception, validate_stage_imports

# Idle OpenMP threads spin for a long time by default, which starves other queue workers.
# This must be set before PyTorch is imported.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
reduce_garbage_collection()
configure_logging()
sys.excepthook = report_exception  # a stage's imports run before `run_stage` can catch their errors


def read_params_section[S: ConfigSection](name: str, schema: type[S]) -> S:
    """Read and validate one section of params.yaml."""
    return schema.from_values(read_yaml(PARAMS_FILE).get(name, {}), f"{PARAMS_FILE}, under {name}")


def read_training_seed() -> int:
    """Read the top-level `seed` of params.yaml."""
    return read_yaml(PARAMS_FILE)["seed"]


def read_manifest(name: str) -> Any:
    """Read a manifest that the `inputs` stage wrote."""
    return read_json(INPUTS_DIRECTORY / f"{name}.json")


def load_unlabeled_pixels() -> np.ndarray | None:
    """Open the preprocessed images of `data.unlabeled`, if it is set."""
    return np.load(UNLABELED_FILE, mmap_mode="r") if UNLABELED_FILE.exists() else None


def run_stage(main: Callable[[], None]) -> None:
    """Run a stage, which is named after the file that defines `main`, and report errors as messages."""
    stage_name = Path(main.__code__.co_filename).stem
    with exit_on_error(), use_argument_style("stage"):
        validate_stage_imports(stage_name)
        main()
        validate_stage_imports(stage_name)  # again, for lazy imports
