"""Detecting a file's format from its signature, and decoding it to an upright 8-bit image.

Pillow's plugins are called directly. `Image.open` warns below MAX_PIXELS, and both silencing it and
registering HEIC would affect the whole process. Codecs that are slow to import are imported on first use.
"""

import io
import os
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile

from ...core.errors import summarize_error
from .color import FLOAT_PIXELS_MESSAGE, convert_to_8_bit, copy_icc_profile, flatten_alpha
from .limits import PIXEL_BUDGET, LargeImageError, reserve_image_memory, validate_image_size

# A callable defers an expensive load to the worker threads.
ImageInput = str | os.PathLike[str] | bytes | Image.Image | Callable[[], Image.Image]

HEADER_BYTES = 512
FORMAT_SIGNATURES = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"RIFF....WEBP",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,6}avi[fs])",
    "HEIC": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM",
    "PPM": rb"P[1-6f][\s#]",
}
FORMAT_PATTERN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), pattern) for name, pattern in FORMAT_SIGNATURES.items()), re.S
)
UNSUPPORTED_FORMAT_MESSAGES = {  # by signature; the first match applies
    rb".{128}DICM": "a DICOM file; apply a window to the slice and export it as PNG",
    rb"%PDF": "a PDF; export the page as PNG",
    rb"8BPS": "a Photoshop document; export it as PNG",
    rb"\xff\x0a|....JXL ": "a JPEG XL image; save it as PNG",
    rb"\xff\x4f\xff\x51|....jP  ": "a JPEG 2000 image; save it as PNG",
    rb"v/1\x01|#\?RADIANCE|PF\s": "a floating-point image; save it as PNG with 8 or 16 bits",
    rb"SIMPLE  =": "a FITS file; export the image as PNG",
    rb"\x93NUMPY": "a NumPy array; save each image in it as PNG",
    rb"....ftypcrx |FUJIFILMCCD|IIRO|IIU\0": "a camera raw file; export it as JPEG or PNG",
    rb"....ftyp|RIFF....AVI |\x1aE\xdf\xa3": "a video; save one frame as PNG",
    rb".*<svg": "an SVG drawing; export it as PNG",
    rb"(?i)\s*<(?:!doctype )?html": "a web page; download the image itself",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the image with `git lfs pull`",
    rb"\Z": "an empty file; copy it again",
    rb"": "not a JPEG, PNG, HEIC, AVIF, WebP, BMP, TIFF, GIF or PGM image",
}

EXIF_INFO_KEYS = frozenset(("exif", "Raw profile type exif", "XML:com.adobe.xmp", "xmp"))
# Some programs write the EXIF orientation as text or as a raw byte.
ORIENTATION_TRANSPOSES: dict[object, Image.Transpose] = {
    encoding: transpose
    for value, transpose in {
        2: Image.Transpose.FLIP_LEFT_RIGHT,
        3: Image.Transpose.ROTATE_180,
        4: Image.Transpose.FLIP_TOP_BOTTOM,
        5: Image.Transpose.TRANSPOSE,
        6: Image.Transpose.ROTATE_270,
        7: Image.Transpose.TRANSVERSE,
        8: Image.Transpose.ROTATE_90,
    }.items()
    for encoding in (value, str(value), str(value).encode(), bytes([value]))
}


def open_image(source: ImageInput, min_side: int | None = None) -> Image.Image:
    """As `decode_image`, but return a new image in mode L or RGB, composited over white."""
    with PIXEL_BUDGET:
        image = flatten_alpha(decode_image(source, min_side), "white")
        return image.copy() if image is source else image


def decode_image(source: ImageInput, min_side: int | None = None) -> Image.Image:
    """Decode an image. Call this, and use the result, inside `with PIXEL_BUDGET`.

    Args:
        source: A path, a file's bytes, a PIL image, or a function that returns a PIL image.
        min_side: If given, a JPEG may be decoded at a reduced scale, with sides of at least this length.

    Returns:
        An 8-bit image in any mode, with its EXIF orientation applied. It may be `source` itself.

    Raises:
        ValueError: If the image is unsupported, corrupt or too large.
        OSError: If the file is unreadable or truncated.
    """
    if callable(source):
        source = source()
    if isinstance(source, Image.Image):
        image, orientation = _load_pil_image(source)
    else:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            image, orientation = _read_file(file, min_side)
    if image.mode == "F":
        raise ValueError(FLOAT_PIXELS_MESSAGE)
    if image.mode.startswith("I"):  # Pillow's own conversion clips at 255
        min_is_white = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
        converted = convert_to_8_bit(np.asarray(image), "L", min_is_white=min_is_white)
        image = copy_icc_profile(image.info, converted)
    if orientation in ORIENTATION_TRANSPOSES:
        return image.transpose(ORIENTATION_TRANSPOSES[orientation])
    return image


def _load_pil_image(image: Any) -> tuple[Image.Image, object]:
    is_lazy = getattr(image, "tile", None) and getattr(image, "fp", None)
    if is_lazy and image.format in ("PNG", "TIFF", "PPM") and not getattr(image, "is_animated", False):
        image.fp.seek(0)  # read the underlying file, since `load` would truncate the samples to 8 bits
        return _read_file(image.fp, None)
    reserve_image_memory(*image.size)
    image.load()
    if image.format == "TIFF":
        return image, image.getexif().get(ExifTags.Base.Orientation)
    return image, get_orientation(image)


def _read_file(file: IO[bytes], min_side: int | None) -> tuple[Image.Image, object]:
    """Return the image, and the EXIF orientation that remains to be applied."""
    header = file.read(HEADER_BYTES)
    file.seek(0)
    if not (match := FORMAT_PATTERN.match(header)):
        messages = UNSUPPORTED_FORMAT_MESSAGES.items()
        raise ValueError(next(message for pattern, message in messages if re.match(pattern, header, re.S)))
    format_name = match.lastgroup
    try:
        if format_name == "TIFF":
            from .tiff import read_tiff

            return read_tiff(file)
        if format_name == "HEIC":
            return _read_heic(file), None  # libheif applies the orientation
        return _read_with_pillow(file, format_name, min_side)
    except ValueError, OSError, ImportError, LargeImageError:
        raise
    except Exception as error:  # decoders raise arbitrary exception types on corrupt input
        raise ValueError(f"a damaged {format_name} file ({summarize_error(error)})") from None


def get_orientation(image: Image.Image) -> object:
    """Read only this tag: `ImageOps.exif_transpose` fails if any other tag is malformed."""
    if EXIF_INFO_KEYS.isdisjoint(image.info) and getattr(image, "_exif", None) is None:
        return None
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # corrupt metadata does not invalidate the pixels
        return None


def _read_header(file: IO[bytes], format_name: str | None) -> ImageFile.ImageFile:
    match format_name:
        case "JPEG":  # for an MPO file, the primary image
            return JpegImageFile(file)
        case "PNG":
            return PngImageFile(file)
        case "WebP":
            from PIL.WebPImagePlugin import WebPImageFile

            return WebPImageFile(file)
        case "AVIF":
            from PIL.AvifImagePlugin import AvifImageFile

            return AvifImageFile(file)
        case "GIF":
            return GifImageFile(file)
        case "BMP":
            return BmpImageFile(file)
        case _:
            return PpmImageFile(file)


def _read_with_pillow(
    file: IO[bytes], format_name: str | None, min_side: int | None
) -> tuple[Image.Image, object]:
    image = _read_header(file, format_name)
    width, height = image.size
    validate_image_size(width, height)
    if (frame_count := getattr(image, "n_frames", 1)) > 1:
        raise ValueError(f"an animation of {frame_count} frames, not one image; save one frame as PNG")
    if min_side:
        image.draft(None, (min_side, min_side))
    # A progressive JPEG is buffered at full resolution, even when decoded at a reduced scale.
    PIXEL_BUDGET.reserve_pixels(width * height if "progressive" in image.info else image.width * image.height)

    # Pillow would keep only the high byte of 16-bit color.
    decoder_args = image.tile[0].args if format_name in ("PNG", "PPM") else None
    if decoder_args in ("RGB;16B", "RGBA;16B", "LA;16B") or (
        decoder_args == "I;16B" and "transparency" in image.info
    ):
        return copy_icc_profile(image.info, _read_16_bit_png(file, image)), get_orientation(image)
    if isinstance(decoder_args, tuple) and isinstance(decoder_args[-1], int) and decoder_args[-1] > 255:
        return _read_16_bit_ppm(file, image, max_value=decoder_args[-1]), None
    image.load()
    # WebP and AVIF images reference their decoder, which uses more memory than the pixels.
    return image.copy() if format_name in ("WebP", "AVIF") else image, get_orientation(image)


def _read_heic(file: IO[bytes]) -> Image.Image:
    """Read the primary image, ignoring thumbnails and auxiliary images."""
    import pillow_heif

    heif = pillow_heif.open_heif(file, remove_stride=False)
    reserve_image_memory(*heif.size)
    pixels = heif.data  # before `heif.size`, which decoding may correct
    image = Image.frombytes(heif.mode, heif.size, pixels, "raw", heif.mode, heif.stride)
    return copy_icc_profile(heif.info, image)


def _read_16_bit_png(file: IO[bytes], header: Image.Image) -> Image.Image:
    import imagecodecs

    band_count = len(header.getbands()) + ("transparency" in header.info)
    validate_image_size(*header.size, bytes_per_pixel=2 * band_count)
    file.seek(0)
    samples = imagecodecs.png_decode(file.read())
    return convert_to_8_bit(samples, ("LA", "RGB", "RGBA")[samples.shape[2] - 2])


def _read_16_bit_ppm(file: IO[bytes], header: ImageFile.ImageFile, max_value: int) -> Image.Image:
    mode, tile = "RGB" if header.mode == "RGB" else "L", header.tile[0]
    sample_count = header.width * header.height * len(mode)
    file.seek(tile.offset)
    if tile.codec_name == "ppm_plain":
        samples = np.fromstring(file.read(), np.uint16, sep=" ")[:sample_count]
    else:
        samples = np.frombuffer(file.read(2 * sample_count), ">u2")
    if len(samples) < sample_count:
        raise ValueError("image file is truncated")
    white_level = max_value if max_value < 65535 else None  # 65535 is also written for 10 to 14-bit data
    return convert_to_8_bit(samples.reshape(header.height, header.width, -1), mode, white_level)
