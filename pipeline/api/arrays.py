"""NumPy arrays and tensors as images and labels."""

import math
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..core.errors import InputError

CHANNEL_COUNTS = (1, 3, 4)
FLATTENED_WIDTHS = (28 * 28, 3 * 32 * 32)  # MNIST and CIFAR, as scikit-learn and OpenML serve them
MIN_CHANNEL_CORRELATION = 0.5  # between the second differences of a color image's channels


def is_single_image(array: np.ndarray | Tensor) -> bool:
    """Return True if `array` is one image, and False if it is a batch.

    Raises:
        InputError: If the array could be either.
    """
    if array.ndim == 2 and _has_flattened_rows(_to_numpy(array)):
        raise InputError(
            f"an array of shape {tuple(array.shape)} may be one gray image or {len(array)} flattened images; "
            "pass [array] for one, or reshape it to [N, height, width]"
        )
    if array.ndim != 3:
        return array.ndim in (0, 2)  # a vector may be a list of paths
    # Channels-first is PyTorch's convention, so only its content can make such a tensor ambiguous.
    if (
        array.shape[0] in (3, 4)
        and array.shape[-1] not in CHANNEL_COUNTS
        and (isinstance(array, np.ndarray) or _has_unrelated_planes(_to_numpy(array)))
    ):
        raise InputError(
            f"an array of shape {tuple(array.shape)} may be one color image or {len(array)} gray ones; "
            "pass [array] for one, or list(array) for several"
        )
    return array.shape[0] in CHANNEL_COUNTS or array.shape[-1] in CHANNEL_COUNTS


def convert_array_to_image(values: np.ndarray | Tensor, name: str) -> Image.Image:
    """Convert [height, width], with an optional channel axis first or last. `name` is for errors."""
    array = _to_numpy(values)
    if array.ndim == 3 and array.shape[-1] not in CHANNEL_COUNTS:
        array = np.moveaxis(array, 0, -1)
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in CHANNEL_COUNTS)
    if array.dtype.kind not in "buif" or not array.size or not has_image_shape:
        raise InputError(
            f"{name} has shape {array.shape} and type {array.dtype}; an image is numbers of shape "
            "[height, width], with 1, 3 or 4 channels first or last, so reshape a flattened one"
        )
    array = array[..., 0] if array.shape[2:] == (1,) else array
    low, high = float(array.min()), float(array.max())
    if low >= 0 and high <= 1:  # integers too: as gray levels, 0 and 1 would both be black
        return Image.fromarray(np.rint(array * 255.0).astype(np.uint8))
    if low >= 0 and high <= 255 and not (array % 1).any():
        return Image.fromarray(array.astype(np.uint8))
    raise InputError(
        f"{name} has values from {low:g} to {high:g}; pass 0 to 1, or integers from 0 to 255. "
        "Leave out any Normalize transform, since the model applies its own"
    )


def unwrap_scalar(value: Any) -> Any:
    """Convert a NumPy or PyTorch scalar to a Python one, and return any other value unchanged."""
    return value.item() if isinstance(value, np.generic | np.ndarray | Tensor) and not value.ndim else value


def is_missing(value: object) -> bool:
    """Return True for None, NaN, and pandas' NA and NaT."""
    return not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")


def _to_numpy(values: np.ndarray | Tensor) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return values


def _has_flattened_rows(array: np.ndarray) -> bool:
    """In a flattened square image, values that are one side length apart are vertical neighbors."""
    width = array.shape[1]
    if width in FLATTENED_WIDTHS:
        return True
    side = math.isqrt(width)
    if side < 8 or side**2 != width or array.dtype.kind not in "buif" or not array.size:
        return False
    rows = array[:: math.ceil(len(array) / 64)].astype(float)
    side_lag_difference, half_lag_difference = (
        np.abs(rows[:, lag:] - rows[:, :-lag]).mean() for lag in (side, side // 2)
    )
    return bool(side_lag_difference < 0.75 * half_lag_difference)


def _has_unrelated_planes(array: np.ndarray) -> bool:
    """The channels of a color image share their edges. White noise and smooth gradients have none."""
    planes = array[:3].astype(np.float32)
    if planes.shape[-1] < 3 or not planes.size:
        return False
    level, slope, curvature = (np.diff(planes, order).var((1, 2)) for order in range(3))
    if not ((slope < 1.8 * level) & (curvature > 0.2 * slope)).all():  # white noise has slope = 2 * level
        return False
    correlations = np.asarray(np.corrcoef(np.diff(planes, 2).reshape(3, -1)))
    return bool(np.abs(correlations[np.triu_indices(3, 1)]).max() < MIN_CHANNEL_CORRELATION)
