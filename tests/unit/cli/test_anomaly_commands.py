"""The commands of docs/defects.md, in this process."""

import csv
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from anomaly_helpers import create_part_directory, use_tiny_backbone  # noqa: F401
from classifier_helpers import create_pixel_model
from helpers import read_manual_blocks
from PIL import Image
from typer.testing import CliRunner

from pipeline import InputError
from pipeline.cli.app import app


@pytest.fixture(autouse=True)
def create_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_part_directory(Path("examples"), good=range(8))
    create_part_directory(Path("inspected"), good=range(20, 24), crack=range(30, 33))
    Path("inspected/crack/30.png").rename("inspected/crack/20.png")  # as a good part's file is named
    shutil.copytree("inspected", "new")


def run_command(command):
    result = CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_manual_examples_fit_predict_and_evaluate(capsys):
    commands = "".join(read_manual_blocks("docs/defects.md", "sh")[:2]).splitlines()
    fitted, predicted, evaluated, _ = map(run_command, commands)
    assert "Anomalies get an empty label" in fitted and "--model anomaly" not in fitted
    rows = list(csv.DictReader(predicted.splitlines()))
    assert [row["label"] for row in rows if "crack" in row["path"]] == [""] * 3 and "similarity" in rows[0]
    assert "AUROC 100.0%" in evaluated and "| crack | 3      | 100%" in evaluated

    assert len(list(Path("heatmaps").iterdir())) == 7
    [path] = Path("heatmaps").glob("31.*.png")
    pixels = np.array(Image.open(path), int)
    is_red = pixels[..., 0] - pixels[..., 1] > 100
    assert pixels.shape == (43, 64, 3) and is_red[16, 56] and not is_red[:, :16].any()
    exec(read_manual_blocks("docs/defects.md", "python")[0], {})
    assert "(4, 4)" in capsys.readouterr().out


def test_evaluate_compares_one_class_models_in_every_output():
    create_pixel_model().save("pixels")
    output = run_command(
        "fewshot evaluate examples --test inspected --model anomaly --model pixels --unknown 0.1 "
        "--predictions rows.csv --html page.html"
    )
    assert (
        output.count("threshold for 10% false alarms") == Path("page.html").read_text().count(": AUROC") == 2
    )
    rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))
    assert len(rows) == 14 and all(-1 < float(row["similarity"]) < 1 for row in rows)


def test_another_model_mentions_anomaly_and_refuses_heatmaps():
    create_pixel_model().save("pixels")
    assert "fit with `--model anomaly`" in run_command("fewshot fit examples --model pixels -o saved")
    with pytest.raises(InputError, match="--heatmaps needs patch features"):
        run_command("fewshot predict new --model saved --unknown 0.05 --heatmaps maps")


@pytest.mark.parametrize(
    ("directory", "message"), [("new/maps", "lies in new"), ("inspected/good/20.png", "is not a directory")]
)
def test_predict_refuses_an_unsafe_heatmap_directory(directory, message):
    with pytest.raises(InputError, match=message):
        run_command(f"fewshot predict new --model anomaly --heatmaps {directory}")
