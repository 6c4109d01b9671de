"""Creating a project: the implementation of `fewshot init`."""

import shutil
from pathlib import Path

from ..core.errors import InputError
from ..core.io import expand_user_path
from .config import load_preset, write_params
from .git import Git
from .paths import DVC_FILE, PARAMS_FILE, ZERO_SHOT_DIRECTORY
from .release import ATTRIBUTES_FILE, TEMPLATE_DIRECTORY, add_line_ending_rule, copy_release_files

GENERATED_FILES = {  # not copied, because a checkout's DVC configuration may name its remotes
    ".dvc/config": "[core]\n    analytics = false\n    check_update = false\n",
    ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
    f"{ZERO_SHOT_DIRECTORY}/.gitkeep": "",
}


def create_project(directory: Path, preset: str | None, data: Path | None, attributes: Path | None) -> None:
    """Create and commit a project, in the enclosing Git repository or in a new one.

    Args:
        directory: An empty or nonexistent directory.
        preset: The preset for params.yaml, or None for the defaults.
        data: The user's image directory or label table.
        attributes: A table of the attributes of the classes in `data`.

    Raises:
        InputError: If an argument is invalid, or Git is missing or fails.
    """
    directory = expand_user_path(directory)
    data, attributes = data and expand_user_path(data), attributes and expand_user_path(attributes)
    git = Git(directory)
    _validate_paths(directory, data, attributes)
    values = load_preset(TEMPLATE_DIRECTORY, preset)
    if data:
        values |= {"data.source": str(data.resolve()), "zero_shot.datasets": ["own"] if attributes else []}
    if attributes:
        values["zero_shot.attributes"] = str(attributes.resolve())

    directory.mkdir(parents=True, exist_ok=True)
    if not _is_in_repository(git):
        git("init")
    add_line_ending_rule(directory)
    copy_release_files(git, directory)
    shutil.copyfile(TEMPLATE_DIRECTORY / PARAMS_FILE, directory / PARAMS_FILE)
    write_params(directory / PARAMS_FILE, values)
    for name, text in GENERATED_FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)

    # DVC experiments and `fewshot upgrade` both need a base commit.
    git("add", "--force", str(PARAMS_FILE), ATTRIBUTES_FILE, *GENERATED_FILES)
    git.ensure_identity()
    # The pathspec excludes other files that the user has staged in an enclosing repository.
    if (commit := git.run_unchecked("commit", "--message", "Start a few-shot project", "--", ".")).returncode:
        raise InputError(
            f"{directory} was created, but `git commit` failed; commit it manually: {commit.stderr.strip()}"
        )


def _validate_paths(directory: Path, data: Path | None, attributes: Path | None) -> None:
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is not an empty directory; choose a new path")
    if attributes and not data:
        raise InputError("--attributes requires --data, whose classes it describes")
    if missing_paths := [path for path in (data, attributes) if path and not path.exists()]:
        raise InputError(f"{missing_paths[0]} does not exist")
    if data and directory.resolve().is_relative_to(data.resolve()):
        raise InputError(
            f"{directory} is inside {data}, where it would be read as a class; choose a directory outside it"
        )


def _is_in_repository(git: Git) -> bool:
    """A repository that ignores the directory does not count, because DVC rejects an ignored dvc.yaml."""
    return (
        git.run_unchecked("check-ignore", "--quiet", str(DVC_FILE)).returncode == 1
    )  # 128 outside a repository
