import json
import shutil

import pytest
from helpers import create_photo, create_photo_directory, prepare_splits

from pipeline.core.errors import InputError
from pipeline.data.config import DataParams
from pipeline.data.hashes import FileHashCache
from pipeline.data.sources.base import complete_class_split
from pipeline.data.sources.user_images import ImageManifest, scan_user_images


def scan_by_class(path):
    return scan_user_images(path, DataParams(split="classes"), FileHashCache())


@pytest.fixture
def presplit_directory(tmp_path):
    for split_name, labels in {"train": [0, 1, 2], "Validation": [3, 4], "test": [5, 6]}.items():
        create_photo_directory(tmp_path / split_name, labels, images=3)
    return tmp_path


def test_write_splits_uses_photo_defaults_and_skips_non_images(tmp_path):
    directory = create_photo_directory(tmp_path / "my photos", range(12))
    for ignored_file in (
        ".DS_Store",
        "class 0/._x.jpg",
        "class 0/Thumbs.db",
        "class 1/.ipynb_checkpoints/a.png",
        "notes.txt",
    ):
        (directory / ignored_file).parent.mkdir(exist_ok=True)
        (directory / ignored_file).write_text("not an image")
    (directory / "class 3/3_7.png").rename(directory / "class 3/Été 1.PNG")
    splits = prepare_splits(directory, tmp_path / "out", size=16)
    assert [len(split.class_names) for split in splits.values()] == [8, 2, 2]
    assert len({name for split in splits.values() for name in split.class_names}) == 12
    for split in splits.values():
        assert (split.views, set(split.image_counts), split.images.shape[1:]) == ([0], {8}, (16, 16, 3))
    test_split = splits["test"]
    first_label = int(test_split.class_names[0].split()[1])
    assert (test_split.images[1] == test_split.transform(create_photo(first_label, 1))).all()


def test_complete_class_split_moves_at_most_three_classes_when_one_is_added():
    def assign_classes(count):
        class_split = complete_class_split({"train": [f"c{index}" for index in range(count)]}, seed=0)
        return {(name, split_name) for split_name, names in class_split.items() for name in names}

    assert max(len(assign_classes(count) - assign_classes(count + 1)) for count in range(6, 120)) <= 3


def test_scan_keeps_provided_class_split(presplit_directory):
    assert scan_by_class(presplit_directory).class_split["val"] == ["class 3", "class 4"]


def test_scan_rejects_class_in_two_splits(presplit_directory):
    create_photo_directory(presplit_directory / "test", [1], first=10)
    with pytest.raises(InputError, match=r"(?s)two splits.*class 1: train and test"):
        scan_by_class(presplit_directory)


def test_scan_rejects_image_in_two_splits(presplit_directory):
    shutil.copy(presplit_directory / "train/class 0/0_0.png", presplit_directory / "test/class 5/copy.png")
    with pytest.raises(InputError, match=r"0_0.png \(train\) and .*copy.png \(test\)"):
        scan_by_class(presplit_directory)


def test_scan_error_lists_every_class_with_too_few_images(tmp_path):
    create_photo_directory(create_photo_directory(tmp_path, range(6)), [7, 8], images=1)
    with pytest.raises(InputError, match=r"(?s)at least 2.*class 7.*class 8"):
        scan_by_class(tmp_path)


def test_scan_resolves_label_table_paths_and_keeps_labels_verbatim(tmp_path):
    create_photo_directory(tmp_path / "images", range(6), images=2)
    labels_by_split = {"train": ["007", "NA"], "val": ["1e3", "é"], "test": ["no", "a, b"]}
    class_indices = iter(range(6))
    for split_name, labels in labels_by_split.items():
        rows = [
            f'{class_index}_{image_index}.png,"{label}"'
            for label, class_index in zip(labels, class_indices, strict=False)
            for image_index in (0, 1)
        ]
        (tmp_path / f"{split_name}.csv").write_text("\n".join(["filename,label", *rows]))
    expected = {split_name: sorted(labels) for split_name, labels in labels_by_split.items()}
    assert scan_by_class(tmp_path).class_split == expected
    (tmp_path / "images/class 0/0_1.png").unlink()
    with pytest.raises(InputError, match=r"0_1.png: 0 files"):
        scan_by_class(tmp_path)


def test_image_manifest_round_trips_stored_keys_in_order():
    stored = {
        "classes": {"cat": {"cat/1.png": "ab", "cat/2.png": "cd"}},
        "split": {"train": ["cat"], "val": [], "test": ["cat"]},
        "tests": ["cat/2.png"],
        "groups": {"cat/1.png": "alice"},
        "group_sources": ["column patient"],
    }
    assert json.dumps(ImageManifest.from_json(stored).to_json()) == json.dumps(stored)
