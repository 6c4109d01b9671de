"""The Python examples of the manual, run exactly as printed."""

from unittest.mock import patch

import pytest
from classifier_helpers import create_pixel_model
from helpers import (
    create_drawing_directory,
    create_photo_directory,
    create_textured_photo,
    read_manual_blocks,
)

from pipeline.api.resolution import PROJECT_MARKERS
from pipeline.encoders import ENCODERS
from pipeline.methods import METHODS


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_training_and_evaluation_examples_run(tmp_path, capsys):
    create_drawing_directory(tmp_path / "known", range(12), 3)
    create_drawing_directory(tmp_path / "unseen", range(20, 25), 7)
    with patch.dict(METHODS), patch.dict(ENCODERS):  # the examples register their own
        exec("\n".join(read_manual_blocks("docs/any-data.md", "python")), {})
    assert capsys.readouterr().out.count("5way_") == 6


def test_classifier_table_and_estimator_examples_run(tmp_path, capsys):
    for marker in PROJECT_MARKERS:  # so that the default model is results/model, and needs no download
        (tmp_path / marker).parent.mkdir(exist_ok=True)
        (tmp_path / marker).touch()
    (tmp_path / "params.yaml").write_text("{}")
    create_pixel_model().save(tmp_path / "results/model")
    create_photo_directory(tmp_path / "examples", range(3), 6, create_image=create_textured_photo)
    create_photo_directory(tmp_path / "new", [0], 2, first=10, create_image=create_textured_photo)
    for number, name in enumerate(["one", "two", "kiwi1", "kiwi2"]):
        create_textured_photo(5, number).save(tmp_path / f"{name}.jpg")
    paths = sorted(tmp_path.glob("examples/*/*.png"))
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name},{path.stem[-1]}" for path in paths]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,patient", *rows]))

    *blocks, _onnx_script = read_manual_blocks("docs/shipping.md", "python")
    exec("\n".join(blocks), {})
    assert capsys.readouterr().out.splitlines()[-1] == "[1. 1. 1.]"
