"""The command `predict`."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..core.cluster import connect_to_cluster
from ..core.errors import InputError
from ..core.io import expand_user_path, hash_values
from . import options
from .fit import log_groups, log_replaced_labels, warn_if_uncalibrated

if TYPE_CHECKING:
    from ..api.classifier import Classifier
    from ..prediction.batch_inputs import QueryImage
    from ..prediction.output import Prediction
    from ..prediction.sorting import Sorter

logger = logging.getLogger(__name__)


def predict(
    queries: Annotated[
        list[Path], Argument(metavar="QUERY", help="Image files or directories, or one CSV table of paths.")
    ],
    support: Annotated[
        Path | None, Option(metavar="DATA", help="Labeled examples: a directory or a label table.")
    ] = None,
    classes: options.Classes = None,
    attributes: Annotated[
        Path | None, Option(metavar="FILE", help="A table of class attributes, for a zero-shot model.")
    ] = None,
    model: options.ModelName = None,
    top_k: Annotated[
        int, Option(min=1, metavar="K", help="Print the K most probable classes of each image.")
    ] = 1,
    unknown: options.Unknown = None,
    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="Also copy each image to DIR/LABEL/, for review.")
    ] = None,
    heatmaps: Annotated[
        Path | None,
        Option(metavar="DIR", help="With the model `anomaly`, also write images that show where it differs."),
    ] = None,
    is_json: Annotated[bool, Option("--json", help="Print JSON instead of CSV.")] = False,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE.csv",
            help="Write one row for each image, with an `error` column. A rerun resumes the file.",
        ),
    ] = None,
    cluster: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers, which must see the images."),
    ] = None,
    unlabeled: options.Unlabeled = None,
    names: options.Names = True,
    nested: options.Nested = False,
    groups: options.Groups = "auto",
    device: options.Device = "auto",
) -> None:
    """Classify images, and print CSV or JSON.

    The classes come from a saved classifier (--model), labeled examples (--support), class names
    (--classes) or class attributes (--attributes).
    """
    options.validate_paths_exist(*queries, support, attributes, *unlabeled or ())
    if output and is_json:
        raise InputError("--output writes CSV; omit --json, or omit --output and redirect the JSON")
    if cluster == "":
        raise InputError("--cluster needs the address of a Dask scheduler, such as tcp://10.0.0.1:8786")

    from ..core.logging import track_progress
    from ..core.process import configure_malloc_thresholds
    from ..prediction.batch_inputs import open_queries
    from ..prediction.batch_output import ResumableOutput, RowFormat, write_rows
    from ..prediction.heatmaps import validate_heatmap_directory, write_heatmaps
    from ..prediction.output import raise_after_successes, write_csv, write_json
    from ..prediction.sorting import Sorter

    query_paths = list(map(expand_user_path, queries))
    table_header, inputs = open_queries(query_paths)
    output_file = ResumableOutput(expand_user_path(output), query_paths) if output else None
    if heatmaps:
        image_paths = [expand_user_path(path) for path in (*queries, support, sort_into) if path]
        validate_heatmap_directory(heatmaps := expand_user_path(heatmaps), image_paths)
    sorter = None
    if sort_into:
        sorter = Sorter(expand_user_path(sort_into), query_paths, support and expand_user_path(support))

    from ..api.classifier import Classifier
    from ..model.serialization import hash_classifier

    configure_malloc_thresholds()
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    with ExitStack() as stack:
        client = stack.enter_context(connect_to_cluster(cluster)) if cluster else None
        classifier = Classifier(
            support,
            model,
            classes=options.parse_class_names(classes),
            attributes=attributes,
            unlabeled=unlabeled or None,
            names=names,
            nested=nested,
            groups=groups,
            device=device,
        )
        if heatmaps and not classifier.model.config.detects_anomalies:
            raise InputError("--heatmaps needs patch features; fit the classifier with --model anomaly")
        unknown = classifier.unknown if unknown is None else unknown
        log_replaced_labels(classifier)
        if support:
            log_groups(classifier)
        stream_options: dict[str, Any] = {"top_k": min(top_k, len(classifier.labels)), "unknown": unknown}
        classifier.stream([], **stream_options)  # validates the options before anything is written
        _warn_about_calibration(classifier, unknown)

        def classify_images(images: Iterable[QueryImage]) -> Iterable[Prediction]:
            predictions: Iterable[Prediction]
            if client:
                from ..api.cluster import stream_on_cluster

                job_name = str(output_file.resolved_path if output_file else os.getpid())
                stream = stream_on_cluster(client, classifier, images, stream_options, device, job_name)
                predictions = stack.enter_context(closing(stream))
            else:
                predictions = classifier.stream(images, **stream_options, errors="return")
            if heatmaps:
                threshold = float(classifier.head.compute_thresholds(unknown or classifier.unknown)[0])
                predictions = write_heatmaps(
                    predictions, heatmaps, classifier.model.config.preparation, threshold
                )
            if sys.stderr.isatty() and (output or not sys.stdout.isatty()):  # not between printed rows
                predictions = track_progress(predictions, "predicting")
            return _sort_readable_images(sorter, predictions) if sorter else predictions

        row_format = RowFormat(table_header, stream_options["top_k"])
        if output_file:
            fingerprint = hash_values(hash_classifier(classifier.model, classifier.head), stream_options)
            output_file.write_missing_rows(inputs, classify_images, row_format, fingerprint)
        elif table_header:
            write_rows(inputs, classify_images, row_format, sys.stdout, is_json)
        else:
            predictions = raise_after_successes(classify_images(query.image for query in inputs))
            if not (write_json if is_json else write_csv)(predictions, sys.stdout, bool(unknown)):
                raise InputError("QUERY contains no images")


def _warn_about_calibration(classifier: Classifier, unknown: float | None) -> None:
    warn_if_uncalibrated(classifier)
    if unknown and not classifier.head.has_held_out_similarities:
        logger.warning(
            "There are too few examples to calibrate --unknown, so its threshold is from other data sets' "
            "classes. Add examples to calibrate it on yours."
        )


def _sort_readable_images(sorter: Sorter, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    """Yield every prediction, each readable image's only after `sorter` has copied it."""
    predictions, candidates = tee(predictions)
    sorted_predictions = sorter.sort(prediction for prediction in candidates if not prediction.error)
    for prediction in predictions:
        yield prediction if prediction.error else next(sorted_predictions)
    yield from sorted_predictions  # none remain, but it logs its summary and releases its lock
