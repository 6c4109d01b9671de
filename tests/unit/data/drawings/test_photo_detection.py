"""Detecting that a set of images is mostly photographs."""

import io
import weakref

import numpy as np
import pytest
from helpers import encode_image
from PIL import Image, ImageDraw

from benchmarks.drawing_styles import STYLES, render_phone_photo
from pipeline.core.errors import InputError
from pipeline.data.drawings.photo_detection import (
    MAX_SAMPLE_SIZE,
    count_photographs,
    validate_drawing_examples,
    warn_if_mostly_photographs,
)


def draw_character(seed):
    image = Image.new("L", (105, 105), 255)
    points = np.random.default_rng(seed).integers(15, 90, 8).tolist()
    ImageDraw.Draw(image).line(points, fill=0, width=4)
    return image


def create_scene(seed):
    colors = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    return Image.fromarray(colors).resize((64, 64))


DRAWINGS = [draw_character(seed).resize((48, 48)) for seed in range(5)]
SCENES = [create_scene(seed) for seed in range(5)]


def name_images(images):
    return ((str(index), image) for index, image in enumerate(images))


STYLE_KEYWORDS = ("white on", "faint", "squared", "desk", "chalk", "two pens", "32 pixels")


@pytest.mark.parametrize("style", [name for name in STYLES if any(word in name for word in STYLE_KEYWORDS)])
def test_validate_accepts_difficult_styles(style):
    rng = np.random.default_rng(0)
    validate_drawing_examples([STYLES[style](draw_character(seed), rng) for seed in range(3)])


def test_count_photographs_crops_to_a_small_character():
    page = Image.new("L", (900, 900), 255)
    page.paste(draw_character(0), (200, 500))
    assert count_photographs([render_phone_photo(page, np.random.default_rng(0), side=900)]) == (0, 1)


@pytest.mark.parametrize("images", [SCENES[:2], SCENES[:3] + DRAWINGS[:2], [*SCENES[:2], b"", b"", "absent"]])
def test_validate_rejects_a_majority_of_photographs(images):
    with pytest.raises(InputError, match=r"look like photographs.*the model `photos`.*data.kind: photos"):
        validate_drawing_examples(images)


@pytest.mark.parametrize(
    "images",
    [[], [b""], SCENES[:1], [SCENES[0], b""], SCENES[:2] + DRAWINGS[:2], [Image.new("L", (1, 1))] * 2],
)
def test_validate_accepts_a_single_photograph_or_a_minority(images):
    validate_drawing_examples(images)


def test_validate_samples_the_whole_sequence():
    read_indices = []

    def create_loader(index):
        def load_image():
            read_indices.append(index)
            return DRAWINGS[0] if index < 400 else SCENES[0]

        return load_image

    with pytest.raises(InputError):
        validate_drawing_examples([create_loader(index) for index in range(1000)])
    assert len(read_indices) == MAX_SAMPLE_SIZE


@pytest.mark.parametrize(("first", "rest", "warning_count"), [(DRAWINGS, SCENES, 1), (SCENES, DRAWINGS, 0)])
def test_warn_samples_the_whole_stream_and_passes_it_through(first, rest, warning_count, capsys):
    named_images = list(name_images(first * 20 + rest * 60))
    assert list(warn_if_mostly_photographs(iter(named_images))) == named_images
    assert capsys.readouterr().err.count("look like photographs") == warning_count


def test_warn_keeps_a_bounded_number_of_images():
    references = []
    for _, image in warn_if_mostly_photographs(name_images(Image.new("L", (4, 4)) for _ in range(500))):
        references.append(weakref.ref(image))
        assert sum(reference() is not None for reference in references) <= MAX_SAMPLE_SIZE + 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_count_photographs_leaves_lazy_images_readable(format):
    file = encode_image(SCENES[0].resize((800, 800)), format)
    image = Image.open(io.BytesIO(file))
    count_photographs([image])
    assert image.tobytes() == Image.open(io.BytesIO(file)).tobytes()
