"""Logging to MLflow and loading from it, without DVC."""

import base64
import csv
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from unittest.mock import Mock

import mlflow
import pandas
import psutil
import pytest
import requests
import torch
from fixture_inputs import copy_fixture
from helpers import (
    ROOT,
    Project,
    create_drawing_directory,
    create_photo,
    create_photo_directory,
    create_timm_directory,
    encode_image,
    find_free_port,
    run_http_server,
)
from mlflow.pyfunc.scoring_server import invocations
from typer.testing import CliRunner

from pipeline import Classifier, InputError
from pipeline.cli.app import app
from pipeline.cli.runs import ui
from pipeline.tracking.environment import REQUEST_TIMEOUT_SECONDS, TRANSFER_TIMEOUT_SECONDS
from pipeline.tracking.models import download_model
from pipeline.tracking.records import DatasetRecord, EvaluationRecord, Provenance, RunRecord, TrainingRecord
from pipeline.tracking.runs import Tracker
from pipeline.tracking.store import TrackingStore

QUERY_IMAGE = base64.b64encode(encode_image(create_photo(1, 0))).decode()


def create_store(directory):
    return TrackingStore(directory, directory / ".fewshot/lock")


def list_open_files():
    return [file.path for file in psutil.Process().open_files()]


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """An evaluated two-class classifier."""
    directory = tmp_path_factory.mktemp("classifier")
    torch.manual_seed(0)
    encoder = str(create_timm_directory(directory / "encoder"))
    examples = create_photo_directory(directory / "examples", [0, 1], 3)
    Classifier(examples, model=encoder).save(directory / "model")

    def copy_model(output_directory):
        shutil.copytree(directory / "model", output_directory / "model")
        shutil.copytree(
            ROOT / "pipeline", output_directory / "library", ignore=shutil.ignore_patterns("*.pyc")
        )

    def get_provenance():
        return Provenance("seed: 0\n", experiment="trial")

    params, changed_params = {"model.method": "ridge"}, {"train.lr": 0.5}
    training = TrainingRecord("training", params, changed_params, {}, [], [], get_provenance)
    dataset = DatasetRecord("test images", "digest", "data/prepared/test", "testing")
    evaluation = EvaluationRecord(
        "first", {"evaluate.seed": 1}, changed_params, {"all.accuracy": 0.5}, dataset, [], get_provenance
    )
    return RunRecord(training, "weights", copy_model, [{"episode": 1, "loss": 2.0}], evaluation)


@pytest.fixture(scope="module")
def tracker(record, tmp_path_factory):
    """A SQLite store with one run. Renaming an open file fails, as on Windows."""
    original_replace = Path.replace

    def replace_if_closed(source, target):
        assert str(source) not in list_open_files()
        return original_replace(source, target)

    tracker = Tracker(create_store(tmp_path_factory.mktemp("store")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", replace_if_closed)
        tracker.log_runs([record])
    return tracker


@pytest.fixture(scope="module")
def logged_model(tracker):
    [model] = tracker.client.search_logged_models([tracker.experiment.experiment_id])
    return mlflow.pyfunc.load_model(model.artifact_location)


@pytest.fixture(scope="module")
def server_url(tracker, tmp_path_factory):
    """A tracking server. It starts from a copy of a database, since creating the schema is slow."""
    directory = tmp_path_factory.mktemp("server")
    shutil.copy(tracker.store.sqlite_file, directory)
    server = Project(directory, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_MODEL_CATALOG_URI="")
    options = "--backend-store-uri sqlite:///mlflow.db --host 127.0.0.1 --port {port} --workers 1"
    with server.run_server(f"mlflow server {options}") as url:
        requests.get(f"{url}/api/2.0/mlflow/experiments/get?experiment_id=0", timeout=120).raise_for_status()
        yield url


def test_store_renames_and_deletes_only_closed_databases(tracker):
    assert tracker.is_enabled
    with tracker.store.connect_read_only() as client:
        client.search_experiments()
        assert client.tracking_uri.removeprefix("sqlite:///") not in list_open_files()


def test_mlflow_resolves_the_run_uri_of_a_named_model_without_a_second_copy(tracker, tmp_path):
    [model] = tracker.client.search_logged_models([tracker.experiment.experiment_id])
    uri = f"runs:/{model.source_run_id}/model"
    package = mlflow.artifacts.download_artifacts(uri, dst_path=str(tmp_path), tracking_uri=tracker.store.uri)
    assert mlflow.models.Model.load(package).model_id == model.model_id
    weights_files = list(tracker.store.project_directory.rglob("model.safetensors"))
    assert len(weights_files) == 2 and os.path.samefile(*weights_files)


@pytest.mark.slow
@pytest.mark.parametrize("fixture_name", ["ridge", "trained-model", "zero-shot"])
def test_examples_on_the_model_page_run_as_written(
    fixture_name, record, tracker, tmp_path, monkeypatch, capsys
):
    """The models have their own classes, need support images, and need attributes, respectively."""

    def copy_model(output_directory):
        record.copy_model(output_directory)
        shutil.rmtree(output_directory / "model")
        copy_fixture(fixture_name, output_directory / "model")
        if fixture_name == "zero-shot":
            for path in output_directory.glob("model/classes.*"):
                path.unlink()

    monkeypatch.chdir(tmp_path)
    shutil.copy(tracker.store.sqlite_file, tmp_path)
    copy_fixture("clip", tmp_path / "clip")
    for name in ("dvc.yaml", "params.yaml"):
        shutil.copy(ROOT / name, tmp_path)
    create_drawing_directory(tmp_path / "examples", [0, 1], 2)
    create_drawing_directory(tmp_path, [1], 2, first=5).joinpath("class 1").rename("new")
    Path("table.csv").write_text("label,red,green,blue\ncherry,1,0,0\nlime,0,1,0\n")
    project_tracker = Tracker(create_store(tmp_path))
    project_tracker.log_runs([replace(record, weights_hash=fixture_name, copy_model=copy_model)])
    [output] = project_tracker.client.get_run(
        project_tracker.list_runs()[0].info.run_id
    ).outputs.model_outputs
    description = project_tracker.client.get_logged_model(output.model_id).tags["mlflow.note.content"]
    command, program = re.findall(r"(?s)```\w+\n(.*?)```", description)

    result = CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False)
    expected_labels = [row["label"] for row in csv.DictReader(result.stdout.splitlines())]
    Path("example.py").write_text(program)
    if fixture_name == "trained-model":  # once in a new process, which must find the project's store itself
        table = Project(tmp_path, PYTHONPATH=None).run("python example.py", stderr=None)
    else:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", project_tracker.store.uri)
        runpy.run_path("example.py")
        table = capsys.readouterr().out
    assert len(expected_labels) == 2
    assert re.findall(r"(?m)^\d +(.+?) +[\d.]+$", table) == expected_labels


@pytest.mark.parametrize(
    "image", [QUERY_IMAGE.encode(), f"data:image/png;base64,{QUERY_IMAGE}"], ids=["bytes", "URL"]
)
def test_logged_model_accepts_base64_bytes_and_data_urls(logged_model, image):
    assert list(logged_model.predict(pandas.DataFrame({"image": [image]}))["label"]) == ["class 1"]


@pytest.mark.parametrize("request_format", ["dataframe_records", "inputs", "instances"])
def test_scoring_server_returns_400_for_invalid_requests(logged_model, request_format):
    def post(row, **params):
        body = json.dumps({request_format: [row], "params": params})
        return invocations(body, "application/json", logged_model, logged_model.metadata.get_input_schema())

    assert len(json.loads(post({"image": QUERY_IMAGE}, top_k=2).response)["predictions"]) == 2
    for row, params, message in [
        ({"img": QUERY_IMAGE}, {}, "unknown column 'img'"),
        ({"image": QUERY_IMAGE, "Label": "cat"}, {}, "unknown column 'Label'"),
        ({"image": QUERY_IMAGE}, {"topk": 2}, "unknown parameter 'topk'"),
        ({"image": "AAAA"}, {}, "not a JPEG"),
    ]:
        with pytest.raises(mlflow.MlflowException, match=message) as error:
            post(row, **params)
        assert error.value.get_http_status_code() == 400


@pytest.mark.slow
def test_loading_a_run_leaves_the_environment_unchanged(tracker):
    program = f"""
import os, pipeline
def get_variables(): return {{name: value for name, value in os.environ.items() if "MLFLOW" in name}}
before = get_variables()
pipeline.Classifier.load("runs:/{tracker.list_runs()[0].info.run_id}/model")
assert get_variables() == before, get_variables()
import mlflow
os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///other.db"
assert mlflow.get_tracking_uri() == "sqlite:///other.db"
"""
    environment = os.environ | {"MLFLOW_TRACKING_URI": tracker.store.uri, "DO_NOT_TRACK": "true"}
    del environment["MLFLOW_DISABLE_TELEMETRY"]
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=ROOT, check=True)


@pytest.mark.parametrize("scheme", ["http", "postgresql", "unknown"])
def test_store_errors_redact_the_password(scheme, record, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}://ann:s3cret@127.0.0.1:{find_free_port()}")
    Tracker(create_store(tmp_path)).log_runs([record])
    with pytest.raises(InputError, match=r"ann:\*\*\*@") as error:
        download_model(create_store(tmp_path), "runs:/0/model", tmp_path)
    warning = capsys.readouterr().err
    assert "could not record" in warning and "s3cret" not in warning + str(error.value)


@pytest.mark.parametrize("scheme", ["http", "postgresql"])
def test_ui_neither_prints_the_password_nor_passes_it_as_an_argument(scheme, tmp_path, monkeypatch, capsys):
    uri = f"{scheme}://ann:s3cret@127.0.0.1:1"
    monkeypatch.setattr(os, "environ", os.environ | {"MLFLOW_TRACKING_URI": uri})
    monkeypatch.setattr(os, "execv", execv := Mock())
    monkeypatch.setattr(
        "pipeline.project.recording.record_project", lambda _: Tracker(create_store(tmp_path))
    )
    monkeypatch.setattr("pipeline.tracking.view.create_runs_view", lambda _: "/#/experiments")
    ui(find_free_port())
    output = capsys.readouterr()
    assert "s3cret" not in f"{output}{execv.call_args}"
    if scheme == "http":
        assert "http://ann:***@127.0.0.1:1/#/experiments" in output.out and not execv.called
    else:
        assert os.environ["MLFLOW_BACKEND_STORE_URI"] == uri and execv.called


@pytest.mark.slow
def test_server_gets_one_run_per_evaluation_and_one_model(record, server_url, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server_url)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "evaluations")
    timeout_by_endpoint, original_send = {}, requests.Session.send

    def send_and_record_timeout(session, request, **options):
        timeout_by_endpoint[request.url.rpartition("/")[2]] = options["timeout"]
        return original_send(session, request, **options)

    monkeypatch.setattr(requests.Session, "send", send_and_record_timeout)
    tracker = Tracker(create_store(tmp_path), restore_deleted=False)
    second_evaluation = replace(record.evaluation, key="second", metrics={"all.accuracy": 0.75})
    records = [record, replace(record, evaluation=second_evaluation)]
    with tracker.track_training(record.training) as log_point:
        log_point(record.curve[0])
    tracker.log_runs(records * 2)
    assert timeout_by_endpoint["log-batch"] == int(REQUEST_TIMEOUT_SECONDS)
    assert timeout_by_endpoint["model.safetensors"] == int(TRANSFER_TIMEOUT_SECONDS)

    second, first = tracker.list_runs()
    assert [run.data.metrics["all.accuracy"] for run in (first, second)] == [0.5, 0.75]
    assert first.info.run_name == "lr=0.5, ridge (trial)"
    assert len(tracker.client.get_metric_history(first.info.run_id, "loss")) == 1
    [model] = tracker.client.search_logged_models([tracker.experiment.experiment_id])
    assert (model.name, model.status) == ("lr=0_5, ridge", "READY")
    assert "model/MLmodel" in [
        file.path for file in tracker.client.list_artifacts(first.info.run_id, "model")
    ]
    [prediction] = Classifier.load(f"runs:/{second.info.run_id}/model").predict([create_photo(1, 0)])
    assert prediction.label == "class 1"

    tracker.client.delete_run(second.info.run_id)
    tracker.log_runs(records)
    assert tracker.is_enabled
    assert [run.info.lifecycle_stage for run in tracker.list_runs()] == ["deleted", "active"]


def create_mlflow2_proxy(server_url):
    """A proxy that lacks the endpoints which MLflow 3 added for logged models."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if "logged-models" in self.path or self.path.endswith("/outputs"):
                return self.send_error(404)
            headers = {"Content-Type": self.headers.get("Content-Type")}
            response = requests.request(
                self.command, server_url + self.path, data=body, headers=headers, timeout=60
            )
            self.send_response_only(response.status_code)
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST = do_PUT = do_PATCH = forward

    return Proxy


@pytest.mark.slow
def test_server_without_logged_models_gets_the_model_as_an_artifact(
    record, server_url, tmp_path, monkeypatch
):
    with run_http_server(create_mlflow2_proxy(server_url)) as proxy_url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy_url)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mlflow2")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "120")
        tracker = Tracker(create_store(tmp_path))
        tracker.log_runs([record, record])
        [run] = tracker.list_runs()
        assert tracker.is_enabled and run.info.status == "FINISHED"
        assert run.data.params == {"model.method": "ridge", "evaluate.seed": "1"}
        assert run.data.metrics == {"loss": 2.0, "all.accuracy": 0.5}
        [prediction] = Classifier.load(f"runs:/{run.info.run_id}/model").predict([create_photo(1, 0)])
        assert prediction.label == "class 1"
