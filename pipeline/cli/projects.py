"""The commands `init`, `upgrade` and `preset`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..project.paths import find_project_root


def init(
    directory: Annotated[Path, Argument(metavar="DIR", help="The directory of the new project.")],
    preset: Annotated[
        str | None, Option(metavar="NAME", help="Start from this preset, such as demo.")
    ] = None,
    data: Annotated[
        Path | None, Option("--data", metavar="DATA", help="Labeled images: a directory or a label table.")
    ] = None,
    attributes: Annotated[
        Path | None, Option(metavar="FILE", help="A table of class attributes, for zero-shot learning.")
    ] = None,
) -> None:
    """Create a self-contained Git and DVC project."""
    from ..project.scaffold import create_project

    create_project(directory, preset, data, attributes)
    print(f"Created the project. Next: cd {shlex.quote(str(directory))} && dvc repro")


def upgrade() -> None:
    """Merge the installed release into this project's code."""
    from ..project.upgrade import upgrade_project

    upgrade_project(find_project_root())


def preset(
    name: Annotated[str, Argument(metavar="NAME", help="A preset in presets/, or `default` to undo it.")],
) -> None:
    """Write a preset's values into params.yaml."""
    from ..project.config import apply_preset

    changes = apply_preset(find_project_root(), name)
    print("\n".join(f"{key}: {old} -> {new}" for key, (old, new) in changes.items()) or "Nothing to change.")
