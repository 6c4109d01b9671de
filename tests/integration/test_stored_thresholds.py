"""Stored thresholds outside `Classifier.predict`: in MLflow's pyfunc, and in the benchmark."""

import base64
import shutil
from types import SimpleNamespace

import mlflow
import pandas
import pytest
from classifier_helpers import create_examples, create_photos, create_pixel_model
from helpers import ROOT, create_photo_directory, create_textured_photo, encode_image

from benchmarks import target_precision
from pipeline import Classifier
from pipeline.tracking.models import _build_package


@pytest.mark.slow
def test_logged_model_applies_the_stored_thresholds(tmp_path):
    classifier = Classifier(create_examples(8), create_pixel_model(), unknown=0.5, target_precision=0.8)
    queries = [photo for label in range(4) for photo in create_photos(label, 5, first=20)]
    table = pandas.DataFrame({"image": [base64.b64encode(encode_image(image)).decode() for image in queries]})

    def copy_model(directory):
        classifier.save(directory / "model")
        shutil.copytree(ROOT / "pipeline", directory / "library", ignore=shutil.ignore_patterns("*.pyc"))

    with _build_package(SimpleNamespace(copy_model=copy_model), mlflow.models.Model()) as (directory, _):
        logged_model = mlflow.pyfunc.load_model(directory)
        stored, off = (logged_model.predict(table, params=params) for params in (None, {"unknown": 0.0}))
    assert list(stored["label"]) == [prediction.label for prediction in classifier.predict(queries)]
    assert list(off["label"]) == [prediction.label for prediction in classifier.predict(queries, unknown=0)]
    assert 0 < sum(off["label"] == "") < sum(stored["label"] == "")


def test_benchmark_counts_refusals_apart(tmp_path, capsys):
    create_photo_directory(tmp_path / "sets/colors", range(2), 36, create_image=create_textured_photo)
    create_pixel_model().save(tmp_path / "model")
    target_precision.main(tmp_path / "sets", str(tmp_path / "model"), draw_count=2)
    [row] = (line for line in capsys.readouterr().out.splitlines() if line.startswith("| colors"))
    _, count, met, refused, _, *unsupported = (cell.strip() for cell in row.split("|")[1:-1])
    assert (count, met, refused, unsupported) == ("36", "2 of 2", "0", ["", "2", ""] * 2)
