"""Setting names, and the stored form of typed results."""

import json

import pytest

from pipeline.data.episodes import Setting
from pipeline.evaluation.results import ClassResult, EpisodicResult, Metrics, Samples, parse_result
from pipeline.reporting.text import convert_results_to_json, format_results

UNDECODABLE_NAME = "caf\udce9"  # a Latin-1 file name, as `os.listdir` returns it
METRICS = {"accuracy": 0.75, "ci95": 0.4, "calibration_error": 0.1}
ERROR = {
    "file": f"{UNDECODABLE_NAME}.png",
    "row": 3,
    "label": UNDECODABLE_NAME,
    "taken_for": "b",
    "probability": 0.9,
}
DETAILS = {
    "interval": [0.35, 0.95],
    "folds": 2,
    "images": 4,
    "image_accuracy": 0.75,
    "groups": 3,
    "group_sources": ["near-duplicates"],
    "classes": {UNDECODABLE_NAME: {"images": 2, "recall": 0.5}, "b": {"images": 2, "recall": 1.0}},
    "unscored": [],
    "curve": [{"examples": 1, "accuracy": 0.5}],
    "examples": 1.5,
    "confusions": [{"label": UNDECODABLE_NAME, "taken_for": "b", "images": 1}],
    "mistakes": [ERROR],
    "suspects": [ERROR],
    "near_copies": [{"files": ["0.png", f"{UNDECODABLE_NAME}.png"], "rows": [0, 3]}],
}


def create_class_result(accuracies):
    samples = {"samples": accuracies, "sample_rows": [0, 1, 2, 3], "sample_groups": [0, 1, 2, 0]}
    return ClassResult.model_validate(DETAILS | samples | {"metrics": METRICS})


@pytest.mark.parametrize(
    ("name", "setting", "title"),
    [
        ("20way_5shot", Setting(20, 5), "20-way 5-shot"),
        ("5way_1shot_transductive", Setting(5, 1, transductive=True), "5-way 1-shot transductive"),
        (
            "a_2shot/5way_1shot_transductive_imbalanced",
            Setting(5, 1, True, True, "a_2shot"),
            "a_2shot: 5-way 1-shot transductive imbalanced",
        ),
    ],
)
def test_setting_name_round_trips(name, setting, title):
    assert (Setting.parse(name), setting.name, setting.format_title()) == (setting, name, title)


@pytest.mark.parametrize("name", ["all_classes", "proposed", "5way", "5way_1shot_other"])
def test_setting_parse_returns_none_for_other_names(name):
    assert Setting.parse(name) is None


def test_class_result_round_trips_with_its_stored_keys():
    files = create_class_result([1, 1, 1, 0]).to_files("pixel hash", "")
    assert json.dumps(files["mistakes"]) == json.dumps(DETAILS)
    assert list(files["episodes"]["all_classes"]) == [
        "episodes",
        "pixels",
        "samples",
        "accuracies",
        "groups",
        "ci95",
    ]
    assert parse_result(json.loads(json.dumps(files))).to_files("", "")["mistakes"] == DETAILS


def create_episodic_result(class_recalls=None):
    metrics = Metrics(accuracy=0.8, ci95=0.0413 if class_recalls else 0.00196, calibration_error=0)
    samples = Samples(selection_hash="", accuracies=[0.7, 0.9] * 5000, class_recalls=class_recalls)
    return EpisodicResult.model_construct(metrics={"5way_1shot": metrics}, samples={"5way_1shot": samples})


def test_json_has_episode_accuracies_only_on_request():
    results = [("episodic", create_episodic_result()), ("classes", create_class_result([1, 1, 1, 0]))]
    episodic, classes = convert_results_to_json(results, per_episode=True)
    assert episodic["episode_accuracies"] == [0.7, 0.9] * 5000 and "episode_accuracies" not in classes
    assert "episode_accuracies" not in convert_results_to_json(results)[0]


def test_text_labels_the_intervals_over_episodes_and_over_classes():
    header, _, row, *_ = format_results([("model", create_episodic_result([0.6, 1]))]).splitlines()
    assert [[cell.strip() for cell in line.split("|")[3:-1]] for line in (header, row)] == [
        ["accuracy % (95% interval over episodes)", "over episodes and classes"],
        ["80.00 ± 0.20", "± 4.13"],
    ]
    assert "and classes" not in format_results([("model", create_episodic_result())])


def test_samples_of_old_releases_default_to_episodes():
    samples = Samples.model_validate({"episodes": "hash", "accuracies": [0.5]})
    assert (samples.unit, samples.pixel_hash, samples.class_recalls) == ("episodes", None, None)


def test_output_compares_each_model_with_the_first():
    results = [("first", create_class_result([1, 1, 1, 0])), ("second", create_class_result([1, 1, 1, 1]))]
    first, second = convert_results_to_json(results)
    assert first == {"model": "first", "setting": "all_classes", **METRICS, **DETAILS}
    assert (second["difference"]["accuracy"], second["difference"]["paired"]) == (0.25, True)
    assert "+25.00" in format_results(results) and "difference" not in format_results(results[:1])
