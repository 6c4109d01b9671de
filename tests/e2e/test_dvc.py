"""The pipeline, run by real `dvc` processes."""

import html

import pytest
from helpers import render_in_browser

from pipeline.core.config import flatten_dict
from pipeline.data.episodes import load_episode_index


def test_second_repro_runs_no_stage_and_leaves_git_clean(trained):
    assert list(trained.directory.glob("pipeline/methods/__pycache__/*"))
    assert trained.run_and_list_stages() == []
    assert trained.run("git status --porcelain") == ""


@pytest.mark.slow
def test_repro_logs_one_complete_mlflow_run_per_model(trained):
    [run], client = trained.list_runs(), trained.create_mlflow_client()
    metrics = trained.read_json("results/evaluate/metrics.json")
    assert (run.info.status, run.data.params["model.distance"]) == ("FINISHED", "euclidean")
    assert run.data.metrics["5way_1shot.accuracy"] == metrics["5way_1shot"]["accuracy"] > 0.6
    assert [point.step for point in client.get_metric_history(run.info.run_id, "val_accuracy")] == [20, 40]
    curve = trained.read_json("results/train/val_accuracy.json")
    assert run.data.metrics["validation_accuracy"] == max(point["val_accuracy"] for point in curve)
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == [
        "model",
        "params.yaml",
        "report.html",
    ]
    model = trained.get_logged_model_of(run)
    metrics["verification"] = trained.read_json("results/evaluate/verification.json")
    assert {metric.key: metric.value for metric in model.metrics} == flatten_dict(metrics)
    assert f"fewshot predict --model {model.model_uri} --support" in model.tags["mlflow.note.content"]
    source_commit = trained.run("git rev-parse HEAD~").strip()
    assert (
        run.data.tags["mlflow.source.git.commit"] == model.tags["mlflow.source.git.commit"] == source_commit
    )
    assert {dataset.tags[0].value for dataset in run.inputs.dataset_inputs} == {
        "training",
        "validation",
        "testing",
    }
    assert len(trained.read_json("results/evaluate/episodes.json")["5way_1shot"]["accuracies"]) == 30
    [zero_shot] = trained.list_runs("zero_shot.method")
    assert zero_shot.data.metrics["generated.accuracy"] > 0.3
    assert run.info.run_name.startswith("episodes=40, way=16, validations=2, data.source=")
    assert run.info.run_name.endswith("evaluate.episodes=30, prototypical")
    assert model.name.startswith("episodes=40, way=16, validations=2, data_source=")
    assert zero_shot.info.run_name.startswith("zero-shot ridge on generated characters, ")


@pytest.mark.slow
def test_report_describes_the_protocol_and_fits_a_360_pixel_viewport(trained, tmp_path):
    page = (trained / "results/report/report.html").read_text()
    assert "over 30 episodes" in page and "Rotated copies count as classes: these are 30 classes" in page
    heading = page.partition("<h1>")[2].partition("</h1>")[0]
    assert "train.episodes=40, train.way=16" in heading and "model.distance" not in heading
    assert page.count("</h3>\n<table") == page.count('<table class="metadata">') == 5
    script = "document.body.append('width ' + this.contentDocument.documentElement.scrollWidth + '.')"
    frame = (
        f'<body><iframe width="360" height="30000" onload="{script}" srcdoc="{html.escape(page)}"></iframe>'
    )
    (tmp_path / "frame.html").write_text(frame)
    if not (dom := render_in_browser((tmp_path / "frame.html").as_uri(), tmp_path)):
        pytest.skip("Chromium is not installed")
    assert "width 360." in dom


@pytest.mark.slow
def test_status_lists_only_the_stages_of_a_changed_parameter_or_file(project):
    project.set_params({"model.options.power": 2})
    for name in ("__init__.py", "cli/new.py", "tracking/new.py", "project/upgrade.py", "reporting/new.py"):
        project.append(f"pipeline/{name}", "# edited\n")
    assert project.list_stale_stages() == {"train", "report"}


@pytest.mark.slow
def test_stage_rejects_an_import_until_it_is_in_deps(project):
    project.append("pipeline/data/__init__.py", "import mine\n")
    project.append("mine.py", "")
    assert "add them to the deps:\n  mine.py" in project.run("python -m stages.download", fails=True)
    dvc_file = project / "dvc.yaml"
    dvc_file.write_text(dvc_file.read_text().replace("stages/download.py", "stages/download.py, mine.py"))
    project.run("python -m stages.download")


@pytest.mark.slow
def test_changing_shots_preserves_the_episodes_of_other_settings(project):
    path = project / "data/episodes/test.safetensors"
    one_shot, _ = load_episode_index(path)
    project.set_params({"evaluate.shots": [1, 2]})
    project.run("python -m stages.episodes")
    index = load_episode_index(path)
    assert [episodes.shot for episodes in index] == [1, 2]
    assert index[0].items.tolist() == one_shot.items.tolist()


@pytest.mark.slow
def test_changing_test_episodes_logs_another_run_of_the_same_model_without_training(project):
    [first_run] = project.list_runs()
    before = project.read_json("results/evaluate/episodes.json")["5way_1shot"]["episodes"]
    command = "dvc exp run -S evaluate.seed=1 -S evaluate.shots=[1,2] evaluate"
    assert project.run_and_list_stages(command) == ["episodes", "evaluate"]
    assert project.read_json("results/evaluate/episodes.json")["5way_1shot"]["episodes"] != before
    new_run, old_run = project.list_runs()
    assert old_run.data.to_dictionary() == first_run.data.to_dictionary()
    assert "5way_2shot.accuracy" in new_run.data.metrics and "5way_5shot.accuracy" not in new_run.data.metrics
    assert project.get_logged_model_of(new_run).model_id == project.get_logged_model_of(first_run).model_id
    assert "5way_2shot" in project.run("dvc metrics diff")
    baseline, experiment, _ = project.compare_runs()
    assert "evaluate.seed=0" in baseline["recipe"] and "evaluate.seed=1" in experiment["recipe"]
    assert experiment["5way_1shot.paired"] == "False"


@pytest.mark.slow
def test_invalid_evaluation_parameter_fails_before_training(project):
    output = project.run("dvc exp run -S evaluate.ways=[500] -S seed=1 evaluate", fails=True)
    assert "evaluate.ways: 500 is more than the 120 test classes" in output
    assert "stages.train" not in output


@pytest.mark.slow
def test_plots_show_renders_the_training_curves(project):
    project.run("dvc plots show")
    assert "Validation accuracy" in (project / "dvc_plots/index.html").read_text()
