"""The library logs, and leaves printing to its caller."""

import logging

import pytest
from helpers import create_photo_directory

import pipeline
from pipeline.core.logging import create_progress_bar
from pipeline.data.layouts.reader import read_train_and_test_images


def test_library_logs_its_summary_and_prints_nothing(tmp_path, monkeypatch, capsys, caplog):
    logger = logging.getLogger("pipeline")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])  # in place of the one that conftest installs
    read_train_and_test_images(create_photo_directory(tmp_path, range(2), 2), nested=False, groups="auto")
    assert "2 classes, 4 images" in caplog.text
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("enabled", [False, True])
def test_set_progress_bars_controls_the_output(enabled, capsys):
    pipeline.set_progress_bars(enabled)
    try:
        assert list(create_progress_bar(range(3), "counting")) == [0, 1, 2]
    finally:
        pipeline.set_progress_bars(True)
    assert ("counting" in capsys.readouterr().err) == enabled


def test_input_error_is_a_value_error():
    with pytest.raises(ValueError, match="classes must be a list"):
        pipeline.Classifier(classes="ab")
