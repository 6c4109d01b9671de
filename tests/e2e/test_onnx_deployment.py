"""The default encoder, from class names to the manual's ONNX script in a minimal environment."""

import itertools
import json
import shlex

import pytest
from helpers import (
    Project,
    read_manual_blocks,
)
from PIL import Image, ImageDraw


@pytest.mark.slow
def test_default_encoder_is_fitted_exported_and_run_by_the_manuals_script(tmp_path):
    pytest.importorskip("onnxruntime")

    for number, (color, split_name) in enumerate(
        itertools.product(["red", "green", "blue"], ["examples"] * 3 + ["new"])
    ):
        image = Image.new("RGB", (300, 200), "white")
        ImageDraw.Draw(image).ellipse((60 + 5 * number, 30, 200 + 4 * number, 170), color)
        (tmp_path / split_name / f"{color} ball").mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / split_name / f"{color} ball/{number}.jpg")
    project, labels = Project(tmp_path), ["blue ball", "green ball", "red ball"]
    by_name = json.loads(
        project.run("fewshot predict --json --classes 'red ball, green ball,blue ball' new", stderr=None)
    )
    assert [row["label"] for row in by_name] == labels

    project.run("fewshot fit examples -o classifier")
    assert sum(path.stat().st_size for path in (tmp_path / "classifier").iterdir()) < 200_000_000
    offline = Project(tmp_path, HF_HOME=str(tmp_path / "nothing"), HF_HUB_OFFLINE="1")
    expected = json.loads(offline.run("fewshot predict --json --model classifier new", stderr=None))
    assert [row["label"] for row in expected] == labels

    offline.run("fewshot export classifier -o classifier.onnx")
    project.run("python -m venv minimal")
    project.run("minimal/bin/pip install --quiet onnxruntime numpy pillow")
    (tmp_path / "label.py").write_text(read_manual_blocks("docs/shipping.md", "python")[-1])
    lines = project.run(
        f"minimal/bin/python -I label.py classifier.onnx {shlex.join(row['path'] for row in expected)}",
        stderr=None,
    )
    rows = [line.split("\t") for line in lines.splitlines()]
    assert [label for _, label, _ in rows] == labels
    assert [float(value) for *_, value in rows] == pytest.approx(
        [row["probability"] for row in expected], abs=0.01
    )
