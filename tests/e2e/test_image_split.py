"""A split by image, through real `dvc`."""

import base64
import json

import pytest
import requests
from helpers import (
    Project,
    create_photo,
    create_photo_directory,
    create_textured_photo,
    create_timm_directory,
    encode_image,
)

from pipeline import Classifier
from pipeline.project.scaffold import create_project


def create_configured_project(directory, data_path, params):
    create_project(directory, None, data_path, None)
    project = Project(directory)
    project.set_params(params)
    project.commit()
    return project


@pytest.mark.slow
def test_two_classes_from_init_to_a_served_classifier(tmp_path):
    photos = create_photo_directory(
        create_photo_directory(tmp_path / "photos", [0, 1], 6, create_image=create_textured_photo), [2], 1
    )
    (photos / "class 0").rename(photos / "<b>0")
    project = create_configured_project(
        tmp_path / "project", photos, {"model.encoder": str(create_timm_directory(tmp_path / "timm"))}
    )
    assert "cannot be estimated on new groups: class 2" in project.run("dvc repro")
    assert project.read_json("results/model/config.json")["preparation"]["size"] == 160
    [metrics] = project.read_json("results/evaluate/metrics.json").values()
    [command_result] = json.loads(project.run(f"fewshot evaluate {photos} --json", stderr=None))
    assert metrics == {key: command_result[key] for key in metrics}
    [run] = project.list_runs()
    assert run.data.metrics["all_classes.accuracy"] == metrics["accuracy"]
    full_page, redacted_page = (
        (project / "results/report" / name).read_text()
        for name in ("report.html", "report-without-images.html")
    )
    assert (
        "&lt;b&gt;0" in full_page and full_page.count("data:image") > redacted_page.count("data:image") == 2
    )

    project.run("dvc exp run -n pixels -S model.encoder=pixels evaluate")
    project.run("dvc exp run -n cosine -S model.distance=cosine evaluate")
    table = project.run("fewshot compare")
    assert "| images" in table and "prototypical" in table and "Unpaired" not in table
    assert [row["experiments"] for row in project.compare_runs()] == ["repro", "pixels", "cosine"]
    assert "set data.split to classes" in project.run(
        "dvc exp run -S evaluate.shots=[1] episodes", fails=True
    )

    def create_row(label_index, number, **columns):
        return {
            "image": base64.b64encode(encode_image(create_photo(label_index, number))).decode(),
            **columns,
        }

    project.env["MLFLOW_TRACKING_URI"] = f"sqlite:///{project / 'mlflow.db'}"
    [expected] = Classifier(photos, tmp_path / "timm").predict(create_photo(1, 30), top_k=2)
    with project.run_server(
        f"mlflow models serve -m runs:/{run.info.run_id}/model --env-manager local -h 127.0.0.1 -p {{port}}"
    ) as url:

        def request_predictions(rows, **params):
            response = requests.post(
                f"{url}/invocations", json={"dataframe_records": rows, "params": params}, timeout=120
            )
            return [(row["label"], row["probability"]) for row in response.json()["predictions"]]

        assert request_predictions([create_row(1, 30)], top_k=2) == [
            (label, pytest.approx(value, abs=1e-3)) for label, value in expected.top
        ]
        assert [
            label
            for label, _ in request_predictions(
                [create_row(4, 0, label=7), create_row(5, 0, label=8), create_row(4, 0)]
            )
        ] == ["7"]


@pytest.mark.slow
def test_cross_validation_retrains_the_model_for_each_fold(tmp_path):
    photos = create_photo_directory(tmp_path / "photos", range(3), 8, create_image=create_textured_photo)
    params = {"model.encoder": "resnet", "data.size": 16, "train.episodes": 3, "train.validations": 1}
    params["data.unlabeled"] = str(
        create_photo_directory(tmp_path / "pool", range(3), 2, 8, create_textured_photo)
    )
    project = create_configured_project(tmp_path / "project", photos, params)
    project.run("dvc repro evaluate")
    assert project.read_json("results/evaluate/mistakes.json")["images"] == 24
    assert len(Classifier.load(project / "results/model").head.similarities) == 6  # the validation images
    assert "was trained on these images" in project.run(f"fewshot evaluate {photos}", fails=True)


@pytest.mark.slow
def test_stages_and_commands_agree_on_grouped_data(tmp_path):
    table_path, rows = tmp_path / "data/labels.csv", ["filename,label,patient"]
    table_path.parent.mkdir()
    for patient in range(8):
        for index in range(3):
            name = f"{patient}_{index}.png"
            create_textured_photo(patient, index).save(table_path.with_name(name))
            rows.append(f"{name},label {patient % 2},{patient}")
    table_path.write_text("\n".join(rows))
    pool = create_photo_directory(tmp_path / "pool", [8, 9], 3, create_image=create_textured_photo)
    create_textured_photo(0, 0).save(pool / "example.png")
    (pool / "broken.png").write_text("not an image")
    params = {"model.encoder": "pixels", "data.size": 32, "predict.unknown": 0.1, "data.unlabeled": str(pool)}
    project = create_configured_project(tmp_path / "project", table_path, params)
    expected_groups = "8 groups, from column patient"
    assert expected_groups in project.run("dvc repro")
    assert expected_groups in (project / "results/report/report.html").read_text()
    [metrics] = project.read_json("results/evaluate/metrics.json").values()
    [command_result] = json.loads(
        project.run(f"fewshot evaluate {table_path} --unlabeled {pool} --json", stderr=None)
    )
    assert metrics == {key: command_result[key] for key in metrics}

    assert expected_groups in project.run(
        f"fewshot fit {table_path} --groups patient --unlabeled {pool} -o {tmp_path}/fitted"
    )
    queries = create_photo_directory(tmp_path / "queries", [0, 1], 1)
    by_stage, by_command = (
        Classifier.load(path) for path in (project / "results/model", tmp_path / "fitted")
    )
    assert len(by_stage.head.unlabeled.images) == 6
    assert (by_stage.unknown, by_command.unknown) == (0.1, 0)
    assert by_stage.predict_proba(queries) == pytest.approx(by_command.predict_proba(queries), abs=1e-4)
