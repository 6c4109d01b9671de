"""The command `confirm`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from ..core.formatting import format_count
from ..core.io import expand_user_path
from . import options


def confirm(
    paths: Annotated[
        list[Path],
        Argument(metavar="PATH", help="Copies that --sort-into made, a label's directory, or all of DIR."),
    ],
) -> None:
    """Confirm sorted predictions, so that they count as examples.

    A copy that you have moved or renamed needs no confirmation. No image is changed or moved.
    """
    options.validate_paths_exist(*paths)

    from ..prediction.sorting import confirm_predictions

    count = confirm_predictions(list(map(expand_user_path, paths)))
    print(f"Confirmed {format_count(count, 'prediction')}.")
