"""Stroke segmentation for scans and photographs of drawings, by hysteresis thresholding of the darkness."""

import numpy as np
from PIL import Image
from scipy import ndimage

from .background import compute_darkness, crop_to_sheet, pad_with_background
from .image_ops import INK_THRESHOLD, crop_center, downscale_array, downscale_image, find_small_character
from .ruling import EIGHT_CONNECTIVITY, compute_dot_grid_mask, compute_ruling_mask

MAX_PAGE_SIDE, MAX_WORKING_SIDE = 4096, 640  # pixels: of the whole page, and of the segmented region
MIN_INK_CONTRAST = 10  # gray levels
MAD_TO_SIGMA = 1.48  # the standard deviation of Gaussian noise, per median absolute deviation
INK_RAMP = (0.3, 0.75)  # the fractions of the ink's darkness that map to 0 and to 255
MAX_BLANK_DARKNESS = 16  # gray levels, after erosion; at most 13 on the benchmark's blank pages
MAX_SPECK_SIZE = 0.025  # relative to the page's side
BLANK_MESSAGE = "is blank: there is no ink to classify (for a plain-colored object, use the model `photos`)"

# Mottled ink
MAX_UNIFORM_FRACTION = 0.7  # with more ink at one gray level, the drawing is digital
BLOB_GRADIENT_TOLERANCE, STROKE_GRADIENT_TOLERANCE = 0.06, 0.25  # relative to the ink's contrast
MIN_MOTTLE_AMPLITUDE = 0.012  # relative to the ink's contrast


class MottledInkError(Exception):
    """The strokes are broad and unevenly gray. On white, stored models expect their original gray levels."""


def segment_strokes(image: Image.Image, reject_mottled: bool) -> np.ndarray:
    """Extract the strokes from a background with any color, shadows, noise or ruling.

    Args:
        image: In mode L or RGB.
        reject_mottled: Whether to raise MottledInkError for broad, unevenly gray strokes.

    Returns:
        uint8 [height, width], with the background at 0 and the ink at 255. It may be cropped or downscaled.

    Raises:
        ValueError: If the image is blank.
    """
    sheet = crop_to_sheet(downscale_image(image, MAX_PAGE_SIDE))
    page = downscale_image(sheet, MAX_WORKING_SIDE)
    ink = _segment_region(page, reject_mottled)
    if character_box := find_small_character(ink, sheet.width / page.width):
        return _segment_region(downscale_image(sheet.crop(character_box), MAX_WORKING_SIDE), reject_mottled)
    if sum(edge.any() for edge in (ink[0], ink[-1], ink[:, 0], ink[:, -1])) < 2:
        return ink
    # In a tight crop, a stroke along the border is classified as the desk. Pad the image and retry.
    margin = max(page.size) // 6 + 1
    return _segment_region(pad_with_background(page, ink, margin), reject_mottled, margin)


def _segment_region(image: Image.Image, reject_mottled: bool, margin: int = 0) -> np.ndarray:
    """Return the ink of `image`, without the `margin` pixels of padding on each side."""
    darkness = compute_darkness(image)
    unpadded = np.s_[margin : image.height - margin, margin : image.width - margin]
    ruling_mask = np.pad(compute_ruling_mask(darkness.smoothed[unpadded]), margin)
    # The smoothed image, which has less noise, locates the strokes. The sharp one gives their values.
    sharp = np.where(ruling_mask, 0, darkness.sharp)
    smoothed = np.where(ruling_mask | darkness.desk_mask, 0, darkness.smoothed)

    background = smoothed[darkness.background_mask]
    noise_sigma = MAD_TO_SIGMA * np.median(np.abs(background - np.median(background)))
    if (peak := smoothed.max()) > MIN_INK_CONTRAST + 6 * noise_sigma:
        median_darkness = np.median(smoothed[smoothed > max(0.3 * peak, 4 * noise_sigma)])
        ink_darkness = max(np.quantile(sharp[smoothed >= median_darkness], 0.4), median_darkness / 2)
        if reject_mottled and _has_mottled_ink(smoothed / ink_darkness, image):
            raise MottledInkError
        stroke_mask = _apply_hysteresis_threshold(
            smoothed,
            low=max(0.25 * median_darkness, 2.5 * noise_sigma),
            high=max(0.6 * median_darkness, 5.5 * noise_sigma),
        )
        ink = (np.interp(sharp / ink_darkness, INK_RAMP, (0, 255)) * stroke_mask)[unpadded]
        if not _has_only_artifacts(ink > INK_THRESHOLD):
            return ink.round().astype(np.uint8)
    return _stretch_contrast(np.where(darkness.desk_mask, 0, darkness.smoothed)[unpadded])


def _apply_hysteresis_threshold(darkness: np.ndarray, low: float, high: float) -> np.ndarray:
    """Keep the connected components above `low` that reach `high`, other than printed dots."""
    components, _ = ndimage.label(darkness > low, EIGHT_CONNECTIVITY)
    seed_mask = darkness >= high
    return np.isin(components, np.unique(components[seed_mask & ~compute_dot_grid_mask(seed_mask)]))


def _has_only_artifacts(ink_mask: np.ndarray) -> bool:
    """Return whether the mask is empty, a speck, or only objects at the border, such as fingertips."""
    if not ink_mask.any() or max(np.ptp(ink_mask.nonzero(), axis=1)) < MAX_SPECK_SIZE * max(ink_mask.shape):
        return True
    components, _ = ndimage.label(ink_mask, EIGHT_CONNECTIVITY)
    border_labels = components.copy()
    crop_center(border_labels, 0.04)[:] = 0
    border_area = (ink_mask & np.isin(components, border_labels)).sum()
    return bool(border_area > 0.9 * ink_mask.sum() and not crop_center(ink_mask, 0.1).any())


def _stretch_contrast(darkness: np.ndarray) -> np.ndarray:
    """Convert an image without strokes, such as a photograph. Raise ValueError if it is a blank page."""
    # Erosion removes noise, specks and printed lines. The margin excludes fingertips.
    eroded = ndimage.minimum_filter(downscale_array(darkness, 48), 3)
    if crop_center(eroded, 0.1).max() <= MAX_BLANK_DARKNESS:
        raise ValueError(BLANK_MESSAGE)
    return np.interp(darkness, (0, darkness.max()), (0, 255)).round().astype(np.uint8)


def _has_mottled_ink(darkness: np.ndarray, image: Image.Image) -> bool:
    """Return whether broad strokes vary more inside than the background. `darkness` is 1 on ink."""
    ink_levels = np.asarray(image.convert("L"))[darkness > 0.8]
    if np.bincount(ink_levels, minlength=1).max() > MAX_UNIFORM_FRACTION * len(ink_levels):
        return False
    ink_mask = downscale_array(darkness, 64) > 0.4
    inner_distance = ndimage.distance_transform_edt(np.pad(ink_mask, 1))[1:-1, 1:-1]
    outer_distance = ndimage.distance_transform_cdt(~ink_mask, "taxicab")
    interior, surround = inner_distance > 2.9, (outer_distance > 2) & (outer_distance <= 5)
    if interior.sum() < max(4, 0.08 * ink_mask.sum()) or not surround.any():
        return False

    colors = np.asarray(image.resize(ink_mask.shape[::-1], Image.Resampling.BILINEAR).convert("RGB"), float)
    contrast = np.linalg.norm(np.median(colors[surround], 0) - np.median(colors[interior], 0))
    gradient = np.linalg.norm(ndimage.morphological_gradient(colors, (3, 3, 1)), axis=2)
    is_blob = 30 * inner_distance.max() ** 2 > ink_mask.sum()
    tolerance = BLOB_GRADIENT_TOLERANCE if is_blob else STROKE_GRADIENT_TOLERANCE
    if np.median(gradient[interior]) - np.median(gradient[surround]) <= tolerance * contrast:
        return False
    # Unlike mottling, pencil grain is uncorrelated at a lag of two pixels.
    return bool(_compute_autocovariance(colors.mean(2), interior, 2) > (MIN_MOTTLE_AMPLITUDE * contrast) ** 2)


def _compute_autocovariance(gray: np.ndarray, mask: np.ndarray, lag: int) -> float:
    """Average over the vertical and horizontal pairs of pixels inside `mask` that are `lag` apart."""
    centered = np.where(mask, gray - gray[mask].mean(), 0)
    product_sum = np.sum(centered[lag:] * centered[:-lag]) + np.sum(centered[:, lag:] * centered[:, :-lag])
    pair_count = np.sum(mask[lag:] & mask[:-lag]) + np.sum(mask[:, lag:] & mask[:, :-lag])
    return float(product_sum / max(1, pair_count))
