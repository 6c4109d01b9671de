"""The commands `label` and `serve`."""

import logging
import os
import re
import shlex
import sys
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.errors import InputError, use_argument_style
from ..core.formatting import format_count
from ..core.io import expand_user_path
from . import options

logger = logging.getLogger(__name__)

LOOPBACK_HOST = "127.0.0.1"
Port = Annotated[int, Option("--port", min=0, max=65535, metavar="PORT", help="0 selects a free port.")]


def label(
    images: Annotated[list[Path], Argument(metavar="IMAGES", help="Image files or directories.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE.csv", help="The label table to write or continue.")
    ] = Path("labels.csv"),
    classes: options.Classes = None,
    model: options.ModelName = None,
    groups: options.Groups = "auto",
    port: Port = 8700,
    device: options.Device = "auto",
) -> None:
    """Label images in a browser, the most useful first.

    The page suggests images with predicted labels, and writes each decision to the label table at once.
    """
    options.validate_paths_exist(*images)

    from ..data.layouts.scan_result import expand_image_paths
    from ..web.label_file import LabelFile
    from ..web.server import create_server, format_url, open_listener

    paths = list(expand_image_paths(map(expand_user_path, images)))
    if not paths:
        raise InputError("IMAGES contains no images")
    listener, file = open_listener(LOOPBACK_HOST, port), LabelFile(expand_user_path(output), paths, groups)

    from ..api.resolution import resolve_model
    from ..core.process import configure_malloc_thresholds
    from ..web.labeling_app import create_labeling_app
    from ..web.session import LabelingSession

    configure_malloc_thresholds()
    class_names = options.parse_class_names(classes) or []
    loaded = resolve_model(model, device, "names" if class_names else "examples")
    session, url = LabelingSession(loaded.model, file, class_names), format_url(listener)
    print(f"Label {format_count(len(session.names), 'image')} at {url}; Ctrl-C stops.", flush=True)
    # Without a display, `webbrowser` would start a text browser in this terminal.
    if sys.stdout.isatty() and (
        sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
    ):
        webbrowser.open(url)
    with session.pool.embed_in_background(session.list_images_to_embed()), suppress(KeyboardInterrupt):
        create_server(create_labeling_app(session)).run([listener])
    print(
        f"{output} has {format_count(len(file.get_labels()), 'label')}. For a reproducible report: "
        f"fewshot init project --data {shlex.quote(str(output))}"
    )


def serve(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A saved classifier, or an MLflow URI such as models:/NAME@ALIAS."),
    ],
    host: Annotated[
        str, Option("--host", metavar="HOST", help="The address to bind. 0.0.0.0 admits other machines.")
    ] = LOOPBACK_HOST,
    port: Port = 8000,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Enable CORS for this site, such as https://example.com. Repeatable."),
    ] = None,
    device: options.Device = "auto",
) -> None:
    """Serve a saved classifier over HTTP.

    POST /predict takes an image as the body, or several as multipart. /openapi.json describes the API.
    """
    origins = [origin.removesuffix("/") for origin in allow_origin or ()]
    if invalid := [origin for origin in origins if not re.fullmatch(r"\*|[\w-]+://[^/*]+", origin)]:
        raise InputError(f"--allow-origin must be a scheme and a host, as in https://a.com, not {invalid[0]}")

    from ..web.server import create_server, format_url, is_loopback, open_listener

    listener = open_listener(host, port)

    from ..api.classifier import Classifier
    from ..api.resolution import resolve_model
    from ..core.process import configure_malloc_thresholds
    from ..web.prediction_app import create_prediction_app

    configure_malloc_thresholds()
    if not (loaded := resolve_model(model, device)).head:
        raise InputError(f"{model} has no classes; serve a classifier that `fewshot fit` saved")
    classifier, loopback_only = Classifier(model=loaded), is_loopback(listener.getsockname()[0])
    app = create_prediction_app(classifier, loopback_only, origins)
    if not loopback_only:
        logger.warning(f"there is no authentication, so anyone who can reach {host} can use the classifier")
    classes = format_count(len(classifier.labels), "class")
    print(f"Serving a classifier of {classes} at {format_url(listener)}; Ctrl-C stops.", flush=True)
    with use_argument_style("python"), suppress(KeyboardInterrupt):  # as in a query string: unknown=0.05
        create_server(app).run([listener])
