"""Running a grid of parameters as DVC experiments: the implementation of `fewshot sweep`.

An experiment is named after a hash of its code, parameters, data and stages, and its Git reference is created
last. The references are therefore the sweep's only state: a rerun skips the names that exist.
"""

import logging
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dvc.config import Config, ConfigError

from ..core.cluster import connect_to_cluster
from ..core.config import read_yaml
from ..core.errors import InputError, summarize_error
from ..core.formatting import format_count
from ..core.io import hash_values
from .git import Git
from .paths import CACHE_DIRECTORY, DVC_FILE, PARAMS_FILE
from .release import is_project_outdated
from .revisions import LOCK_FILE, ExperimentIndex
from .stage_dependencies import CODE_DIRECTORIES
from .sweep_grid import GridPoint, Overrides, format_overrides, format_value, validate_grid
from .sweep_job import DvcConfig, Job, JobResult, PackedTree, create_clone, run_local_job, run_worker_job

logger = logging.getLogger(__name__)

type JobsByFuture = dict[Future[JobResult], Job]

SWEEP_DIRECTORY = CACHE_DIRECTORY / "sweeps"
UNTRACKED_PATHSPECS = (*CODE_DIRECTORIES, "sources/*.yaml", "*.dvc")  # new files that a sweep includes
MAX_SLUG_LENGTH = 40
NAME_HASH_LENGTH = 8


def select_stages(grid: list[Overrides], require_evaluation: bool) -> tuple[str, ...]:
    """Return the last stages that the swept keys affect, without `evaluate` unless it is needed."""
    sections = {key.partition(".")[0] for key in grid[0]}
    few_shot_stage = "evaluate" if require_evaluation or "evaluate" in sections else "train"
    if "zero_shot" not in sections or not all(point.get("zero_shot.datasets", True) for point in grid):
        return (few_shot_stage,)
    return ("zero_shot",) if sections <= {"zero_shot", "cub", "seed"} else (few_shot_stage, "zero_shot")


class Sweep:
    """The validated jobs of a grid, on a snapshot of the workspace.

    Args:
        project_root: The directory of dvc.yaml.
        grid: The overrides of params.yaml, one set for each experiment.
        stages: The stages to reproduce, with their dependencies.

    Raises:
        InputError: If the project, a stage or a grid point is invalid.
    """

    def __init__(self, project_root: Path, grid: list[Overrides], stages: Sequence[str]) -> None:
        self.project_root = project_root
        self.git = ExperimentIndex(project_root).git
        _validate_project(project_root, stages)
        self.config = _read_dvc_config(project_root)
        self.source = _pack_workspace(self.git)
        entries = self.git.list_paths("ls-tree", "-r", self.source.tree)
        entries_by_path = {entry.partition("\t")[2]: entry for entry in entries}
        self.tracked_paths = set(entries_by_path)
        code_entries = [
            entry for path, entry in entries_by_path.items() if Path(path) not in (PARAMS_FILE, LOCK_FILE)
        ]
        code_hash = hash_values(self.source.prefix, code_entries, sorted(stages))
        # A configuration keeps its name, even if another grid spells its options differently.
        names_by_hash = {name.rpartition("-")[2]: name for name in self._list_experiment_names()}
        self.points: dict[str, GridPoint] = {}
        for point in validate_grid(project_root, grid):
            digest = hash_values(code_hash, point.digest)[:NAME_HASH_LENGTH]
            name = names_by_hash.setdefault(digest, f"{_create_slug(point.overrides)}-{digest}")
            self.points[name] = point
        self.jobs = [
            Job(name, self.source, point.params_text, tuple(stages)) for name, point in self.points.items()
        ]

    def list_finished_names(self) -> list[str]:
        """List the experiments of the grid that exist, in its order."""
        names = self._list_experiment_names()
        return [name for name in self.points if name in names]

    def run_missing_jobs(self, job_count: int = 1, cluster_address: str | None = None) -> list[str]:
        """Run the missing experiments, here or on a Dask cluster, and return a message for each failure."""
        finished_names = self.list_finished_names()
        jobs = [job for job in self.jobs if job.name not in finished_names]
        logger.info(
            f"{format_count(len(self.jobs), 'experiment')}: {len(finished_names)} already finished, "
            f"{len(jobs)} to run. Logs are in {self.project_root / SWEEP_DIRECTORY}"
        )
        if not jobs:
            return []
        (self.project_root / SWEEP_DIRECTORY).mkdir(parents=True, exist_ok=True)
        submission = (
            self._submit_to_cluster(jobs, cluster_address)
            if cluster_address
            else self._submit_locally(jobs, job_count)
        )
        failures, start_time = [], time.monotonic()
        with submission as jobs_by_future:
            for number, future in enumerate(as_completed(jobs_by_future), 1):
                job, status = jobs_by_future[future], "finished"
                try:
                    self._collect_result(job, future, is_remote=bool(cluster_address))
                except InputError as error:
                    status = f"failed: {summarize_error(error)}"
                    failures.append(f"{self._describe_job(job)}: {error}".replace("\n", "\n    "))
                elapsed_seconds = time.monotonic() - start_time
                logger.info(
                    f"[{number}/{len(jobs)}, {elapsed_seconds:.0f} s] {self._describe_job(job)} {status}"
                )
        return failures

    @contextmanager
    def _submit_locally(self, jobs: list[Job], job_count: int) -> Iterator[JobsByFuture]:
        executor, cancellation = ThreadPoolExecutor(job_count), threading.Event()

        def run_job(job: Job) -> JobResult:
            logger.info(f"Running {self._describe_job(job)}")
            return run_local_job(
                job, self.project_root, self.config, self._get_log_file(job.name), cancellation
            )

        try:
            yield {executor.submit(run_job, job): job for job in jobs}
        finally:
            cancellation.set()
            executor.shutdown(cancel_futures=True)

    @contextmanager
    def _submit_to_cluster(self, jobs: list[Job], address: str) -> Iterator[JobsByFuture]:
        config = _select_worker_config(self.config)
        jobs = [replace(job, dvc_files=self._find_dvc_files(self.points[job.name])) for job in jobs]
        with connect_to_cluster(address) as client:
            if dvc_files := sorted({path for job in jobs for path in job.dvc_files}):
                with create_clone(self.source, self.config, self._get_log_file("push")) as clone:
                    clone.run_dvc("push", "--", *dvc_files)
            logger.info(
                f"Submitting to {address}, which has {format_count(len(client.nthreads()), 'worker')}"
            )
            executor = client.get_executor(pure=False)
            yield {executor.submit(run_worker_job, job, config): job for job in jobs}

    def _find_dvc_files(self, point: GridPoint) -> tuple[str, ...]:
        """Return the .dvc files of a point's data. An absolute path must exist on the workers."""
        dvc_files = set()
        for path in map(Path, point.input_paths):
            if path.is_absolute():
                continue
            candidates = {f"{parent.as_posix()}.dvc" for parent in (path, *path.parents)} & self.tracked_paths
            if not (candidates or any(Path(name).is_relative_to(path) for name in self.tracked_paths)):
                raise InputError(
                    f"--cluster: the workers cannot read {path}, which neither DVC nor Git tracks; "
                    f"run `dvc add {path}`, or give an absolute path that the workers share"
                )
            dvc_files |= candidates
        return tuple(sorted(dvc_files))

    def _collect_result(self, job: Job, future: Future[JobResult], is_remote: bool) -> None:
        """Save a finished job as an experiment, or raise `InputError` with the cause of its failure."""
        if future.cancelled():
            raise InputError("the Dask scheduler canceled the job, or is no longer reachable")
        if error := future.exception():  # such as Dask's KilledWorker
            raise InputError(f"{type(error).__name__}: {error}")
        result, log_file = future.result(), self._get_log_file(job.name)
        if is_remote:
            log_file.write_text(result.log, "utf-8")
        if not result.files:
            raise InputError(result.error)
        if is_remote:
            with create_clone(result.files, self.config, log_file) as clone:
                clone.run_dvc("fetch", "--run-cache", "--with-deps", "--", *job.stages)
        self._save_experiment(job, result.files)

    def _save_experiment(self, job: Job, files: PackedTree) -> None:
        """Commit `files`, and create the reference by which DVC knows an experiment."""
        base = files.base_commit
        files.unpack_objects(self.git)
        self.git.ensure_identity()
        message = f"fewshot sweep: {format_overrides(self.points[job.name].overrides)}"
        commit = self.git("commit-tree", files.tree, "-p", base, "-m", message)
        self.git("update-ref", f"refs/exps/{base[:2]}/{base[2:]}/{job.name}", commit)

    def _list_experiment_names(self) -> set[str]:
        experiments = ExperimentIndex(self.project_root).experiments
        return {item.name for item in experiments if item.base_commit == self.source.base_commit}

    def _describe_job(self, job: Job) -> str:
        return f"{job.name} ({format_overrides(self.points[job.name].overrides)})"

    def _get_log_file(self, name: str) -> Path:
        return self.project_root / SWEEP_DIRECTORY / f"{name}.log"


def _validate_project(project_root: Path, stages: Sequence[str]) -> None:
    if is_project_outdated(project_root) or not (project_root / "pipeline/project/sweep_grid.py").exists():
        raise InputError("this project's code predates `fewshot sweep`; run `fewshot upgrade` first")
    known_stages = read_yaml(project_root / DVC_FILE)["stages"]
    for stage in stages:
        if stage.partition("@")[0] not in known_stages:
            raise InputError(f"{DVC_FILE} has no stage {stage!r}; the stages are {', '.join(known_stages)}")


def _create_slug(overrides: Overrides) -> str:
    """Join the values into a prefix for a Git reference or a file name, such as cosine-0."""
    words = re.findall(r"[a-z0-9_]+", " ".join(map(format_value, overrides.values())).lower())
    return "-".join(words)[:MAX_SLUG_LENGTH].rstrip("-") or "sweep"


def _pack_workspace(git: Git) -> PackedTree:
    """Pack the tracked files, with their uncommitted edits, and new code. The user's index is only read."""
    with tempfile.TemporaryDirectory() as directory:
        index_file = Path(directory, "index")
        shutil.copy2(git.directory / git("rev-parse", "--git-path", "index"), index_file)
        new_paths = git.list_paths("ls-files", "--others", "--exclude-standard", "--", *UNTRACKED_PATHSPECS)
        git = Git(git.directory, GIT_INDEX_FILE=str(index_file), GIT_LITERAL_PATHSPECS="1")
        git("add", "--update")
        git("add", "--", *new_paths)
        return PackedTree.from_index(git, git("rev-parse", "HEAD"))


def _read_dvc_config(project_root: Path) -> DvcConfig:
    """Return the settings with which a clone on this machine uses the project's cache and remotes."""
    try:
        config = Config(str(project_root / ".dvc")).read()
    except ConfigError as error:
        raise InputError(f"DVC's configuration is invalid: {summarize_error(error)}") from None
    config["cache"].setdefault("dir", str(project_root / ".dvc/cache"))
    return config


def _select_worker_config(config: DvcConfig) -> DvcConfig:
    """Return only the default remote's URL: the other local settings may be credentials."""
    if (name := config["core"].get("remote")) not in config["remote"]:
        raise InputError(
            "--cluster shares data through DVC's default remote; add one that the workers can reach, with "
            "`dvc remote add --default shared URL`"
        )
    return {"core": {"remote": name}, "remote": {name: {"url": str(config["remote"][name]["url"])}}}
