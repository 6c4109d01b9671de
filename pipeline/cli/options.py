"""Options that several commands share, and their validation."""

from pathlib import Path
from typing import Annotated, Literal

from typer import CallbackParam, Option

from ..core.errors import InputError
from ..core.formatting import format_list
from ..core.io import expand_user_path


def validate_fraction(parameter: CallbackParam, value: float | None) -> float | None:
    if value is not None and not 0 <= value < 1:
        raise InputError(
            f"{parameter.opts[0]} must be a fraction between 0 and 1, or 0 to turn it off, not {value:g}"
        )
    return value


MODEL_HELP = (
    "The directory of a model or a saved classifier, an MLflow URI, `photos`, `dinov2`, `anomaly` (for "
    "defects, from good examples alone), or the name of a timm or open_clip model."
)
DEFAULT_MODEL_HELP = "[default: the project's model, or else photos]"
ModelName = Annotated[
    str | None, Option("--model", metavar="MODEL", help=f"{MODEL_HELP} {DEFAULT_MODEL_HELP}")
]
Classes = Annotated[
    str | None,
    Option(metavar="NAME,...", help='The names of classes without examples, such as "banana,kiwi".'),
]
Unlabeled = Annotated[
    list[Path] | None,
    Option(
        metavar="IMAGES", help="Also learn from these unlabeled images: a directory or a file. Repeatable."
    ),
]
Names = Annotated[bool, Option(help="Use the class names as a text prior, if the encoder has a text tower.")]
Nested = Annotated[bool, Option("--nested", help="Make each subdirectory of a class directory a class.")]
Groups = Annotated[
    str,
    Option(metavar="COLUMN", help="Which images are held out together: a table's column, auto or none."),
]
Unknown = Annotated[
    float | None,
    Option(
        metavar="RATE",
        callback=validate_fraction,
        help="Give images of other classes an empty label, at this target false-rejection rate on "
        "in-distribution images, such as 0.05. 0 turns it off. [default: as the classifier stores it]",
    ),
]
TargetPrecision = Annotated[
    float | None,
    Option(
        metavar="P",
        callback=validate_fraction,
        help="Give the least probable predictions an empty label, so that this fraction of the others is "
        "correct, such as 0.95. 0 turns it off. [default: as the classifier stores it]",
    ),
]
Device = Annotated[str, Option("--device", metavar="DEVICE", help="auto, cpu, cuda or mps.")]
TableFormat = Annotated[
    Literal["markdown", "csv", "latex"],
    Option(metavar="FORMAT", help="The table format: markdown, csv or latex."),
]


def parse_class_names(classes: str | None) -> list[str] | None:
    """Split the value of --classes at commas."""
    return None if classes is None else [name.strip() for name in classes.split(",") if name.strip()]


def validate_paths_exist(*paths: Path | None) -> None:
    """Report a mistyped path before the slow import of PyTorch."""
    if missing_paths := [str(path) for path in paths if path and not expand_user_path(path).exists()]:
        raise InputError(f"these paths do not exist:{format_list(missing_paths)}")
