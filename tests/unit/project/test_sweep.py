"""The grid of a sweep, its validation, and the identity of its experiments. No stage runs."""

import shutil
import subprocess

import pytest
from helpers import Project, create_drawing_directory

from pipeline.cli.sweep import sweep
from pipeline.core.config import read_yaml
from pipeline.core.errors import InputError
from pipeline.project import sweep as sweep_module
from pipeline.project import sweep_grid
from pipeline.project.sweep import Sweep, select_stages
from pipeline.project.sweep_grid import create_grid_points, expand_grid, extract_cause
from pipeline.project.sweep_job import create_clone


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repository")
    subprocess.run(["git", "init", "--quiet", directory], check=True)
    Project.create_tiny(directory / "models/parts")
    return directory


@pytest.fixture
def project(repository, tmp_path, monkeypatch):
    """A project in a subdirectory of its repository. Grids are validated in this process, to save time."""
    project = Project(shutil.copytree(repository, tmp_path / "repository") / "models/parts")
    monkeypatch.chdir(project.directory)
    monkeypatch.setattr(sweep_module, "validate_grid", lambda _, grid: create_grid_points(grid))
    return project


def create_sweep(project, *assignments, stages=("train",)):
    sweep_grid._scan_inputs.cache_clear()
    return Sweep(project.directory, expand_grid(assignments), stages)


def test_expand_grid_returns_the_product_without_duplicates():
    grid = expand_grid(["seed=0,1,0", "+evaluate.shots=[1],[1,5]"])
    assert grid == [{"seed": seed, "evaluate.shots": shots} for seed in (0, 1) for shots in ([1], [1, 5])]


def test_expand_grid_parses_yaml_values():
    grid = expand_grid(['key=1e-3,false,[],hf-hub:a/b,my images,"a,b",2026-01-02'])
    assert [point["key"] for point in grid] == [
        0.001,
        False,
        [],
        "hf-hub:a/b",
        "my images",
        "a,b",
        "2026-01-02",
    ]


@pytest.mark.parametrize(
    ("assignments", "options", "message"),
    [
        (["seed"], {}, "expected KEY=VALUE"),
        (["seed=[0"], {}, "comma-separated YAML values"),
        (["seed=0", "seed=1"], {}, "set twice"),
        (["seed=0"], {"cluster": ""}, "needs the address"),
        (["seed=0"], {"cluster": "tcp://127.0.0.1:1", "job_count": 2}, "--jobs does not apply"),
    ],
)
def test_sweep_command_rejects_malformed_options(assignments, options, message):
    with pytest.raises(InputError, match=message):
        sweep(assignments, **options)


@pytest.mark.parametrize(
    ("assignments", "require_evaluation", "expected"),
    [
        (["model.distance=cosine"], False, ("train",)),
        (["model.distance=cosine"], True, ("evaluate",)),
        (["evaluate.query=1,5"], False, ("evaluate",)),
        (["zero_shot.method=ridge", "seed=0"], False, ("zero_shot",)),
        (["zero_shot.method=ridge", "train.lr=0.1"], False, ("train", "zero_shot")),
        (["zero_shot.datasets=[]", "seed=0"], False, ("train",)),
    ],
)
def test_select_stages_follows_the_swept_keys(assignments, require_evaluation, expected):
    assert select_stages(expand_grid(assignments), require_evaluation) == expected


def test_sweep_rejects_invalid_points_and_stages(project):
    for assignments, message in [
        (["model.distance=cosine,l3", "seed=0,1"], r"(?s)2 of 4 points.*distance=l3 seed=0 and 1 more.*'l3'"),
        (["model.method=ridge,rigde"], "'rigde' is not one of"),
        (["model.method=relation", "model.distance=auto,cosine"], "(?s)1 of 2.*takes no distance"),
        (["train.rate=1"], "train.rate: no such key"),
        (["seed.value=1"], "seed is set to a value"),
        (["train.start_from=missing"], "missing does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            create_sweep(project, *assignments)
    with pytest.raises(InputError, match="has no stage 'trian'"):
        create_sweep(project, "seed=0", stages=["trian"])


def test_experiment_name_changes_with_code_data_parameters_and_stages(project):
    source = "data/$(touch x); é"
    create_drawing_directory(project / source, range(3), images=2)

    def get_name(**options):
        return create_sweep(project, f"data.source={source}", **options).jobs[0].name

    names = [get_name()]
    (project / "notes.txt").write_text("An untracked file that is not code.")
    assert get_name() == names[0] and names[0].startswith("data-touch-x-")
    names.append(get_name(stages=["evaluate"]))
    create_drawing_directory(project / source, [3], images=2)
    names.append(get_name())
    project.set_params({"train.lr": 0.5})
    names.append(get_name())
    (project / "pipeline/methods/new.py").write_text("")
    names.append(get_name())
    assert len(set(names)) == 5


def test_clone_has_the_snapshot_and_shares_the_cache(project, tmp_path):
    (project / "pipeline/methods/new.py").write_text("before")
    (project / "presets/demo.yaml").unlink()
    grid_sweep = create_sweep(project, "seed=3")
    (project / "pipeline/methods/new.py").write_text("after")
    with create_clone(grid_sweep.source, grid_sweep.config, tmp_path / "job.log") as clone:
        assert (clone.project / "pipeline/methods/new.py").read_text() == "before"
        assert not (clone.project / "presets/demo.yaml").exists()
        assert read_yaml(clone.project / "params.yaml")["seed"] == 0
        assert str(project / ".dvc/cache") in (clone.project / ".dvc/config.local").read_text()
    assert "?? models/parts/pipeline/methods/new.py" in project.run("git status --porcelain")


def test_cluster_sweep_requires_a_remote_and_tracked_data(project):
    pytest.importorskip("distributed")
    create_drawing_directory(project / "data/raw", range(3), images=2)
    with pytest.raises(InputError, match="dvc remote add"):
        create_sweep(project, "seed=0").run_missing_jobs(cluster_address="tcp://127.0.0.1:1")
    project.append(".dvc/config", "remote = shared\n['remote \"shared\"']\nurl = remote\n")
    with pytest.raises(InputError, match="run `dvc add data/raw`"):
        create_sweep(project, "data.source=data/raw").run_missing_jobs(cluster_address="tcp://127.0.0.1:1")


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("> python\nerror: bad\n  key\nERROR: failed to reproduce 'x': exited with 1", "bad\n  key"),
        ('  File "a"\n  File "b"\nKeyError: 1\nERROR: failed: exited with 1', 'File "b"\nKeyError: 1'),
        ("10%\r20%\nERROR: failed: exited with -9", "failed: exited with -9"),
        ("Collecting\nERROR: failed to push data", "failed to push data"),
    ],
)
def test_extract_cause_prefers_the_stage_message(log, expected):
    assert extract_cause(log) == expected
