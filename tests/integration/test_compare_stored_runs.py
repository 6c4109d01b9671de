"""`fewshot compare` on variations of the results that release 0.3.0 stored, each committed to Git."""

import csv
import json
import re
import tarfile

import pytest
from fixture_inputs import RELEASE_DIRECTORY
from helpers import Project
from scipy import stats

from pipeline.project.comparison import EMPTY_EPISODE_INDEX_HASH, load_comparisons, load_rankings
from pipeline.project.runs import get_validation_accuracy
from pipeline.reporting.comparison import FORMATTERS, format_csv, format_markdown
from pipeline.reporting.html import render_comparisons

VALIDATION_INDEX = "data/episodes/val.safetensors"
EUCLIDEAN_ACCURACIES, COSINE_ACCURACIES = [0.61, 0.62, 0.63], [0.71, 0.72, 0.74]


def write_json(project, path, content):
    (project / path).write_text(json.dumps(content))


def commit_run(project, name, curve, params=(), data=(), is_evaluated=False, labels=()):
    """Tag a variation of the stored few-shot run. With `labels`, it is split by image."""
    metadata = project.read_json("results/train/run.json")
    metadata["params"].update(params)
    metadata["provenance"]["data"].update(data)
    if not is_evaluated:
        metadata["key"] = name
    if labels:
        metadata["provenance"]["data"][VALIDATION_INDEX] = EMPTY_EPISODE_INDEX_HASH
        samples = {
            "episodes": "",
            "pixels": str(labels),
            "samples": "images",
            "accuracies": [0, 1],
            "ci95": 0.4,
        }
        write_json(project, "results/evaluate/episodes.json", {"all_classes": samples})
        write_json(project, "results/evaluate/mistakes.json", {"classes": dict.fromkeys(labels)})
        write_json(project, "results/model/classes.json", {"labels": list(labels)})
    write_json(project, "results/train/run.json", metadata)
    points = [{"episode": 5 * index, "val_accuracy": value} for index, value in enumerate(curve, 1)]
    write_json(project, "results/train/val_accuracy.json", points)
    project.commit()
    project.run(f"git tag {name}")
    project.run("git reset --hard stored")


@pytest.fixture(scope="module")
def stored_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("stored"))
    with tarfile.open(RELEASE_DIRECTORY / "project.tar.xz") as archive:
        members = [
            member for member in archive if member.name.startswith(("results", "dvc.lock", "params.yaml"))
        ]
        archive.extractall(project.directory, members)
    (project / ".dvc").mkdir()
    (project / ".dvc/config").write_text("")
    project.run("git init")
    project.commit()
    project.run("git tag stored")
    return project


def read_rows(sections):
    return list(csv.DictReader(format_csv(sections).splitlines()))


@pytest.mark.parametrize(
    ("curve", "weights_hash", "expected"),
    [([0.5, 0.7, 0.6], "trained", 0.7), ([0.8, 0.801], "initial", 0.8), ([], "trained", None)],
)
def test_validation_accuracy_is_that_of_the_kept_weights(curve, weights_hash, expected):
    metadata = {"weights": weights_hash, "provenance": {"initial_weights": "initial"}}
    points = [{"loss": 1.0}, *({"val_accuracy": value} for value in curve)]
    assert get_validation_accuracy(metadata, points) == expected


def test_ranking_of_an_old_release_shows_no_test_metric(stored_project):
    rankings, errors = load_rankings(stored_project.directory, ["workspace"], None)
    few_shot, zero_shot = read_rows(rankings)
    assert (few_shot["val_accuracy"], zero_shot["generated.val_accuracy"], errors) == ("0.59767", "0.645", [])
    comparisons, _ = load_comparisons(stored_project.directory, ["workspace"], None)
    assert read_rows(comparisons)[0]["val_accuracy"] == "0.59767"
    test_metrics = re.compile(r"78\.13|91\.73|56\.50|0\.78133|0\.91733|0\.565|-way")
    for render in (*FORMATTERS.values(), render_comparisons):
        assert test_metrics.search(render(comparisons))
        assert not test_metrics.search(render(rankings))


def test_ranking_orders_experiments_that_ran_only_train(stored_project):
    names = []
    for distance, accuracies in (("euclidean", EUCLIDEAN_ACCURACIES), ("cosine", COSINE_ACCURACIES)):
        for seed, accuracy in enumerate(accuracies):
            names.append(f"{distance}{seed}")
            commit_run(stored_project, names[-1], [accuracy, 0.1], {"seed": seed, "model.distance": distance})
    [ranking, _], errors = load_rankings(stored_project.directory, names, None)
    best, second = read_rows([ranking])
    assert (best["rank"], best["model.distance"], best["val_accuracy"], errors) == (
        "1",
        "cosine",
        "0.72333",
        [],
    )
    low, high = stats.ttest_ind(
        EUCLIDEAN_ACCURACIES, COSINE_ACCURACIES, equal_var=False
    ).confidence_interval()
    assert float(second["val_accuracy.difference.ci95"]) == pytest.approx((high - low) / 2, abs=1e-5)
    assert "is model.distance=cosine, with a validation accuracy of 72.33%" in ranking.format_conclusion()
    assert ranking.format_conclusion().endswith("that is significant over seeds.")

    [ranking, _], _ = load_rankings(
        stored_project.directory, ["cosine0", "cosine1", "euclidean0"], "euclidean0"
    )
    text = format_markdown([ranking])
    assert "Two seeds are too few" in text and "+10.50" in text and "±" not in text
    assert "use --split val" in load_comparisons(stored_project.directory, ["cosine0"], None)[1][0]


def test_only_runs_with_the_same_validation_episodes_are_ranked_together(stored_project):
    commit_run(stored_project, "resized", [0.7], {"data.size": 32}, {"data/prepared/val": "other pixels"})
    commit_run(stored_project, "resampled", [0.9], data={VALIDATION_INDEX: "other episodes"})
    commit_run(stored_project, "unvalidated", [], {"train.include_validation": True})
    names = ["stored", "resized", "resampled", "unvalidated"]
    [first, second, _], [error] = load_rankings(stored_project.directory, names, None)
    assert [row["experiments"] for row in read_rows([first])] == ["resized", "stored"]
    assert [row["experiments"] for row in read_rows([second])] == ["resampled"]
    assert "are ranked separately" in format_markdown([second])
    assert error.startswith("unvalidated has no validation accuracy: train.include_validation")


def test_splits_by_image_with_other_classes_are_not_compared(stored_project):
    for name, labels in (("six", "abcdef"), ("eight", "abcdefgh")):
        commit_run(
            stored_project, name, [0.5], data={"data/prepared/train": name}, is_evaluated=True, labels=labels
        )
    commit_run(stored_project, "six-trained", [0.6], {"train.lr": 1}, labels="abcdef")
    [comparison, _], _ = load_comparisons(stored_project.directory, ["six", "eight"], None)
    assert "all_classes.difference" not in format_csv([comparison])
    assert "(8 classes, against 6 classes)" in format_markdown([comparison])
    rankings, _ = load_rankings(stored_project.directory, ["six", "eight", "six-trained"], None)
    assert [len(ranking.run_groups) for ranking in rankings[:2]] == [2, 1]


def test_data_set_that_left_the_parameters_is_not_read(stored_project):
    stored_project.set_params({"zero_shot.datasets": []})
    stored_project.run("git rm -r results/zero_shot")
    commit_run(stored_project, "few-shot-only", [0.5], is_evaluated=True)
    comparisons, errors = load_comparisons(stored_project.directory, ["few-shot-only"], None)
    assert ([comparison.title for comparison in comparisons], errors) == (["Test classes"], [])


def test_encoder_that_changes_the_image_size_has_the_same_training_images(stored_project):
    params, data = {"model.encoder": "conv4", "data.size": 32}, {"data/prepared/train": "larger pixels"}
    commit_run(stored_project, "conv4", [0.5], params, data, is_evaluated=True)
    [comparison, _], _ = load_comparisons(stored_project.directory, ["stored", "conv4"], None)
    assert comparison.baseline.distinguishing_params.keys() == {"model.encoder", "data.size"}
