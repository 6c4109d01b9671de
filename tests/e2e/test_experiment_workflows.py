"""The README's quick start, comparing experiments, and reproducing a logged run."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from helpers import Project, create_cub_archive, read_manual_blocks, render_in_browser

pytestmark = pytest.mark.slow


def test_readme_quick_start_compares_euclidean_with_cosine(tmp_path):
    values = {
        "zero_shot.datasets": ["cub"],
        "zero_shot.attributes": "sources/cub.yaml",
        "evaluate.ways": "auto",
    }
    project = Project.create_tiny(
        tmp_path / "project", values | {"cub.archive": str(create_cub_archive(tmp_path / "cub.tgz"))}
    )
    (project / ".venv").symlink_to(sys.prefix)
    activate, *steps = "".join(read_manual_blocks("README.md", "sh")[1:3]).splitlines()
    output_by_command, ui_html = {}, None
    for step in steps:
        command = step.partition(" #")[0].strip()
        if command != "fewshot ui":
            output_by_command[command] = project.run(f"bash -c {shlex.quote(f'{activate} && {step}')}")
            continue
        with (tmp_path / "ui").open("w") as log, project.run_server(command + " --port {port}", stdout=log):
            ui_html = render_in_browser(re.search("http.*", (tmp_path / "ui").read_text())[0], tmp_path)
        table = project.run("dvc exp show --only-changed")

    assert re.search(
        r"\| euclidean .* ± .*\| euclidean +\|\n\| cosine .* ± .*\| cosine",
        output_by_command["fewshot compare"],
    )
    assert not any("warning" in text for text in output_by_command.values())
    [header] = (line[:120] for line in table.splitlines() if "Experiment" in line)
    assert "model.distance" in header and header.count("shot ") == 4
    plots = json.loads(
        project.run("dvc plots diff euclidean cosine --json --split", stderr=subprocess.DEVNULL)
    )
    losses = plots["data"]["Training loss"][0]["anchor_definitions"]["<DVC_METRIC_DATA>"]
    first, second = (
        [row["loss"] for row in losses if row["rev"] == name] for name in ("euclidean", "cosine")
    )
    assert len(first) == len(second) == 40 and first != second
    assert project.read_json("results/train/run.json")["params"]["model.distance"] == "euclidean"
    assert "Zero-shot on CUB" in project.run("fewshot compare --html page.html")
    html = (project / "page.html").read_text()
    assert html.count("data:image") == 3 and "http" not in re.sub('"data:.*?"', "", html)
    assert len(project.list_runs()) == 2

    if ui_html is None:
        pytest.skip("only the check of the MLflow UI is skipped: it needs Chromium")
    for run in project.list_runs():
        assert run.info.run_name.startswith(f"distance={run.data.params['model.distance']}, ")
        assert run.info.run_name in ui_html and f">{run.data.metrics['20way_1shot.accuracy']}<" in ui_html


def test_compare_groups_runs_by_the_params_and_inputs_that_affect_scores(project):
    project.run("dvc exp run --temp -n few -S episodes.validation=5 evaluate")
    project.append("pipeline/methods/siamese.py", "# edited\n")
    project.run("dvc exp run -n edited evaluate")
    images = np.load(project / "data/prepared/test/images.npy")
    np.save(project / "data/prepared/test/images.npy", images ^ 1)
    project.run("dvc repro --single-item evaluate")

    default, few, modified, zero_shot = project.compare_runs()
    assert [row["experiments"] for row in (default, few, modified)] == ["HEAD edited", "few", "workspace"]
    assert (default["episodes.validation"], few["episodes.validation"]) == ("20", "5")
    assert default["test images"] == few["test images"] != modified["test images"]
    assert (few["5way_1shot.paired"], modified["5way_1shot.paired"]) == ("True", "False")
    assert float(zero_shot["generated.accuracy"]) == pytest.approx(
        project.read_json("results/zero_shot/generated.json")["generated"]["accuracy"], abs=1e-4
    )
    for baseline in ("few", "episodes.validation=5"):
        rows = project.compare_runs(f"HEAD few --baseline {baseline}")
        assert [row["baseline"] for row in rows[:2]] == ["False", "True"]
    assert "no experiment or Git revision" in project.run("fewshot compare --baseline fwe", fails=True)

    runs = project.list_runs()
    assert len(runs) == 4
    reevaluated, edited = runs[:2]
    assert edited.info.run_name.endswith("prototypical (edited)")
    assert project.get_logged_model_of(reevaluated).model_id == project.get_logged_model_of(edited).model_id
    artifacts = project.create_mlflow_client().list_artifacts(reevaluated.info.run_id)
    assert [file.path for file in artifacts] == ["code.patch", "params.yaml"]


def test_commands_in_the_run_description_reproduce_the_run(project):
    project.append("pipeline/training/mine.py", "WARMUP_STEPS = 7\n")
    project.append("pipeline/training/optimizers.py", "from .mine import WARMUP_STEPS\n")
    project.set_params({"model.distance": "cosine", "evaluate.episodes": 7})
    project.run("dvc repro evaluate")
    expected = [project.read_json(f"results/evaluate/{name}.json") for name in ("run", "episodes")]
    project.run("git stash --include-untracked")
    project.append("pipeline/training/optimizers.py", "WARMUP_STEPS = 9\n")
    project.commit()

    description = project.list_runs()[0].data.tags["mlflow.note.content"]
    for command in re.search("(?s)```sh\n(.*)```", description)[1].splitlines():
        project.run(command)
    assert [project.read_json(f"results/evaluate/{name}.json") for name in ("run", "episodes")] == expected
    assert len(project.list_runs()) == 2
