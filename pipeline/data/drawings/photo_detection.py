"""Detecting that a set of images, given to a drawings model, is mostly photographs.

The score misclassifies a few images of each kind, so only a majority vote rejects a set.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from ...core.errors import InputError
from ..images.batching import try_transform
from ..images.color import flatten_alpha
from ..images.decoding import ImageInput, decode_image
from ..images.limits import PIXEL_BUDGET
from .image_ops import downscale_image, find_small_character

logger = logging.getLogger(__name__)

MAX_SAMPLE_SIZE = 32
MAX_WORKING_SIDE = 192  # pixels, for background estimation
MIN_SCORED_SIDE, MAX_SCORED_SIDE = 40, 64  # pixels
NOISE_FLOOR = 1  # gray level: the error of the background estimate
MAX_HALFTONE_DARKNESS = 0.3  # relative to the darkest ink
# The median score is at most 0.0018 in each style of drawing, and at least 0.008 in each of six photo sets.
PHOTOGRAPH_THRESHOLD = 0.0035
FIX_HINT = (
    "To classify photographs, use the model `photos`; "
    "if they are a project's data.source, set `data.kind: photos`"
)


def validate_drawing_examples(images: Sequence[ImageInput]) -> None:
    """Reject the examples of a drawings model if they are mostly photographs.

    Args:
        images: The examples. At most MAX_SAMPLE_SIZE are read, evenly spaced; unreadable ones are ignored.

    Raises:
        InputError: If more than half of the sample, and more than one image, look like photographs.
    """
    sample_size = min(len(images), MAX_SAMPLE_SIZE)
    sample = (images[index * len(images) // sample_size] for index in range(sample_size))
    photograph_count, readable_count = count_photographs(sample)
    if photograph_count > max(1, readable_count / 2):
        raise InputError(
            f"the model is for drawings, but {photograph_count} of {readable_count} sampled examples "
            f"look like photographs. {FIX_HINT}"
        )


def warn_if_mostly_photographs(
    named_images: Iterable[tuple[str, ImageInput]],
) -> Iterator[tuple[str, ImageInput]]:
    """Pass the queries of a drawings model through, and then warn if they were mostly photographs.

    Args:
        named_images: Pairs of a name and an image. At most MAX_SAMPLE_SIZE images are kept, evenly spaced,
            and read when the stream ends.

    Yields:
        The same pairs, in order.
    """
    sample, stride = [], 1
    for index, (name, image) in enumerate(named_images):
        if index % stride == 0:
            sample.append(image)
        if len(sample) > MAX_SAMPLE_SIZE:
            sample, stride = sample[::2], 2 * stride
        yield name, image
    photograph_count, readable_count = count_photographs(sample)
    if photograph_count > readable_count / 2:
        logger.warning(
            f"the model is for drawings, but {photograph_count} of {readable_count} sampled queries "
            f"look like photographs. {FIX_HINT}."
        )


def count_photographs(images: Iterable[ImageInput]) -> tuple[int, int]:
    """Read every image, and compare its halftone score with PHOTOGRAPH_THRESHOLD.

    Returns:
        The number that look like photographs, and the number that could be read.
    """
    results = (try_transform(compute_halftone_score, image) for image in images)
    scores = [result for result in results if not isinstance(result, Exception)]
    return sum(score > PHOTOGRAPH_THRESHOLD for score in scores), len(scores)


def compute_halftone_score(image: ImageInput) -> float:
    """Measure how much of an image is neither background nor ink.

    Returns:
        The root mean square darkness of the halftone areas, as a fraction of the darkest ink.
    """
    from scipy import ndimage

    from .strokes import MIN_INK_CONTRAST

    with PIXEL_BUDGET:
        darkness = _compute_cropped_darkness(flatten_alpha(decode_image(image), "white"))
    scale = np.clip(max(darkness.shape), MIN_SCORED_SIDE, MAX_SCORED_SIDE) / max(darkness.shape)
    height, width = (max(1, round(scale * side)) for side in darkness.shape)
    darkness = np.asarray(Image.fromarray(darkness).resize((width, height), Image.Resampling.BILINEAR))
    if (peak := darkness.max()) < MIN_INK_CONTRAST:  # a blank page
        return 0.0
    halftones = np.where(darkness < MAX_HALFTONE_DARKNESS * peak, (darkness - NOISE_FLOOR).clip(0) / peak, 0)
    # Erosion removes what drawings have too: the edges of strokes, noise and printed lines.
    return float(np.sqrt(np.mean(ndimage.minimum_filter(halftones, 3, mode="constant") ** 2)))


def _compute_cropped_darkness(image: Image.Image) -> np.ndarray:
    """Crop to the sheet and to a small character, as `segment_strokes` does, at a lower resolution."""
    from .background import compute_darkness, crop_to_sheet

    sheet = crop_to_sheet(image)
    darkness = compute_darkness(page := downscale_image(sheet, MAX_WORKING_SIDE))
    ink = 255 * darkness.sharp / max(1, darkness.sharp.max())
    if box := find_small_character(np.where(darkness.desk_mask, 0, ink), sheet.width / page.width):
        darkness = compute_darkness(downscale_image(sheet.crop(box), MAX_WORKING_SIDE))
    return np.where(darkness.desk_mask, 0, darkness.sharp)
