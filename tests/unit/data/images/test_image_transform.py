"""ImageTransform: formats, color modes, orientation and cropping."""

import numpy as np
import pytest
from helpers import create_photo, encode_image
from PIL import Image, ImageDraw

from pipeline.data.images.transform import ImageTransform

PHOTO_TRANSFORM = ImageTransform(kind="photos", size=24, fit="stretch")
DRAWING_TRANSFORM = ImageTransform(kind="drawings", size=32, fit="ink")
IMAGE = create_photo(1, 0, (96, 64))


def compute_mean_error(source, reference, transform=PHOTO_TRANSFORM):
    return np.abs(transform(source).astype(int) - transform(reference)).mean()


def draw_cross(x, y, mode="L"):
    image = Image.new("L", (105, 105), 255)
    ImageDraw.Draw(image).line([(x - 15, y), (x + 15, y), (x, y - 20), (x, y + 20)], fill=0, width=3)
    return image.convert(mode)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF"])
def test_transform_reads_every_format(format):
    assert compute_mean_error(encode_image(IMAGE, format), IMAGE) < 4


@pytest.mark.parametrize(
    ("mode", "format"), [("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGBA", "PNG")]
)
def test_transform_converts_color_modes(mode, format):
    assert compute_mean_error(encode_image(IMAGE.convert(mode), format), IMAGE) < 4


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_transform_scales_16_bit_samples_without_clipping(format):
    gray = IMAGE.convert("L")
    assert (
        compute_mean_error(
            encode_image(Image.fromarray(np.asarray(gray).astype(np.uint16) * 257), format), gray
        )
        == 0
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_transform_applies_exif_orientation(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert compute_mean_error(encode_image(IMAGE.rotate(90, expand=True), format, exif=exif), IMAGE) < 4


def test_transform_composites_transparent_drawing_over_white():
    ink = Image.new("RGBA", (105, 105))
    ink.putalpha(draw_cross(50, 50).point(lambda value: 255 - value))
    assert compute_mean_error(encode_image(ink), draw_cross(50, 50), DRAWING_TRANSFORM) == 0


def test_transform_antialiases_and_inverts_1_bit_drawing():
    pixels = DRAWING_TRANSFORM(encode_image(draw_cross(50, 50, "1")))
    assert len(np.unique(pixels)) > 10 and pixels[0, 0] == 0


def test_transform_of_drawing_is_translation_invariant():
    assert compute_mean_error(draw_cross(25, 30), draw_cross(70, 75), DRAWING_TRANSFORM) == 0


def test_ten_crops_are_distinct_and_start_with_center_crop():
    transform = ImageTransform(kind="photos", size=28, fit="centre")
    crops = transform.extract_ten_crops(IMAGE)
    assert len({crop.tobytes() for crop in crops}) == 10
    assert (crops[0] == transform(IMAGE)).all()
