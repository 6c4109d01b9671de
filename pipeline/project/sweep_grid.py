"""Parsing and validating the grid of a sweep.

Validation runs this module as a subprocess in the project, so that it imports the project's own copy of
`pipeline`, with the user's methods and parameters.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from ..core.config import flatten_dict, read_yaml, resolve_auto
from ..core.errors import InputError, use_argument_style
from ..core.formatting import format_list
from ..core.io import hash_values, read_json, write_json
from ..core.process import exit_on_error, reduce_garbage_collection
from ..model.config import resolve_model_params
from .config import Params, write_params
from .manifests import PATH_KEYS, ManifestBuilder
from .paths import PARAMS_FILE

type Overrides = dict[str, Any]  # values of params.yaml, by dotted key

# `dvc exp run` needs a "+" before a key that params.yaml lacks. Here it is optional.
ASSIGNMENT_PATTERN = re.compile(r"\+*(?P<key>\w+(?:\.\w+)*)=(?P<values>.+)", re.DOTALL)


@dataclass(frozen=True)
class GridPoint:
    """One validated combination of values."""

    overrides: Overrides
    params_text: str  # params.yaml with the overrides
    digest: str  # of all the parameters, and the content of the files that they refer to
    input_paths: list[str]  # those files and directories, as params.yaml spells them


def expand_grid(assignments: Sequence[str]) -> list[Overrides]:
    """Return the Cartesian product of `KEY=A,B` assignments. The values are a YAML flow sequence."""
    values_by_key: dict[str, list[Any]] = {}
    for assignment in assignments:
        if not (match := ASSIGNMENT_PATTERN.fullmatch(assignment)):
            raise InputError(f"-S {assignment}: expected KEY=VALUE,VALUE, as in -S seed=0,1,2")
        if (key := match["key"]) in values_by_key:
            raise InputError(f"-S {key} is set twice; list all its values in one option")
        try:
            values = YAML(typ="safe").load(f"[{match['values']}]")
            # JSON distinguishes 1 from true, and turns a YAML date back into text.
            unique_values = dict.fromkeys(json.dumps(value, default=str) for value in values)
        except YAMLError, TypeError:
            unique_values = {}
        if not unique_values:
            raise InputError(
                f"-S {assignment}: expected comma-separated YAML values; put a value that contains "
                "any of , [ ] { } # in double quotes"
            )
        values_by_key[key] = list(map(json.loads, unique_values))
    combinations = itertools.product(*values_by_key.values())
    return [dict(zip(values_by_key, values, strict=True)) for values in combinations]


def format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def format_overrides(overrides: Overrides) -> str:
    return " ".join(f"{key}={format_value(value)}" for key, value in overrides.items())


def validate_grid(project_root: Path, grid: list[Overrides]) -> list[GridPoint]:
    """Validate every point with the project's code, or raise an `InputError` that lists the causes."""
    with tempfile.TemporaryDirectory() as directory:
        write_json(path := Path(directory, "grid.json"), [list(overrides.items()) for overrides in grid])
        process = subprocess.run(
            [sys.executable, "-m", __name__, path],
            cwd=project_root,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
        if process.returncode:
            raise InputError(f"no experiment was run: {extract_cause(process.stderr)}")
        return [
            GridPoint(**values | {"overrides": overrides})
            for overrides, values in zip(grid, read_json(path), strict=True)
        ]


def extract_cause(log: str) -> str:
    """Return a command's own error message or, without one, the end of its log."""
    log, separator, dvc_message = log.replace("\r", "\n").strip().partition("ERROR: ")
    if separator and "exited with" not in dvc_message:  # DVC itself failed, and not a stage
        return dvc_message.strip()
    if match := re.search(r"^error: (.+)", log, re.MULTILINE | re.DOTALL):
        return match[1].strip()
    if match := re.search(r'.*^ +(File ".+)', log, re.MULTILINE | re.DOTALL):  # a traceback's last frame
        return match[1].strip()
    return dvc_message.strip() or log.rpartition("\n")[2]


def create_grid_points(grid: list[Overrides]) -> list[GridPoint]:
    """Validate `grid` in this process, whose working directory must be the project."""
    points, labels_by_error = [], dict[str, list[str]]()
    for overrides in grid:
        try:
            points.append(_create_grid_point(overrides))
        except InputError as error:
            labels_by_error.setdefault(str(error), []).append(format_overrides(overrides))
    if labels_by_error:
        errors = [
            f"{label}{f' and {len(others)} more' if others else ''}: {error}".replace("\n", "\n  ")
            for error, (label, *others) in labels_by_error.items()
        ]
        raise InputError(f"{len(grid) - len(points)} of {len(grid)} points are invalid:{format_list(errors)}")
    return points


def _create_grid_point(overrides: Overrides) -> GridPoint:
    params_text = _apply_overrides(overrides)
    params = Params.from_values(YAML(typ="safe").load(params_text), PARAMS_FILE)
    # Without the parameters that name no file, most points share one scan of the data.
    input_params = params.model_dump() | {
        "seed": 0,
        "model": {"encoder": params.model.encoder},
        "train": {"start_from": params.train.start_from},
    }
    data_hash, kind = _scan_inputs(Path.cwd(), json.dumps(input_params))
    resolve_model_params(params.model, kind)
    values = flatten_dict(params.model_dump())
    paths = dict.fromkeys([*(values[key] for key in PATH_KEYS), *params.evaluate.also_on])
    input_paths = [path for path in paths if path and os.path.exists(path)]
    return GridPoint(overrides, params_text, hash_values(values, data_hash), input_paths)


def _apply_overrides(overrides: Overrides) -> str:
    """Return the text of params.yaml with `overrides`."""
    leaf_keys = flatten_dict(read_yaml(PARAMS_FILE)) | overrides
    for key, parent in itertools.product(overrides, leaf_keys):
        if key.startswith(f"{parent}."):
            raise InputError(f"{key}: no such key; {parent} is set to a value")
    with tempfile.TemporaryDirectory() as directory:
        path = shutil.copyfile(PARAMS_FILE, Path(directory, PARAMS_FILE))
        write_params(path, overrides)
        return path.read_text("utf-8")


@cache
def _scan_inputs(project_root: Path, params_json: str) -> tuple[str, str]:
    """Return the hash of the `inputs` stage's manifests, and the kind of the images."""
    params = Params.model_validate_json(params_json)
    manifests = ManifestBuilder(params).build_manifests()
    return hash_values(manifests), resolve_auto(params.data.kind, manifests["images"]["description"]["kind"])


def _validate_grid_file(path: Path) -> None:
    """Replace the overrides in a JSON file with their grid points."""
    points = create_grid_points(list(map(dict, read_json(path))))
    write_json(path, list(map(asdict, points)))


if __name__ == "__main__":
    reduce_garbage_collection()
    with exit_on_error(), use_argument_style("stage"):
        _validate_grid_file(Path(sys.argv[1]))
