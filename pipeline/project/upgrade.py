"""Upgrading a project's copy of the code to the installed release, with a three-way Git merge.

    base release ---- the user's commits ---- merge commit
         \\                                   /
          -------- the installed release ----

params.yaml is not merged: it keeps its values and comments, and only missing keys are added.
"""

import json
import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from packaging.version import Version
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from .. import __version__
from ..core.config import read_yaml
from ..core.errors import InputError
from ..core.formatting import format_list
from ..core.io import write_atomically
from .config import Params, edit_yaml, flatten_sections
from .git import Git
from .paths import DVC_FILE, PARAMS_FILE
from .release import (
    ATTRIBUTES_FILE,
    RELEASE_PATHS,
    TEMPLATE_DIRECTORY,
    VERSION_FILE,
    add_line_ending_rule,
    copy_release_files,
    hash_release_files,
    read_project_version,
)

logger = logging.getLogger(__name__)

# The hashes of releases 0.1.0 and 0.2.0, which predate VERSION_FILE.
LEGACY_RELEASE_HASHES = ("0c0236f838861714", "d0a1252aadcf5173")
# New keys that were split from an existing key, and start with its value.
INHERITED_KEYS = {"evaluate.seed": "episodes.seed"}
# New keys whose default would change an existing project's results.
BACKWARD_COMPATIBLE_VALUES = {"data.split": "classes", "train.related": 1}
# Users and releases append lines to these files at the same positions, and both must be kept.
UNION_MERGED_FILES = ("pipeline/methods/__init__.py", "pipeline/encoders/__init__.py", ".gitignore")
MERGE_OPTIONS = ("--no-ff", "--no-commit", "--strategy-option", "find-renames=30%")
RELEASE_SUBJECT_PREFIX = "fewshot-pipeline "


def upgrade_project(project_root: Path) -> None:
    """Merge the installed release into a project, or finish an interrupted upgrade.

    Git's merge state is the only record of progress, and every step after the merge is idempotent.

    Args:
        project_root: The directory that contains dvc.yaml.

    Raises:
        InputError: If the project cannot be upgraded, or the merge has conflicts.
    """
    git = Git(project_root)
    _validate_project(project_root, git)
    read_yaml(project_root / PARAMS_FILE)  # reject invalid YAML before any file changes
    previous_commit = ""
    if _is_merging(git):
        previous_commit = _finish_merge(project_root, git)
    base = _find_base_commit(git)
    tree = _write_release_tree(git, base)
    if tree != git("rev-parse", f"{base}^{{tree}}"):
        _start_merge(git, base, tree)
        previous_commit = _finish_merge(project_root, git)
    if not previous_commit:
        _update_configuration(project_root, git, base)  # the user may have committed an interrupted upgrade
        logger.info(f"This project already has the code of {__version__}.")
        return
    logger.info(f"Upgraded to {__version__}. To undo it: git reset --keep {previous_commit}")
    _log_stale_stages(project_root)
    _validate_stages_import(project_root)


def _start_merge(git: Git, base: str, tree: str) -> None:
    _validate_index(git)
    git.ensure_identity()
    _commit_pending_changes(git)
    release_commit = git("commit-tree", tree, "-p", base, "-m", f"{RELEASE_SUBJECT_PREFIX}{__version__}")
    with tempfile.TemporaryDirectory() as directory:
        attributes_path = Path(directory, "attributes")
        attributes_path.write_text("".join(f"**/{name} merge=union\n" for name in UNION_MERGED_FILES))
        config = ("-c", f"core.attributesFile={attributes_path}", "-c", "merge.directoryRenames=true")
        subject = f"Upgrade to fewshot-pipeline {__version__}"
        # An interrupted merge would leave half of the files updated, and no merge state to resume from.
        output = git.run_uninterrupted(*config, "merge", *MERGE_OPTIONS, "--message", subject, release_commit)
    if not _is_merging(git):
        raise InputError(f"Git could not start the merge, so no file has changed: {output}")


def _finish_merge(project_root: Path, git: Git) -> str:
    """Commit the merge in progress, and return the commit before it."""
    _validate_index(git)
    _update_configuration(project_root, git, "MERGE_HEAD")
    git("add", "--force", str(PARAMS_FILE), ATTRIBUTES_FILE)
    _validate_no_conflicts(git)
    _normalize_line_endings(project_root, git)
    git("add", "--update", "--", ".")
    previous_commit = git("rev-parse", "--short", "HEAD")
    git("commit", "--no-edit", "--cleanup=strip")
    return previous_commit


def _validate_no_conflicts(git: Git) -> None:
    """A file that the user edited and the release removed has no conflict markers, so it is listed apart."""
    conflicts = git.list_paths("diff", "--name-only", "--relative", "--diff-filter=U")
    if not conflicts:
        return
    release_files = set(git.list_paths("ls-tree", "-r", "--name-only", "MERGE_HEAD"))
    sections = []
    if modified := [name for name in conflicts if name in release_files]:
        sections.append(
            f"your edits conflict with {__version__} in these files. Resolve each (see `git status` and the "
            f"<<<<<<< markers), and `git add` it:{format_list(modified, len(modified))}"
        )
    if removed := [name for name in conflicts if name not in release_files]:
        sections.append(
            f"{__version__} removed or restructured these files, so your edits to them have no effect. "
            "Show each edit with `git diff MERGE_HEAD...HEAD -- FILE`, apply it to the new code, and "
            f"`git rm` the old file:{format_list(removed, len(removed))}"
        )
    sections.append("Then run `fewshot upgrade` again, or undo the upgrade with `git merge --abort`.")
    raise InputError("\n".join(sections))


def _validate_index(git: Git) -> None:
    """A merge commit takes the whole index, including that of an enclosing repository."""
    staged = git.list_paths("diff", "--cached", "--name-only", "--no-relative")
    if outside := [name for name in staged if not name.startswith(git.prefix)]:
        raise InputError(
            "Git cannot merge while files outside the project are staged; commit them, or unstage them with "
            f"`git restore --staged`:{format_list(outside, 10)}"
        )


def _update_configuration(project_root: Path, git: Git, release_commit: str) -> None:
    """Update the files that are not merged. A release's commit has the project's initial params.yaml."""
    initial_params = YAML(typ="safe").load(
        git.run_unchecked("show", f"{release_commit}:./{PARAMS_FILE}").stdout
    )
    for key, value in _add_new_keys(
        project_root / PARAMS_FILE, flatten_sections(initial_params or {})
    ).items():
        logger.info(f"Added to {PARAMS_FILE}: {key}: {value}")
    add_line_ending_rule(project_root)


def _normalize_line_endings(project_root: Path, git: Git) -> None:
    """Git applies a new line ending rule only to the files that it writes, and DVC hashes all the code."""
    for entry in git.list_paths("ls-files", "--eol", "--", *RELEASE_PATHS):
        status, _, name = entry.partition("\t")
        if status.split() == ["i/lf", "w/crlf", "attr/text=auto", "eol=lf"]:
            with write_atomically(project_root / name) as temporary_path:
                temporary_path.write_bytes((project_root / name).read_bytes().replace(b"\r\n", b"\n"))
                shutil.copymode(project_root / name, temporary_path)


def _validate_project(project_root: Path, git: Git) -> None:
    if project_root.resolve() == TEMPLATE_DIRECTORY.resolve():
        raise InputError(
            "this directory contains the running code, so there is no newer release to merge. In a project, "
            "run the installed `fewshot upgrade`; in a clone of fewshot-pipeline, run `git pull`"
        )
    if not (version := read_project_version(project_root)):
        raise InputError(f"{project_root} was not created by `fewshot init`; run this in a project")
    if Version(version) > Version(__version__):
        raise InputError(
            f"this project has release {version}, but {__version__} is installed; install a newer release"
        )
    if _is_merging(git) and not git("log", "-1", "--format=%B", "MERGE_HEAD").startswith(
        RELEASE_SUBJECT_PREFIX
    ):
        raise InputError(
            "a merge is in progress; finish it with `git commit`, or undo it with `git merge --abort`"
        )


def _is_merging(git: Git) -> bool:
    return not git.run_unchecked("rev-parse", "--verify", "MERGE_HEAD").returncode


def _find_base_commit(git: Git) -> str:
    """Return the newest commit with a release's unedited code.

    With any other base, the merge would treat the user's edits as lines that the new release deleted.
    """
    for path in (VERSION_FILE, str(DVC_FILE)):
        for commit in git("rev-list", "--full-history", "--topo-order", "HEAD", "--", path).split():
            recorded_fields = git.run_unchecked("show", f"{commit}:./{VERSION_FILE}").stdout.split()
            if hash_release_files(git, commit) in (*LEGACY_RELEASE_HASHES, *recorded_fields):
                return commit
    raise InputError(
        "no commit has a release's unedited code, so there is no merge base. In a shallow clone, run "
        "`git fetch --unshallow`; otherwise run `fewshot init` again, and copy your parameters and files"
    )


def _write_release_tree(git: Git, base: str) -> str:
    """Return the tree of `base` with the installed release's files, using a temporary work tree and index."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_tree = Path(temporary_directory, "files")
        directory = work_tree / git.prefix
        directory.mkdir(parents=True)
        temporary_git = Git(
            directory,
            GIT_DIR=git("rev-parse", "--absolute-git-dir"),
            GIT_WORK_TREE=str(work_tree),
            GIT_INDEX_FILE=f"{temporary_directory}/index",
        )
        temporary_git("read-tree", base)
        add_line_ending_rule(directory)  # applies to `git add`, and stays out of the tree
        copy_release_files(temporary_git, directory)
        return temporary_git("write-tree")


def _commit_pending_changes(git: Git) -> None:
    """Commit edits, new code and dvc.lock, so that an undo restores them. Other new files may be private."""
    patterns = ("pipeline/*.py", "stages/*.py", "presets/*.yaml", "sources/*.yaml", "dvc.lock")
    git("add", "--update", "--", ".")
    if untracked := git.list_paths("ls-files", "--others", "--exclude-standard", "--", *patterns):
        git("add", "--", *untracked)
    if staged := git.list_paths("diff", "--cached", "--name-only", "--relative"):
        git("commit", "--message", "Save the project before its upgrade")
        logger.info(f"Committed your changes first:{format_list(staged, 10)}")


def _add_new_keys(path: Path, initial_values: dict[str, Any]) -> dict[str, Any]:
    """Insert each missing key with its comment at the top of its section, and return the added values.

    A missing key in `initial_values` was deleted by the user, so it gets the default that it already had.
    """
    values, defaults = flatten_sections(read_yaml(path) or {}), flatten_sections(Params().model_dump())
    inherited = {key: values[source] for key, source in INHERITED_KEYS.items() if source in values}
    compatible = BACKWARD_COMPATIBLE_VALUES | inherited
    defaults |= {key: value for key, value in compatible.items() if key not in initial_values}
    added = {key: value for key, value in reversed(defaults.items()) if key not in values and "." in key}
    if added:
        release_document = read_yaml(TEMPLATE_DIRECTORY / PARAMS_FILE, YAML())
        with edit_yaml(path) as document:
            for key, value in added.items():
                section, name = key.split(".")
                _, _, comment, _ = release_document[section].ca.items.get(name, [None] * 4)
                comment_text = (comment and comment.value.strip()) or None
                document.setdefault(section, CommentedMap()).insert(0, name, value, comment_text)
    return added


def _log_stale_stages(project_root: Path) -> None:
    status = _run_python(project_root, "-m", "dvc", "status", "--json")
    if status.returncode:
        logger.warning(f"`dvc status` could not list the stages that will rerun: {status.stderr.strip()}")
    elif stages := [stage for stage in json.loads(status.stdout) if stage != "inputs"]:
        logger.info(f"`dvc repro` will rerun {', '.join(stages)}, and any stage whose inputs they change.")
    else:
        logger.info("`dvc repro` will rerun nothing.")
    logger.info("Your results and MLflow runs are unchanged. `dvc exp show -A` lists earlier experiments.")


def _validate_stages_import(project_root: Path) -> None:
    """A user's own file merges without a conflict even if it imports a module that has moved."""
    modules = ", ".join(f"stages.{path.stem}" for path in project_root.glob("stages/[a-z]*.py"))
    if (result := _run_python(project_root, "-c", f"import {modules}")).returncode:
        traceback_lines = [line.strip() for line in result.stderr.splitlines() if line.strip(" ^~")]
        raise InputError(
            "the upgrade is committed, but importing the stages fails. Fix this line; the changelog lists "
            f"the modules that moved:{format_list(traceback_lines[-3:])}"
        )


def _run_python(directory: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True)
