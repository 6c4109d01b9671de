"""The embedding loop's batches. The GPU's JPEG path runs here on TorchCodec's CPU decoder."""

import threading
from functools import partial

import imagecodecs
import numpy as np
import pytest
import torch
from helpers import create_photo, encode_image
from PIL import ExifTags, Image

from pipeline.core.errors import InputError
from pipeline.data.images.batching import collate_results, transform_in_threads
from pipeline.data.images.device_decoding import EncodedJpeg, decode_deferred, defer_jpeg
from pipeline.data.images.transform import ImageTransform
from pipeline.encoders.extraction import get_batch_size

TRANSFORM = ImageTransform(kind="photos", size=32, fit="stretch")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif("not torch.cuda.is_available()"))]


def decode_on_device(files, device):
    batches = transform_in_threads(files.items(), partial(defer_jpeg, TRANSFORM), 4, prefetch=True)
    return collate_results(decode_deferred(batch, TRANSFORM, torch.device(device)) for batch in batches)


def encode_jpeg(label, size=(160, 120), orientation=1, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode_image(create_photo(label, 0, size), "JPEG", quality=90, exif=exif, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_device_decoding_agrees_with_pillow_and_keeps_the_order(device):
    files = {
        f"orientation {value}": encode_jpeg(value, (200 - 8 * value, 90), value) for value in range(1, 9)
    }
    files["display p3"] = encode_jpeg(9, icc_profile=imagecodecs.cms_profile("displayp3"))
    assert all(isinstance(defer_jpeg(TRANSFORM, content), EncodedJpeg) for content in files.values())
    files["png"] = encode_image(create_photo(10, 0))
    files["progressive"] = encode_jpeg(11, progressive=True)
    files["gray"] = encode_image(create_photo(12, 0).convert("L"), "JPEG")
    files["plain"] = encode_jpeg(13)
    keys, pixels = zip(*decode_on_device(files, device), strict=True)
    assert [key for batch in keys for key in batch] == list(files)
    errors = np.concatenate(pixels).astype(int) - np.stack([TRANSFORM(file) for file in files.values()])
    assert np.abs(errors).mean(axis=(1, 2, 3)).max() < 1.5


@pytest.mark.parametrize("device", DEVICES)
def test_device_decoding_names_damaged_files_and_keeps_the_others(device, tmp_path):
    content = encode_jpeg(0)
    without_scan = content[: content.index(b"\xff\xda")] + b"\xff\xda\x00\x02\xff\xd9"
    files = {"good": content, "cut": content[:-500], "no scan": without_scan, "absent": tmp_path / "x.jpg"}
    keys = []
    with pytest.raises(InputError, match=r"(?s)absent: .*cut: .*truncated.*no scan: "):
        for batch_keys, _ in decode_on_device(files, device):
            keys += batch_keys
    assert keys == ["good"]


@pytest.mark.parametrize(("prefetch", "expected_count"), [(False, 4), (True, 8)])
def test_prefetch_reads_one_batch_ahead_in_the_callers_thread(prefetch, expected_count):
    threads = []

    def iter_images():
        for index in range(20):
            threads.append(threading.current_thread())
            yield index, create_photo(0, index)

    batches = transform_in_threads(iter_images(), TRANSFORM, 4, prefetch)
    first_batch = next(batches)
    assert len(threads) == expected_count
    assert [key for batch in (first_batch, *batches) for key, _ in batch] == list(range(20))
    assert set(threads) == {threading.current_thread()}


def test_batch_size_depends_on_the_device_and_the_image_size():
    shapes = (32, 32, 1), (224, 224, 3), (10, 1024, 1024, 3)
    assert [get_batch_size(shape, torch.device("cpu")) for shape in shapes] == [256, 27, 1]
    assert [get_batch_size(shape, torch.device("cuda")) for shape in shapes] == [4096, 512, 2]
