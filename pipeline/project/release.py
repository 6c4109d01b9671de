"""The files that a release copies into a project, and the identification of a project's release.

A project has its own copy of the code, because DVC cannot detect a change in site-packages.
"""

import shutil
from pathlib import Path

from packaging.version import Version

from .. import __version__
from ..core.io import hash_values, write_atomically
from .git import Git

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the project files inside the package; a checkout has them beside it.
TEMPLATE_DIRECTORY = (
    PACKAGE_DIRECTORY / "template" if (PACKAGE_DIRECTORY / "template").is_dir() else PACKAGE_DIRECTORY.parent
)
RELEASE_PATHS = ("pipeline", "stages", "sources", "presets", "dvc.yaml", ".gitignore", ".dvcignore")
VERSION_FILE = ".fewshot-release"  # the version, and the hash of its unedited RELEASE_PATHS
# DVC hashes the bytes of the code, so `core.autocrlf` must not change them. This file is not in
# RELEASE_PATHS, whose hash identifies a release, because a project may already have one.
ATTRIBUTES_FILE, LINE_ENDING_RULE = ".gitattributes", b"* text=auto eol=lf"


def add_line_ending_rule(project_root: Path) -> None:
    """Put `LINE_ENDING_RULE` first in the project's attributes file, so that the user's rules override it."""
    path = project_root / ATTRIBUTES_FILE
    rules = path.read_bytes() if path.exists() else b""
    if LINE_ENDING_RULE not in rules.splitlines():
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(LINE_ENDING_RULE + b"\n" + rules)


def copy_release_files(git: Git, directory: Path) -> None:
    """Write the installed release's files and `VERSION_FILE` to `directory`, and add them to Git's index."""
    ignore = shutil.ignore_patterns("__pycache__", "template", ".DS_Store")
    for name in RELEASE_PATHS:
        source = PACKAGE_DIRECTORY if name == "pipeline" else TEMPLATE_DIRECTORY / name
        if source.is_dir():
            shutil.copytree(source, directory / name, ignore=ignore)
        else:
            shutil.copyfile(source, directory / name)
    git("add", "--force", "--", *RELEASE_PATHS)  # a global ignore rule may match pipeline/data
    (directory / VERSION_FILE).write_text(f"{__version__} {hash_release_files(git, git('write-tree'))}\n")
    git("add", "--force", VERSION_FILE)


def hash_release_files(git: Git, revision: str) -> str:
    """Hash the names and contents, but not the modes, of `RELEASE_PATHS` in a commit or tree."""
    entries = git("ls-tree", "-r", revision, "--", *RELEASE_PATHS).splitlines()
    return hash_values([entry.split(None, 2)[2] for entry in entries])[:16]


def read_project_version(project_root: Path) -> str | None:
    """Return the version of a project's code, or None if `fewshot init` did not create the directory."""
    if (project_root / VERSION_FILE).exists():
        return (project_root / VERSION_FILE).read_text().partition(" ")[0]
    if (project_root / "pipeline/workspace.py").exists():  # these releases predate VERSION_FILE
        return "0.2.0" if (project_root / "presets/best.yaml").exists() else "0.1.0"
    return None


def is_project_outdated(project_root: Path) -> bool:
    """Return whether a project's code is older than the installed release."""
    return Version(read_project_version(project_root) or __version__) < Version(__version__)
