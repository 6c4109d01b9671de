"""Converting pixels to opaque 8-bit sRGB: ICC profiles, alpha compositing and bit depth."""

import io
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from .limits import SMALL_IMAGE_PIXELS, iterate_strips

# Variants of the sRGB profile differ from each other by rounding only. Display P3 differs by about 10.
MAX_SRGB_MEAN_ERROR = 1  # 8-bit levels
PROBE_COLORS = np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8)

MIN_WHITE_LUMA = 230  # lighter pixels are barely visible on white
MIN_WHITE_FRACTION = 0.8  # fraction of the visible pixels; a photograph of a white object has more shading

BIT_DEPTHS = (8, 10, 12, 14, 16, 20, 24, 32)
MAX_INSPECTED_VALUES = 4096  # values inspected to infer the bit depth
MIN_DISTINCT_VALUES = 8  # fewer distinct values could match the 8-bit levels by chance
ROW_CHUNK_SIZE = 64  # avoids an int64 copy of the whole image
FLOAT_PIXELS_MESSAGE = "floating-point pixels have no known range; save it with 8 or 16 bits"

type ColorTransform = Callable[[Image.Image], Image.Image]


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Apply an image's embedded ICC profile.

    Args:
        image: In mode RGB or CMYK, with the profile in `info["icc_profile"]`. It is not modified.

    Returns:
        An RGB image, or `image` itself if the profile is absent, sRGB, corrupt or for another mode.
    """
    profile = image.info.get("icc_profile")
    transform = _build_srgb_transform(profile, image.mode) if isinstance(profile, bytes) else None
    return transform(image) if transform else image


def copy_icc_profile(source_info: Mapping[Any, Any], image: Image.Image) -> Image.Image:
    """Attach the ICC profile in `source_info`, if any, to `image`, and return `image`."""
    if profile := source_info.get("icc_profile"):
        image.info["icc_profile"] = profile
    return image


@lru_cache(maxsize=16)
def _build_srgb_transform(profile_bytes: bytes, mode: str) -> ColorTransform | None:
    srgb = ImageCms.createProfile("sRGB")
    transform: ColorTransform
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
        if profile.profile.xcolor_space == "GRAY" and mode == "RGB":
            ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
            table = list(ImageCms.buildTransform(profile, srgb, "L", "RGB").apply(ramp).tobytes()[1::3])
            transform = lambda image: image.point(3 * table)  # noqa: E731
        else:
            transform = ImageCms.buildTransform(profile, srgb, mode, "RGB").apply
    except OSError, ValueError, ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform
    errors = np.asarray(transform(Image.fromarray(PROBE_COLORS)), int) - PROBE_COLORS
    return transform if np.abs(errors).mean() > MAX_SRGB_MEAN_ERROR else None


def flatten_alpha(image: Image.Image, background_color: str) -> Image.Image:
    """Composite an image over `background_color`. The result has mode L or RGB, and may be `image` itself."""
    if not image.has_transparency_data:
        # Pillow always resizes mode 1 with nearest-neighbor sampling, so convert it to L.
        mode = "L" if image.mode in ("1", "L") else "RGB"
        return image if image.mode == mode else image.convert(mode)
    if image.width * image.height <= SMALL_IMAGE_PIXELS:
        background = Image.new("RGBA", image.size, background_color)
        flattened = Image.alpha_composite(background, convert_to_rgba(image)).convert("RGB")
    else:
        flattened = Image.new("RGB", image.size)
        for box in iterate_strips(*image.size):
            flattened.paste(flatten_alpha(image.crop(box), background_color), box)
    return copy_icc_profile(image.info, flattened)


def convert_to_rgba(image: Image.Image) -> Image.Image:
    """Convert an image in any mode to RGBA, without a copy if it is RGBA already."""
    if image.mode == "La":  # Pillow has no direct conversion from premultiplied gray
        image = image.convert("LA")
    return image if image.mode == "RGBA" else image.convert("RGBA")


def select_background_color(image: Image.Image) -> str:
    """Return "black" for a transparent image that is mostly white, such as an icon, and otherwise "white"."""
    if not image.has_transparency_data:
        return "white"
    white_alpha = total_alpha = 0
    for box in iterate_strips(*image.size):
        strip = convert_to_rgba(image.crop(box))
        alpha = np.asarray(strip.getchannel("A"))
        white_alpha += int(alpha[np.asarray(strip.convert("L")) >= MIN_WHITE_LUMA].sum())
        total_alpha += int(alpha.sum())
    return "black" if white_alpha > MIN_WHITE_FRACTION * total_alpha else "white"


def convert_to_8_bit(
    samples: np.ndarray, mode: str, white_level: int | None = None, min_is_white: bool = False
) -> Image.Image:
    """Scale integer samples of any bit depth to an 8-bit image.

    Args:
        samples: [height, width] or [height, width, bands].
        mode: The Pillow mode that names the bands.
        white_level: The maximum possible value. Few files state it; if None, it is inferred from `samples`.
        min_is_white: Whether zero is white, as in TIFF's WhiteIsZero.
    """
    height, width = samples.shape[:2]
    samples = samples.reshape(height, width, -1)
    color_band_count = len(mode.rstrip("Aa"))
    pixels = np.empty(samples.shape, np.uint8)
    _scale_samples(samples[..., :color_band_count], pixels[..., :color_band_count], white_level, min_is_white)
    if color_band_count < len(mode):  # scaled separately: 12-bit colors may come with 16-bit alpha
        _scale_samples(samples[..., color_band_count:], pixels[..., color_band_count:], white_level, False)
    return Image.frombytes(mode, (width, height), pixels.data)


def _scale_samples(samples: np.ndarray, output: np.ndarray, white_level: int | None, invert: bool) -> None:
    """Write `sign * samples + offset`, scaled from [0, white_level] to [0, 255], into `output`."""
    minimum, maximum, dtype_max = int(samples.min()), int(samples.max()), int(np.iinfo(samples.dtype).max)
    sign, offset = 1, 0
    if -minimum > maximum / 16:  # zero-centered data, rather than noise around the black level
        offset = _infer_signed_offset(samples, max(-minimum - 1, maximum), dtype_max)
        white_level = 2 * offset - 1
    elif invert and not white_level and dtype_max - minimum < maximum:  # stored as dtype_max - value
        sign, offset, maximum, invert = -1, dtype_max, dtype_max - minimum, False
    if not white_level:
        values = sign * _sample_unique_values(samples) + offset
        white_level = min(dtype_max, _infer_white_level(values, maximum))
    for start in range(0, len(samples), ROW_CHUNK_SIZE):
        rows = slice(start, start + ROW_CHUNK_SIZE)
        levels = (sign * samples[rows].astype(np.int64) + offset) * 256 // (white_level + 1)
        output[rows] = (255 - levels if invert else levels).clip(0, 255)


def _infer_signed_offset(samples: np.ndarray, magnitude: int, dtype_max: int) -> int:
    """Return half the range of zero-centered samples: the offset that makes them unsigned."""
    offset = 1 << (_list_sufficient_depths(2 * magnitude)[0] - 1)
    # A low-contrast image that uses the dtype's full range is recognized by its quantization step.
    if offset <= dtype_max // 2 and _is_scaled_8_bit(
        _sample_unique_values(samples) + dtype_max + 1, 2 * dtype_max + 1
    ):
        return dtype_max + 1
    return offset


def _infer_white_level(values: np.ndarray, maximum: int) -> int:
    """Use the smallest bit depth that holds `maximum`, unless `values` are 8-bit levels scaled up."""
    candidates = [(1 << depth) - 1 for depth in _list_sufficient_depths(maximum)]
    return next((level for level in reversed(candidates) if _is_scaled_8_bit(values, level)), candidates[0])


def _list_sufficient_depths(value: int) -> list[int]:
    return [depth for depth in BIT_DEPTHS if value < 1 << depth]


def _sample_unique_values(samples: np.ndarray) -> np.ndarray:
    """Return the distinct values at evenly spaced indices."""
    indices = np.linspace(0, samples.size - 1, min(MAX_INSPECTED_VALUES, samples.size)).astype(np.int64)
    return np.unique(samples[np.unravel_index(indices, samples.shape)]).astype(np.int64)


def _is_scaled_8_bit(values: np.ndarray, white_level: int) -> bool:
    """Return whether `values` are 8-bit levels, bit-shifted or scaled so that 255 maps to `white_level`."""
    if len(values) < MIN_DISTINCT_VALUES:
        return False
    levels = np.arange(256)
    scaled = levels * white_level / 255
    lookup_tables = levels * ((white_level + 1) // 256), np.round(scaled), np.floor(scaled)
    return any(np.isin(values, table).all() for table in lookup_tables)
