"""The commands `fit`, `edit`, `predict` and `evaluate`, and the help pages, in this process."""

import json
import re
import shlex
import shutil
import sys

import pytest
from classifier_helpers import create_pixel_model
from helpers import create_photo_directory, create_textured_photo, create_timm_directory

from pipeline import Classifier
from pipeline.cli import app


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs `fewshot`, and returns its captured output, or else its error message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(app, "reduce_garbage_collection", lambda: None)  # it would outlast the test

    def run(arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["fewshot", *shlex.split(arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            app.main()
        assert bool(exit_info.value.code) == fails, exit_info.value.code
        return exit_info.value.code if fails else capsys.readouterr()

    return run


@pytest.fixture
def fit_output(run_command, tmp_path):
    create_pixel_model().save(tmp_path / "pixels")
    create_photo_directory(tmp_path / "data/train", range(3), 4, create_image=create_textured_photo)
    create_photo_directory(tmp_path / "data/test", range(3), 2, first=10, create_image=create_textured_photo)
    return run_command("fit data -o shop --model pixels")


def test_fit_excludes_the_test_split(fit_output):
    assert "6 images of its last split are for testing" in fit_output.err
    assert repr(Classifier.load("shop")) == "<Classifier of 3 classes from 12 examples>"


def test_predict_sorts_images_that_fit_then_adds(run_command, fit_output, tmp_path):
    create_photo_directory(tmp_path / "new", [1, 9], 1, first=20, create_image=create_textured_photo)
    header, *rows = run_command(
        "predict --model shop --unknown 0.001 --sort-into review new"
    ).out.splitlines()
    assert header == "path,label,probability,similarity"
    assert [row.split(",")[1] for row in rows] == ["class 1", ""]
    assert sorted(path.name for path in (tmp_path / "review").glob("[!.]*")) == ["class 1", "unlabelled"]

    run_command("confirm review")
    assert "would be lost" in run_command("fit review --model shop -o shop", fails=True)
    run_command("fit review --model shop --add -o shop")
    assert repr(Classifier.load("shop")) == "<Classifier of 3 classes from 13 examples>"
    assert "example counts: class 1 (4), typo (1)." in run_command("edit shop --relabel 1_20.png=typo").err


def test_fit_stores_thresholds_that_add_and_edit_keep(run_command, fit_output, tmp_path):
    command = "fit data/train --model pixels -o strict --unknown 0.01 --target-precision "
    assert "at least 14 independent examples" in run_command(command + "0.8", fails=True)
    assert "For 70% precision" in run_command(command + "0.7").out
    run_command("fit data/test --model strict --add -o strict --target-precision 0.8")  # needs both sets
    shutil.rmtree(tmp_path / "data")
    assert "at least 14" in run_command("edit strict --remove-class 'class 2'", fails=True)
    run_command(r"edit strict --rename-class 'class 0=a\=b' --relabel 0_0.png=new --rename-class 'new=a\=b'")
    classifier = Classifier.load("strict")
    assert classifier.labels == ["a=b", "class 1", "class 2"]
    assert (classifier.unknown, classifier.target_precision) == (0.01, 0.8)
    run_command("edit strict --remove-class 'class 2' --target-precision 0 -o loose")
    assert repr(Classifier.load("loose")) == "<Classifier of 2 classes from 12 examples>"


def test_predict_handles_tildes_nested_classes_and_non_image_files(run_command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    create_pixel_model("prototypical").save(tmp_path / "model")
    for parent, labels in {"a": [0, 1], "b": [2]}.items():
        create_photo_directory(tmp_path / "support" / parent, labels, images=1)
    shutil.copytree(tmp_path / "support/b/class 2", tmp_path / "new")
    (tmp_path / "new/clip.mov").write_text("video")
    output = run_command("predict --nested --model=~/model --support=~/support ~/new")
    assert "new/2_0.png,b/class 2," in output.out and "not an image: clip.mov" in output.err


def test_evaluate_compares_a_saved_classifier_with_a_model(run_command, fit_output, tmp_path):
    create_pixel_model("prototypical").save(tmp_path / "means")
    saved, refitted = json.loads(run_command("evaluate data/test --model shop --model means --json").out)
    assert (saved["model"], saved["accuracy"], saved["folds"], refitted["folds"]) == ("shop", 1, 0, 2)
    assert saved["ci95"] == pytest.approx(3.8416 / 9.8416, abs=1e-4)  # Wilson interval for 6 of 6
    assert refitted["difference"]["accuracy"] == 0 < refitted["difference"]["ci95"]


def test_evaluate_does_not_score_examples(run_command, fit_output, tmp_path):
    shutil.copy(tmp_path / "data/train/class 0/0_0.png", tmp_path / "data/test/class 0")
    output = run_command("evaluate data/test --model shop")
    assert re.search(r"(?s)not scored:.*0_0.png", output.err) and "on 6 test images" in output.out
    error = run_command("evaluate data/train --test data/train --model pixels", fails=True)
    assert "both examples and tests" in error


def test_evaluate_scores_episodes_for_each_model_and_setting(run_command, tmp_path):
    create_pixel_model().save(tmp_path / "pixels")
    create_timm_directory(tmp_path / "timm")
    create_photo_directory(tmp_path / "new", range(5), 4)
    command = "evaluate new --model pixels --model timm --ways 5 --shots 1 --shots 2 --episodes 20 --json"
    rows = json.loads(run_command(command).out)
    assert [(row["model"], row["setting"], "difference" in row) for row in rows] == [
        (name, f"5way_{shot}shot", name == "timm") for name in ("pixels", "timm") for shot in (1, 2)
    ]
    difference = rows[2]["accuracy"] - rows[0]["accuracy"]
    assert rows[2]["difference"]["accuracy"] == pytest.approx(difference, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict data --model pixels", "no classes; pass `--support` or `--classes`"),
        ("fit shop -o other", "pass it as `--model`"),
        (
            "evaluate data --ways 2 --test data",
            "`--test` has no effect on episodes; omit it, or omit `--ways`",
        ),
        ("evaluate data --groups site", "`--groups site` must be"),
        ("predict data --model shop --device tpu", "`--device`: this machine has no tpu"),
        ("predict data --unknown 5", "--unknown must be a fraction"),
        ("fit data -o other --target-precision 98", "--target-precision must be a fraction"),
        ("edit shop", "nothing to change"),
        ("edit shop --rename-class a=b=c", "expected NAME=LABEL"),
        ("predict missing.jpg", "do not exist"),
    ],
)
def test_errors_name_options(run_command, fit_output, arguments, message):
    assert message in run_command(arguments, fails=True)


def test_help_has_no_truncated_summary_or_python_type(run_command):
    names = [command.callback.__name__ for command in app.app.registered_commands]
    assert len(names) >= 10
    for name in ["", *names]:
        page = run_command(f"{name} --help").out.partition("\n")[2]
        assert page and not re.search(r"(?m)<[a-z]|\.\.\.$", page), page
