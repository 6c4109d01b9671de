"""The names of runs, and MLflow's UI in a real browser."""

import itertools
import json
import shutil

import pytest
import requests
from browser import open_browser
from helpers import TINY_PARAMS, Project

from pipeline.tracking.records import DatasetRecord, EvaluationRecord, Provenance, RunRecord, TrainingRecord
from pipeline.tracking.runs import Tracker
from pipeline.tracking.store import TrackingStore
from pipeline.tracking.view import create_runs_view, update_run_names

LAPTOP_VIEWPORT = (1366, 768)
NAME_CELLS = ".ag-cell[col-id*='Run Name']"
CURVE_CHART = "[data-testid=experiment-view-compare-runs-card]"
LEGEND_LABELS = f"{CURVE_CHART} svg + span"
RESOLVED_DEFAULTS = {
    "seed": 0,
    "model.method": "prototypical",
    "model.distance": "euclidean",
    "train.lr": 0.1,
}


def create_record(changed_params, resolved_params=None, experiment=""):
    def get_provenance():
        return Provenance("seed: 0\n", experiment=experiment)

    params = RESOLVED_DEFAULTS | changed_params | (resolved_params or {})
    key = json.dumps(params).encode().hex()
    training = TrainingRecord(key, params, changed_params, {}, [], [], get_provenance)
    metrics = {f"{way}way_{shot}shot.accuracy": 0.91234 for way in (5, 20) for shot in (1, 5)}
    dataset = DatasetRecord("generated characters, test", "digest", "data/prepared/test", "testing")
    evaluation = EvaluationRecord(
        key, {"evaluate.seed": 0}, changed_params, metrics, dataset, [], get_provenance
    )
    slope = 1 + params["seed"] + 2 * len(params["model.distance"])
    curve = [{"episode": episode, "loss": slope / episode} for episode in range(1, 9)]
    return RunRecord(training, "weights", None, curve, evaluation, validation_accuracy=0.875)


def list_run_names(tracker):
    """Oldest first."""
    return [run.info.run_name for run in reversed(tracker.list_runs())]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    return TrackingStore(directory, directory / "lock")


@pytest.fixture
def tracker(store, request, monkeypatch):
    """A new experiment. Its logged models have no files: packaging is slow, and is tested elsewhere."""
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    monkeypatch.setattr("pipeline.tracking.runs.upload_logged_model", lambda *_: None)
    tracker = Tracker(store)
    yield tracker
    assert tracker.is_enabled


def test_update_run_names_puts_the_latest_swept_param_first(tracker):
    cosine = {"model.distance": "cosine"}
    tracker.log_runs([create_record({}), create_record(cosine, experiment="trial")])
    assert list_run_names(tracker) == ["prototypical", "distance=cosine, prototypical (trial)"]
    tracker.log_runs([create_record(cosine | {"train.lr": 0.5, "data.size": 28})])
    update_run_names(tracker)
    assert list_run_names(tracker) == [
        "lr=0.1, distance=euclidean, prototypical",
        "lr=0.1, distance=cosine, prototypical (trial)",
        "lr=0.5, distance=cosine, data.size=28, prototypical",
    ]
    models = tracker.client.search_logged_models([tracker.experiment.experiment_id])
    assert sorted(model.name for model in models) == [
        "distance=cosine, lr=0_5, data_size=28, prototypical",
        "distance=cosine, prototypical",
        "prototypical",
    ]


def test_update_run_names_omits_params_that_follow_from_auto(tracker):
    tracker.log_runs([create_record({}), create_record({}, {"model.method": "matching", "train.lr": 0.2})])
    update_run_names(tracker)
    assert list_run_names(tracker) == ["method=prototypical", "method=matching"]


def test_run_that_the_user_renamed_keeps_its_name(tracker):
    record = create_record({"model.distance": "cosine"})
    with tracker.track_training(record.training):
        tracker.client.update_run(tracker.list_runs()[0].info.run_id, name="my best run")
    tracker.log_runs([record, create_record({})])
    update_run_names(tracker)
    assert list_run_names(tracker) == ["my best run", "distance=euclidean, prototypical"]


def test_runs_of_release_0_3_0_are_renamed_and_not_duplicated(tracker):
    records = [create_record({"model.distance": "cosine"}, experiment="trial"), create_record({})]
    tracker.log_runs(records)
    for run, name in zip(tracker.list_runs(), ["mine", "prototypical, seed 0 (trial)"], strict=True):
        tracker.client.update_run(run.info.run_id, name=name)
        for key in ("generated_name", "changed_params"):
            tracker.client.delete_tag(run.info.run_id, key)
    tracker.log_runs(records)
    update_run_names(tracker)
    assert list_run_names(tracker) == ["distance=cosine, prototypical (trial)", "mine"]


def test_update_run_names_skips_a_deleted_experiment(tracker):
    tracker.log_runs([create_record({}), create_record({"seed": 1})])
    tracker.client.delete_experiment(tracker.experiment.experiment_id)
    update_run_names(tracker)
    assert list_run_names(tracker) == ["prototypical", "seed=1, prototypical"]


def test_store_accepts_long_names_with_reserved_characters(tracker):
    tracker.log_runs(
        [create_record({"model.encoder": 'C:/ann\'s "100%"/v1.0/' + "x" * 300}, experiment="trial")]
    )
    [model] = tracker.client.search_logged_models([tracker.experiment.experiment_id])
    assert model.name.startswith("encoder=C__anns 100__v1_0_x")
    [name] = list_run_names(tracker)
    assert len(name) == 200 and name.endswith("x… (trial)")


@pytest.mark.slow
def test_ui_shows_the_swept_param_on_a_laptop_screen(tracker, tmp_path):
    constant_params = TINY_PARAMS | {"model.encoder": "conv4", "data.source": "sources/generated.yaml"}
    sweep = itertools.product([{}, {"model.distance": "cosine"}], [{}, {"seed": 1}])
    tracker.log_runs(create_record(constant_params | distance | seed) for distance, seed in sweep)
    update_run_names(tracker)
    page = create_runs_view(tracker)
    distances = ["cosine", "cosine", "euclidean", "euclidean"]
    name_prefixes = [f"distance={distance}" for distance in distances]

    def list_name_prefixes(selector, count=4):
        return sorted(text.partition(",")[0] for text in browser.wait_for_texts(selector, count))

    shutil.copy(tracker.store.sqlite_file, tmp_path)
    server = Project(tmp_path, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_MODEL_CATALOG_URI="")
    command = (
        "mlflow server --backend-store-uri sqlite:///mlflow.db --host 127.0.0.1 --port {port} --workers 1"
    )
    with open_browser(tmp_path, *LAPTOP_VIEWPORT) as browser, server.run_server(command) as url:
        requests.get(f"{url}/health", timeout=120).raise_for_status()
        browser.send_command("Page.navigate", url=url + page)
        assert list_name_prefixes(NAME_CELLS) == name_prefixes
        assert browser.wait_for_texts(".ag-cell[col-id*='model.distance']", 4) == distances
        assert browser.wait_for_texts(".ag-cell[col-id*='validation_accuracy']", 4) == ["0.875"] * 4
        assert {"model.distance", "validation_accuracy"} < {*browser.list_readable_texts(".ag-header-cell")}
        browser.save_screenshot(tmp_path / "table.png")

        browser.evaluate_script("document.querySelector('input[value=CHART]').click()")
        browser.wait_for_texts(f"{CURVE_CHART} h4", 1)
        browser.evaluate_script(f"document.querySelector('{CURVE_CHART}').scrollIntoView(false)")
        assert list_name_prefixes(LEGEND_LABELS, 2) == name_prefixes[:2]  # MLflow's legend has two rows
        browser.save_screenshot(tmp_path / "curves.png")
        browser.evaluate_script(f"document.querySelectorAll('{LEGEND_LABELS}')[3].scrollIntoView(false)")
        assert list_name_prefixes(LEGEND_LABELS, 2) == name_prefixes[2:]

        browser.evaluate_script("document.querySelector('input[value=TABLE]').click()")
        browser.reload_page()
        assert list_name_prefixes(NAME_CELLS) == name_prefixes
        browser.save_screenshot(tmp_path / "reloaded.png")
