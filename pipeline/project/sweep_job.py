"""Running one experiment of a sweep in a temporary clone, on this machine or on a Dask worker.

`dvc exp run` is not used: it stashes and resets the user's workspace, has one queue for all their
experiments, and has no remote executor. Git objects travel as packs, so no Git server is needed.
"""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from dvc.config import Config

from ..core.errors import InputError
from .config import edit_yaml
from .git import Git
from .paths import PARAMS_FILE
from .revisions import LOCK_FILE
from .sweep_grid import extract_cause

type DvcConfig = dict[str, Any]

POLL_INTERVAL_SECONDS = 0.2
SHUTDOWN_TIMEOUT_SECONDS = 5  # for a stage that got Ctrl-C to close its MLflow run


@dataclass(frozen=True)
class PackedTree:
    """A Git tree and its base commit, with all their objects and none of the history."""

    base_commit: str
    tree: str
    prefix: str  # the project's path in the tree
    pack: bytes

    @classmethod
    def from_index(cls, git: Git, base_commit: str) -> PackedTree:
        tree = git("write-tree")
        objects = git("rev-list", "--objects", "--no-object-names", "--no-walk", base_commit, tree, "--")
        pack = _run_git_with_input(git, f"{objects}\n".encode(), "pack-objects", "--stdout")
        return cls(base_commit, tree, git.prefix, pack)

    def unpack_objects(self, git: Git) -> None:
        """Add the objects that a repository lacks."""
        _run_git_with_input(git, self.pack, "unpack-objects")


def _run_git_with_input(git: Git, data: bytes, *arguments: str) -> bytes:
    command = ["git", "-C", str(git.directory), *arguments]
    result = subprocess.run(command, input=data, env=git.environment, capture_output=True)
    if result.returncode:
        raise InputError(f"`git {arguments[0]}` failed: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout


@dataclass(frozen=True)
class Job:
    """Everything that defines one experiment."""

    name: str
    source: PackedTree
    params_text: str
    stages: tuple[str, ...]
    dvc_files: tuple[str, ...] = ()  # the .dvc files of the input data, which a worker pulls


@dataclass(frozen=True)
class JobResult:
    """The experiment's files, or the cause of its failure."""

    files: PackedTree | None
    error: str = ""
    log: str = ""  # only from a worker


class Clone:
    """A checkout of a `PackedTree`, in which DVC commands run."""

    def __init__(self, directory: Path, source: PackedTree, log_file: Path) -> None:
        self.source = source
        self.log_file = log_file
        self.repository = directory / "repository"
        self.project = self.repository / source.prefix
        self.cancellation = threading.Event()
        self.environment = os.environ | {
            # The stages call `python`, and a worker need not have activated its environment.
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
            "DVC_ROOT": str(self.project),
            "DVC_SITE_CACHE_DIR": str(directory / "site-cache"),  # DVC would keep one for every clone
        }

    def check_out(self, config: DvcConfig) -> None:
        self.repository.mkdir()
        git = Git(self.repository)
        git("init")
        self.source.unpack_objects(git)
        (self.repository / ".git/shallow").write_bytes(f"{self.source.base_commit}\n".encode())
        git("update-ref", "HEAD", self.source.base_commit)
        git("read-tree", "--reset", "-u", self.source.tree)
        with Config(str(self.project / ".dvc"), validate=False).edit("local", validate=False) as local_config:
            local_config.update(config)

    def run_dvc(self, *arguments: str) -> None:
        """Run a DVC command, append its output to the log, and raise `InputError` if it fails."""
        with self.log_file.open("ab") as log:
            offset = log.tell()
            process = psutil.Popen(
                [sys.executable, "-m", "dvc", *arguments],
                cwd=self.project,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        while process.poll() is None:
            if self.cancellation.wait(POLL_INTERVAL_SECONDS):
                _stop_process_tree(process)
                raise InputError("interrupted")
        if process.returncode:
            cause = extract_cause(self.log_file.read_bytes()[offset:].decode(errors="replace"))
            raise InputError(cause or f"`dvc {arguments[0]}` exited with status {process.returncode}")

    def reproduce_stages(self, job: Job, *options: str) -> PackedTree:
        """Run the job's stages, and return the files of the experiment's commit."""
        # As in `dvc exp run`. The stages name the MLflow run and its source commit after these.
        self.environment |= {"DVC_EXP_NAME": job.name, "DVC_EXP_BASELINE_REV": job.source.base_commit}
        self.run_dvc("repro", *options, "--", *job.stages)
        # The other stages in the lock file have the results of other parameters.
        with edit_yaml(self.project / LOCK_FILE) as lock:
            for name, stage in list(lock["stages"].items()):
                if not all((self.project / output["path"]).exists() for output in stage.get("outs", [])):
                    del lock["stages"][name]
        git = Git(self.project)
        git("add", "--all", "--", ".")
        return PackedTree.from_index(git, job.source.base_commit)


def _stop_process_tree(process: psutil.Process) -> None:
    """Wait for a process and its descendants, which a terminal's Ctrl-C also reaches, then kill them."""
    processes = [process]
    with suppress(psutil.NoSuchProcess):
        processes += process.children(recursive=True)
    for survivor in psutil.wait_procs(processes, SHUTDOWN_TIMEOUT_SECONDS)[1]:
        with suppress(psutil.NoSuchProcess):
            descendants = survivor.children(recursive=True)  # DVC may have started another stage
            for target in (survivor, *descendants):
                target.kill()


@contextmanager
def create_clone(source: PackedTree, config: DvcConfig, log_file: Path) -> Iterator[Clone]:
    """Yield a temporary clone in the directory of `log_file`, with `config` as its local DVC settings."""
    parent = log_file.parent
    with tempfile.TemporaryDirectory(prefix="clone-", dir=parent, ignore_cleanup_errors=True) as directory:
        clone = Clone(Path(directory), source, log_file)
        clone.check_out(config)
        yield clone


def run_local_job(
    job: Job, project_root: Path, config: DvcConfig, log_file: Path, cancellation: threading.Event
) -> JobResult:
    """Run a job that shares the project's data, DVC cache, checkpoints and MLflow store."""
    log_file.write_bytes(b"")
    try:
        with create_clone(job.source, config, log_file) as clone:
            clone.cancellation = cancellation
            clone.environment["DVC_ROOT"] = str(project_root)
            (clone.project / PARAMS_FILE).write_bytes(job.params_text.encode())
            if Git(clone.project).list_paths("ls-files", "*.dvc"):  # a stage may depend on such data
                clone.run_dvc("checkout", "--with-deps", "--allow-missing", "--", *job.stages)
            return JobResult(clone.reproduce_stages(job))
    except (InputError, OSError) as error:
        return JobResult(None, str(error))


def run_worker_job(job: Job, config: DvcConfig) -> JobResult:
    """Run a job on a Dask worker. It pulls from the DVC remote, and pushes its outputs there."""
    from distributed import get_worker

    directory = Path(get_worker().local_directory)
    config = config | {"cache": {"dir": str(directory / "dvc-cache")}}  # shared by the worker's jobs
    log_file = directory / f"{job.name}.log"
    log_file.write_bytes(b"")
    files, message = None, ""
    try:
        with create_clone(job.source, config, log_file) as clone:
            (clone.project / PARAMS_FILE).write_bytes(job.params_text.encode())
            if job.dvc_files:
                clone.run_dvc("pull", "--", *job.dvc_files)
            outputs = clone.reproduce_stages(job, "--pull")
            clone.run_dvc("push", "--run-cache", "--with-deps", "--", *job.stages)
            files = outputs
    except (InputError, OSError) as error:
        message = str(error)
    return JobResult(files, message, log_file.read_text("utf-8", errors="replace"))
