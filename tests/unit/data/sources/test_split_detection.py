"""Choosing between a split by image and a split by class."""

import pytest
from helpers import create_photo_directory

from pipeline.core.errors import InputError
from pipeline.data.config import DataParams
from pipeline.data.hashes import FileHashCache
from pipeline.data.sources.user_images import scan_user_images


def test_split_is_inferred_from_the_layout_unless_specified(tmp_path):
    def scan_test_images(directory, **params):
        """Return None for a split by class."""
        return scan_user_images(directory, DataParams(**params), FileHashCache()).tests

    create_photo_directory(tmp_path / "train", range(4), 2)
    assert scan_test_images(tmp_path / "train") == []
    create_photo_directory(tmp_path / "test", [4, 5], 2)
    assert scan_test_images(tmp_path) is None and scan_test_images(tmp_path, split="images") == []
    create_photo_directory(tmp_path / "test", [0], 1, first=5)
    with pytest.raises(InputError, match=r"(?s)test classes have no examples.*class 4"):
        scan_test_images(tmp_path)
    create_photo_directory(tmp_path / "train", [4, 5], 1, first=5)
    assert len(scan_test_images(tmp_path)) == 5
    with pytest.raises(InputError, match="needs at least 2"):
        scan_test_images(create_photo_directory(tmp_path / "one", [0]))
