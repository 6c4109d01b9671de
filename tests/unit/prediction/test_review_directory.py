"""`--sort-into`: labels survive the round trip, and reruns lose neither images nor corrections."""

import itertools
import ntpath
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pipeline.cli.app import app
from pipeline.core.errors import InputError
from pipeline.data.layouts.reader import read_labeled_files
from pipeline.prediction.output import Prediction
from pipeline.prediction.sorting import Sorter, confirm_predictions

EDGE_CASE_LABELS = [
    "N/A",
    "1/2 inch",
    ".22 LR",
    "a/b",
    "a",
    "A",
    "..",
    "/",
    "a\\b",
    "50%",
    "%2F",
    "x.",
    " x",
    "a\nb",
]
EDGE_CASE_LABELS += [
    "train",
    "test",
    "images",
    "masks",
    "unlabelled",
    "Unlabeled",
    "Thumbs.db",
    "~$x",
    "CON",
    "nul.x",
]
EDGE_CASE_LABELS += ["why?", "a:b", "\u00e9", "e\u0301", "\udcff", "\u732b" * 200, "\u732b" * 201, 7]


def create_files(root, paths="", contents=None):
    """Create the space-separated `paths`, each containing its own path, and the files in `contents`."""
    for path, text in ({path: path for path in paths.split()} | (contents or {})).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return root


def create_predictions(root, labels, probability=0.5):
    """Query `i` contains the text of `i`, and is predicted as `labels[i]`."""
    create_files(root / "new", contents={f"{index}.jpg": str(index) for index in range(len(labels))})
    return [
        Prediction(f"{root}/new/{index}.jpg", [(label, probability)]) for index, label in enumerate(labels)
    ]


def sort_queries(root, labels, probability=0.5):
    list(Sorter(root / "review", [root / "new"]).sort(create_predictions(root, labels, probability)))


def read_sorted_labels(directory):
    """Return what `read_labels` would once everything is confirmed, without confirming anything."""
    copy = shutil.copytree(directory, Path(tempfile.mkdtemp(dir=directory.parent), "copy"))
    confirm_predictions([copy])
    labels = read_labels(copy)
    shutil.rmtree(copy.parent)
    return labels


def read_labels(directory):
    """Return the label of each example, by its contents."""
    dataset = read_labeled_files(directory)
    assert not dataset.empty_classes and list(dataset.splits) == ["train"]
    return {
        Path(path).read_text(): label for label, paths in dataset.merge_splits().items() for path in paths
    }


@pytest.mark.parametrize("labels", [EDGE_CASE_LABELS, ["images"], ["train", "test"], ["N/A"]])
def test_labels_round_trip_through_portable_names(tmp_path, labels):
    sort_queries(tmp_path, [*labels, ""])
    assert read_sorted_labels(tmp_path / "review") == {
        str(index): str(label) for index, label in enumerate(labels)
    }
    names = [path.name for path in (tmp_path / "review").iterdir() if path.is_dir()]
    assert len({name.casefold() for name in names}) == len(labels) + 1
    assert not any(map(ntpath.isreserved, names))
    sort_queries(tmp_path, [*labels[::-1], ""])
    assert read_sorted_labels(tmp_path / "review") == {
        str(i): str(label) for i, label in enumerate(labels[::-1])
    }


def test_only_moved_or_confirmed_predictions_are_examples(tmp_path, capsys):
    sort_queries(tmp_path, ["a", "a", "a", "N/A", "c", ""])
    review = tmp_path / "review"
    with pytest.raises(InputError, match=r"only 5 unreviewed predictions.*fewshot confirm"):
        read_labels(review)
    (review / "a/0.500_0.jpg").rename(review / "c/0.500_0.jpg")
    assert confirm_predictions([review / "a/0.500_1.jpg", review / "N%2FA", review / "unlabelled"]) == 2
    expected = {"0": "c", "1": "a", "3": "N/A"}
    assert read_labels(review) == expected
    summary = capsys.readouterr().err
    assert "Excluded 2 unreviewed predictions" in summary and "with no label" not in summary

    sort_queries(tmp_path, ["d"] * 6, probability=0.9)
    assert "2 left in place as confirmed" in capsys.readouterr().err
    assert read_labels(review) == expected
    assert CliRunner().invoke(app, ["confirm", str(review)]).stdout == "Confirmed 3 predictions.\n"
    assert read_labels(review) == expected | dict.fromkeys("245", "d")


def test_moving_copies_to_a_subdirectory_confirms_them(tmp_path):
    sort_queries(tmp_path, ["a", "a", "b", "b"])
    for path in sorted(tmp_path.glob("review/*/*.jpg"))[:3]:
        (path.parent / "ok").mkdir(exist_ok=True)
        path.rename(path.parent / "ok" / path.name)
    assert read_labels(tmp_path / "review") == {"0": "a", "1": "a", "2": "b"}
    assert not read_labeled_files(tmp_path / "review").groups


def test_confirmation_does_not_pass_to_a_new_copy_at_the_same_path(tmp_path):
    sort_queries(tmp_path, ["a", "a"])
    confirm_predictions([tmp_path / "review"])
    (tmp_path / "review/a/0.500_0.jpg").unlink()
    sort_queries(tmp_path, ["a", "a"])
    assert read_labels(tmp_path / "review") == {"1": "a"}


def test_copies_of_release_0_3_are_examples_only_once_confirmed(tmp_path):
    review = create_files(tmp_path / "review", "a/0.500_x.jpg b/0.900_y.jpg b/mine.jpg")
    assert list(read_labels(review)) == ["b/mine.jpg"]
    with pytest.raises(InputError, match="name the whole directory"):
        confirm_predictions([review / "a"])
    sort_queries(tmp_path, ["a", "a"])
    (review / "a/0.500_0.jpg").rename(review / "b/0.500_0.jpg")
    assert set(read_labels(review)) == {"b/mine.jpg", "0"}
    assert confirm_predictions([review]) == 3 and len(read_labels(review)) == 5


def test_confirm_refuses_an_ordinary_directory(tmp_path):
    with pytest.raises(InputError, match="not in a directory that --sort-into wrote"):
        confirm_predictions([create_files(tmp_path, "a/1.jpg")])


def test_percent_signs_are_literal_outside_review_directories(tmp_path):
    assert list(read_labeled_files(create_files(tmp_path, "a%2Fb/1.jpg c/2.jpg")).merge_splits()) == [
        "a%2Fb",
        "c",
    ]


def test_review_directory_of_release_0_3_keeps_its_labels(tmp_path):
    create_files(
        tmp_path / "review",
        contents={"N/A/0.500_0.jpg": "0", "%2E22 LR/0.500_1.jpg": "1", "N/0.500_2.jpg": "2"},
    )
    expected = {"0": "N/A", "1": ".22 LR", "2": "N"}
    assert read_sorted_labels(tmp_path / "review") == expected
    sort_queries(tmp_path, ["x", "x", "x", "N/A", ".22 LR"])
    assert read_sorted_labels(tmp_path / "review") == expected | {"3": "N/A", "4": ".22 LR"}


def test_rerun_moves_untouched_copies_and_keeps_corrections(tmp_path, capsys):
    sort_queries(tmp_path, ["a", "a", "a", "b", "old", "renamed"])
    review = tmp_path / "review"
    (review / "a/0.500_0.jpg").rename(review / "b/0.500_0.jpg")
    (review / "a/0.500_1.jpg").write_text("edited")
    (review / "renamed").rename(review / "x%2Fy")
    create_files(review, contents={"c/0.900_2.jpg": "added"})
    sort_queries(tmp_path, ["c", "c", "c", "b", "c", "c", "c"], probability=0.9)
    assert "3 left in place as your corrections, 2 moved to a new label, 1 already sorted, 1 copied" in (
        capsys.readouterr().err
    )
    expected = {"0": "b", "edited": "a", "2": "c", "3": "b", "4": "c", "5": "x/y", "6": "c", "added": "c"}
    assert read_sorted_labels(review) == expected


def test_moving_a_copy_back_to_an_earlier_prediction_is_a_correction(tmp_path):
    sort_queries(tmp_path, ["a", "a"])
    sort_queries(tmp_path, ["b", "a"])
    (tmp_path / "review/b/0.500_0.jpg").rename(tmp_path / "review/a/0.500_0.jpg")
    sort_queries(tmp_path, ["b", "a"])
    assert read_sorted_labels(tmp_path / "review") == {"0": "a", "1": "a"}


@pytest.mark.parametrize(
    ("output", "examples", "message"),
    [
        ("examples", "examples", "lies in the examples"),
        ("examples/review", "examples", "lies in the examples"),
        ("link/review", "examples", "lies in the examples"),
        ("examples", None, "has images that no earlier run put there"),
        (".", None, "contains the queries"),
        ("new/review", None, "lies in the queries"),
        ("new.txt", None, "not a directory"),
    ],
)
def test_overlapping_output_directory_is_rejected(tmp_path, monkeypatch, output, examples, message):
    monkeypatch.chdir(create_files(tmp_path, "examples/a/1.jpg new/2.jpg new.txt"))
    Path("link").symlink_to("examples")
    paths_before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=message):
        Sorter(Path(output), [Path("new")], examples and Path(examples))
    assert sorted(tmp_path.rglob("*")) == paths_before


def test_review_directory_among_examples_is_not_a_class(tmp_path, capsys):
    sort_queries(tmp_path, ["a", "b"])
    shutil.rmtree(tmp_path / "new")
    assert set(read_labels(create_files(tmp_path, "a/1.jpg b/2.jpg"))) == {"a/1.jpg", "b/2.jpg"}
    assert "predictions sorted by --sort-into: review/" in capsys.readouterr().err


def test_concurrent_run_is_rejected(tmp_path):
    first_run = Sorter(tmp_path / "review", []).sort(create_predictions(tmp_path, ["a", "b"]))
    next(first_run)
    with pytest.raises(InputError, match="another run is writing"):
        sort_queries(tmp_path, ["a", "b"])
    list(first_run)
    sort_queries(tmp_path, ["a", "b"])
    assert len(list(tmp_path.glob("review/*/*"))) == 2


def sort_until_killed(root, labels, line_count):
    """Run in a child process, which gets SIGKILL before its `line_count`-th line of the writer's methods."""
    if process_id := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    counter = itertools.count(1)

    def trace_lines(frame, event, argument):
        if frame.f_code.co_name not in ("_copy_image", "_move_copy", "_append_record"):
            return None
        if event == "line" and next(counter) == line_count:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace_lines

    try:
        sys.settrace(trace_lines)
        sort_queries(root, labels)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_rerun_after_a_kill_at_any_step_is_complete(tmp_path):
    for line_count in itertools.count(1):
        root = tmp_path / str(line_count)
        sort_queries(root, ["old"])
        exit_code = sort_until_killed(root, ["N/A", "b"], line_count)
        sort_queries(root, ["c", "N/A"])
        assert read_sorted_labels(root / "review") == {"0": "c", "1": "N/A"}
        assert len(list(root.rglob("review/**/*.jpg"))) == 2 and not list(root.rglob(".partial-*"))
        if exit_code != -signal.SIGKILL:
            break
    assert exit_code == 0 and line_count > 10
