"""The example notebook in a real kernel, and a two-phase recipe on .npz arrays as one `dvc repro`."""

import numpy as np
import pytest
from helpers import ROOT, Project, create_textured_photo

from pipeline.project.scaffold import create_project

pytestmark = pytest.mark.slow

METHOD_WITH_TERMS = """

class Regularized(Prototypical):
    def loss(self, support, *args):
        return {"classification": super().loss(support, *args), "norm": support.square().mean()}


METHODS["regularized"] = Regularized
"""


def test_example_notebook_ends_with_a_table_against_protonet(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples/new_method.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    curve, table = (output.data["text/plain"] for output in outputs if output.output_type == "execute_result")
    assert "loss/spread" in curve and "val_accuracy" in curve
    assert "prototypical with resnet" in table and "compact with resnet" in table
    assert "compact on prototypical with resnet" in table and "difference.accuracy" in table


def test_meta_baseline_preset_trains_on_arrays_and_logs_both_phases(tmp_path):
    (source := tmp_path / "arrays").mkdir()
    for name, labels in {"train": range(8), "val": range(8, 11), "test": range(11, 14)}.items():
        images = [create_textured_photo(label, number) for label in labels for number in range(7)]
        np.savez_compressed(source / f"{name}.npz", images=np.stack(images), labels=np.repeat(labels, 7))
    create_project(tmp_path / "project", "meta-baseline", source, None)
    project = Project(tmp_path / "project")
    project.append("pipeline/methods/__init__.py", METHOD_WITH_TERMS)
    project.set_params(
        {"data.size": 16, "model.method": "regularized", "episodes.validation": 5, "evaluate.episodes": 5}
        | {"train.pretrain_steps": 4, "train.episodes": 2, "train.query": 2, "train.validations": 2}
    )
    project.run("dvc repro")

    assert project.read_json("data/prepared/test/classes.json")["names"] == ["11", "12", "13"]
    assert ["loss/norm" in point for point in project.read_json("results/train/loss.json")] == [
        step > 4 for step in range(1, 7)
    ]
    [run], client = project.list_runs(), project.create_mlflow_client()
    assert (run.data.params["train.optimizer"], run.data.params["train.pretrain_steps"]) == ("sgd", "4")
    for name, expected_steps in {"val_accuracy": [2, 4, 5, 6], "loss/norm": [5, 6]}.items():
        history = client.get_metric_history(run.info.run_id, name)
        assert sorted(metric.step for metric in history) == expected_steps
