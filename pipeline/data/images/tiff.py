"""Decoding single-image TIFF files, and rejecting stacks and multispectral images."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from PIL import Image, TiffImagePlugin
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TiffFile

from .color import FLOAT_PIXELS_MESSAGE, convert_to_8_bit
from .limits import reserve_image_memory

PILLOW_MODES = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
ALPHA_SUFFIXES = {EXTRASAMPLE.UNASSALPHA: "A", EXTRASAMPLE.ASSOCALPHA: "a"}
LOSSLESS_COMPRESSIONS = (1, 5, 8, 32773, 32946)  # none, LZW, Deflate, PackBits, legacy Deflate
TRUSTED_WHITE_LEVELS = (1023, 4095, 16383)  # values of the MaxSampleValue tag

# A smaller page is a preview if its sides are at most these fractions of the largest page's.
MAX_PYRAMID_LEVEL_SCALE = 0.55  # with the same aspect ratio
MAX_THUMBNAIL_SCALE = 0.25  # with any aspect ratio
SCALE_TOLERANCE = 0.02


def read_tiff(file: IO[bytes]) -> tuple[Image.Image, object]:
    """Decode the full-resolution page of a TIFF file.

    Returns:
        The image, and the EXIF orientation that remains to be applied.

    Raises:
        ValueError: If the file is a stack, camera raw, floating-point, multispectral or too large.
    """
    with TiffFile(file, name="the file") as tiff:
        page = _select_main_page(tiff)
        if page.sampleformat not in (SAMPLEFORMAT.UINT, SAMPLEFORMAT.INT, SAMPLEFORMAT.VOID):
            raise ValueError(FLOAT_PIXELS_MESSAGE)
        mode = _get_pillow_mode(page)
        reserve_image_memory(page.imagewidth, page.imagelength, page.samplesperpixel * page.dtype.itemsize)
        is_plain = (
            mode in ("L", "RGB") and page.bitspersample == 8 and page.compression in LOSSLESS_COMPRESSIONS
        )
        if is_plain or (mode and page.dtype != np.uint8 and page.dtype != bool):
            image = _convert_planes_to_image(_read_planes(page, file), page, mode)
            image.info["icc_profile"] = page.tags.valueof("InterColorProfile")
            return image, page.tags.valueof("Orientation")
    # Pillow handles palettes, bilevel pages and other color spaces, and applies the orientation itself.
    file.seek(0)
    image = TiffImagePlugin.TiffImageFile(file)
    image.seek(page.index)
    # Preallocating the buffer skips Pillow's decompression bomb warning, which starts below MAX_PIXELS.
    image.im = Image.new(image.mode, (page.imagewidth, page.imagelength), None).im
    image.load()
    return image, None


def _select_main_page(tiff: TiffFile) -> Any:
    first_page: Any = tiff.pages.first
    if first_page.is_dng or (first_page.is_reduced and first_page.subifds):
        raise ValueError("a camera raw file; export it as JPEG or PNG")
    pages = [page for page in _iterate_pages(tiff) if not (page.is_reduced or page.is_mask)] or [first_page]
    main_page = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    image_count = sum(page.imagedepth for page in pages if not _is_preview(page, main_page))
    if first_page.is_imagej:  # a large ImageJ stack has an IFD for its first page only
        image_count = max(image_count, (tiff.imagej_metadata or {}).get("images", 1))
    if image_count > 1:
        raise ValueError(f"a stack of {image_count} pages, not one image; save each page as a separate file")
    return main_page


def _iterate_pages(tiff: TiffFile) -> Iterator[Any]:
    """Yield each page once, even if a corrupt file's IFD chain has a cycle."""
    visited_offsets = set()
    for page in tiff.pages:
        if page.offset in visited_offsets:
            return
        visited_offsets.add(page.offset)
        yield page


def _is_preview(page: Any, main_page: Any) -> bool:
    """Detect thumbnails and pyramid levels by size, since not every writer flags them."""
    scale_x, scale_y = page.imagewidth / main_page.imagewidth, page.imagelength / main_page.imagelength
    has_same_aspect = abs(scale_x - scale_y) < SCALE_TOLERANCE
    return max(scale_x, scale_y) <= (MAX_PYRAMID_LEVEL_SCALE if has_same_aspect else MAX_THUMBNAIL_SCALE)


def _get_pillow_mode(page: Any) -> str:
    """Return the mode of the page's bands, or "" for a color space that Pillow must decode."""
    band_count, mode = page.samplesperpixel, PILLOW_MODES.get(page.photometric, "")
    alpha = ALPHA_SUFFIXES.get(page.extrasamples[-1], "") if page.extrasamples else ""
    if mode == "L" and band_count - len(alpha) == 3:  # GDAL tags 16-bit color as grayscale
        mode = "RGB"
    max_extra_bands = 1 if page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.SEPARATED) else len(alpha)
    if band_count > (len(mode) + max_extra_bands if mode else 4):
        raise ValueError(f"has {band_count} bands, not grayscale or color; save one band, or three as RGB")
    if mode == "RGB" and band_count == 4 and not page.extrasamples:
        alpha = "A"
    return mode + alpha if mode in ("L", "RGB") else mode


def _read_planes(page: Any, file: IO[bytes]) -> np.ndarray:
    """Return the samples as [planes, height, width, bands per plane]."""
    if page.compression != COMPRESSION.LZW:
        return page.asarray(squeeze=False, maxworkers=1, buffersize=1 << 24)[:, 0]
    import imagecodecs

    file.seek(0)  # use libtiff: tifffile's own LZW decoder crashes on some corrupt files
    return imagecodecs.tiff_decode(file.read(), index=page.index).reshape(page.shaped)[:, 0]


def _convert_planes_to_image(planes: np.ndarray, page: Any, mode: str) -> Image.Image:
    samples = (np.moveaxis(planes[..., 0], 0, -1) if len(planes) > 1 else planes[0])[..., : len(mode)]
    min_is_white = page.photometric == PHOTOMETRIC.MINISWHITE
    if samples.dtype == np.uint8 and not min_is_white:
        return Image.fromarray(samples[..., 0] if mode == "L" else samples)
    white_level = page.tags.valueof("MaxSampleValue")
    if page.bitspersample < 8 * samples.itemsize or samples.dtype == np.uint8:
        white_level = (1 << page.bitspersample) - 1
    elif white_level not in TRUSTED_WHITE_LEVELS or samples.max() > white_level:
        white_level = None
    return convert_to_8_bit(samples, mode, white_level, min_is_white)
