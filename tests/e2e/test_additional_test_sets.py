"""`evaluate.also_on` and `train.start_from` in a project."""

import itertools
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw


@pytest.mark.slow
def test_additional_test_sets_reach_metrics_mlflow_compare_and_report(project, tmp_path):
    for label, number in itertools.product(range(6), range(7)):
        image, corners = Image.new("L", (60, 50), 255), np.random.default_rng(label).uniform(10, 40, 8)
        ImageDraw.Draw(image).line(np.random.default_rng(number).normal(corners, 1).tolist(), fill=0, width=2)
        (tmp_path / f"my zigzags/{label}").mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / f"my zigzags/{label}/{number}.png")
    project.set_params({"evaluate.also_on": [str(tmp_path / "my zigzags"), "sources/generated.yaml"]})
    assert project.run_and_list_stages() == ["episodes", "evaluate", "report"]
    metrics = project.read_json("results/evaluate/metrics.json")
    assert metrics["generated/5way_1shot"] == metrics["5way_1shot"]
    accuracy = metrics["my-zigzags/5way_5shot"]["accuracy"]
    assert accuracy in [run.data.metrics.get("my-zigzags/5way_5shot.accuracy") for run in project.list_runs()]
    report = (project / "results/report/report.html").read_text()
    assert (
        "my-zigzags: 5-way 5-shot" in project.run("fewshot compare --html page.html")
        and "my-zigzags: 5-way" in report
    )
    assert "Accuracy vs. shots" in report and "Accuracy vs. shots" in (project / "page.html").read_text()
    (tmp_path / "my zigzags/0/0.png").unlink()
    assert project.list_stale_stages() == {"evaluate"}

    shutil.copytree(project / "results/model", tmp_path / "first")
    project.set_params({"train.start_from": str(tmp_path / "first"), "train.episodes": 2})
    project.run("dvc repro train")
    [start, *_] = project.read_json("results/train/val_accuracy.json")
    assert start["episode"] == 0 and start["val_accuracy"] > 0.4
