"""The Typer application and its entry point."""

import logging
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

from .. import __version__
from ..core.errors import use_argument_style
from ..core.logging import configure_logging
from ..core.process import allow_worker_processes, exit_on_error, reduce_garbage_collection
from ..project.paths import find_project_root
from ..project.release import is_project_outdated, read_project_version
from . import confirm, evaluate, fit, predict, projects, runs, suggest, sweep, web

logger = logging.getLogger(__name__)

app = typer.Typer(
    help="Few-shot image classification as a DVC pipeline.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


class _Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the parameters without the Python type that Typer appends to each argument."""
        for kind in ("argument", "option"):
            params = [param for param in self.get_params(ctx) if param.param_type_name == kind]
            records = filter(None, (param.get_help_record(ctx) for param in params))
            if rows := [(name.partition(" <")[0], description) for name, description in records]:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(rows)


for command in (
    projects.init,
    projects.upgrade,
    projects.preset,
    suggest.suggest,
    web.label,
    evaluate.evaluate,
    fit.fit,
    fit.edit,
    predict.predict,
    confirm.confirm,
    fit.export,
    web.serve,
    sweep.sweep,
    runs.compare,
    runs.record,
    runs.ui,
):
    # Typer would truncate each summary to one line in the list of commands.
    app.command(cls=_Command, short_help=(command.__doc__ or "").partition("\n")[0])(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fewshot-pipeline {__version__}")
        raise typer.Exit


@app.callback()
def check_project_release(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Before any command, report a project whose code is older than the installed release."""
    if context.invoked_subcommand not in ("init", "upgrade") and is_project_outdated(find_project_root()):
        logger.info(
            f"This project has the code of {read_project_version(find_project_root())}, and {__version__} is "
            "installed; `fewshot upgrade` updates it."
        )


def main() -> None:
    reduce_garbage_collection()
    allow_worker_processes()
    configure_logging()
    with exit_on_error(), use_argument_style("command"):
        app()
