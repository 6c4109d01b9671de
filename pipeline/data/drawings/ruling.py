"""Detecting the printed pattern of ruled, grid or dotted paper, so that it is not extracted as ink.

`darkness` is [height, width], in gray levels below the background. Each line detector finds nearly
horizontal lines and returns their darkness, with zero elsewhere. Transposing finds the vertical ones.
"""

import numpy as np
from scipy import ndimage

from .image_ops import crop_center

EIGHT_CONNECTIVITY = np.ones((3, 3))
VERTICAL_CONNECTIVITY = [[0, 1, 0]] * 3

MIN_LINE_DARKNESS, MAX_LINE_DARKNESS, MIN_INK_DARKNESS = 8, 90, 35  # gray levels
MIN_INK_RATIO, MIN_CERTAIN_INK_RATIO = 1.35, 2  # stroke darkness / line darkness
MIN_LINE_COUNT, MIN_DOT_COUNT = 5, 9
MAX_LINE_THICKNESS, MAX_DOT_SIZE = 1 / 50, 1 / 25  # relative to the page's side
MIN_DOT_SPAN = 0.6  # relative to the page's side
PROBE_COLUMN_COUNT = 20


def compute_ruling_mask(darkness: np.ndarray) -> np.ndarray:
    """Mark the printed lines, except where a darker stroke crosses them.

    Returns:
        bool [height, width]. It is True everywhere for a ruled page with no ink.
    """
    horizontal, vertical = _detect_repeated_lines(darkness), _detect_repeated_lines(darkness.T).T
    if horizontal.any() or vertical.any():
        horizontal = horizontal if horizontal.any() else _detect_margin_lines(darkness)
        vertical = vertical if vertical.any() else _detect_margin_lines(darkness.T).T
    lines = np.hypot(horizontal, vertical)
    if not (horizontal.any() and vertical.any()):
        straight_lines = np.hypot(_detect_straight_lines(darkness), _detect_straight_lines(darkness.T).T)
        lines = np.maximum(lines, straight_lines)
    if not (line_mask := lines > 0).any():
        return line_mask

    min_darkness = lines[line_mask].min()
    ink_mask = darkness > np.where(line_mask, MIN_INK_RATIO * lines, min_darkness)
    # Stricter thresholds decide whether the page is blank, to ignore noise and undetected line segments.
    off_line_threshold = np.clip(
        1.6 * np.quantile(darkness[line_mask], 0.9),
        MIN_INK_RATIO * min_darkness,
        MIN_CERTAIN_INK_RATIO * min_darkness,
    )
    thresholds = np.where(line_mask, MIN_CERTAIN_INK_RATIO * lines, off_line_threshold).clip(MIN_INK_DARKNESS)
    has_ink = crop_center(darkness > thresholds, 0.05).any()
    return line_mask & ~ink_mask if has_ink else np.ones_like(line_mask)


def compute_dot_grid_mask(mask: np.ndarray) -> np.ndarray:
    """Mark the small connected components of a binary image, if they are many and span the page."""
    components, _ = ndimage.label(mask, EIGHT_CONNECTIVITY)
    sizes = np.array([max(components[box].shape) for box in ndimage.find_objects(components)])
    dot_labels = 1 + np.flatnonzero(sizes < MAX_DOT_SIZE * max(mask.shape))
    dot_mask = np.isin(components, dot_labels)
    is_dot_grid = (
        len(dot_labels) >= MIN_DOT_COUNT
        and max(np.ptp(dot_mask.nonzero(), axis=1) / mask.shape) > MIN_DOT_SPAN
    )
    return dot_mask & is_dot_grid


def _detect_repeated_lines(darkness: np.ndarray) -> np.ndarray:
    """Detect MIN_LINE_COUNT or more thin lines that span the page."""
    response, max_thickness = _filter_horizontal_segments(darkness)
    border_width = response.shape[1] // 16 + 1
    for threshold in (MIN_LINE_DARKNESS, 2 * MIN_LINE_DARKNESS):  # in a shadow, noise may join the lines
        mask = response > threshold
        line_counts = (mask[1:] & ~mask[:-1]).sum(0)  # per column
        border_count = np.quantile([line_counts[:border_width], line_counts[-border_width:]], 0.25)
        has_enough_lines = min(border_count, np.median(line_counts)) >= MIN_LINE_COUNT
        if has_enough_lines and np.median(mask.sum(0) / line_counts.clip(1)) <= max_thickness:
            cross_sections, count = ndimage.label(mask, VERTICAL_CONNECTIVITY)
            line_darkness = np.quantile(ndimage.maximum(response, cross_sections, np.arange(count) + 1), 0.6)
            return mask * line_darkness * (line_darkness < MAX_LINE_DARKNESS)
    return np.zeros_like(response)


def _detect_straight_lines(darkness: np.ndarray) -> np.ndarray:
    """Detect single lines that are too thin and straight to be drawn by hand, as in a close-up.

    As in a Hough transform, every slope and row is a candidate, sampled at PROBE_COLUMN_COUNT columns.
    """
    height, width = darkness.shape
    x_offsets = np.linspace(-0.5, 0.5, width)
    columns = np.linspace(0, width - 1, PROBE_COLUMN_COUNT).round().astype(int)
    samples = ndimage.maximum_filter1d(darkness, 3, axis=0)[:, columns]
    ridges = ndimage.white_tophat(samples, (round(1.5 * MAX_LINE_THICKNESS * max(height, width)) + 5, 1))
    rises = np.arange(-(width // 10), width // 10 + 1, 2)  # in rows, over the page's width
    probe_rows = np.arange(height)[:, None] + np.rint(rises[:, None, None] * x_offsets[columns]).astype(int)
    probes = probe_rows.clip(0, height - 1), np.arange(PROBE_COLUMN_COUNT)
    sorted_samples, sorted_ridges = np.sort(samples[probes]), np.sort(ridges[probes])  # [rise, row, column]

    line_darkness = sorted_samples[..., 7]  # below the median, since strokes cross the line
    is_continuous = sorted_samples[..., 0] > np.maximum(MIN_LINE_DARKNESS, line_darkness / 2)
    is_thin = sorted_ridges[..., 9] > 0.7 * line_darkness  # at the median
    lines = np.zeros_like(darkness)
    for rise_index, row in np.argwhere(is_continuous & is_thin & (line_darkness < MAX_LINE_DARKNESS)):
        rows = row + np.rint(rises[rise_index] * x_offsets).astype(int)
        path = rows.clip(0, height - 1), np.arange(width)
        lines[path] = np.maximum(lines[path], line_darkness[rise_index, row])
    return ndimage.maximum_filter1d(lines, 3, axis=0)


def _detect_margin_lines(darkness: np.ndarray) -> np.ndarray:
    """Detect single lines in the outer thirds of the page. They may be darker than pencil strokes."""
    response, max_thickness = _filter_horizontal_segments(darkness)
    components, _ = ndimage.label(response > MIN_LINE_DARKNESS)
    height, width = response.shape
    lines = np.zeros_like(response)
    for label, (rows, columns) in enumerate(ndimage.find_objects(components), 1):
        if columns.stop - columns.start > 0.9 * width and min(rows.stop, height - rows.start) < height / 3:
            line_mask = components == label
            if np.median(line_mask.sum(0)) <= max_thickness:
                lines[line_mask] = np.median((response * line_mask).max(0))
    return lines


def _filter_horizontal_segments(darkness: np.ndarray) -> tuple[np.ndarray, float]:
    """Keep segments over a tenth of the width. Also return a printed line's maximum thickness afterward."""
    height, width = darkness.shape
    dilation = 2 * (width // 200) + 3  # tolerates a slightly rotated page
    dilated = ndimage.maximum_filter1d(darkness, dilation, axis=0)
    return ndimage.grey_opening(dilated, (1, width // 10 + 1)), dilation + MAX_LINE_THICKNESS * height + 2
