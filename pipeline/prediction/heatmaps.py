"""Drawing each query's anomaly map over its image."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ..core.errors import InputError
from ..core.formatting import format_count
from ..core.io import hash_values, write_atomically
from ..data.images.decoding import decode_image
from ..data.images.limits import PIXEL_BUDGET
from ..data.images.transform import ImageTransform
from ..data.layouts.review import truncate_name
from .output import Prediction

logger = logging.getLogger(__name__)

# The overlay at multiples of the threshold's distance: from transparent through yellow to red.
DISTANCE_RATIOS = (0.6, 0.8, 1.0)
OVERLAY_COLORS = ((255, 255, 0, 0), (255, 200, 0, 110), (255, 0, 0, 150))  # RGBA
PATH_HASH_LENGTH = 12


def validate_heatmap_directory(output_directory: Path, input_paths: Sequence[Path]) -> None:
    """Raise InputError if `output_directory` is a file, or if its files would be read as input images."""
    if os.path.lexists(output_directory) and not output_directory.is_dir():
        raise InputError(f"--heatmaps: {output_directory} is not a directory; name a new directory")
    for path in input_paths:
        if output_directory.resolve().is_relative_to(path.resolve()):
            raise InputError(
                f"--heatmaps: {output_directory} lies in {path}, and the heatmaps would be read as its "
                "images; name a directory outside it"
            )


def write_heatmaps(
    predictions: Iterable[Prediction], output_directory: Path, transform: ImageTransform, threshold: float
) -> Iterator[Prediction]:
    """Write STEM.HASH.png for each prediction, and yield the prediction.

    HASH is that of the image's absolute path, so a file replaces only an earlier heatmap of the same image.

    Args:
        predictions: Of image files, by a classifier of the model `anomaly`.
        output_directory: Created if necessary.
        transform: The model's preprocessing.
        threshold: The similarity below which an image is rejected.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    heatmap_count = 0
    for prediction in predictions:
        if prediction.anomaly_map is not None:
            path = Path(prediction.path)
            name = f"{truncate_name(path.stem)}.{hash_values(str(path.absolute()))[:PATH_HASH_LENGTH]}.png"
            heatmap = draw_heatmap(_load_input(prediction.path, transform), prediction.anomaly_map, threshold)
            with write_atomically(output_directory / name) as temporary_path:
                heatmap.save(temporary_path, "PNG")
            heatmap_count += 1
        yield prediction
    logger.info(f"Wrote {format_count(heatmap_count, 'heatmap')} to {output_directory}.")


def draw_heatmap(image: Image.Image, anomaly_map: np.ndarray, threshold: float) -> Image.Image:
    """Overlay the distances `anomaly_map` [rows, columns], on a color scale that only `threshold` sets."""
    distances = np.asarray(Image.fromarray(anomaly_map).resize(image.size, Image.Resampling.BICUBIC))
    stops = (1 - threshold) * np.array(DISTANCE_RATIOS)
    channels = [np.interp(distances, stops, values) for values in zip(*OVERLAY_COLORS, strict=True)]
    overlay = Image.fromarray(np.stack(channels, axis=-1).astype(np.uint8))
    return Image.alpha_composite(image.convert("RGBA"), overlay).convert("RGB")


def _load_input(path: str, transform: ImageTransform) -> Image.Image:
    """Return the model's input, at the aspect ratio of the file if the transform stretched it."""
    image = Image.fromarray(transform(path).squeeze())
    if transform.fit != "stretch":
        return image
    with PIXEL_BUDGET:
        width, height = decode_image(path, min_side=transform.size).size
    scale = transform.size / max(width, height)
    return image.resize((max(1, round(width * scale)), max(1, round(height * scale))))
