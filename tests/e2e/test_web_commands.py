"""`fewshot label` and `fewshot serve` as real processes, with the examples of their manual pages."""

import json
import subprocess

import pytest
import requests
from classifier_helpers import create_examples, create_photos, create_pixel_model
from helpers import Project, read_manual_blocks, wait_until
from web_helpers import create_session, create_unlabeled_images, get_true_label, read_labels

from benchmarks.serving import write_mlflow_package
from pipeline import Classifier
from pipeline.api.resolution import resolve_model

pytestmark = pytest.mark.slow


def call_api(url, path, **body):
    response = requests.post(f"{url}/api/{path}", json=body)
    assert response.ok, response.text
    return response.json()


def test_label_keeps_every_decision_when_it_is_killed(tmp_path):
    create_unlabeled_images(tmp_path)
    create_pixel_model().save(tmp_path / "model")
    command = read_manual_blocks("docs/labeling.md", "sh")[0].splitlines()[0]
    with Project(tmp_path).run_server(f"{command} --model model --port {{port}}") as url:
        wait_until(lambda: requests.get(f"{url}/api/state").json()["is_ready"])
        skipped, *names = (image["name"] for image in call_api(url, "next-batch")["views"]["batch"]["images"])
        other_process = create_session(tmp_path, is_embedded=False)
        other_process.record_labels({names[0]: get_true_label(names[0])})
        call_api(url, "labels", labels={name: get_true_label(name) for name in names[1:]} | {skipped: None})
    assert read_labels(tmp_path) == {name: get_true_label(name) for name in names}
    state = create_session(tmp_path, is_embedded=False).get_state()
    assert [image["name"] for image in state["views"]["skipped"]["images"]] == [skipped]
    assert len(Classifier(tmp_path / "labels.csv", tmp_path / "model").head.examples) == len(names)


def test_serve_follows_an_alias_after_a_rollback(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    client, namespace = mlflow.MlflowClient(), {}
    register, roll_back = read_manual_blocks("docs/serving.md", "python")
    for name, examples in [
        ("first", create_examples(8)),
        ("second", create_examples(2) | {"fox": create_photos(2, 2)}),
    ]:
        Classifier(examples, create_pixel_model()).save(tmp_path / name)
        write_mlflow_package(tmp_path / name, tmp_path / f"{name}-package")
        client.log_artifacts(run_id := client.create_run("0").info.run_id, f"{name}-package", "model")
        exec(register.replace("RUN_ID", run_id), namespace)
    assert "fox" in resolve_model("models:/shop@production", "cpu").head.examples.labels
    exec(roll_back, namespace)

    create_photos(1, 1, first=20)[0].save(tmp_path / "new.jpg")
    (tmp_path / "notes.pdf").write_text("%PDF")
    _, curl_commands, serve_command, _ = read_manual_blocks("docs/serving.md", "sh")
    with Project(tmp_path).run_server(f"{serve_command} --port {{port}}") as url:
        assert requests.get(f"{url}/health").json()["labels"] == ["cat", "dog"]
        commands = curl_commands.replace("http://127.0.0.1:8000", url).splitlines()
        single, pair = (
            json.loads(Project(tmp_path).run(each, stderr=subprocess.DEVNULL)) for each in commands
        )
    [documented] = map(json.loads, read_manual_blocks("docs/serving.md", "json"))
    assert [row["label"] for row in single["predictions"]] == ["dog"]
    assert pair["predictions"][1] == documented["predictions"][1]
