"""The commands `fit`, `edit` and `export`."""

import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..core.errors import InputError
from ..core.formatting import format_count, format_truncated_list
from ..core.io import expand_user_path
from . import options

if TYPE_CHECKING:
    from ..api.classifier import Classifier

logger = logging.getLogger(__name__)


def fit(
    data: Annotated[Path, Argument(metavar="DATA", help="Labeled examples: a directory or a label table.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The output directory.")],
    model: options.ModelName = None,
    add: Annotated[
        bool, Option("--add", help="Add to the examples of the saved classifier in --model.")
    ] = False,
    classes: options.Classes = None,
    unlabeled: options.Unlabeled = None,
    names: options.Names = True,
    nested: options.Nested = False,
    groups: options.Groups = "auto",
    unknown: options.Unknown = None,
    target_precision: options.TargetPrecision = None,
    device: options.Device = "auto",
) -> None:
    """Fit a classifier to labeled examples, and save it.

    The saved classifier contains no images, and loads without network access. It stores --unknown and
    --target-precision, which apply wherever it runs.
    """
    options.validate_paths_exist(data, *unlabeled or ())

    from ..api.classifier import Classifier
    from ..core.process import configure_malloc_thresholds
    from ..model.serialization import ModelAndHead
    from ..model.storage import has_head, resolve_output_directory

    configure_malloc_thresholds()
    output_directory = resolve_output_directory(output)  # fail before the examples are embedded
    class_names = options.parse_class_names(classes)
    if add:
        classifier = Classifier(model=model, names=names, device=device)
        with _defer_thresholds(classifier, unknown, target_precision):
            classifier.add(data, nested=nested, groups=groups)
            if class_names:
                classifier.add({name: [] for name in class_names}, groups=groups)
        if unlabeled:
            classifier = Classifier(
                model=ModelAndHead(classifier.model, classifier.head), unlabeled=unlabeled
            )
    elif (
        model and has_head(expand_user_path(model)) and expand_user_path(model).resolve() == output_directory
    ):
        raise InputError(
            f"the examples in {model} would be lost; keep them with --add, or choose another --output"
        )
    else:
        classifier = Classifier(
            data,
            model,
            classes=class_names,
            unlabeled=unlabeled or None,
            names=names,
            nested=nested,
            groups=groups,
            device=device,
        ).set_thresholds(unknown=unknown, target_precision=target_precision)
        log_replaced_labels(classifier)
    log_groups(classifier)
    if (pool := classifier.head.unlabeled) or unlabeled:
        count = format_count(len(pool.images) if pool else 0, "unlabeled image")
        logger.info(f"Fitted with {count}, not counting duplicates of the examples.")
    _save_classifier(classifier, output)


def edit(
    directory: Annotated[Path, Argument(metavar="DIR", help="A classifier that `fewshot fit` saved.")],
    relabel: Annotated[
        list[str] | None,
        Option(
            metavar="IMAGE=LABEL",
            help="Change an example's label. IMAGE is its file, or that file's old name.",
        ),
    ] = None,
    rename_class: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a class, or merge it into the class NEW.")
    ] = None,
    remove_class: Annotated[
        list[str] | None, Option(metavar="LABEL", help="Remove a class and its examples.")
    ] = None,
    unknown: options.Unknown = None,
    target_precision: options.TargetPrecision = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Save here instead of in place.")
    ] = None,
    device: options.Device = "auto",
) -> None:
    """Change the labels or thresholds of a saved classifier.

    It needs no images. The first three options may be repeated, and apply in the order listed here.
    """
    options.validate_paths_exist(directory)
    if not (relabel or rename_class or remove_class) and unknown is None and target_precision is None:
        raise InputError("nothing to change; `fewshot edit --help` lists the options")
    relabelings, renamings = (list(map(_parse_assignment, texts or ())) for texts in (relabel, rename_class))

    from ..api.classifier import Classifier

    classifier = Classifier.load(directory, device)
    old_sizes = dict(zip(classifier.labels, classifier.head.examples.class_sizes.tolist(), strict=True))
    with _defer_thresholds(classifier, unknown, target_precision):
        for example, label in relabelings:
            classifier.relabel(example, label)
        for label, new_label in renamings:
            classifier.rename_class(label, new_label)
        for label in remove_class or ():
            classifier.remove_class(label)
    sizes = zip(classifier.labels, classifier.head.examples.class_sizes.tolist(), strict=True)
    changes = [f"{label} ({size})" for label, size in sizes if old_sizes.get(label) != size]
    if changes:  # a mistyped label shows up as a new class
        logger.info(f"Changed classes, with their example counts: {format_truncated_list(changes)}.")
    _save_classifier(classifier, output or directory)


def export(
    directory: Annotated[Path, Argument(metavar="DIR", help="A classifier that `fewshot fit` saved.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.onnx", help="The output file.")],
) -> None:
    """Export a saved classifier to ONNX.

    The file maps pixels to class probabilities, applies the stored thresholds, and is verified with ONNX
    Runtime.
    """
    options.validate_paths_exist(directory)
    if output.suffix != ".onnx" or output.is_dir():
        raise InputError(f"--output must be a file that ends in .onnx, not {output}")

    from ..api.classifier import Classifier
    from ..prediction.onnx_export import export_onnx

    classifier = Classifier.load(directory, "cpu")
    export_onnx(classifier.model, classifier.head, expand_user_path(output))
    print(f"Wrote {output}. Its metadata has the labels and the preprocessing parameters.")


def _parse_assignment(text: str) -> tuple[str, str]:
    """Split at the one `=` that no backslash escapes."""
    match [part.replace(r"\=", "=") for part in re.split(r"(?<!\\)=", text)]:
        case [name, label] if name and label:
            return name, label
    raise InputError(f"expected NAME=LABEL, not {text!r}; write an = within either as \\=")


@contextmanager
def _defer_thresholds(
    classifier: Classifier, unknown: float | None, target_precision: float | None
) -> Iterator[None]:
    """Fit the new or stored thresholds after the last edit, since an earlier state may not support them."""
    unknown = classifier.unknown if unknown is None else unknown
    target_precision = classifier.target_precision if target_precision is None else target_precision
    classifier.set_thresholds(unknown=0, target_precision=0)
    yield
    classifier.set_thresholds(unknown=unknown, target_precision=target_precision)


def _save_classifier(classifier: Classifier, output: Path) -> None:
    """Save the classifier, and print the next command and which images will get a label."""
    warn_if_uncalibrated(classifier)
    if classifier.unknown and not classifier.head.has_held_out_similarities:
        logger.warning("There are too few examples to calibrate --unknown on your classes; add more.")
    classifier.save(output)
    unknown_option = " --unknown 0.05" if len(classifier.labels) == 1 and not classifier.unknown else ""
    print(
        f"Saved a classifier of {format_count(len(classifier.labels), 'class')}. Next: fewshot predict "
        f"--model {shlex.quote(str(output))}{unknown_option} IMAGES"
    )
    if point := classifier.head.operating_point:
        print(
            f"For {100 * classifier.target_precision:g}% precision, the label is empty below a probability "
            f"of {point.threshold:.3f}. That accepts {point.coverage:.0%} of the held-out examples."
        )
    if classifier.unknown:
        rejected = "Anomalies" if classifier.model.config.detects_anomalies else "Images of other classes"
        print(f"{rejected} get an empty label, as do about {100 * classifier.unknown:g}% of yours.")
    elif not (unknown_option or point):
        print("Every image gets a label; add `--unknown 0.05` to reject images of other classes.")
    if len(classifier.labels) == 1 and not classifier.model.config.detects_anomalies:
        print("This compares whole images. To find small defects, fit with `--model anomaly`.")


def log_groups(classifier: Classifier) -> None:
    from ..reporting.text import describe_groups

    examples = classifier.head.examples
    group_count = len(examples.groups.unique())
    if group_count == len(examples):
        return
    logger.info(
        f"The {len(examples):,} examples form {describe_groups(group_count, examples.group_sources)}."
    )
    counts = zip(examples.labels, examples.group_counts.tolist(), strict=True)
    if labels := [str(label) for label, count in counts if count == 1]:
        logger.warning(
            "These classes have a single group, so they cannot be calibrated on new groups: "
            f"{format_truncated_list(labels)}."
        )


def warn_if_uncalibrated(classifier: Classifier) -> None:
    if not classifier.calibrated and len(classifier.labels) > 1:
        logger.warning(
            "The probabilities are not calibrated on your classes. That requires a few independent examples "
            "per class, on which the model was not trained."
        )


def log_replaced_labels(classifier: Classifier) -> None:
    if classifier.replaced_labels:
        logger.info(
            "Only the model's encoder is used, and not its own classes "
            f"({format_truncated_list(classifier.replaced_labels)}). "
            "`fewshot fit --add` keeps them."
        )
