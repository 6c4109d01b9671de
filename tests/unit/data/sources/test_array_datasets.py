"""Data sets in .npz files."""

import pickle
import tracemalloc

import numpy as np
import pytest
from helpers import create_photo_directory, prepare_splits

from pipeline.core.errors import InputError
from pipeline.data.config import DataParams
from pipeline.data.hashes import FileHashCache
from pipeline.data.manifest import create_manifest
from pipeline.data.sources.arrays import list_array_files, load_labeled_images, read_labeled_arrays

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), np.uint8)
LABELS = np.array([1, 0, 1, 2, 0, 2])


def read_classes(path):
    """Return each class's pixels, from all splits."""
    images = load_labeled_images(path, read_labeled_arrays(path, FileHashCache()).merge_splits())
    return {
        label: np.stack([read() for _, read in items]) for label, items in images.group_by_label().items()
    }


def save_split(path, labels, seed):
    images = np.random.default_rng(seed).integers(0, 256, (2 * len(labels), 16, 16, 3), np.uint8)
    np.savez(path, images=images, labels=np.repeat(labels, 2))
    return images


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"X": IMAGES.transpose(0, 3, 1, 2) / 255, "Y": LABELS.astype(float)},
        {"features": np.asfortranarray(IMAGES).astype(np.float32), "targets": LABELS[:, None]},
        {"arr_0": IMAGES, "arr_1": LABELS.astype("S1")},
        {"data": IMAGES, "labels": 2 - LABELS, "class_names": np.array(["2", "1", "0"])},
        {"data": IMAGES[np.argsort(LABELS, stable=True)].reshape(3, 2, 16, 16, 3)},
        {str(label): IMAGES[np.equal(LABELS, label)] for label in range(3)},
    ],
    ids=["plain", "channels_first", "fortran", "positional", "named", "grouped", "array_per_class"],
)
def test_every_layout_gives_the_same_pixels(tmp_path, save, arrays):
    save(tmp_path / "data.npz", **arrays)
    expected = {str(label): IMAGES[np.equal(LABELS, label)] for label in range(3)}
    np.testing.assert_equal(read_classes(tmp_path / "data.npz"), expected)


def test_binary_gray_images_are_scaled_to_full_range_through_a_symbolic_link(tmp_path):
    np.savez(tmp_path / "data.npz", x=(IMAGES[..., :1] > 127).astype(np.uint8), y=LABELS)
    (tmp_path / "link.npz").symlink_to(tmp_path / "data.npz")
    np.testing.assert_equal(read_classes(tmp_path / "link.npz")["0"], 255 * (IMAGES[[1, 4], ..., 0] > 127))


@pytest.mark.parametrize(
    ("labels", "expected_test_classes"),
    [
        ([range(6), range(6, 8), range(8, 10)], ["8", "9"]),
        ([range(6), range(2), range(2)], ["test 0", "test 1"]),
    ],
    ids=["numbered_globally", "numbered_per_split"],
)
def test_split_files_are_prepared_as_a_split_by_class(tmp_path, labels, expected_test_classes):
    (source := tmp_path / "source").mkdir()
    images = {
        name: save_split(source / f"mini-imagenet-{name}.npz", labels[index], index)
        for index, name in enumerate(["train", "val", "test"])
    }
    splits = prepare_splits(source, tmp_path / "prepared", size=16, split="auto")
    assert splits["test"].class_names == expected_test_classes and not splits["test"].is_split_by_image
    np.testing.assert_equal({name: np.array(split.images) for name, split in splits.items()}, images)


def test_one_file_with_shared_classes_is_a_split_by_image(tmp_path):
    np.savez(
        path := tmp_path / "data.npz", x_train=IMAGES, y_train=LABELS, x_test=~IMAGES[:2], y_test=LABELS[:2]
    )
    splits = prepare_splits(path, tmp_path / "prepared", size=16, split="auto")
    assert splits["test"].paths == ["data.npz:x_test[1]", "data.npz:x_test[0]"]
    with pytest.raises(InputError, match="needs disjoint classes"):
        prepare_splits(path, tmp_path / "prepared", split="classes")


def test_manifest_depends_on_content_and_not_on_location(tmp_path):
    def build_manifest(directory, seed):
        (tmp_path / directory).mkdir()
        save_split(path := tmp_path / directory / "data.npz", range(3), seed)
        return create_manifest(path, DataParams(), "", FileHashCache()).to_json()

    assert build_manifest("a", 0) == build_manifest("b", 0) != build_manifest("c", 1)


def test_directory_with_images_is_not_read_as_arrays(tmp_path):
    save_split(tmp_path / "train.npz", range(2), 0)
    assert list_array_files(tmp_path) == [tmp_path / "train.npz"]
    assert list_array_files(create_photo_directory(tmp_path, [0], 1)) == []


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pictures": IMAGES, "labels": LABELS}, r"arrays \[pictures, labels\], and none is named as images"),
        ({"images": IMAGES}, "no labels for images"),
        ({"images": IMAGES, "labels": LABELS[:5]}, "6 images in images and 5 labels"),
        ({"images": IMAGES, "labels": np.eye(3)[LABELS]}, r"labels has shape \[6, 3\].*vector of integers"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "labels holds pickled Python objects"),
        ({"images": IMAGES.astype(object), "labels": LABELS}, "type object; expected numbers"),
        ({"images": IMAGES.reshape(6, -1), "labels": LABELS}, r"images has shape \[6, 768\]"),
        ({"images": IMAGES / 127.5 - 1, "labels": LABELS}, "values from -1 to 1;.*without normalization"),
        ({"images": IMAGES, "labels": LABELS, "classes": np.array(["a"])}, "from 0 to 2, but 1 names"),
    ],
)
def test_invalid_arrays_are_rejected_with_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_classes(tmp_path / "data.npz")


def test_truncated_file_and_unassigned_file_are_rejected(tmp_path):
    for name in ("train", "extra"):
        save_split(path := tmp_path / f"{name}.npz", range(2), 0)
    with pytest.raises(InputError, match=r"extra\.npz has no train, val or test"):
        read_classes(tmp_path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"cannot read .*extra\.npz"):
        read_classes(path)


def test_reading_and_sending_an_image_to_a_worker_needs_bounded_memory(tmp_path):
    images = np.zeros((100, 300, 300, 3), np.uint8)
    np.savez_compressed(path := tmp_path / "data.npz", images=images, labels=np.arange(100) % 10)
    tracemalloc.start()
    try:
        items = load_labeled_images(path, read_labeled_arrays(path, FileHashCache()).merge_splits()).items
        assert all(pickle.loads(pickle.dumps(item.image))().size == (300, 300) for item in items)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < images.nbytes / 5
