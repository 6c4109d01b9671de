"""The commands `compare`, `record` and `ui`."""

import logging
import os
import socket
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..core.errors import InputError
from ..core.formatting import format_list
from ..core.io import write_atomically
from ..project.paths import find_project_root
from . import options

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
SINGLE_CONFIGURATION_HINT = (
    "\nThere is only one configuration. `dvc exp run -n NAME -S KEY=VALUE` adds another."
)


def compare(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="EXPERIMENT",
            help="Experiments, Git revisions or `workspace`. [default: this commit and its experiments]",
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The experiment, or KEY=VALUE, to compare the others with. [default: the first]",
        ),
    ] = None,
    split: Annotated[
        Literal["val", "test"],
        Option(
            "--split",
            metavar="SPLIT",
            help="val ranks by validation accuracy and shows no test metric; test reports the test accuracy.",
        ),
    ] = "test",
    format: options.TableFormat = "markdown",
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write an HTML report with the tables and learning curves."),
    ] = None,
) -> None:
    """Compare experiments in a table.

    Each row is one configuration, aggregated over its seeds. Select a configuration with --split val, then
    report its test accuracy.
    """
    from ..project.comparison import load_comparisons, load_rankings
    from ..reporting.comparison import FORMATTERS

    if html and (html.suffix not in (".html", ".htm") or html.is_dir()):
        raise InputError(f"--html must be a file that ends in .html, not {html}")
    load_sections = load_rankings if split == "val" else load_comparisons
    comparisons, problems = load_sections(find_project_root(), names or [], baseline)
    if comparisons:
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        print(FORMATTERS[format](comparisons), flush=True)
    if not names and comparisons and all(len(comparison.run_groups) == 1 for comparison in comparisons):
        logger.info(SINGLE_CONFIGURATION_HINT)
    if comparisons and html:
        from ..reporting.html import render_comparisons

        with write_atomically(html) as temporary_path:
            temporary_path.write_text(render_comparisons(comparisons), "utf-8")
        logger.info(f"Wrote {html}")
    if problems:
        raise InputError(f"these experiments were skipped:{format_list(problems)}")


def record() -> None:
    """Log missing results, such as pulled ones, to MLflow."""
    from ..project.recording import record_project

    record_project(find_project_root())


def ui(
    port: Annotated[
        int, Option("--port", min=1, max=65535, metavar="PORT", help=f"The port on {HOST}.")
    ] = 5000,
) -> None:
    """Log missing results, and serve the MLflow UI locally."""
    from ..project.recording import record_project
    from ..tracking.environment import get_settings
    from ..tracking.view import create_runs_view

    tracker, page = record_project(find_project_root()), ""
    with tracker.suppress_store_errors():
        page = create_runs_view(tracker)
    if not page:
        raise InputError("the runs cannot be shown; see the warning above")
    uri = tracker.store.uri
    if uri.startswith(("http://", "https://")):
        print(f"The runs are on your tracking server: {tracker.store.redacted_uri.rstrip('/')}{page}")
        return
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:  # the printed URL would lead to another server
        raise InputError(
            f"cannot serve on port {port} ({os.strerror(error.errno or 0)}); choose another with --port"
        ) from None
    print(f"MLflow is starting; Ctrl-C stops it. The runs are at\n  http://{HOST}:{port}{page}", flush=True)
    # MLflow would otherwise start idle workers for features that are not used.
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    # The URI may contain a password, and a command line is visible to all users.
    os.environ.update(get_settings(), MLFLOW_TRACKING_URI=uri, MLFLOW_BACKEND_STORE_URI=uri)
    server_options = ["--host", HOST, "--port", str(port), "--workers", "1"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", *server_options])
