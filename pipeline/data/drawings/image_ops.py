"""Operations on drawings that need no SciPy: downscaling, regions, crop boxes and merging ink colors."""

import math
from functools import reduce

import numpy as np
from PIL import Image, ImageChops

from ..images.limits import Box, iterate_strips

INK_THRESHOLD = 127  # extracted ink is binarized above this level
THUMBNAIL_SIDE = 192  # pixels: enough to estimate the ink colors, the sheet and the polarity
MIN_LIGHT_BACKGROUND = 110  # gray level

MAX_CHARACTER_FRACTION = 1 / 6  # relative to the page's side; a larger character is not cropped
MIN_CHARACTER_SIDE = 20  # pixels; a smaller mark has too little detail to enlarge
MAX_OUTLIER_FRACTION = 0.15  # fraction of the ink allowed outside a small character's box
MAX_CHARACTER_DENSITY = 0.65  # a denser mark is a dot, which enlarging would turn into a disk

SQUARE_RADIUS_SCALE = 1.526
SPREAD_EXPONENT, PAGE_EXPONENT = 0.8, 0.2  # size normalization is partial, since size helps to classify

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601, as in Pillow's mode L
MIN_SINGLE_COLOR_RATIO = 0.8  # 15th / 85th percentile of the ink's relative luma


def downscale_array(values: np.ndarray, max_side: int = THUMBNAIL_SIDE) -> np.ndarray:
    """Resize [height, width] bilinearly so that no side exceeds `max_side`."""
    scale = min(1, max_side / max(values.shape))
    height, width = (max(1, round(side * scale)) for side in values.shape)
    return np.asarray(Image.fromarray(values).resize((width, height), Image.Resampling.BILINEAR))


def downscale_image(image: Image.Image, max_side: int) -> Image.Image:
    """Box-filter by the smallest integer factor at which no side exceeds `max_side`."""
    return image.reduce(math.ceil(max(image.size) / max_side))


def crop_center(values: np.ndarray, margin_fraction: float = 0.25) -> np.ndarray:
    """Return a writable view of [height, width] without `margin_fraction` of each side at each edge."""
    top, left = (int(margin_fraction * side) for side in values.shape)
    return values[top : values.shape[0] - top, left : values.shape[1] - left]


def get_border_pixels(values: np.ndarray) -> np.ndarray:
    """Concatenate the first and last rows and columns of [height, width]."""
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def find_small_character(ink: np.ndarray, scale: float = 1) -> Box | None:
    """Locate a character that occupies a small part of its page.

    Args:
        ink: [height, width], with the background at 0 and the ink at 255.
        scale: The size of the image to crop, relative to `ink`.

    Returns:
        A box of twice the character's extent, in that image's coordinates, or None if there is no such
        character.
    """
    max_extent, min_extent = MAX_CHARACTER_FRACTION * max(ink.shape), MIN_CHARACTER_SIDE / scale
    if max_extent <= min_extent or ink.max() <= INK_THRESHOLD:
        return None
    ink_mask, max_gap = ink > INK_THRESHOLD, max_extent / 2
    rows = _find_max_sum_run(ink_mask.sum(1), max_gap)
    columns = _find_max_sum_run(ink_mask[rows].sum(0), max_gap)
    rows = _find_max_sum_run(ink_mask[:, columns].sum(1), max_gap)
    extent, area = max(ink_mask[rows, columns].shape), np.count_nonzero(ink_mask[rows, columns])
    if area < (1 - MAX_OUTLIER_FRACTION) * np.count_nonzero(ink_mask):
        return None
    if not min_extent <= extent < max_extent or area > MAX_CHARACTER_DENSITY * extent**2:
        return None
    x, y = (columns.start + columns.stop) / 2, (rows.start + rows.stop) / 2
    box = np.clip([x - extent, y - extent, x + extent, y + extent], 0, ink.shape[::-1] * 2)
    left, top, right, bottom = (box * scale).astype(int).tolist()
    return left, top, right, bottom


def _find_max_sum_run(profile: np.ndarray, max_gap: float) -> slice:
    """Split a projection profile at gaps longer than `max_gap`, and return the run with the largest sum."""
    indices = np.flatnonzero(profile)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > max_gap) + 1)
    max_sum_run = max(runs, key=lambda run: profile[run].sum())
    return slice(max_sum_run[0], max_sum_run[-1] + 1)


def compute_centered_square(ink: np.ndarray) -> Box | None:
    """Compute the crop for moment normalization: centered on the ink's centroid, and sized by its spread.

    Args:
        ink: [height, width], with the background at 0 and the ink at 255.

    Returns:
        A square that may extend beyond the image, or None if there is no ink.
    """
    area = sum_x = sum_y = sum_squares = 0
    height, width = ink.shape
    for _, start, _, end in iterate_strips(width, height):
        ys, xs = np.divmod((ink[start:end].ravel() > INK_THRESHOLD).nonzero()[0] + start * width, width)
        area += len(xs)
        sum_x += int(xs.sum())
        sum_y += int(ys.sum())
        sum_squares += int(xs @ xs) + int(ys @ ys)
    if not area:
        return None
    x, y = sum_x / area, sum_y / area
    page_side = math.sqrt(width * height)
    min_spread = page_side / 50
    spread = math.sqrt(sum_squares / area - x * x - y * y + min_spread**2)
    radius = min(SQUARE_RADIUS_SCALE * spread**SPREAD_EXPONENT * page_side**PAGE_EXPONENT, 2 * page_side)
    left, top = round(x + 0.5 - radius), round(y + 0.5 - radius)
    side = max(1, round(2 * radius))
    return left, top, left + side, top + side


def merge_ink_colors(image: Image.Image) -> Image.Image:
    """Make inks of several colors equally dark, since grayscale conversion would fade the lighter ones.

    Returns:
        Each pixel's darkest channel after white balancing, in mode L. If the background is dark or the ink
        has one color, `image` itself.
    """
    if image.mode == "L":
        return image
    thumbnail = np.asarray(downscale_image(image, THUMBNAIL_SIDE), np.float32)
    background_color = np.median(thumbnail[::3, ::3], axis=(0, 1))
    if background_color.min() < MIN_LIGHT_BACKGROUND:
        return image
    darkness = 1 - thumbnail / background_color
    max_darkness, luma_darkness = darkness.max(2), darkness @ LUMA_WEIGHTS
    ink_mask = max_darkness > max(0.7 * max_darkness.max(), 0.3)
    ratios = luma_darkness[ink_mask] / max_darkness[ink_mask]  # constant for one color, at any opacity
    if not ink_mask.any() or np.quantile(ratios, 0.15) > MIN_SINGLE_COLOR_RATIO * np.quantile(ratios, 0.85):
        return image
    tables = [(255 * np.arange(256) / white_level).clip(0, 255) for white_level in background_color]
    white_balanced = image.point(np.concatenate(tables).astype(int).tolist())
    return reduce(ImageChops.darker, white_balanced.split())
