"""The command `sweep`."""

import logging
from typing import Annotated, Literal

from typer import Argument, Option

from ..core.errors import InputError
from ..core.formatting import format_list
from ..project.paths import find_project_root
from . import options
from .runs import compare

logger = logging.getLogger(__name__)


def sweep(
    assignments: Annotated[
        list[str],
        Option(
            "--set-param", "-S", metavar="KEY=A,B", help="A key of params.yaml and its values. Repeatable."
        ),
    ],
    stages: Annotated[
        list[str] | None,
        Argument(
            metavar="STAGE",
            help="The stages to reproduce. [default: train; evaluate or zero_shot if the options need them]",
        ),
    ] = None,
    job_count: Annotated[
        int | None,
        Option(
            "--jobs", "-j", min=1, metavar="N", help="Concurrent experiments on this machine. [default: 1]"
        ),
    ] = None,
    cluster: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run on the workers of this Dask scheduler, such as tcp://host:8786."),
    ] = None,
    split: Annotated[
        Literal["val", "test"],
        Option(
            "--split",
            metavar="SPLIT",
            help="val ranks by validation accuracy; test also evaluates, and reports the test accuracy.",
        ),
    ] = "val",
    format: options.TableFormat = "markdown",
) -> None:
    """Run a grid of parameters as DVC experiments, and compare them.

    Each experiment runs in its own clone, so the workspace is not modified. Running the command again runs
    only the experiments that are missing.
    """
    from ..project.sweep import Sweep, select_stages
    from ..project.sweep_grid import expand_grid

    if cluster is not None and not cluster.strip():
        raise InputError("--cluster needs the address of a Dask scheduler, such as tcp://host:8786")
    if cluster and job_count:
        raise InputError("--jobs does not apply to --cluster, where each worker thread runs one experiment")
    grid = expand_grid(assignments)
    grid_sweep = Sweep(find_project_root(), grid, stages or select_stages(grid, split == "test"))
    failures = grid_sweep.run_missing_jobs(job_count or 1, cluster)
    errors = []
    if names := grid_sweep.list_finished_names():
        _record_experiments()
        try:
            compare(names, split=split, format=format)
        except InputError as error:
            errors.append(str(error))
    if failures:
        errors.append(
            f"{len(failures)} of {len(grid_sweep.jobs)} experiments failed; the same command retries them:"
            + format_list(failures)
        )
    if errors:
        raise InputError("\n".join(errors))


def _record_experiments() -> None:
    """Log the results that no stage logged to this project's store: cache hits, and those of workers."""
    from ..project.recording import record_project

    try:
        record_project(find_project_root())
    except InputError as error:  # as in a stage, an MLflow outage does not fail the experiments
        logger.warning(str(error))
