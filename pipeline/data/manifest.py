"""Dataset manifests, which the `inputs` stage writes and later stages depend on."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..core.errors import InputError
from .config import DataParams
from .download import is_url
from .hashes import FileHashCache
from .sources.base import DataSource
from .sources.cub import read_cub
from .sources.generated import generate_characters
from .sources.omniglot import read_omniglot
from .sources.user_images import ImageManifest, scan_test_images, scan_user_images
from .spec import DatasetSpec, fetch_dataset_archives, load_dataset_spec, resolve_cub_archive


@dataclass
class DatasetManifest:
    """Identifies a dataset by content: it changes when the data does, and contains no absolute path."""

    spec: DatasetSpec
    archive_id: str = ""  # CUB only: the archive's checksum, or its URL if the checksum is unknown
    images: ImageManifest | None = None  # only for a user's images

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Changing its keys or their order makes DVC rerun the later stages."""
        return {
            "description": self.spec.model_dump(),
            "archive": self.archive_id,
            "images": self.images.to_json() if self.images else None,
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Parse the result of `as_json`."""
        images = ImageManifest.from_json(values["images"]) if values["images"] else None
        return cls(DatasetSpec.model_validate(values["description"]), values["archive"], images)

    def fetch_paths(self, source_path: str, cub_archive: str, cache_directory: Path) -> list[Path]:
        """Return the paths for `open`: the fetched archives, or `source_path` if the dataset has none."""
        return fetch_dataset_archives(self.spec, cub_archive, cache_directory) or [Path(source_path)]

    def open_source(self, paths: list[Path], crop_to_box: bool) -> DataSource:
        """Open the dataset with the reader for its format.

        Args:
            paths: The dataset's archives, or the user's directory or label table.
            crop_to_box: Whether to crop CUB's images to their bounding boxes.
        """
        if self.images:
            return self.images.create_source(paths[0])
        match self.spec.reader:
            case "omniglot":
                return read_omniglot(paths, self.spec)
            case "cub":
                return read_cub(paths[0], self.spec, crop_to_box)
            case _:
                return generate_characters()


def create_manifest(
    path: Path, params: DataParams, cub_archive: str, hash_cache: FileHashCache, only_tests: bool = False
) -> DatasetManifest:
    """Scan and hash a dataset's local files. Nothing is downloaded.

    Args:
        path: A YAML specification, or a user's directory or label table.
        params: How to read and split a user's images.
        cub_archive: The path or URL in `cub.archive`.
        hash_cache: Hashes the files, and records which were read.
        only_tests: Whether a user's images are only for evaluating a model trained on other data.

    Raises:
        InputError: If the data is missing, or cannot be split as `params` requires.
    """
    spec = load_dataset_spec(path)
    if spec.reader == "own":
        if only_tests:
            return DatasetManifest(spec, images=scan_test_images(path, params.nested, hash_cache))
        return DatasetManifest(spec, images=scan_user_images(path, params, hash_cache))
    if params.split == "images":
        raise InputError(f"data.split: {spec.title} has its own split by class; use auto")
    if spec.reader != "cub":
        return DatasetManifest(spec)
    if is_url(cub_archive):
        return DatasetManifest(spec, resolve_cub_archive(spec, cub_archive).checksum or cub_archive)
    if not os.path.isfile(cub_archive):
        raise InputError(f"cub.archive: {cub_archive} is not a file; give the archive's path or its URL")
    return DatasetManifest(spec, f"sha256:{hash_cache(os.path.abspath(cub_archive))}")
