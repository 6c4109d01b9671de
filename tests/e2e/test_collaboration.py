"""Experiment queues, shared remotes and the model registry."""

import base64
import json
import re
import shlex
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest
import requests
from helpers import (
    TINY_PARAMS,
    Project,
    create_drawing_directory,
    create_photo_directory,
    create_textured_photo,
    read_manual_blocks,
    wait_until,
)

from pipeline import Classifier
from pipeline.project.scaffold import create_project

pytestmark = pytest.mark.slow
COMMIT_TAG = "mlflow.source.git.commit"


def assert_logged_model_predicts(project, run, tmp_path):
    support = create_drawing_directory(tmp_path / run.info.run_id, [0, 1])
    with chdir(project.directory):
        classifier = Classifier(support, model=f"runs:/{run.info.run_id}/model")
    assert classifier.predict([support / "class 0/0_0.png"])[0].label == "class 0"


def test_two_queue_workers_create_one_store_and_log_every_run(tmp_path):
    project = Project.create_tiny(tmp_path / "project", {"zero_shot.datasets": []})
    project.run("dvc exp run --queue -S seed=0,1")
    project.run("dvc queue start -j 2")
    try:
        wait_until(
            lambda: not re.search("Queued|Running", project.run("dvc queue status")), 900, interval_seconds=10
        )
        assert project.run("dvc queue status").count("Success") == 2
    finally:
        project.run("dvc queue stop --kill")
    project.run("fewshot record")
    runs = project.list_runs()
    experiment_names = project.run("dvc exp list --name-only").split()
    assert sorted(run.data.tags["dvc.experiment"] for run in runs) == sorted(experiment_names)
    for run in runs:
        assert run.info.status == "FINISHED"
        assert_logged_model_predicts(project, run, tmp_path)
    assert [(row["seeds"], row["5way_1shot.over"]) for row in project.compare_runs()] == [("2", "episodes")]


@pytest.fixture
def s3_remote(project):
    """Make a local S3 server the project's default remote."""
    import boto3  # installed only for the slow tests

    project.env |= {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with project.run_server("moto_server -H 127.0.0.1 -p {port}") as url:
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}
        boto3.client("s3", endpoint_url=url, **keys).create_bucket(Bucket="shared")
        project.run("dvc remote add -d shared s3://shared/cache")
        project.run(f"dvc remote modify shared endpointurl {url}")
        yield


def test_clone_pulls_all_results_from_s3_and_runs_no_stage(project, s3_remote, tmp_path):
    project.commit()
    project.run(f"git clone --bare . {tmp_path / 'origin'}")
    project.run(f"git remote add origin {tmp_path / 'origin'}")
    project.run("dvc push --run-cache")
    project.run("dvc exp run --temp -n cosine -S model.distance=cosine")
    project.run("dvc exp push origin cosine --run-cache")

    project.run(f"git clone {tmp_path / 'origin'} {tmp_path / 'clone'}")
    clone = Project(tmp_path / "clone", **project.env)
    clone.run("dvc pull --run-cache")
    assert clone.run_and_list_stages() == []
    clone.run("dvc exp pull origin cosine --run-cache")
    assert "excludes training variance" in clone.run("fewshot compare workspace cosine")
    assert clone.run_and_list_stages("dvc exp run -S model.distance=cosine") == []
    clone.run("fewshot record")
    clone.run("git checkout .")
    clone.run("dvc checkout")
    clone.commit()

    moved = Project(clone.directory.rename(tmp_path / "moved"), **clone.env)
    with moved.run_server("fewshot ui --port {port}") as url:
        query = {"experiment_ids": ["1"], "filter": "params.`model.method` = 'prototypical'"}
        runs = requests.post(f"{url}/api/2.0/mlflow/runs/search", json=query, timeout=60).json()["runs"]
        assert len(runs) == 2
        for run in runs:
            query = {"run_id": run["info"]["run_id"], "metric_key": "loss", "max_results": 1000}
            history = requests.get(f"{url}/api/2.0/mlflow/metrics/get-history", query, timeout=60).json()
            assert len(history["metrics"]) == TINY_PARAMS["train.episodes"]
    assert_logged_model_predicts(moved, moved.list_runs()[0], tmp_path)
    commit_by_distance = {
        run.data.params["model.distance"]: moved.get_logged_model_of(run).tags[COMMIT_TAG]
        for run in moved.list_runs()
    }
    assert commit_by_distance == {
        "cosine": project.get_head_commit(),  # the experiment's base commit
        "euclidean": project.run("git rev-parse HEAD~").strip(),  # the commit that added the results
    }


def test_documented_commands_share_experiments_of_a_customized_repository(tmp_path):
    """A subdirectory, a symlink cache, images in DVC, an untracked method, and a colleague with autocrlf."""
    Project(tmp_path).run("git init --bare origin")
    Project(tmp_path).run("git clone origin author")
    create_project(tmp_path / "author/models", "demo", None, None)
    author = Project(tmp_path / "author/models")
    create_photo_directory(author / "data/raw", range(4), images=4, create_image=create_textured_photo)
    values = {"data.source": "data/raw", "data.size": 16, "model.encoder": "pixels", "train.episodes": 0}
    author.set_params(
        TINY_PARAMS | values | {"zero_shot.datasets": [], "train.way": "auto", "evaluate.ways": "auto"}
    )
    author.append(".dvc/config", "[cache]\n    type = symlink\n")
    author.run(f"dvc remote add -d shared {tmp_path / 'remote'}")
    author.run("dvc add data/raw")
    author.commit()

    author.append("pipeline/methods/mine.py", "from .ridge import Ridge\nclass Mine(Ridge): ...\n")
    author.append("pipeline/methods/__init__.py", "from .mine import Mine\nMETHODS['mine'] = Mine\n")
    author.run("dvc exp run --temp -n mine -S model.method=mine")
    commit = author.run("git for-each-ref --format=%(objectname) refs/exps/??/*/mine").strip()
    assert "class Mine" in author.run(f"git show {commit}:./pipeline/methods/mine.py")

    [block] = (block for block in read_manual_blocks("docs/team.md", "sh") if "# anyone else" in block)
    _, author_commands, colleague_commands = block.split("\n\n")
    author.run("git push")
    Project(tmp_path).run("git clone --config core.autocrlf=true origin colleague")
    colleague = Project(tmp_path / "colleague/models")
    author.run(f"bash -ec {shlex.quote(author_commands)}")
    assert "data/raw/" not in author.run("git log --all --name-only")
    output = colleague.run(
        f"bash -ec {shlex.quote(colleague_commands.replace('fewshot ui', 'fewshot record'))}"
    )
    assert re.findall(r"Running stage '(\w+)", output) == ["inputs"]
    assert re.search(r"\| mine .*\| mine", output) and "warning" not in output
    assert sorted(run.data.params["model.method"] for run in colleague.list_runs()) == ["mine", "ridge"]
    assert {colleague.get_logged_model_of(run).status for run in colleague.list_runs()} == {"READY"}


def test_registered_model_matches_the_predict_command(project, tmp_path):
    support = create_drawing_directory(tmp_path / "support", [0, 1], 2)
    queries = create_drawing_directory(tmp_path / "queries", [0, 1], 2, first=5)
    (support / "class 0").rename(support / "007")  # a label that must not be parsed as a number
    command = f"fewshot predict --json --support {support} {queries}"
    expected = json.loads(project.run(command, stderr=subprocess.DEVNULL))
    label_by_path = {path: path.parent.name for path in support.glob("*/*")}
    label_by_path |= {Path(row.pop("path")): None for row in expected}
    rows = [
        {"image": base64.b64encode(path.read_bytes()).decode(), "label": label}
        for path, label in label_by_path.items()
    ]

    # The host application has its own package called `pipeline`.
    (tmp_path / "host/pipeline").mkdir(parents=True)
    (tmp_path / "host/pipeline/__init__.py").write_text("IS_HOST_PACKAGE = True\n")
    host = Project(tmp_path / "host", MLFLOW_TRACKING_URI=f"sqlite:///{project / 'mlflow.db'}")
    (host / "rows.json").write_text(json.dumps(rows))
    (host / "host.py").write_text(
        "import json, mlflow, pandas, pipeline\n"
        f"mlflow.register_model('runs:/{project.list_runs()[0].info.run_id}/model', 'characters')\n"
        "model = mlflow.pyfunc.load_model('models:/characters/1')\n"
        "model.predict(model.input_example)\n"
        "predictions = model.predict(pandas.DataFrame(json.load(open('rows.json'))))\n"
        "json.dump(predictions.to_dict('records'), open('predictions.json', 'w'))\n"
        "assert pipeline.IS_HOST_PACKAGE\n"
    )
    host.run("python host.py")
    command = "mlflow models serve -m models:/characters/1 --env-manager local -h 127.0.0.1 -p {port}"
    with host.run_server(command) as url:
        response = requests.post(f"{url}/invocations", json={"dataframe_records": rows}, timeout=120)
    for predictions in (response.json()["predictions"], host.read_json("predictions.json")):
        assert predictions == [pytest.approx(row, abs=1e-5) for row in expected]
