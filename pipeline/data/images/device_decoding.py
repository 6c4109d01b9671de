"""Decoding and resizing JPEG photographs on a GPU, with nvJPEG.

The pixels differ from Pillow's by rounding, so this is only for queries, whose hashes are never compared.
Any other file, and any file that the GPU rejects, goes through `ImageTransform` itself.
"""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch.nn import functional as F

from .batching import DecodeResult, try_transform
from .color import convert_to_srgb, copy_icc_profile
from .decoding import ORIENTATION_TRANSPOSES, ImageInput, get_orientation
from .limits import MAX_CONCURRENT_PIXELS
from .transform import ImageTransform

START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8\xff", b"\xff\xd9"
EXIF_IDENTIFIER = b"Exif\0\0"
MAX_SIDE = 8192  # bounds the filter width, which must fit in the resize kernel's shared memory
MAX_FILE_BYTES = 1 << 26


@dataclass
class EncodedJpeg:
    """A JPEG file with its parsed header."""

    content: bytes
    header: JpegImageFile

    @property
    def nbytes(self) -> int:
        return len(self.content)


def supports_device_decoding(transform: ImageTransform) -> bool:
    """Return whether `transform` is a plain resize of a photograph."""
    return transform.kind == "photos" and transform.fit == "stretch" and transform.antialias


def defer_jpeg(transform: ImageTransform, source: ImageInput) -> EncodedJpeg | np.ndarray:
    """Return a baseline RGB JPEG undecoded, and any other image transformed."""
    if isinstance(source, str | os.PathLike) and os.path.getsize(source) <= MAX_FILE_BYTES:
        source = Path(source).read_bytes()
    # nvJPEG does not report a truncated file, so it gets only those that end with the marker.
    if isinstance(source, bytes) and source.startswith(START_OF_IMAGE) and source.endswith(END_OF_IMAGE):
        header = JpegImageFile(io.BytesIO(source))
        is_baseline_color = header.mode == "RGB" and not {"progressive", "adobe"} & header.info.keys()
        if is_baseline_color and max(header.size) <= MAX_SIDE:
            return EncodedJpeg(source, header)
    return transform(source)


def decode_deferred[Key](
    batch: list[tuple[Key, EncodedJpeg | DecodeResult]], transform: ImageTransform, device: torch.device
) -> list[tuple[Key, DecodeResult]]:
    """Replace each `EncodedJpeg` in a batch with its pixels, or with its error."""
    jpegs = [result for _, result in batch if isinstance(result, EncodedJpeg)]
    results: dict[int, DecodeResult] = {}
    for chunk in _iter_chunks(jpegs):
        try:
            results |= zip(map(id, chunk), _decode_and_resize(chunk, transform, device), strict=True)
        except RuntimeError:  # it does not say which file is corrupt
            results |= {id(jpeg): try_transform(transform, jpeg.content) for jpeg in chunk}
    return [(key, results[id(item)] if isinstance(item, EncodedJpeg) else item) for key, item in batch]


def _iter_chunks(jpegs: list[EncodedJpeg]) -> Iterator[list[EncodedJpeg]]:
    """Yield chunks of at most MAX_CONCURRENT_PIXELS, sorted by size so that equal sizes resize together."""
    chunk: list[EncodedJpeg] = []
    pixel_count = 0
    for jpeg in sorted(jpegs, key=lambda jpeg: jpeg.header.size):
        width, height = jpeg.header.size
        if pixel_count + width * height > MAX_CONCURRENT_PIXELS:
            yield chunk
            chunk, pixel_count = [], 0
        chunk.append(jpeg)
        pixel_count += width * height
    if chunk:
        yield chunk


def _decode_and_resize(
    jpegs: list[EncodedJpeg], transform: ImageTransform, device: torch.device
) -> list[np.ndarray]:
    from torchcodec.decoders import decode_jpeg  # slow to import

    # TorchCodec would apply the EXIF orientation by its own rules, so the segment's identifier is erased.
    contents = [jpeg.content.replace(EXIF_IDENTIFIER, bytes(len(EXIF_IDENTIFIER)), 1) for jpeg in jpegs]
    images = decode_jpeg(contents, device=device)
    resized = [
        F.interpolate(torch.stack(list(group)).float(), transform.size, mode="bicubic", antialias=True)
        for _, group in groupby(images, key=lambda image: image.shape)
    ]
    pixels = torch.cat(resized).round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    return [_apply_metadata(image, jpeg.header, transform) for image, jpeg in zip(pixels, jpegs, strict=True)]


def _apply_metadata(pixels: np.ndarray, header: JpegImageFile, transform: ImageTransform) -> np.ndarray:
    """Apply the EXIF orientation and the ICC profile. Both commute with resizing to a square."""
    transpose = ORIENTATION_TRANSPOSES.get(get_orientation(header))
    if transpose is None and "icc_profile" not in header.info:
        return pixels
    image = copy_icc_profile(header.info, Image.fromarray(pixels))
    image = convert_to_srgb(image) if transform.convert_to_srgb else image
    return np.asarray(image if transpose is None else image.transpose(transpose))
