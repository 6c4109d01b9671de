"""Ink extraction. Clean black-and-white images keep their gray levels; others go to `strokes`."""

import numpy as np
from PIL import Image

from ..images.color import convert_to_rgba, flatten_alpha
from ..images.limits import iterate_strips
from .image_ops import crop_center, downscale_image, get_border_pixels, merge_ink_colors

# In gray levels:
MID_GRAY = 128
MAX_BLACK_LEVEL = 74  # ink up to this level counts as black
MIN_WHITE_LEVEL = 240  # JPEG artifacts on a white background stay above this
LEVEL_TOLERANCE = 16  # closer levels count as equal


def extract_ink(image: Image.Image) -> np.ndarray:
    """Separate a drawing's ink from its background.

    Args:
        image: 8-bit, in any mode, with any ink color, background and lighting.

    Returns:
        uint8 [height, width], with the background at 0 and the ink at 255. It may be cropped or downscaled.

    Raises:
        ValueError: If the image is blank.
    """
    page = flatten_alpha(image, "white")
    gray = _convert_to_gray_array(page)
    if image.has_transparency_data and gray.min() >= MID_GRAY and _is_mostly_transparent(image):
        page = flatten_alpha(image, "black")  # light strokes are invisible on white
        gray = _convert_to_gray_array(page)

    is_inverted = _has_dark_background(gray)
    if _is_black_on_white(~gray if is_inverted else gray, page) and (
        _is_achromatic(page) or merge_ink_colors(page) is page
    ):
        return gray if is_inverted else ~gray

    from .strokes import MottledInkError, segment_strokes

    is_on_white = gray.min() < MID_GRAY and np.mean(gray == 255) > 1 / 3 and _is_achromatic(page)
    try:
        return segment_strokes(page, reject_mottled=bool(is_on_white))
    except MottledInkError:
        return ~gray


def _convert_to_gray_array(image: Image.Image) -> np.ndarray:
    gray = image if image.mode == "L" else image.convert("L")
    return np.frombuffer(gray.tobytes(), np.uint8).reshape(gray.height, gray.width)


def _is_mostly_transparent(image: Image.Image) -> bool:
    alphas = (convert_to_rgba(image.crop(box)).getchannel("A") for box in iterate_strips(*image.size))
    return sum(alpha.histogram()[0] for alpha in alphas) > image.width * image.height / 3


def _has_dark_background(gray: np.ndarray) -> bool:
    dark_fraction = np.count_nonzero(gray < MID_GRAY) / gray.size
    if dark_fraction <= 0.25:
        return False
    # The border has a third of the weight, so that very thick strokes are not classified as background.
    border_dark_fraction = np.mean(get_border_pixels(gray) < MID_GRAY)
    is_filled_shape = border_dark_fraction < 0.5 and crop_center(gray).max() < MID_GRAY
    return bool(2 * dark_fraction + border_dark_fraction > 1.5 and not is_filled_shape)


def _is_black_on_white(gray: np.ndarray, page: Image.Image) -> bool:
    """Return whether `gray` is black ink on pure white, apart from antialiasing and JPEG artifacts."""
    min_level, white_area = int(gray.min()), np.count_nonzero(gray == 255)
    if min_level >= MID_GRAY or not white_area:
        return False
    solid_area = np.count_nonzero(gray <= min_level + LEVEL_TOLERANCE)
    if solid_area + white_area == gray.size:
        return min_level <= MAX_BLACK_LEVEL
    ink_mask = gray < MIN_WHITE_LEVEL
    ink_area = np.count_nonzero(ink_mask)
    if 2 * white_area < gray.size - ink_area:
        return False

    # Gray pixels must form a narrow edge around the strokes. A wide gray region is a shadow or a photograph.
    perimeter = np.count_nonzero(ink_mask[1:] != ink_mask[:-1])
    perimeter += np.count_nonzero(ink_mask[:, 1:] != ink_mask[:, :-1])
    edge_width, side = (ink_area - solid_area) / max(1, int(perimeter)), min(gray.shape)
    if edge_width > max(2, side / 50) and (edge_width > max(3, side / 18) or not _is_achromatic(page)):
        return False
    if min_level <= LEVEL_TOLERANCE:
        return True

    # Blurred thin black strokes are gray too. Unlike pencil they have soft edges, and unlike gray ink they
    # have no uniform interior.
    has_soft_edges = 8 * np.count_nonzero(gray < 200) < 7 * ink_area
    return bool(
        has_soft_edges
        and (min_level <= MAX_BLACK_LEVEL or (5 * solid_area <= ink_area and _is_achromatic(page)))
    )


def _is_achromatic(image: Image.Image) -> bool:
    if image.mode == "L":
        return True
    chroma = np.ptp(np.asarray(downscale_image(image, 128)), axis=-1)
    return bool(chroma.max() <= LEVEL_TOLERANCE)
