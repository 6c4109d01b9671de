"""`fewshot predict` with --output or a table of queries, in this process."""

import csv
import io
import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from classifier_helpers import create_examples, create_photos, create_pixel_model
from filelock import FileLock
from helpers import read_manual_blocks

from pipeline import Classifier, InputError
from pipeline.cli.app import app
from pipeline.prediction.batch_inputs import open_queries
from pipeline.prediction.batch_output import ResumableOutput, RowFormat
from pipeline.prediction.output import FailedPrediction

JOB = "--model shop archive --output out.csv"


@pytest.fixture(scope="module")
def job_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("batch")
    examples = create_examples()
    Classifier({"cat": examples["cat"], "=dog": examples["dog"]}, create_pixel_model()).save(
        directory / "shop"
    )
    (directory / "archive").mkdir()
    for name, label in {"a": 0, "c": 1, "d": 0}.items():
        create_photos(label, 1, 20)[0].save(directory / f"archive/{name}.png")
    (directory / "archive/b.png").write_bytes(b"")
    return directory


@pytest.fixture(autouse=True)
def enter_job_copy(job_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(job_directory, tmp_path / "job"))


def run_predict(arguments):
    app(["predict", *shlex.split(arguments)], standalone_mode=False)


def read_columns(text):
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def test_output_has_one_row_for_each_input(capsys):
    run_predict(f"{JOB} --top-k 5 --sort-into review")
    columns = read_columns(Path("out.csv").read_text())
    assert ",".join(columns) == "path,label,probability,similarity,label_2,probability_2,error"
    assert columns["path"] == [f"archive/{name}.png" for name in "abcd"]
    assert columns["label"] == ["cat", "", "'=dog", "cat"]
    assert columns["label_2"] == ["'=dog", "", "cat", "'=dog"]
    assert columns["error"] == ["", "an empty file; copy it again", "", ""]
    expected = Classifier.load("shop").predict("archive/c.png")[0].probability
    assert (columns["probability"][1], float(columns["probability"][2])) == (
        "",
        pytest.approx(expected, abs=1e-4),
    )
    messages = capsys.readouterr().err
    assert "1 image could not be read" in messages and "2 copied, 1 skipped" in messages


def test_printed_predictions_still_fail_on_an_unreadable_image(capsys):
    with pytest.raises(InputError, match=r"b\.png: an empty file"):
        run_predict("--model shop archive")
    assert read_columns(capsys.readouterr().out)["label"] == ["cat", "'=dog", "cat"]


def test_output_resumes_from_every_byte():
    Path("table.csv").write_bytes(
        b'file,note\narchive/a.png,"x\n""y"""\nb.png,"\r"\narchive/c.png,\xc3\xa9\n'
    )
    output, classified = Path("out.csv"), []

    def classify_images(images):
        for image in images:
            classified.append(image)
            yield FailedPrediction(image, "cause")

    def run_job():
        header, queries = open_queries([Path("table.csv")])
        ResumableOutput(output, []).write_missing_rows(queries, classify_images, RowFormat(header, 1), "job")

    run_job()
    expected = output.read_bytes()
    for size in range(len(expected) + 1):
        os.truncate(output, size)
        classified.clear()
        run_job()
        assert output.read_bytes() == expected
        finished_count = expected[:size].count(b"cause\n") + expected[:size].count(b'cause"\n')
        assert len(classified) == 3 - finished_count


def test_output_appends_inputs_after_the_finished_ones(capsys):
    run_predict(JOB)
    shutil.copy("archive/c.png", "archive/e.png")
    with Path("out.csv").open("a") as file:
        file.write("archive/e.p")
    capsys.readouterr()
    run_predict(JOB)
    assert read_columns(Path("out.csv").read_text())["path"] == [f"archive/{name}.png" for name in "abcde"]
    messages = capsys.readouterr().err
    assert "after 4 rows" in messages and "1 image could not be read" in messages


def replace_in_output(old, new):
    Path("out.csv").write_text(Path("out.csv").read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda: None, "--unknown 0.05", "another classifier or options"),
        (
            lambda: Classifier.load("shop").add("cat", create_photos(0, 1, 9)).save("shop"),
            "",
            "another classi",
        ),
        (lambda: shutil.copy("archive/a.png", "archive/b.png"), "", r"input 2 is new, moved or modified \(a"),
        (lambda: os.remove("archive/a.png"), "", "input 1 is new, moved or modified"),
        (lambda: os.remove("archive/d.png"), "", "input 4 is missing"),
        (lambda: replace_in_output("'=dog", "cat"), "", "edited at row 3"),
        (lambda: Path("out.csv").write_text("my notes"), "", "has other columns"),
        (lambda: os.remove(".out.csv.journal"), "", "has no .out.csv.journal"),
    ],
)
def test_output_of_another_job_is_refused_and_unchanged(change, options, message):
    run_predict(JOB)
    change()
    content = Path("out.csv").read_bytes()
    with pytest.raises(InputError, match=message):
        run_predict(f"{JOB} {options}")
    assert Path("out.csv").read_bytes() == content


def test_output_is_locked_against_a_second_run():
    with FileLock(".out.csv.lock"), pytest.raises(InputError, match="another run is writing"):
        run_predict(JOB)


def test_table_cells_are_kept_exactly(capsys):
    shutil.copy("archive/c.png", "archive/-1.png")
    table = {
        "id": ["007", "-5", " 3", "4", "5"],
        "photo": [".\\a.png", "-1.png", "", ".", "missing.png"],
        "Label": ["mine", "a;b", "two\nlines", "", "e\N{COMBINING ACUTE ACCENT}"],
        "predicted_label": list("vwxyz"),
    }
    with Path("archive/parts.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([table, *zip(*table.values(), strict=True), [""] * 4])
    run_predict("--model shop archive/parts.csv")
    printed = capsys.readouterr().out
    columns = read_columns(printed)
    assert {name: columns[name] for name in table} == table
    assert columns["predicted_predicted_label"] == ["cat", "'=dog", "", "", ""]
    assert columns["error"] == ["", "", "no path", "a directory, not an image", "No such file or directory"]
    run_predict("--model shop archive/parts.csv --output out.csv")
    assert Path("out.csv").read_text() == "\N{BYTE ORDER MARK}" + printed
    run_predict("--model shop archive/parts.csv --json")
    rows = json.loads(capsys.readouterr().out)
    assert (rows[1]["id"], rows[1]["predicted_predicted_label"], rows[2]["probability"]) == (
        "-5",
        "=dog",
        None,
    )


def test_output_is_a_valid_table_of_queries():
    shutil.copy("archive/a.png", "@a.png")
    run_predict("--model shop @a.png archive/c.png --output results/first.csv")
    run_predict("--model shop results/first.csv --output second.csv")
    columns = read_columns(Path("second.csv").read_text())
    assert columns["path"] == ["'@a.png", "archive/c.png"]
    assert columns["predicted_label"] == columns["label"] == ["cat", "'=dog"]


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        ("file\narchive/a.png", "t.csv --output ./t.csv", "is the table of queries"),
        ("file\narchive/a.png", "t.csv archive", "must be the only QUERY"),
        ("archive/a.png\narchive/c.png", "t.csv", "has no header"),
        ("file\nelsewhere/a.png", "t.csv", "such as 'elsewhere/a.png', do not exist"),
        ('file,note\narchive/a.png,"open\narchive/c.png,x', "t.csv", "line 3: unexpected end of data"),
        ("file,note\n" + "archive/a.png,x\n" * 200 + "a,b,c", "t.csv", "line 202: more cells"),
        ("", "archive --output archive/a.png", "ends in .csv"),
        ("", "archive --output out.csv --json", "omit --json"),
        ("", "shop --output out.csv", "contains no images"),
        ("", "archive --cluster ''", "needs the address"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_job_is_refused(table, arguments, message):
    Path("t.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        run_predict(f"--model shop {arguments}")
    assert Path("t.csv").read_text() == table and not Path("out.csv").exists()


def test_manual_examples_run(capsys):
    Path("parts.csv").write_text("serial,filename\n1,archive/a.png\n")
    [commands] = read_manual_blocks("docs/batches.md", "sh")
    for command in commands.splitlines():
        if "--cluster" not in command:  # an end-to-end test runs that one
            run_predict(command.removeprefix("fewshot predict"))
    assert read_columns(Path("parts-labeled.csv").read_text())["label"] == ["cat"]
    exec(*read_manual_blocks("docs/batches.md", "python"), {})
    assert "archive/b.png an empty file" in capsys.readouterr().out
