"""A project and an MLflow store written by release 0.3.0 must stay readable."""

import csv
import tarfile

import pytest
from fixture_inputs import RELEASE_DIRECTORY, generate_queries, generate_support
from helpers import ROOT, Project

from pipeline import Classifier
from pipeline.project.git import Git

RELEASE_COMMIT = "a16411b"
TRAINING_RUN_ID = "bde50628886d4992a6a27f19363f4917"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def release_project(tmp_path_factory):
    """The stored results, in a project created by that release's `fewshot init`."""
    if Git(ROOT).run_unchecked("cat-file", "-e", RELEASE_COMMIT).returncode:
        pytest.skip("this checkout lacks the history of the releases")
    directory = tmp_path_factory.mktemp("release")
    Project(ROOT).run(f"git archive --output {directory / 'code.tar'} {RELEASE_COMMIT}")
    with tarfile.open(directory / "code.tar") as archive:
        archive.extractall(directory / "code")
    Project(directory / "code").run("python -m pipeline init ../project --preset demo")
    with tarfile.open(RELEASE_DIRECTORY / "project.tar.xz") as archive:
        archive.extractall(directory / "project")
    project = Project(directory / "project")
    project.commit()
    return project


def test_compare_reports_the_stored_metrics(release_project):
    expected_rows = csv.DictReader((RELEASE_DIRECTORY / "project-compare.csv").read_text().splitlines())
    for row, expected in zip(release_project.compare_runs("workspace"), expected_rows, strict=True):
        keys = [key for key in expected if key.endswith((".method", ".accuracy", ".ci95"))]
        assert {key: row[key] for key in keys} == {key: expected[key] for key in keys}


def test_record_adds_no_duplicate_run(release_project):
    def get_metrics_by_run():
        return {run.info.run_id: run.data.metrics for run in release_project.list_runs("seed")}

    before = get_metrics_by_run()
    assert len(before) == 2 and TRAINING_RUN_ID in before
    assert "warning" not in release_project.run("fewshot record")
    assert get_metrics_by_run() == before
    assert [run.info.run_name for run in release_project.list_runs()] == ["prototypical"]


def test_classifier_loads_the_model_of_a_stored_run(release_project, monkeypatch):
    monkeypatch.chdir(release_project.directory)
    support, queries = generate_support("drawings"), generate_queries("drawings")[:3]
    logged, local = (Classifier(support, model) for model in (f"runs:/{TRAINING_RUN_ID}/model", None))
    assert [prediction.label for prediction in logged.predict(queries)] == list(support)
    assert logged.predict(queries) == local.predict(queries)
    assert logged.model.config == local.model.config and len(logged.model.training_hashes.pixel_hashes)
