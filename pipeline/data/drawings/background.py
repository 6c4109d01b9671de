"""Background estimation: finding the sheet, the ink's polarity and the illumination.

A grayscale closing removes narrow dark marks and keeps shadows. Subtracting the image from it (a black
top-hat transform) leaves the ink. Unless stated otherwise, arrays are [height, width] float gray levels.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from .image_ops import (
    MIN_LIGHT_BACKGROUND,
    THUMBNAIL_SIDE,
    crop_center,
    downscale_array,
    downscale_image,
    get_border_pixels,
    merge_ink_colors,
)

MAX_STROKE_WIDTH = 0.25  # relative to the image's side; a wider region is a shadow or a filled shape
MAX_BACKGROUND_DARKNESS = 40  # gray levels; noise and residual shadows stay below this
ILLUMINATION_OFFSET = 16  # gray levels; avoids dividing by zero on black
MIN_RELATIVE_ILLUMINATION = 0.5  # limits the gain in deep shadow

# Polarity. A wide dark shape is probably ink, but a wide light one may be the sheet on a desk.
DARK_SHAPE_WEIGHT, LIGHT_SHAPE_WEIGHT = 0.4, 0.05
MAX_LIGHT_INK_FRACTION = 0.6  # fraction of the image; more light marks than this are the cells of grid paper
LIGHT_ON_LIGHT_PENALTY = 1.5

# The desk is the darker surface around a sheet.
MAX_DESK_BRIGHTNESS = 0.55  # relative to the sheet
MIN_SHEET_FRACTION = 0.04  # fraction of the image's area
MAX_SHEET_ASPECT_RATIO = 3  # a longer rectangle is a ledge or a label in a scene
MIN_SHEET_SEARCH_SIDE = 48  # pixels


class DarknessMap(NamedTuple):
    """How many gray levels darker than its background each pixel is. All arrays are [height, width]."""

    sharp: np.ndarray
    smoothed: np.ndarray
    background_mask: np.ndarray
    desk_mask: np.ndarray


def compute_darkness(image: Image.Image) -> DarknessMap:
    """Subtract the background of an image in mode L or RGB, and normalize its polarity and illumination."""
    gray = _select_contrast_channel(merge_ink_colors(image))
    if is_inverted := _has_light_ink(gray):
        gray = 255 - gray
    smoothed = ndimage.gaussian_filter(gray, max(0.7, max(gray.shape) / 300))
    background = _estimate_background(smoothed)

    # Flat-field correction: contrast is proportional to the illumination.
    illumination = ILLUMINATION_OFFSET + (255 - background if is_inverted else background)
    illumination = np.maximum(illumination / illumination.max(), MIN_RELATIVE_ILLUMINATION)
    sharp, smoothed = (background - gray) / illumination, (background - smoothed) / illumination
    # Not a fixed quantile of the image, since a filled shape may cover most of it.
    background_mask = smoothed < max(smoothed.max() / 2, MAX_BACKGROUND_DARKNESS)
    bias = np.quantile(smoothed[background_mask], 0.45)  # a closing follows the noise's upper envelope
    return DarknessMap(sharp - bias, smoothed - bias, background_mask, _compute_desk_mask(background))


def pad_with_background(image: Image.Image, ink: np.ndarray, margin: int) -> Image.Image:
    """Pad an image by extending its background, including shadows, but not its strokes.

    Args:
        image: In mode L or RGB.
        ink: [height, width], a first estimate of the ink, which gives each channel's polarity.
        margin: The padding on each side, in pixels.
    """
    padded_channels = []
    for channel in map(np.asarray, image.split()):
        is_ink_lighter = np.average(channel, weights=ink) > np.median(channel[ink == 0])
        remove_strokes = ndimage.grey_opening if is_ink_lighter else ndimage.grey_closing
        background = remove_strokes(ndimage.gaussian_filter(channel, margin / 25), 2 * margin + 1)
        padded_channels.append(Image.fromarray(np.pad(background, margin, "edge")))
    padded = Image.merge(image.mode, padded_channels)
    padded.paste(image, (margin, margin))
    return padded


def crop_to_sheet(image: Image.Image) -> Image.Image:
    """Crop to a light rectangle surrounded by a darker desk, or return `image` itself if there is none.

    Without the crop, the sheet would be classified as light ink on a dark background.
    """
    gray = downscale_array(np.asarray(downscale_image(image, 3 * THUMBNAIL_SIDE).convert("L"), np.float32))
    desk_level, sheet_level = np.median(get_border_pixels(gray)), np.quantile(gray, 0.97)
    if desk_level > MAX_DESK_BRIGHTNESS * sheet_level or min(gray.shape) < MIN_SHEET_SEARCH_SIDE:
        return image
    light_mask = gray > desk_level + 0.3 * (sheet_level - desk_level)  # low, to include shadows on the sheet
    components, _ = ndimage.label(ndimage.binary_fill_holes(light_mask))
    sheet_mask = components == 1 + np.argmax(np.bincount(components.ravel(), minlength=2)[1:])
    if not (
        sheet_mask.mean() > MIN_SHEET_FRACTION
        and _is_rectangle(sheet_mask)
        and _is_mostly_unmarked(sheet_mask, light_mask)
    ):
        return image
    ys, xs = sheet_mask.nonzero()
    if max(np.ptp(xs), np.ptp(ys)) > MAX_SHEET_ASPECT_RATIO * min(np.ptp(xs), np.ptp(ys)):
        return image
    box = np.array([xs.min() + 2, ys.min() + 2, xs.max() - 1, ys.max() - 1]) * image.width / gray.shape[1]
    left, top, right, bottom = box.round().astype(int).tolist()
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def _is_rectangle(mask: np.ndarray) -> bool:
    """At any rotation, area / sqrt(det(covariance)) is 12 for a rectangle, and 4 pi for an ellipse."""
    sigma_product = np.sqrt(max(np.linalg.det(np.cov(mask.nonzero())), 0))
    return bool(11.5 * sigma_product < mask.sum() < 12.25 * sigma_product)


def _is_mostly_unmarked(sheet_mask: np.ndarray, light_mask: np.ndarray) -> bool:
    """Distinguish a sheet from a box or grid drawn in chalk, whose light regions are the narrow ones."""
    light_radius, dark_radius = (
        ndimage.distance_transform_edt(sheet_mask & mask).max() for mask in (light_mask, ~light_mask)
    )
    return bool(light_radius > max(2 * dark_radius, 0.08 * np.sqrt(sheet_mask.sum())))


def _select_contrast_channel(image: Image.Image) -> np.ndarray:
    """Return the luma, unless a color channel has more than twice its peak local contrast."""
    luma = np.asarray(image.convert("L"), np.float32)
    if image.mode == "L":
        return luma
    channels = [luma, *(np.asarray(channel, np.float32) for channel in image.split())]
    thumbnails = (downscale_array(channel) for channel in channels)
    contrasts = [np.abs(thumbnail - ndimage.uniform_filter(thumbnail, 9)).max() for thumbnail in thumbnails]
    contrasts[0] *= 2
    return channels[np.argmax(contrasts)]


def _has_light_ink(gray: np.ndarray) -> bool:
    """Return whether removing the light marks removes more gradient energy than removing the dark ones."""
    gray = downscale_array(gray)
    total_energy = _compute_gradient_energy(gray)
    dark_energy, _ = _measure_dark_marks(gray, total_energy, DARK_SHAPE_WEIGHT)
    light_energy, light_marks = _measure_dark_marks(255 - gray, total_energy, LIGHT_SHAPE_WEIGHT)
    if np.mean(light_marks > light_marks.max() / 3) > MAX_LIGHT_INK_FRACTION:
        return False
    # Light ink on a light page is rare, so it is penalized unless it explains nearly all of the energy.
    is_light_page = np.median(crop_center(gray, 0.1)) > MIN_LIGHT_BACKGROUND
    is_penalized = is_light_page and light_energy < 0.9 * total_energy
    return bool(light_energy > dark_energy * (LIGHT_ON_LIGHT_PENALTY if is_penalized else 1))


def _measure_dark_marks(
    gray: np.ndarray, total_energy: float, shape_weight: float
) -> tuple[float, np.ndarray]:
    """Return the gradient energy of the dark marks and their top-hat. Wide shapes count by `shape_weight`."""
    closed = _apply_closing(gray, MAX_STROKE_WIDTH * max(gray.shape))
    closed_energy = _compute_gradient_energy(closed)
    filled_energy = _compute_gradient_energy(_fill_holes(closed))
    return total_energy - (1 - shape_weight) * closed_energy - shape_weight * filled_energy, closed - gray


def _estimate_background(gray: np.ndarray) -> np.ndarray:
    """Remove the dark ink from `gray`."""
    max_width = MAX_STROKE_WIDTH * max(gray.shape)
    background = _remove_filled_shapes(_apply_closing(gray, max_width), gray)
    # If the strokes are thin, a second closing with a smaller kernel follows the shadows more closely.
    darkness = (background - gray) / (background + ILLUMINATION_OFFSET)
    stroke_mask = darkness > darkness.max() / 2.5
    kernel_width = 3 * ndimage.distance_transform_cdt(np.pad(stroke_mask, 1)).max() + 2
    return (
        _apply_closing(gray, max(kernel_width, max_width / 2.5)) if kernel_width < max_width else background
    )


def _compute_desk_mask(background: np.ndarray) -> np.ndarray:
    """Mark the pixels near the border that are much darker than the sheet."""
    desk_mask = background < MAX_DESK_BRIGHTNESS * np.median(crop_center(background))
    crop_center(desk_mask, 0.15)[:] = False
    return desk_mask


def _apply_closing(gray: np.ndarray, width: float) -> np.ndarray:
    """Remove dark marks narrower than `width`. Edge padding preserves regions that run along the border."""
    radius = max(2, round(width / 2))
    closed = ndimage.grey_closing(np.pad(gray, radius, "edge"), 2 * radius + 1, mode="nearest")
    return closed[radius:-radius, radius:-radius]


def _fill_holes(gray: np.ndarray) -> np.ndarray:
    """Fill the dark regions that have lighter pixels in all four directions."""
    running_maxima = [np.rot90(np.maximum.accumulate(np.rot90(gray, k)), -k) for k in range(4)]
    return np.min(running_maxima, axis=0)


def _remove_filled_shapes(background: np.ndarray, gray: np.ndarray) -> np.ndarray:
    """Treat a wide dark region as ink, not as a shadow, if it is enclosed, deep and sharp-edged."""
    hole_depth = _fill_holes(background) - background
    if hole_depth.max() <= (background - gray).max() / 4:
        return background
    max_gradient = ndimage.morphological_gradient(hole_depth, max(4, max(gray.shape) // 40)).max()
    return background + hole_depth if max_gradient > 0.6 * hole_depth.max() else background


def _compute_gradient_energy(gray: np.ndarray) -> float:
    """Sum the squared gradients under a Hann window, which discounts a sheet's corners near the border."""
    dy, dx = np.diff(gray, axis=0, append=gray[-1:]), np.diff(gray, axis=1, append=gray[:, -1:])
    row_weights, column_weights = (0.1 + np.hanning(side) for side in gray.shape)
    return float(np.sum(row_weights[:, None] * (dy**2 + dx**2) * column_weights))
