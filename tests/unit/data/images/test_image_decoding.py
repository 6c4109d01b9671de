"""Bit depths, containers and metadata: a file decodes to the expected pixels, or its error says why not."""

import io
import struct
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import ROOT, create_photo, encode_image
from PIL import Image

from pipeline.core.errors import InputError
from pipeline.data.images.batching import transform_in_batches
from pipeline.data.images.decoding import open_image
from pipeline.data.images.transform import ImageTransform

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
TRANSFORM = ImageTransform(kind="photos", size=24, fit="stretch")
IMAGE = create_photo(1, 0, (96, 64))
RGB, GRAY = np.asarray(IMAGE), np.asarray(IMAGE.convert("L"))


def encode_tiff(*pages, **options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file, byteorder=options.pop("byteorder", "<")) as writer:
        for page in pages:
            writer.write(page, **options)
    return file.getvalue()


def encode_ppm(values, max_value=65535):
    header = f"P{3 + values.ndim} {values.shape[1]} {values.shape[0]} {max_value} "
    return header.encode() + values.astype(">u2").tobytes()


def is_decoded_as(source, expected):
    return np.array_equal(open_image(source), expected)


def compute_mean_error(source, expected):
    return np.abs(np.asarray(open_image(source), int) - expected).mean()


def get_error_message(source):
    with pytest.raises(InputError) as error:
        list(transform_in_batches([("file", source)], TRANSFORM))
    return str(error.value)


ENCODERS = {
    "png": lambda values: imagecodecs.png_encode(values.astype(np.uint16)),
    "ppm": encode_ppm,
    "tiff": lambda values: encode_tiff(values.astype(np.uint16)),
    "big-endian lzw": lambda values: encode_tiff(values.astype(np.uint16), byteorder=">", compression="lzw"),
    "uint32": lambda values: encode_tiff(
        values.astype(np.uint32), photometric="rgb" if values.ndim == 3 else None
    ),
    "int32": lambda values: encode_tiff(
        values.astype(np.int32), photometric="rgb" if values.ndim == 3 else None
    ),
}


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_open_image_infers_bit_depth(encode, bits):
    step = 1 << bits - 8
    for expected in (GRAY, RGB):
        low_bits = np.random.default_rng(0).integers(step, size=expected.shape)
        assert is_decoded_as(encode(expected.astype(int) * step + low_bits), expected)
        dark = expected // 8  # its maximum would fit a smaller bit depth
        assert is_decoded_as(encode(dark.astype(int) * step), dark)
        assert is_decoded_as(encode(np.round(dark * (((1 << bits) - 1) / 255))), dark)


def test_open_image_uses_declared_white_level():
    dark = GRAY // 8
    values = dark.astype(np.uint16) * 16 + 5
    assert is_decoded_as(encode_ppm(values, max_value=4095), dark)
    assert is_decoded_as(encode_tiff(values, extratags=[(281, "H", 1, 4095)]), dark)
    assert is_decoded_as(f"P2 96 64 4095 {' '.join(map(str, values.ravel()))}".encode(), dark)


def test_open_image_scales_signed_samples():
    levels = GRAY.astype(int)
    assert is_decoded_as(encode_tiff((levels * 257 - 32768).astype(np.int16)), GRAY)
    assert is_decoded_as(encode_tiff((levels * 16 - 2048).astype(np.int16)), GRAY)
    assert is_decoded_as(encode_tiff((levels * 128).astype(np.int16)), GRAY)
    assert is_decoded_as(encode_tiff((levels - 128).astype(np.int8)), GRAY)
    noisy = levels * 16
    noisy[0, 0] = -3
    assert compute_mean_error(encode_tiff(noisy.astype(np.int16)), GRAY) < 0.1


@pytest.mark.parametrize(("white", "step"), [(255, 1), (4095, 16), (65535, 257), (65535, 16)])
def test_open_image_inverts_min_is_white_tiff(white, step):
    assert is_decoded_as(encode_tiff(white - GRAY.astype(np.uint16) * step, photometric="miniswhite"), GRAY)
    assert is_decoded_as(encode_tiff(~GRAY, photometric="miniswhite", compression="lzw"), GRAY)


def test_open_image_reads_16_bit_planes_tiles_and_alpha():
    rgb_12_bit = RGB.astype(np.uint16) * 16
    assert is_decoded_as(
        encode_tiff(np.moveaxis(rgb_12_bit, -1, 0), photometric="rgb", planarconfig="separate"), RGB
    )
    planes = encode_tiff(
        np.moveaxis(rgb_12_bit, -1, 0), photometric="rgb", planarconfig="separate", compression="lzw"
    )
    assert is_decoded_as(planes, RGB)
    assert is_decoded_as(encode_tiff(rgb_12_bit, compression="lzw", predictor=True, tile=(16, 16)), RGB)
    assert is_decoded_as(encode_tiff(rgb_12_bit, photometric="minisblack", planarconfig="contig"), RGB)
    alpha = np.full(GRAY.shape, 65535, np.uint16)
    alpha[:9] = 0
    on_white = np.where(alpha[..., None], RGB, 255)
    assert is_decoded_as(imagecodecs.png_encode(np.dstack([rgb_12_bit, alpha])), on_white)
    assert is_decoded_as(
        encode_tiff(np.dstack([rgb_12_bit, alpha]), photometric="rgb", extrasamples=["unassalpha"]), on_white
    )
    assert is_decoded_as(
        imagecodecs.png_encode(np.dstack([rgb_12_bit[..., 0], alpha])), on_white[..., [0, 0, 0]]
    )


def test_open_image_scales_16_bit_pil_images():
    assert is_decoded_as(Image.fromarray(GRAY.astype(np.uint16) * 16), GRAY)
    assert is_decoded_as(Image.open(io.BytesIO(ENCODERS["png"](RGB))), RGB)


@pytest.mark.parametrize("name", ["turned", "primary-second", "ten-bits"])
def test_open_image_reads_heic(name):
    """The fixtures are IMAGE, encoded by pillow_heif."""
    assert compute_mean_error(FIXTURE_DIRECTORY / f"{name}.heic", RGB) < 4


def encode_exif(*entries):
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + fields + bytes(4)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_open_image_tolerates_malformed_exif(format):
    rotated, text_resolution = IMAGE.rotate(90, expand=True), (282, 2, 3, b"72")
    for orientation in [(274, 3, 1, b"\6"), (274, 2, 2, b"6"), (274, 1, 1, b"\6")]:
        assert (
            compute_mean_error(
                encode_image(rotated, format, exif=encode_exif(orientation, text_resolution)), RGB
            )
            < 4
        )
    for malformed_exif in (
        b"Exif\0\0nonsense",
        encode_exif((274, 3, 1, b"\x63")),
        encode_exif(text_resolution)[:-9],
    ):
        assert compute_mean_error(encode_image(IMAGE, format, exif=malformed_exif), RGB) < 4


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_open_image_applies_tiff_orientation_once(mode):
    image = Image.fromarray(GRAY).convert(mode)
    file = encode_image(image.rotate(90, expand=True), "TIFF", tiffinfo={274: 6})
    assert is_decoded_as(file, np.asarray(open_image(image)))


def test_open_image_ignores_preview_pages():
    assert (
        compute_mean_error(encode_image(IMAGE, "MPO", save_all=True, append_images=[create_photo(2, 0)]), RGB)
        < 4
    )
    assert is_decoded_as(encode_tiff(RGB, RGB[::2, ::2], RGB[::4, ::4]), RGB)
    assert is_decoded_as(encode_tiff(RGB[:12, :12], RGB), RGB)
    assert is_decoded_as(
        encode_image(IMAGE.reduce(4), "TIFF", save_all=True, append_images=[IMAGE.convert("RGBA")]), RGB
    )


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (encode_tiff(GRAY, GRAY, GRAY), "a stack of 3 pages"),
        (encode_tiff(GRAY, GRAY[:50]), "a stack of 2 pages"),
        (encode_tiff(np.zeros((9, 9, 13), np.uint16), planarconfig="contig"), "13 bands"),
        (encode_tiff(np.zeros((13, 9, 9), np.uint8), planarconfig="separate"), "13 bands"),
        (encode_tiff(GRAY / 255), "floating-point"),
        (encode_tiff(RGB.astype(np.float32), photometric="rgb"), "floating-point"),
        (bytes(128) + b"DICM" + bytes(99), "DICOM.*PNG"),
        (b"%PDF-1.7", "a PDF"),
        (b"", "an empty file"),
        (b"P5 200000 1 255 ", "100,000 pixels per side"),
        *[
            (
                encode_image(IMAGE, format, save_all=True, append_images=[IMAGE.rotate(180)]),
                "animation of 2 frames",
            )
            for format in ("GIF", "PNG", "WEBP")
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_describes_unsupported_file(file, message):
    with pytest.raises(InputError, match=message):
        list(transform_in_batches([("file", file)], TRANSFORM))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM"])
def test_error_identifies_truncated_file(format):
    file = encode_image(IMAGE, format)
    for length in (9, 20, 50, len(file) // 2):
        assert "file: " in get_error_message(file[:length])


def test_open_image_terminates_on_cyclic_tiff_page_chain():
    file = bytearray(encode_tiff(GRAY))
    next_ifd_offset = 10 + 12 * file[8]  # after the first page's tags
    file[next_ifd_offset : next_ifd_offset + 4] = file[4:8]
    assert is_decoded_as(bytes(file), GRAY)


def test_error_identifies_corrupt_lzw_tiff():
    file = encode_tiff(RGB.astype(np.uint16), compression="lzw")
    start = tifffile.TiffFile(io.BytesIO(file)).pages[0].dataoffsets[0] + 1
    assert "file: " in get_error_message(file[:start] + b"\x7f\xff" + file[start + 2 :])


def test_decoding_imports_codecs_lazily_and_keeps_global_state():
    script = f"""
import sys, warnings, numpy, pipeline.core.config
from PIL import Image
filters, limit = list(warnings.filters), Image.MAX_IMAGE_PIXELS
from pipeline.data.images.decoding import open_image
assert not {{"scipy", "tifffile", "imagecodecs", "pillow_heif", "torch"}} & set(sys.modules)
open_image({str(FIXTURE_DIRECTORY / "turned.heic")!r})
assert (filters, limit) == (warnings.filters, Image.MAX_IMAGE_PIXELS) and "HEIF" not in Image.OPEN
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
