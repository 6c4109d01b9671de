"""The command `evaluate`."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.errors import InputError
from ..core.io import expand_user_path, write_atomically
from . import options

logger = logging.getLogger(__name__)


def evaluate(
    data: Annotated[Path, Argument(metavar="DATA", help="A directory, a label table or .npz arrays.")],
    test: Annotated[
        Path | None,
        Option(
            metavar="DATA", help="Test images. [default: the test split of DATA, or else cross-validation]"
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="MODEL",
            help=f"{options.MODEL_HELP} Repeat it to compare models. {options.DEFAULT_MODEL_HELP}",
        ),
    ] = None,
    unlabeled: options.Unlabeled = None,
    ways: Annotated[list[int] | None, Option(metavar="N", help="Classes per episode. Repeatable.")] = None,
    shots: Annotated[
        list[int] | None, Option(metavar="K", help="Examples per class in an episode. Repeatable.")
    ] = None,
    query: Annotated[
        int | None, Option(metavar="N", help="Queries per class in an episode. [default: 15]")
    ] = None,
    episodes: Annotated[int | None, Option(metavar="N", help="Episodes per setting. [default: 1000]")] = None,
    is_json: Annotated[bool, Option("--json", help="Print JSON instead of text.")] = False,
    predictions: Annotated[
        Path | None, Option(metavar="FILE", help="Also write every held-out prediction to a .csv file.")
    ] = None,
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write an HTML report with the confusion matrix and the errors."),
    ] = None,
    unknown: Annotated[
        float | None,
        Option(
            metavar="RATE",
            callback=options.validate_fraction,
            help="For one class, the target false-alarm rate. [default: the classifier's, or 0.05]",
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="The seed of the folds or episodes.")] = 0,
    names: options.Names = True,
    nested: options.Nested = False,
    groups: options.Groups = "auto",
    device: options.Device = "auto",
) -> None:
    """Measure accuracy on your classes, or on episodes.

    By default, all classes are classified at once, and the errors are listed by class. With --ways,
    --shots, --query or --episodes, N-way K-shot episodes are scored instead. If DATA has one class, or
    with --model anomaly, all other classes are anomalies to be detected.
    """
    options.validate_paths_exist(data, test, *unlabeled or ())
    episode_options = {"ways": ways, "shots": shots, "query": query, "episodes": episodes}
    params = {key: value for key, value in episode_options.items() if value is not None}
    if params and (predictions or html):
        raise InputError(
            f"--{'predictions' if predictions else 'html'} requires all classes at once, not episodes; "
            f"omit it, or omit --{' and --'.join(params)}"
        )
    if html:
        _validate_output_path(html := expand_user_path(html), "--html", (".html", ".htm"))
    if predictions:
        _validate_output_path(predictions := expand_user_path(predictions), "--predictions", (".csv",))
        _validate_not_input(predictions, [expand_user_path(path) for path in (data, test) if path])

    from ..api.evaluation import evaluate_models
    from ..core.process import configure_malloc_thresholds
    from ..evaluation.results import ClassResult
    from ..reporting.predictions import format_predictions
    from ..reporting.text import convert_results_to_json, format_results

    configure_malloc_thresholds()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    models: list[str | None] = [*model] if model else [None]
    results, images = evaluate_models(
        data,
        models,
        test,
        names,
        nested,
        groups,
        device,
        params | {"seed": seed},
        unknown=unknown,
        unlabeled=unlabeled or None,
    )
    print(json.dumps(convert_results_to_json(results), indent=1) if is_json else format_results(results))
    class_results = [(name, result) for name, result in results if isinstance(result, ClassResult)]
    if predictions:
        with write_atomically(predictions) as path:
            path.write_text(format_predictions(class_results, images), "utf-8", "surrogateescape", newline="")
        logger.info(f"Wrote {predictions}")
    if html:
        from ..reporting.html import render_evaluation

        page = render_evaluation(str(test or data), class_results, images)
        with write_atomically(html) as path:
            path.write_text(page, "utf-8", "backslashreplace")
        logger.info(f"Wrote {html}")


def _validate_output_path(path: Path, option: str, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{option} must be a file that ends in {suffixes[0]}, not {path}")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK | os.X_OK)):
        raise InputError(
            f"{option}: {path.parent} is not a writable directory; create it, or give another path"
        )


def _validate_not_input(path: Path, input_paths: list[Path]) -> None:
    """Refuse a CSV path that could replace a label table, or be read as one by a later command."""
    from ..reporting.predictions import has_predictions_header

    for input_path in input_paths:
        if path.exists() and path.samefile(input_path):
            raise InputError(f"--predictions would overwrite the input {input_path}; give another path")
        if path.parent.resolve().is_relative_to(input_path.resolve()):
            raise InputError(
                f"--predictions: {path} could be read as a label table of {input_path}; give a path outside "
                "that directory"
            )
    if path.exists() and path.stat().st_size and not has_predictions_header(path):
        raise InputError(f"--predictions: {path} exists, and is not a predictions file; give another path")
