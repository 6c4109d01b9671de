"""`fewshot upgrade`, on projects created by each release's `fewshot init`."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import ROOT, TINY_PARAMS, Project, create_drawing_directory, restore_sigint, wait_until

from pipeline import __version__
from pipeline.core.config import flatten_dict, read_yaml
from pipeline.core.errors import InputError
from pipeline.project import upgrade
from pipeline.project.config import Params, flatten_sections
from pipeline.project.git import Git

RELEASES = {"0.1.0": "2ebc1a0", "0.2.0": "a028208", "0.3.0": "a16411b"}


@pytest.fixture(scope="module")
def get_release_directory(tmp_path_factory):
    """A function that extracts a release into code/, and creates project/ with it, once per version."""

    @cache
    def extract_release(version):
        if Git(ROOT).run_unchecked("cat-file", "-e", RELEASES[version]).returncode:
            pytest.skip("this checkout lacks the history of the releases")
        directory = tmp_path_factory.mktemp("release")
        Project(ROOT).run(f"git archive --output {directory / 'code.tar'} {RELEASES[version]}")
        with tarfile.open(directory / "code.tar") as archive:
            archive.extractall(directory / "code")
        Project(directory / "code").run("python -m pipeline init ../project --preset demo")
        return directory

    return extract_release


@pytest.fixture
def create_old_project(get_release_directory, tmp_path):
    return lambda version: Project(
        shutil.copytree(get_release_directory(version) / "project", tmp_path / "project")
    )


@pytest.fixture
def run_upgrade(monkeypatch):
    """Upgrade in this process, without the final checks, which start DVC and import PyTorch."""
    for name in ("_log_stale_stages", "_validate_stages_import"):
        monkeypatch.setattr(upgrade, name, lambda project_root: None)
    return lambda project: upgrade.upgrade_project(project.directory)


def add_documented_method(project, release_directory):
    """Add the example method of that release's manual."""
    manual = (release_directory / "code/docs/methods.md").read_text()
    project.append("pipeline/methods/yours.py", re.search("(?s)```python\n(.*?)```", manual)[1])
    registry = project / "pipeline/methods/__init__.py"
    replace_text(registry, "Siamese\n", "Siamese\nfrom .yours import Manhattan\n")
    replace_text(registry, "Siamese,\n", 'Siamese,\n    "manhattan": Manhattan,\n')


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def read_tracked_files(project):
    return {name: (project / name).read_bytes() for name in project.run("git ls-files").splitlines()}


@pytest.mark.slow
@pytest.mark.parametrize("version", RELEASES)
def test_upgrade_preserves_a_custom_method_parameters_and_edits(
    version, create_old_project, get_release_directory, run_upgrade
):
    project = create_old_project(version)
    add_documented_method(project, get_release_directory(version))
    replace_text(project / "sources/omniglot.yaml", "Armenian, ", "")
    user_values = {"model.method": "manhattan", "episodes.seed": 3, "train.way": 7, "data.size": 20}
    project.set_params(user_values)
    project.append("params.yaml", "# my comment\n")
    project.append("labels.csv", "private")
    old_values = flatten_sections(read_yaml(project / "params.yaml"))

    run_upgrade(project)
    values = flatten_sections(read_yaml(project / "params.yaml"))
    assert {key: values[key] for key in old_values} == old_values
    assert values["evaluate.seed"] == old_values.get("evaluate.seed", 3)
    assert_has_all_keys(project)
    assert "# my comment" in (project / "params.yaml").read_text()
    assert "Armenian" not in (project / "sources/omniglot.yaml").read_text()
    assert "labels.csv" not in project.run("git log --all --name-only")
    project.run("python -m stages.inputs")
    assert "manhattan" in project.run("python -c 'from pipeline.methods import METHODS; print(*METHODS)'")


@pytest.mark.parametrize("version", RELEASES)
def test_upgrade_merges_or_reports_an_edit_to_every_file(version, create_old_project, run_upgrade):
    project = create_old_project(version)
    names = project.run("git ls-files pipeline stages presets sources dvc.yaml").splitlines()
    for name in names:
        project.append(name, f"# edit of {name};\n")
    before = read_tracked_files(project)
    for _ in range(2):  # a second attempt must not commit the unresolved merge
        with pytest.raises(InputError, match="your edits to them have no effect") as error:
            run_upgrade(project)
    removed = set(str(error.value).partition("have no effect")[2].split())
    current_code = b"".join(
        content for name, content in read_tracked_files(project).items() if (ROOT / name).exists()
    )
    assert not [
        name for name in names if name not in removed and f"# edit of {name};".encode() not in current_code
    ]
    project.run("git merge --abort")
    assert read_tracked_files(project) == before


def test_upgrade_finishes_after_the_user_resolves_conflicts(create_old_project, run_upgrade):
    project = create_old_project("0.2.0")
    replace_text(project / "dvc.yaml", "[data/raw]", "[data/other]")
    project.append("pipeline/workspace.py", "# my edit\n")
    with pytest.raises(
        InputError, match=r"(?s)`git add` it:\n  dvc.yaml\n.*old file:\n  pipeline/workspace.py\n"
    ):
        run_upgrade(project)
    assert "+# my edit" in project.run("git diff MERGE_HEAD...HEAD -- pipeline/workspace.py")
    project.run("git rm pipeline/workspace.py")
    project.run("git checkout MERGE_HEAD -- dvc.yaml")
    run_upgrade(project)
    assert project.run("git status --porcelain") == ""
    assert_has_all_keys(project)


@pytest.mark.slow
def test_upgrade_preserves_results_and_runs_and_can_be_undone(
    create_old_project, get_release_directory, tmp_path
):
    project = create_old_project("0.2.0")
    add_documented_method(project, get_release_directory("0.2.0"))
    # The default encoder and the augmentation have changed since; the rest must give identical weights.
    unchanged = {"model.encoder": "resnet", "train.augment": False}
    project.set_params(TINY_PARAMS | unchanged | {"model.method": "manhattan", "episodes.seed": 3})
    project.run("dvc repro")
    results = (
        "model/model.safetensors",
        "evaluate/metrics.json",
        "zero_shot/generated/model/model.safetensors",
    )
    before = [(project / "results" / name).read_bytes() for name in results]
    [run], [zero_shot] = project.list_runs(), project.list_runs("zero_shot.method")

    output = project.run("fewshot upgrade")
    assert "evaluate.seed: 3" in output and re.search("will rerun .*train", output)
    assert [(project / "results" / name).read_bytes() for name in results] == before
    assert "upgrade" not in project.run("fewshot record")
    preserved = [other.to_dictionary() for other in project.list_runs("seed")]
    assert len(preserved) == 2 and run.to_dictionary() in preserved and zero_shot.to_dictionary() in preserved
    support = create_drawing_directory(tmp_path / "support", [0, 1])
    for model in ("results/model", f"runs:/{run.info.run_id}/model"):
        assert "0_0.png,class 0" in project.run(
            f"python -m pipeline predict --model {model} --support {support} {support}"
        )

    assert "train" in project.run_and_list_stages("dvc repro evaluate zero_shot")
    assert (project / "results" / results[0]).read_bytes() == before[0]
    metrics = flatten_dict(project.read_json("results/evaluate/metrics.json"))
    assert flatten_dict(json.loads(before[1])).items() <= metrics.items()
    few_shot_row, *zero_shot_rows = project.compare_runs("HEAD~ workspace")
    assert (
        few_shot_row["experiments"]
        == "HEAD~ workspace"
        == " ".join(row["experiments"] for row in zero_shot_rows)
    )

    project.run(re.search("git reset .*", output)[0])
    assert (project / "pipeline/workspace.py").exists() and (project / "pipeline/methods/yours.py").exists()
    project.run("git checkout dvc.lock")
    project.run("dvc checkout")
    assert [(project / "results" / name).read_bytes() for name in results] == before


@pytest.mark.slow
def test_record_restores_a_run_that_an_old_release_overwrote(create_old_project):
    project = create_old_project("0.2.0")
    project.set_params(TINY_PARAMS)
    project.run("dvc exp run -n long evaluate")
    metrics = project.read_json("results/evaluate/metrics.json")["5way_1shot"]
    project.run("dvc exp run -n short -S evaluate.episodes=5 evaluate")
    [old] = project.list_runs()
    for _ in range(2):
        project.run("fewshot record")
        restored, preserved = project.list_runs()
        assert preserved.data.metrics == old.data.metrics
    assert restored.data.metrics["5way_1shot.ci95"] == metrics["ci95"]
    assert project.get_logged_model_of(restored).model_id == project.get_logged_model_of(old).model_id
    assert [row["recipe"] for row in project.compare_runs()] == [
        "evaluate.episodes=30",
        "evaluate.episodes=5",
    ]


def assert_has_all_keys(project):
    assert (
        flatten_sections(read_yaml(project / "params.yaml")).keys()
        == flatten_sections(Params().model_dump()).keys()
    )


@pytest.mark.slow
def test_upgrade_finishes_after_an_interrupt_at_every_step(
    create_old_project, tmp_path, monkeypatch, run_upgrade
):
    original = create_old_project("0.2.0")
    original.set_params({"episodes.seed": 3})
    remaining_steps = -1

    def interrupt_before(function):
        def wrapper(*args, **kwargs):
            nonlocal remaining_steps
            remaining_steps -= 1
            if remaining_steps == -1:
                raise KeyboardInterrupt
            return function(*args, **kwargs)

        return wrapper

    # Every change to the project is a Git process or an atomic rename.
    monkeypatch.setattr(subprocess, "Popen", interrupt_before(subprocess.Popen))
    monkeypatch.setattr(Path, "replace", interrupt_before(Path.replace))
    trees = set()
    for step in itertools.count():
        project = Project(shutil.copytree(original.directory, tmp_path / str(step)))
        remaining_steps = step
        with suppress(KeyboardInterrupt):
            run_upgrade(project)
        was_interrupted, remaining_steps = remaining_steps < 0, -1
        run_upgrade(project)
        assert project.run("git status --porcelain") == ""
        trees.add(project.run("git rev-parse HEAD^{tree}"))
        if not was_interrupted:
            break
    assert step > 20 and len(trees) == 1
    assert_has_all_keys(project)
    assert read_yaml(project / "params.yaml")["evaluate"]["seed"] == 3


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_upgrade_finishes_after_a_signal_during_the_merge(
    signal_number, create_old_project, tmp_path, run_upgrade
):
    project = create_old_project("0.2.0")
    started, resume = tmp_path / "started", tmp_path / "resume"
    # A smudge filter that blocks `git merge` while it writes the working tree.
    (tmp_path / "filter").write_text(f"touch {started}; until [ -e {resume} ]; do sleep 0.1; done; cat")
    project.run(f"git config filter.hold.smudge 'sh {tmp_path / 'filter'}'")
    project.append(".git/info/attributes", "stages/inputs.py filter=hold\n")
    process = project.start("fewshot upgrade", preexec_fn=restore_sigint)
    wait_until(started.exists)
    os.killpg(process.pid, signal_number)
    resume.touch()
    assert process.wait()
    wait_until((project / ".git/MERGE_MODE").exists)
    run_upgrade(project)
    assert_has_all_keys(project)
    assert project.run("git status --porcelain") == ""


def test_upgrade_adds_keys_after_a_manual_commit_of_the_merge(create_old_project, monkeypatch, run_upgrade):
    project = create_old_project("0.2.0")
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(upgrade, "_finish_merge", Mock(side_effect=KeyboardInterrupt))
        run_upgrade(project)
    project.run("git commit --no-edit")
    run_upgrade(project)
    assert_has_all_keys(project)
    assert read_yaml(project / "params.yaml")["data"]["split"] == "classes"


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.1.0", "0.3.0"])
def test_upgrade_in_a_subdirectory_of_a_crlf_clone(version, create_old_project, tmp_path, run_upgrade):
    shutil.rmtree(create_old_project(version) / ".git")
    origin = Project(tmp_path / "origin")
    origin.directory.mkdir()
    origin.run("git init")
    origin.append("notes.txt", "first\n")
    origin.commit()
    (tmp_path / "project").rename(origin / "my models")
    origin.append("my models/.gitattributes", "*.bin -text\n")
    origin.commit()
    origin.append("my models/.gitignore", "/mine\n")
    origin.commit()
    origin.run("git clone --config core.autocrlf=true . ../clone")
    project = Project(tmp_path / "clone/my models")
    project.append("../notes.txt", "second\r\n")
    project.run("git add ../notes.txt")
    with pytest.raises(InputError, match=r"(?s)outside the project are staged.*notes\.txt"):
        run_upgrade(project)
    project.run("git restore --staged ../notes.txt")

    run_upgrade(project)
    assert project.run("git status --porcelain") == " M notes.txt\n"
    assert_has_all_keys(project)
    for path in [*ROOT.glob("pipeline/**/*.py"), *ROOT.glob("stages/*.py")]:
        assert (project / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    assert "*.bin -text" in (project / ".gitattributes").read_text()
    assert "/mine" in (project / ".gitignore").read_text()
    commit = project.get_head_commit()
    run_upgrade(project)
    assert project.get_head_commit() == commit


def test_upgrade_rejects_a_history_without_an_unedited_release(create_old_project, run_upgrade):
    project = create_old_project("0.2.0")
    replace_text(project / "pipeline/optimizers.py", "WARM_UP = 30", "WARM_UP = 7")
    project.run("git commit --all --amend --no-edit")
    with pytest.raises(InputError, match="no commit has a release's unedited code"):
        run_upgrade(project)


def test_preset_rejects_an_outdated_project(create_old_project):
    project = create_old_project("0.3.0")
    before = (project / "params.yaml").read_text()
    output = project.run("fewshot preset paper-matching", fails=True)
    assert "has the code of 0.3.0" in output and "run `fewshot upgrade` first" in output
    assert (project / "params.yaml").read_text() == before
    assert project.run("fewshot --version") == f"fewshot-pipeline {__version__}\n"


@pytest.mark.slow
def test_consecutive_upgrades_follow_a_moved_file_and_report_a_broken_import(
    tmp_path, monkeypatch, run_upgrade, capsys
):
    project = Project.create_tiny(tmp_path / "project")
    run_upgrade(project)
    assert "already has the code" in capsys.readouterr().err
    release = Project(shutil.copytree(project.directory, tmp_path / "release"))
    (release / "presets/demo.yaml").rename(release / "presets/moved.yaml")
    project.append("presets/demo.yaml", "# my edit\n")
    release.append("sources/cub.yaml", "# first release\n")
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.project.release.TEMPLATE_DIRECTORY", release.directory)
        run_upgrade(project)
    assert "# my edit" in (project / "presets/moved.yaml").read_text()

    replace_text(release / "sources/cub.yaml", "# first release", "# second release")
    project.append("pipeline/methods/mine.py", "from ..model.removed import anything\n")
    project.append("pipeline/methods/__init__.py", "from . import mine\n")
    project.env |= {"PYTHONPATH": str(release.directory)}
    output = project.run("fewshot upgrade", fails=True)
    assert (project / "sources/cub.yaml").read_text().endswith("# second release\n")
    assert "mine.py" in output and "pipeline.model.removed" in output


def test_init_without_git_creates_nothing(tmp_path):
    user = Project(tmp_path, PATH=str(Path(sys.executable).parent))
    assert "needs Git" in user.run("fewshot init project", fails=True)
    assert not list(tmp_path.iterdir())
