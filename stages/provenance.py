"""The metadata in a stage's run.json. It is identical between identical runs: no timestamp, no host name."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from pipeline.core.config import read_yaml
from pipeline.core.device import describe_device
from pipeline.core.io import hash_path, hash_values
from pipeline.project.paths import PARAMS_FILE
from pipeline.project.stage_dependencies import list_stage_dependencies


def create_run_metadata(
    stage: str, name: str, params: dict[str, Any], device: torch.device, **extra_provenance: object
) -> dict[str, Any]:
    """Create the content of run.json. Its key is a hash of `params` and the provenance."""
    provenance = collect_provenance(stage, device) | extra_provenance
    return {"key": hash_values(params, provenance), "name": name, "params": params, "provenance": provenance}


def collect_provenance(stage: str, device: torch.device) -> dict[str, Any]:
    """Describe the environment, and hash the dependencies except results, which have their own run.json."""
    hashes = {
        path: hash_path(Path(path))
        for path in list_stage_dependencies(stage)
        if not path.startswith("results/")
    }
    package_versions = {name: version(name) for name in ("torch", "numpy", "pillow")}
    return {
        "data": {path: digest for path, digest in hashes.items() if path.startswith("data/")},
        "code": hash_values([digest for path, digest in hashes.items() if not path.startswith("data/")]),
        "versions": {"python": platform.python_version()} | package_versions,
        "hardware": describe_device(device),
    }


def read_requested_params(*dotted_keys: str) -> dict[str, Any]:
    """Read sections or single keys of params.yaml, with `auto` unresolved.

    They label and reproduce a run. Its key depends only on the resolved values.
    """
    params, selected = read_yaml(PARAMS_FILE), {}
    for dotted_key in dotted_keys:
        section, _, key = dotted_key.partition(".")
        if section in params:
            values = params[section]
            selected[section] = {name: values[name] for name in values if name == key} if key else values
    return selected
