"""`model.encoder: anomaly`, through real `dvc` and MLflow."""

import base64

import pandas
import pytest
from anomaly_helpers import create_backbone, create_part, create_part_directory
from helpers import Project, encode_image

from pipeline.project.scaffold import create_project


@pytest.mark.slow
def test_pipeline_fits_evaluates_and_logs_a_detector(tmp_path):
    from mlflow.pyfunc import load_model

    create_part_directory(tmp_path / "parts/train", good=range(8))
    create_part_directory(tmp_path / "parts/test", good=range(20, 24), crack=range(30, 33))
    create_project(tmp_path / "project", None, tmp_path / "parts", None)
    project = Project(tmp_path / "project")
    project.append(
        "pipeline/encoders/loading.py", f"ANOMALY_BACKBONE = {create_backbone(tmp_path / 'timm')!r}\n"
    )
    project.set_params({"model.encoder": "anomaly", "data.size": 64, "predict.unknown": 0.01})
    project.commit()
    assert "threshold for 1% false alarms, 100.0%" in project.run("dvc repro")
    assert "AUROC 100.0%" in (project / "results/report/report.html").read_text()
    [run] = project.list_runs()
    assert (run.data.params["model.method"], run.data.metrics["all_classes.unknown_auroc"]) == (
        "nearest-patch",
        1,
    )

    images = [base64.b64encode(encode_image(create_part(100, has_defect))) for has_defect in (False, True)]
    served = load_model(project.get_logged_model_of(run).artifact_location)
    assert served.predict(pandas.DataFrame({"image": list(map(bytes.decode, images))}))["label"].tolist() == [
        "good",
        "",
    ]
