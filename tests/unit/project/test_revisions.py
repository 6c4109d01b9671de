from pathlib import Path

import pytest
from helpers import Project

from pipeline import InputError
from pipeline.project import revisions
from pipeline.project.revisions import ExperimentIndex


@pytest.fixture(params=["", "models"], ids=["top level", "subdirectory"])
def repository(request, tmp_path):
    """A committed DVC project whose output is only in the cache, and which has one experiment."""
    from dvc.repo import Repo

    Project(tmp_path).run("git init")
    project = Project(tmp_path / request.param)
    (project / "results").mkdir(parents=True)
    (project / "results/metrics.json").write_text('{"accuracy": 0.5}')
    with Repo.init(str(project.directory), subdir=bool(request.param)) as dvc:
        dvc.add(str(project / "results"))
    (project / "results/metrics.json").unlink()
    project.commit()
    base_commit = project.get_head_commit()
    project.commit()
    project.run(f"git update-ref refs/exps/{base_commit[:2]}/{base_commit[2:]}/trial HEAD")
    return project


@pytest.mark.parametrize("has_private_api", [True, False])
def test_commit_snapshot_reads_outputs_from_the_dvc_cache(repository, has_private_api, tmp_path, monkeypatch):
    if not has_private_api:
        monkeypatch.setattr(revisions, "_open_without_workspace", lambda: None)  # wrong arity: TypeError
    snapshot = ExperimentIndex(repository.directory).get_snapshot("trial")
    assert snapshot.read_json(Path("results/metrics.json")) == {"accuracy": 0.5}
    snapshot.copy_directory(Path("results"), tmp_path / "copy")
    assert [path.name for path in (tmp_path / "copy").iterdir()] == ["metrics.json"]
    with pytest.raises(InputError, match=r"trial has no missing\.json"):
        snapshot.read_bytes(Path("missing.json"))


def test_experiment_index_finds_an_experiment_of_an_earlier_commit(repository):
    index = ExperimentIndex(repository.directory)
    [experiment] = index.experiments
    assert index.list_for_head() == []
    assert index.find_by_commit(repository.get_head_commit()) == experiment
    assert index.find_by_commit(experiment.base_commit) is None
    with pytest.raises(InputError, match="trail is no experiment or Git revision"):
        index.get_snapshot("trail")
