"""`fewshot evaluate --predictions` and `--html`, in this process."""

import csv
import json
import re
import shlex
from pathlib import Path

import pytest
from classifier_helpers import create_pixel_model
from helpers import create_photo_directory, create_textured_photo, read_manual_blocks
from typer.testing import CliRunner

from pipeline import Classifier
from pipeline.cli.app import app
from pipeline.core.errors import InputError

LABELS = ("=1+1", "<b>bold", "plain")


@pytest.fixture(autouse=True)
def create_inputs(tmp_path, monkeypatch):
    """18 images of 9 patients, with a wrong label on 0_0.png, and a model named `pixels`."""
    monkeypatch.chdir(tmp_path)
    create_pixel_model().save(tmp_path / "pixels")
    Path("waste").mkdir()
    rows = ["filename,label,patient"]
    for target in range(3):
        for number in range(6):
            create_textured_photo(target, number).save(f"waste/{target}_{number}.png")
            label = LABELS[target if target or number else 1]
            rows.append(f"{target}_{number}.png,{label},@{target}.{number // 2}")
    Path("waste/labels.csv").write_text("\n".join(rows))


def run_evaluate(arguments):
    result = CliRunner().invoke(app, ["evaluate", *shlex.split(arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_manual_example_writes_predictions_and_a_self_contained_page():
    command = read_manual_blocks("docs/evaluation.md", "sh")[0].removeprefix("fewshot evaluate")
    output = run_evaluate(f"{command} --model pixels")
    assert re.search(r"\| plain +\| 6 +\| 100% +\| 100% ", output) and "support no threshold" in output
    rows = read_rows("held-out.csv")
    assert list(rows[0]) == ["path", "label", "predicted_label", "probability", "group", "fold"]
    assert len(rows) == 18 and len({(row["group"], row["fold"]) for row in rows}) == 9
    [error] = [list(row.values()) for row in rows if row["label"] != row["predicted_label"]]
    assert [Path(error[0]).name, *error[1:3], error[4]] == ["0_0.png", "<b>bold", "'=1+1", "'@0.0"]

    page = Path("report.html").read_text()
    assert "<b>bold" not in page and "&lt;b&gt;bold, predicted as =1+1" in page
    assert all(source.startswith("data:") for source in re.findall(r'src="(.*?)"', page))
    mistake, *neighbors = re.findall(r"(\d_\d)\.png</small>", page)
    assert mistake == "0_0" and "0_1" not in neighbors and [name[0] for name in neighbors] == list("0011")


def test_outputs_cover_each_model_on_a_test_set(tmp_path):
    examples, tests = (
        create_photo_directory(tmp_path / name, range(2), 3, first, create_textured_photo)
        for name, first in (("train", 0), ("test", 10))
    )
    (tests / "class 0").joinpath("swapped.png").write_bytes(Path("waste/1_5.png").read_bytes())
    Classifier(examples, "pixels").save("saved")
    outputs = "--json --predictions out.csv --html out.html"
    results = json.loads(run_evaluate(f"train --test test --model pixels --model saved {outputs}"))
    assert results[0]["classes"]["class 1"] == {"images": 3, "recall": 1, "precision": 0.75}
    rows = read_rows("out.csv")
    assert [(row["model"], row["fold"]) for row in rows] == [("pixels", "test")] * 7 + [("saved", "test")] * 7
    assert {Path(row["path"]).parts[-3] for row in rows} == {"test"}
    assert Path("out.html").read_text().count("Nearest of <b>class 1</b>") == 2

    run_evaluate(f"test --model saved {outputs}")
    assert len(read_rows("out.csv")) == 7 and "no nearest examples" in Path("out.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("waste/labels.csv --predictions waste/../waste/labels.csv", "would overwrite the input"),
        ("waste --predictions waste/labels.csv", "could be read as a label table"),
        ("pixels --predictions waste/labels.csv", "is not a predictions file"),
        ("waste --predictions missing/out.csv", "missing is not a writable directory"),
        ("waste --html waste/0_0.png", "must be a file that ends in .html"),
        ("waste --predictions out.csv --ways 2", "not episodes; omit it, or omit --ways"),
        ("waste --html out.html --shots 1", "--html requires all classes at once"),
    ],
)
def test_invalid_output_is_refused_before_the_model_is_loaded(arguments, message):
    with pytest.raises(InputError, match=message):
        run_evaluate(f"{arguments} --model ./missing-model")
