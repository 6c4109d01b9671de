"""Reading a project's files from the workspace, a Git revision or a DVC experiment.

Reading neither writes to the project nor takes DVC's lock, so it works while a stage is running, and in a
read-only project.
"""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from ruamel.yaml import YAML

from ..core.errors import InputError
from ..core.io import write_directory_atomically
from .git import Git
from .paths import CACHE_DIRECTORY, EVALUATE_DIRECTORY, PARAMS_FILE, TRAIN_DIRECTORY

if TYPE_CHECKING:
    from dvc.api import DVCFileSystem

WORKSPACE = "workspace"
LAST_REPRO = "repro"  # the name of the last `dvc repro` outside an experiment
LOCK_FILE = Path("dvc.lock")
# DVC keeps the failed experiments of its queue in this reference's log.
FAILED_QUEUE_REFERENCE = "refs/exps/celery/failed"
FAILED_ENTRY_PATTERN = re.compile(r"dvc-exp:\w+:(?P<base_commit>\w+):(?P<name>[^:\n]+)")


class Snapshot:
    """The files of a project directory. All paths are relative to it."""

    def __init__(self, project: Path = Path(), name: str = WORKSPACE, commit: str = "HEAD") -> None:
        self.project = project
        self.name = name
        self.commit = commit

    def open(self, path: Path) -> IO[bytes]:
        with self._wrap_missing_errors(path):
            return (self.project / path).open("rb")

    def has_output(self, path: Path) -> bool:
        """Check whether a stage has produced `path`."""
        return (self.project / path).exists()

    def list_outputs(self, directory: Path) -> list[str]:
        """List the names of the stage outputs in `directory`."""
        return sorted(path.name for path in (self.project / directory).glob("*"))

    def copy_directory(self, source: Path, destination: Path) -> None:
        with self._wrap_missing_errors(source):
            ignore = shutil.ignore_patterns("__pycache__", "template")
            # Without permissions: an output that links to DVC's cache is read-only.
            shutil.copytree(self.project / source, destination, ignore=ignore, copy_function=shutil.copyfile)

    def read_bytes(self, path: Path) -> bytes:
        with self.open(path) as file:
            return file.read()

    def read_json(self, path: Path) -> Any:
        content = self.read_bytes(path)
        try:
            return json.loads(content)
        except ValueError:
            raise InputError(f"{self.name}'s {path} is damaged; `dvc checkout --force` restores it") from None

    @cached_property
    def locked_stages(self) -> dict[str, Any]:
        """The stages of dvc.lock; empty if none has run."""
        try:
            return YAML(typ="safe").load(self.read_bytes(LOCK_FILE))["stages"]
        except InputError:
            return {}

    def _get_missing_error_types(self) -> tuple[type[Exception], ...]:
        return (FileNotFoundError,)

    @contextmanager
    def _wrap_missing_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except self._get_missing_error_types():
            raise InputError(
                f"{self.name} has no {path} here; `dvc pull` or `dvc exp pull` fetches results"
            ) from None


class CommitSnapshot(Snapshot):
    """The files of a commit, with the stage outputs from DVC's cache or remote."""

    def open(self, path: Path) -> IO[bytes]:
        with self._wrap_missing_errors(path):
            filesystem, root = self._filesystem_and_root
            return filesystem.open(str(root / path.as_posix()))

    def has_output(self, path: Path) -> bool:
        """Check whether a stage has produced `path`, even if it has not been fetched."""
        return any(path.is_relative_to(output) for output in self._output_paths)

    def list_outputs(self, directory: Path) -> list[str]:
        return sorted(output.name for output in self._output_paths if output.parent == directory)

    def copy_directory(self, source: Path, destination: Path) -> None:
        # Not `filesystem.get`, which follows `cache.type` and would link to the cache's read-only files.
        with self._wrap_missing_errors(source):
            filesystem, root = self._filesystem_and_root
            directory = str(root / source.as_posix())
            filesystem.info(directory)  # raises if it is missing, whereas `find` returns no files
            for name in filesystem.find(directory):
                target = destination / PurePosixPath(name).relative_to(directory)
                target.parent.mkdir(parents=True, exist_ok=True)
                with filesystem.open(name) as source_file, target.open("wb") as target_file:
                    shutil.copyfileobj(source_file, target_file)

    @cached_property
    def _output_paths(self) -> list[Path]:
        """dvc.lock keeps the stages of a data set that has left `zero_shot.datasets`, but not their files."""
        stages = self.locked_stages
        if any("@" in name for name in stages):
            datasets = YAML(typ="safe").load(self.read_bytes(PARAMS_FILE))["zero_shot"]["datasets"]
            stages = {
                name: stage for name, stage in stages.items() if name.partition("@")[2] in ("", *datasets)
            }
        return [Path(out["path"]) for stage in stages.values() for out in stage.get("outs", [])]

    @cached_property
    def _filesystem_and_root(self) -> tuple[DVCFileSystem, PurePosixPath]:
        """The commit's file system, and the project's path in it."""
        from dvc.api import DVCFileSystem  # a slow import, which the stages seldom need

        logging.getLogger("dvc").setLevel(logging.ERROR)
        git = Git(self.project)
        try:
            return _open_without_workspace(git, self.commit), PurePosixPath("/")
        except ImportError, TypeError:  # DVC's internals have changed
            repository = git("rev-parse", "--show-toplevel")
            return DVCFileSystem(repository, rev=self.commit, subrepos=True), PurePosixPath("/", git.prefix)

    def _get_missing_error_types(self) -> tuple[type[Exception], ...]:
        """DVC has no public exception for data that has not been fetched."""
        try:
            from dvc.exceptions import DvcException
            from dvc_data.index import DataIndexDirError
        except ImportError:
            return (Exception,)
        return FileNotFoundError, DvcException, DataIndexDirError


def _open_without_workspace(git: Git, commit: str) -> DVCFileSystem:
    """Open a commit through DVC's private API. The public one writes to the workspace's .dvc/tmp."""
    from dvc.api import DVCFileSystem
    from dvc.fs import GitFileSystem
    from dvc.repo import Repo
    from dvc.scm import SCM

    scm = SCM(str(git.directory.resolve()))
    return DVCFileSystem(Repo(f"/{git.prefix}", fs=GitFileSystem(scm=scm, rev=commit), scm=scm))


class Experiment(NamedTuple):
    name: str
    commit: str
    base_commit: str  # the commit that it was run from


class ExperimentIndex:
    """A project's DVC experiments. They are Git references, which Git lists without taking DVC's lock."""

    def __init__(self, project: Path) -> None:
        if not (project / ".dvc").is_dir():
            raise InputError(f"{project} is not a project; go to one, or create one with `fewshot init DIR`")
        self.project = project
        self.git = Git(project)

    @cached_property
    def experiments(self) -> list[Experiment]:
        """The experiments of all commits, oldest first."""
        return self._list_experiments()

    def list_for_head(self) -> list[Experiment]:
        """List the experiments that are based on HEAD, as `dvc exp show` does."""
        head = self._resolve_commit("HEAD")
        return [experiment for experiment in self.experiments if experiment.base_commit == head]

    def list_failed_names(self) -> list[str]:
        """List the queued experiments of HEAD that failed, and have not since succeeded under that name."""
        log = self.git.run_unchecked("log", "--walk-reflogs", "--format=%gs", FAILED_QUEUE_REFERENCE, "--")
        head, succeeded = self._resolve_commit("HEAD"), {item.name for item in self.list_for_head()}
        entries = reversed(FAILED_ENTRY_PATTERN.findall(log.stdout))
        return list(dict.fromkeys(name for base, name in entries if base == head and name not in succeeded))

    def find_by_commit(self, commit: str) -> Experiment | None:
        return next(iter(self._list_experiments(f"--points-at={commit}")), None)

    def get_snapshot(self, name: str) -> Snapshot:
        """Return the files of an experiment, a Git revision, `WORKSPACE` or `LAST_REPRO`."""
        if name == WORKSPACE:
            return Snapshot(self.project)
        # Names are unique only per base commit. The experiments of HEAD take precedence.
        commits = {
            experiment.name: experiment.commit for experiment in self.experiments + self.list_for_head()
        }
        if commit := commits.get(name) or self._resolve_commit(name):
            return CommitSnapshot(self.project, name, commit)
        if name == LAST_REPRO:
            return Snapshot(self.project / CACHE_DIRECTORY / LAST_REPRO / self._resolve_commit("HEAD"), name)
        raise InputError(
            f"{name} is no experiment or Git revision; `dvc exp list --all-commits` lists the experiments"
        )

    def save_last_repro(self) -> None:
        """Copy the results of a `dvc repro`, which belong to no experiment and would be overwritten."""
        if "DVC_EXP_BASELINE_REV" in os.environ:
            return
        head = self._resolve_commit("HEAD")
        with write_directory_atomically(self.project / CACHE_DIRECTORY / LAST_REPRO) as directory:
            for output in (TRAIN_DIRECTORY, EVALUATE_DIRECTORY):
                shutil.copytree(self.project / output, directory / head / output)

    def _list_experiments(self, *filters: str) -> list[Experiment]:
        """Parse the references refs/exps/ab/cdef.../NAME, where abcdef... is the base commit."""
        options = ("--sort=committerdate", "--format=%(objectname) %(refname:lstrip=2)", *filters)
        experiments = []
        for line in self.git.run_unchecked("for-each-ref", *options, "refs/exps/??/*/*").stdout.splitlines():
            commit, reference = line.split(" ", 1)
            base_prefix, base_suffix, name = reference.split("/")
            experiments.append(Experiment(name, commit, base_prefix + base_suffix))
        return [experiment for experiment in experiments if not self._belongs_to_other_project(experiment)]

    def _belongs_to_other_project(self, experiment: Experiment) -> bool:
        """All the DVC projects of a Git repository share one namespace of experiments."""
        if not self.git.prefix:
            return False
        commits = (experiment.base_commit, experiment.commit)
        lock_files = self.git.list_paths("diff-tree", "-r", "--name-only", *commits, ":(top,glob)**/dvc.lock")
        return bool(lock_files) and f"{self.git.prefix}dvc.lock" not in lock_files

    def _resolve_commit(self, revision: str) -> str:
        """Return the commit hash, or an empty string for an unknown revision."""
        result = self.git.run_unchecked("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        return result.stdout.strip()
