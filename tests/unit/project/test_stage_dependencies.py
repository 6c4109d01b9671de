"""The stages that a change invalidates, according to dvc.yaml. tests/e2e/test_dvc.py checks real DVC."""

from pathlib import Path

import pytest
from helpers import ROOT

from pipeline.core.config import read_yaml
from pipeline.project.stage_dependencies import list_stage_dependencies

STAGES = {name: stage.get("do", stage) for name, stage in read_yaml(ROOT / "dvc.yaml")["stages"].items()}


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("model.distance", {"train"}),
        ("model.options.power", {"train"}),
        ("seed", {"train", "zero_shot"}),
        ("data.size", {"preprocess"}),
        ("evaluate.seed", {"episodes", "evaluate"}),
        ("zero_shot.method", {"zero_shot"}),
    ],
)
def test_parameter_invalidates_only_its_stages(key, expected):
    assert expected == {
        name
        for name, stage in STAGES.items()
        if any(f"{key}.".startswith(f"{prefix}.") for prefix in stage.get("params", []))
    }


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["cli", "api", "project", "tracking", "__init__.py"], set()),
        (["reporting"], {"report"}),
        (["methods/__init__.py", "methods/new.py"], {"train", "evaluate", "zero_shot"}),
        (["training/new.py"], {"train", "evaluate"}),
        (["zero_shot/new.py"], {"zero_shot"}),
        (["evaluation/new.py"], {"episodes", "evaluate", "report"}),
        (
            ["data/layouts", "data/sources", "data/download.py"],
            {"download", "preprocess", "features", "evaluate", "report"},
        ),
    ],
)
def test_code_invalidates_only_its_stages(paths, expected, monkeypatch):
    monkeypatch.chdir(ROOT)
    for path in paths:
        assert expected == {
            name
            for name in STAGES
            if any(map(Path("pipeline", path).is_relative_to, list_stage_dependencies(name)))
        }


def test_every_code_dependency_exists():
    dependencies = [path for stage in STAGES.values() for path in stage.get("deps", [])]
    code_paths = [path for path in dependencies if path.startswith(("pipeline/", "stages/"))]
    assert code_paths and not [path for path in code_paths if not (ROOT / path).exists()]
