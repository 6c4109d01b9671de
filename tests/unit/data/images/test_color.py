"""Embedded ICC profiles and transparent backgrounds, for photo models."""

import io
import struct
from itertools import product

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from helpers import create_photo, encode_image
from PIL import Image, ImageDraw

from pipeline.data.images.transform import ImageTransform

TRANSFORM = ImageTransform(kind="photos", size=24, fit="stretch")
FORMAT_3_TRANSFORM = TRANSFORM.model_copy(update={"convert_to_srgb": False, "contrast_background": False})
DISPLAY_P3 = imagecodecs.cms_profile("displayp3")
LINEAR_GRAY = imagecodecs.cms_profile("gray", gamma=1.0)
# One color in both spaces, from the published primaries of each.
SRGB_ORANGE, P3_ORANGE = (230, 120, 20), (215, 126, 52)
P3_IMAGE = Image.new("RGB", (64, 64), P3_ORANGE)


def compute_max_error(pixels, expected):
    return np.abs(pixels.astype(int) - expected).max()


def encode_heic(image, profile):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=-1, icc_profile=profile)
    return file.getvalue()


def encode_16_bit_tiff(image, profile):
    file = io.BytesIO()
    tifffile.imwrite(file, np.asarray(image).astype(np.uint16) * 257, iccprofile=profile)
    return file.getvalue()


def encode_16_bit_png(image, profile):
    tagged = encode_image(image, "PNG", icc_profile=profile)
    untagged = imagecodecs.png_encode(np.asarray(image).astype(np.uint16) * 257)
    header_length = 33
    return (
        untagged[:header_length]
        + tagged[header_length : tagged.index(b"IDAT") - 4]
        + untagged[header_length:]
    )


def create_encoder(format, mode=None, **options):
    return lambda image, profile: encode_image(image.convert(mode), format, icc_profile=profile, **options)


ENCODERS = {
    "PNG": create_encoder("PNG"),
    "JPEG": create_encoder("JPEG", quality=100),
    "TIFF": create_encoder("TIFF"),
    "16-bit TIFF": encode_16_bit_tiff,
    "16-bit PNG": encode_16_bit_png,
}
COLOR_ENCODERS = ENCODERS | {
    "RGBA PNG": create_encoder("PNG", "RGBA"),
    "RGBA TIFF": create_encoder("TIFF", "RGBA"),
    "WebP": create_encoder("WEBP", lossless=True),
    "AVIF": create_encoder("AVIF", quality=100),
    "HEIC": encode_heic,
    "PIL image": lambda image, profile: Image.open(
        io.BytesIO(encode_image(image, "PNG", icc_profile=profile))
    ),
}


@pytest.mark.parametrize("encode", COLOR_ENCODERS.values(), ids=COLOR_ENCODERS)
def test_transform_converts_display_p3_except_for_stored_models(encode):
    image = encode(P3_IMAGE, DISPLAY_P3)
    assert compute_max_error(TRANSFORM(image), SRGB_ORANGE) <= 5
    assert compute_max_error(FORMAT_3_TRANSFORM(image), P3_ORANGE) <= 2


def test_ten_crops_converts_display_p3():
    transform = ImageTransform(kind="photos", size=28, fit="centre")
    assert (
        compute_max_error(transform.extract_ten_crops(ENCODERS["PNG"](P3_IMAGE, DISPLAY_P3)), SRGB_ORANGE)
        <= 5
    )


@pytest.mark.parametrize("encode", [*ENCODERS.values(), create_encoder("PNG", "LA")], ids=[*ENCODERS, "LA"])
def test_transform_converts_gray_profile(encode):
    expected = 255 * (1.055 * (128 / 255) ** (1 / 2.4) - 0.055)
    assert compute_max_error(TRANSFORM(encode(Image.new("L", (32, 32), 128), LINEAR_GRAY)), expected) <= 1


def create_cmyk_profile():
    """A printer whose three colored inks print nothing: lightness depends on K alone."""
    ramp = bytes(range(256))
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).ravel())
    grid = b"".join(bytes([255 - 255 * inks[3], 128, 128]) for inks in product((0, 1), repeat=4))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + 4 * ramp + grid + 3 * ramp
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_transform_converts_cmyk_profile(format):
    file = encode_image(
        Image.new("CMYK", (32, 32), (255, 0, 0, 0)), format, icc_profile=create_cmyk_profile()
    )
    assert compute_max_error(TRANSFORM(file), 255) <= 2
    assert compute_max_error(FORMAT_3_TRANSFORM(file), (0, 255, 255)) <= 2


IGNORED_PROFILES = {
    "sRGB": imagecodecs.cms_profile("srgb"),
    "not a profile": b"not a profile",
    "truncated": DISPLAY_P3[:200],
    "another color space": create_cmyk_profile(),
}


@pytest.mark.parametrize("profile", IGNORED_PROFILES.values(), ids=IGNORED_PROFILES)
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_transform_keeps_pixels_for_srgb_or_invalid_profile(profile, format):
    image = create_photo(1, 0)
    assert np.array_equal(
        TRANSFORM(encode_image(image, format, icc_profile=profile)), FORMAT_3_TRANSFORM(image)
    )


def draw_icon(color):
    image = Image.new("RGBA", (96, 96))
    ImageDraw.Draw(image).circle((48, 48), 30, color)
    return image


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("color", ["white", "#eee", (255, 255, 255, 140)])
def test_transform_puts_white_icon_on_black_except_for_stored_models(color, mode):
    file = encode_image(draw_icon(color).convert(mode))
    pixels = TRANSFORM(file)
    assert pixels[0, 0].max() == 0 and pixels[12, 12].min() > 127
    assert FORMAT_3_TRANSFORM(file).min() > 230


def test_transform_keeps_cutouts_on_white():
    cutouts = [
        create_photo(1, 0, (96, 96)),
        Image.linear_gradient("L").resize((96, 96)).point(lambda level: 190 + level // 4),
    ]
    for cutout in cutouts:
        cutout.putalpha(draw_icon("white").getchannel("A"))
    for image in [*cutouts, draw_icon("black"), draw_icon("yellow"), Image.new("RGBA", (9, 9))]:
        assert np.array_equal(TRANSFORM(image), FORMAT_3_TRANSFORM(image))
