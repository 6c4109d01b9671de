"""Transforming large images and many images: the pixel budget, worker processes and error reports."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, create_photo, encode_image
from PIL import Image, ImageDraw

from pipeline.core.errors import InputError
from pipeline.data.images import batching
from pipeline.data.images.batching import collate_results, transform_in_batches
from pipeline.data.images.limits import SMALL_IMAGE_PIXELS, PixelBudget
from pipeline.data.images.transform import ImageTransform

PHOTO_TRANSFORM = ImageTransform(kind="photos", size=24, fit="stretch")


def test_pixel_budget_blocks_until_capacity_is_released():
    budget, has_reserved = PixelBudget(3 * SMALL_IMAGE_PIXELS), threading.Event()

    def reserve_pixels(pixel_count):
        with budget:
            budget.reserve_pixels(pixel_count)
            has_reserved.set()

    with ThreadPoolExecutor() as pool:
        with budget:
            budget.reserve_pixels(2 * SMALL_IMAGE_PIXELS)
            budget.reserve_pixels(9 * SMALL_IMAGE_PIXELS)  # a second reservation must not deadlock
            pool.submit(reserve_pixels, 9 * SMALL_IMAGE_PIXELS)
            assert not has_reserved.wait(0.1)
        assert has_reserved.wait(60)
    assert budget.available == 3 * SMALL_IMAGE_PIXELS


def test_transform_in_strips_equals_transform_of_whole_image(monkeypatch):
    page = Image.new("L", (1500, 900), 255)
    ImageDraw.Draw(page).line([(0, 0), (1499, 400), (0, 899)], fill=0, width=40)
    transform = ImageTransform(kind="drawings", size=32, fit="ink")
    in_strips = transform(page)
    monkeypatch.setattr("pipeline.data.images.transform.SMALL_IMAGE_PIXELS", 10**9)
    assert (in_strips == transform(page)).all()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("kind", "fit"), [("drawings", "ink"), ("photos", "centre")])
def test_transform_in_batches_stays_under_2_gb_on_largest_images(kind, fit, tmp_path):
    image = Image.new("RGBA", (10900, 10900))
    ImageDraw.Draw(image).rectangle((0, 0, 10899, 10899), outline="black", width=900)
    image.save(tmp_path / "large.png", compress_level=1)
    script = f"""
from pathlib import Path
from pipeline.data.images import batching
from pipeline.data.images.transform import ImageTransform
batching._get_worker_count = lambda: 8
transform = ImageTransform(kind={kind!r}, size=32, fit={fit!r})
images = [(index, {str(tmp_path / "large.png")!r}) for index in range(4)]
list(batching.transform_in_batches(images, transform))
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    peak_kilobytes = subprocess.check_output([sys.executable, "-W", "error", "-c", script], cwd=ROOT)
    assert int(peak_kilobytes) < 2_000_000


def test_transform_in_processes_equals_transform_in_threads(monkeypatch):
    overrides = {
        "MIN_SECONDS_FOR_PROCESSES": 0,
        "TIMING_SAMPLE_SIZE": 2,
        "MAX_TASK_IMAGES": 4,
        "_get_worker_count": lambda: 2,
    }
    for name, value in overrides.items():
        monkeypatch.setattr(batching, name, value)
    images = [
        (index, encode_image(create_photo(index, 0, (1100, 1000) if index == 7 else (40, 30)), "BMP"))
        for index in range(30)
    ]
    images[12] = (12, b"hello")

    def collect_pixels(batches):
        pixels_by_key = {}
        with pytest.raises(InputError, match="12: not a JPEG"):
            for keys, pixels in batches:
                pixels_by_key |= {key: image.tobytes() for key, image in zip(keys, pixels, strict=True)}
        return pixels_by_key

    results = batching.transform_in_processes(images, PHOTO_TRANSFORM)
    pixels_by_key = collect_pixels(collate_results(results))
    assert len(pixels_by_key) == 29
    expected = collect_pixels(transform_in_batches(images, PHOTO_TRANSFORM))
    assert list(pixels_by_key.items()) == list(expected.items())


def test_transform_in_batches_reports_all_failures_in_one_error():
    image = create_photo(1, 0, (96, 64))
    images = {
        "good": encode_image(image),
        "text": b"hello",
        "cut": encode_image(image, "JPEG")[:900],
        "huge": b"P5 12000 12000 255 ",
        "vast": b"P5 90000 90000 255 ",
    }
    with pytest.raises(
        InputError, match=r"(?s)cut: .*truncated.*huge: over the limit.*text: not a JPEG.*vast: over"
    ) as error:
        list(transform_in_batches(images.items(), PHOTO_TRANSFORM, batch_size=2))
    assert "good" not in str(error.value)
