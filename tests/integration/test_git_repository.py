"""A project and its Git repository: `init`, the ignore rules, line endings and the output guard."""

import ntpath
import os
import shutil
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest
from helpers import ROOT, Project

from pipeline.core.errors import InputError
from pipeline.data.layouts.filesystem import IMAGE_EXTENSIONS, REVIEW_MANIFEST
from pipeline.project import output_guard
from pipeline.project.scaffold import create_project
from pipeline.project.stage_dependencies import QUEUED_COMMIT

CLASSIFIER_FILES = ["config.json", "classes.json"]
CLASSIFIER_FILES += [f"{name}.safetensors" for name in ("model", "seen", "classes")]


@pytest.fixture
def new_project(tmp_path, monkeypatch):
    create_project(tmp_path / "project", "demo", None, None)
    monkeypatch.chdir(tmp_path / "project")
    return Project(tmp_path / "project")


def create_files(project, names):
    for name in names:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("private")


def test_init_in_a_repository_commits_only_the_project(tmp_path):
    repository = Project(tmp_path)
    repository.run("git init")
    create_files(repository, ["staged.txt"])
    repository.append(".gitignore", "/ignored\ndata\n")
    repository.run("git add staged.txt .gitignore")
    create_project(tmp_path / "models/project", "demo", None, None)
    assert not (tmp_path / "models/project/.git").exists()
    assert repository.run("git status --porcelain") == "A  .gitignore\nA  staged.txt\n"
    assert "models/project/pipeline/data/__init__.py" in repository.run("git ls-files")

    create_project(
        tmp_path / "ignored/project", "demo", None, None
    )  # DVC could not use the enclosing repository
    assert (tmp_path / "ignored/project/.git").exists()


def test_git_ignores_classifiers_temporary_files_and_sorted_images(new_project):
    names = [
        f"{directory}/{name}"
        for directory in ("shop", "docs/v 2", "tests/fixtures")
        for name in CLASSIFIER_FILES
    ]
    names += [
        f"review/cat/image{extension}"
        for extension in IMAGE_EXTENSIONS | {name.upper() for name in IMAGE_EXTENSIONS}
    ]
    names += ["review/cat/0.913_no extension", "review/cat/1.000_scan.dat", "docs/review/cat/0.500_image.png"]
    names += [".partial-a/notes.txt", "shop/.partial-b", "shop.onnx", "mlruns/1/file", "data/raw/labels.csv"]
    create_files(new_project, [*names, f"review/{REVIEW_MANIFEST}", "data/raw.dvc"])
    assert new_project.run("git add --all --dry-run") == "add 'data/raw.dvc'\n"


def test_git_does_not_ignore_this_repositorys_fixtures(new_project):
    names = [f"tests/fixtures/classifier/{name}" for name in [*CLASSIFIER_FILES, "query.png"]]
    create_files(new_project, names)
    shutil.copy(ROOT / "tests/.gitignore", new_project / "tests")
    assert set(names) < set(new_project.run("git ls-files --others --exclude-standard").splitlines())


def test_autocrlf_clone_has_the_same_bytes(new_project, tmp_path):
    new_project.run("git clone --config core.autocrlf=true . ../clone")
    for name in new_project.run("git ls-files").splitlines():
        assert (tmp_path / "clone" / name).read_bytes() == (new_project / name).read_bytes()
    assert (ROOT / ".gitattributes").read_bytes() == (new_project / ".gitattributes").read_bytes()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("data/Prepared/mine", "is inside data/prepared .on a case-insensitive disk"),
        ("Results", "contains the stage output"),
    ],
)
def test_guard_ignores_case(new_project, path, message):
    with pytest.raises(InputError, match=message):
        output_guard.OutputGuard().validate_path("data.source", path)
    output_guard.OutputGuard().validate_path("data.source", "data/Prepared by me")


def test_guard_handles_windows_paths(new_project, monkeypatch):
    def convert_path(path):
        """The project is C:\\Project."""
        text = str(path).replace(str(new_project.directory), "C:/Project")
        return str(PureWindowsPath("C:/Project", text))

    functions = vars(ntpath) | {"abspath": convert_path, "realpath": convert_path}
    monkeypatch.setattr(output_guard, "os", SimpleNamespace(path=SimpleNamespace(**functions)))
    table = r"c:\project\tables\labels.csv"
    output_guard.OutputGuard().protect_path(
        "data.source", table, [table, r"C:\Project\my\images\1", r"C:\Project\loose"]
    )
    rules = (new_project / ".git/info/exclude").read_text().splitlines()
    assert rules[-3:] == ["/loose", "/my/images", "/tables/labels.csv"]
    with pytest.raises(InputError, match="is inside results/model"):
        output_guard.OutputGuard().protect_path("data.source", table, [r"C:\Project\results\Model\1.png"])


def test_queued_experiment_copies_untracked_code_unless_it_changed(new_project, tmp_path):
    new_project.run("git clone . ../copy")
    copy = Project(tmp_path / "copy", DVC_ROOT=str(new_project.directory))
    copy.run(f"git update-ref {QUEUED_COMMIT} HEAD")
    queue_time = int(copy.run("git log -1 --format=%ct"))
    for name, modification_time in {"older": queue_time - 5, "newer": queue_time + 5}.items():
        new_project.append(f"pipeline/core/{name}.py", "")
        os.utime(new_project / f"pipeline/core/{name}.py", (modification_time, modification_time))
    copy.run("python -m stages.inputs")
    copy.run("python -c 'import stages, pipeline.core.older'")
    for statement in ("import pipeline.core.newer", "from pipeline.core import newer"):
        output = copy.run(f"python -c 'import stages; {statement}'", fails=True)
        assert "`git add pipeline/core/newer.py`" in output
