"""The command `suggest`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options


def suggest(
    images: Annotated[list[Path], Argument(metavar="IMAGES", help="Unlabeled image files or directories.")],
    count: Annotated[int, Option(min=1, metavar="N", help="The number of images to list.")] = 20,
    support: Annotated[
        Path | None, Option(metavar="DATA", help="The examples so far: a directory or a label table.")
    ] = None,
    classes: options.Classes = None,
    model: options.ModelName = None,
    names: options.Names = True,
    nested: options.Nested = False,
    groups: options.Groups = "auto",
    device: options.Device = "auto",
) -> None:
    """List the images whose labels would help most.

    Prints CSV, the most useful image first. The label and probability are the current prediction, from
    --support, --classes or a saved classifier (--model), and are empty without these.
    """
    options.validate_paths_exist(*images, support)

    from ..api import suggestion
    from ..core.process import configure_malloc_thresholds
    from ..prediction.output import write_csv

    configure_malloc_thresholds()
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    predictions = suggestion.suggest(
        images,
        count,
        support=support,
        classes=options.parse_class_names(classes),
        model=model,
        names=names,
        nested=nested,
        groups=groups,
        device=device,
    )
    write_csv(predictions, sys.stdout)
