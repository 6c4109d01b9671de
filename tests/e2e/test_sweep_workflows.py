"""The commands of docs/sweeps.md, with a smaller grid and the cheapest encoder."""

import csv
import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from helpers import Project, create_drawing_directory, read_manual_blocks, restore_sigint, wait_until

from pipeline.project.revisions import ExperimentIndex

pytestmark = pytest.mark.slow

CHEAP_PARAMS = {"model.encoder": "pixels", "train.episodes": 2}
NEW_METHODS = """
from .prototypical import Prototypical


class Working(Prototypical):
    pass


class Broken(Prototypical):
    def loss(self, *arguments):
        raise RuntimeError("the loss is not implemented")
"""
REGISTRATION = "from .new import Broken, Working\nMETHODS |= {'working': Working, 'broken': Broken}\n"


def list_experiment_names(project):
    return [experiment.name for experiment in ExperimentIndex(project.directory).list_for_head()]


def read_workspace_state(project):
    commands = ("status --porcelain", "diff", "diff --cached", "reflog", "reflog refs/exps/celery/stash --")
    return [project.run(f"git {command}") for command in commands], project.read_json(
        "results/train/run.json"
    )


def list_sweep_runs(project):
    return [run for run in project.list_runs() if run.data.params["model.encoder"] == "pixels"]


@contextmanager
def run_in_background(project, command, **options):
    process = project.start(command, stdin=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_local_sweep_resumes_names_failures_and_tests_the_winner(project):
    select, report = read_manual_blocks("docs/sweeps.md", "sh")[0].replace("0,1,2", "0").splitlines()
    select = select.replace("distance=euclidean,cosine", "method=working,broken")
    project.run("dvc exp run --queue --name queued -S model.distance=invalid")
    project.set_params(CHEAP_PARAMS)
    project.run("git add params.yaml")
    (project / "pipeline/methods/new.py").write_text(NEW_METHODS)
    project.append("pipeline/methods/__init__.py", REGISTRATION)
    workspace_state = read_workspace_state(project)

    with run_in_background(
        project, select.replace("--jobs 2", ""), stderr=subprocess.PIPE, preexec_fn=restore_sigint
    ) as process:
        assert any(line.startswith("[1/2") for line in process.stderr)
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 130
    assert not list(project.directory.glob(".fewshot/sweeps/clone-*"))
    [name] = list_experiment_names(project)

    output = project.run(select, fails=True)
    assert "1 already finished, 1 to run" in output and "Running working" not in output
    assert re.search(r"(?s)1 of 2 experiments failed.*model.method=broken.*loss is not implemented", output)
    assert re.search(rf"\| 1 .*\| {name} ", output) and "shot " not in output
    snapshot = ExperimentIndex(project.directory).get_snapshot(name)
    assert snapshot.read_bytes(Path("pipeline/methods/new.py")).decode() == NEW_METHODS
    assert "train" in snapshot.locked_stages and "evaluate" not in snapshot.locked_stages

    rows = csv.DictReader(project.run("dvc exp show --csv", stderr=None).splitlines())
    [dvc_row] = (row for row in rows if row["Experiment"] == name)
    [run] = (run for run in list_sweep_runs(project) if run.data.params["model.method"] == "working")
    assert float(dvc_row["val"]) == run.data.metrics["validation_accuracy"]
    assert f"| {float(dvc_row['val']) * 100:.2f} " in output

    latex = project.run(report.replace("distance=cosine", "method=working"), stderr=None)
    assert "\\toprule" in latex and "5-way 1-shot" in latex and "Zero-shot" not in latex
    [final_name] = set(list_experiment_names(project)) - {name}
    log = (project / f".fewshot/sweeps/{final_name}.log").read_text()
    assert "stages.evaluate" in log and "stages.train" not in log
    assert read_workspace_state(project) == workspace_state

    project.run("dvc exp run --run-all")
    assert "queued failed in the queue" in project.run("fewshot compare queued", fails=True)


def test_cluster_sweep_survives_a_killed_worker(project, tmp_path):
    *setup_commands, sweep = read_manual_blocks("docs/sweeps.md", "sh")[1].splitlines()
    project.set_params(CHEAP_PARAMS | {"evaluate.also_on": ["data/extra"]})
    create_drawing_directory(project / "data/extra", range(5), images=2)
    for command in setup_commands:
        project.run(command.partition("#")[0].replace("s3://bucket/fewshot", "../remote"))
    project.run("dvc add data/extra")  # the workers' `inputs` stage fails unless the sweep sends it

    with ExitStack() as stack:
        options = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
        url = stack.enter_context(Project(tmp_path).run_server(f"dask scheduler --port {{port}} {options}"))
        address, workers = url.replace("http", "tcp"), {}
        for directory in (tmp_path / "first", tmp_path / "second"):
            directory.mkdir()
            database = shutil.copy(project / "mlflow.db", directory)  # creating one takes seconds
            machine = Project(directory, MLFLOW_TRACKING_URI=f"sqlite:///{database}")
            command = f"dask worker {address} --nthreads 1 --local-directory . --no-nanny {options}"
            workers[directory] = stack.enter_context(run_in_background(machine, command))
        sweep = sweep.replace("tcp://10.0.0.1:8786", address).replace("0,1,2", "0")
        process = stack.enter_context(
            run_in_background(project, sweep, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        )
        wait_until(lambda: process.poll() is not None or all(any(path.rglob("*.log")) for path in workers))
        os.killpg(workers[tmp_path / "first"].pid, signal.SIGKILL)
        output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, output
    assert "| cosine" in output and "| euclidean" in output
    names = list_experiment_names(project)
    assert sorted(path.stem for path in (tmp_path / "second").rglob("*.log")) == sorted(names)
    assert "stages.preprocess" not in (project / f".fewshot/sweeps/{names[0]}.log").read_text()

    # The cluster and the remote are gone, so the results must be in the project.
    shutil.rmtree(tmp_path / "remote")
    output = project.run(sweep)
    assert "2 already finished, 0 to run" in output and "| cosine" in output
    distances = [run.data.params["model.distance"] for run in list_sweep_runs(project)]
    assert sorted(distances) == ["cosine", "euclidean"]
