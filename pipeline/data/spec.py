"""Dataset specifications: the YAML files in sources/, and the archives that they list."""

import shutil
from pathlib import Path
from typing import Literal

from ..core.config import ConfigSection
from ..core.errors import InputError
from .config import ImageKind
from .download import Archive, fetch_archive, is_url


class DatasetSpec(ConfigSection):
    """A dataset's format, archives and evaluation protocol. The fields are the keys of its YAML file."""

    title: str
    reader: Literal["omniglot", "cub", "generated", "own"]
    kind: ImageKind = "photos"
    rotations: bool = False  # whether each rotation by 90 degrees is a separate class, in every split
    archives: list[Archive] = []
    # The validation and test classes of each named class split. All other classes are for training.
    splits: dict[str, dict[Literal["val", "test"], list[str] | list[int]]] = {}
    few_shot_split: str = ""
    zero_shot_splits: list[str] = []


def load_dataset_spec(path: Path) -> DatasetSpec:
    """Read a YAML specification, or create one for a user's directory or label table."""
    if not path.exists():
        raise InputError(
            f"the data {path} does not exist; give a file in sources/, or the path of your images"
        )
    if path.suffix == ".yaml":
        return DatasetSpec.from_yaml(path)
    return DatasetSpec(title=f"your images ({path.resolve().name})", reader="own")


def resolve_cub_archive(spec: DatasetSpec, url: str) -> Archive:
    """Return the CUB archive at `url`. It has a checksum only if that is the official URL."""
    official = spec.archives[0]
    return official if url == official.url else Archive(url=url)


def fetch_dataset_archives(spec: DatasetSpec, cub_archive: str, cache_directory: Path) -> list[Path]:
    """Return the local paths of a dataset's archives, downloading those that are not cached.

    `cub_archive` is the path or URL in `cub.archive`. Other datasets ignore it.
    """
    if spec.reader != "cub":
        return [fetch_archive(archive, cache_directory) for archive in spec.archives]
    if is_url(cub_archive):
        return [fetch_archive(resolve_cub_archive(spec, cub_archive), cache_directory)]
    return [Path(cub_archive)]


def copy_dataset_archives(
    spec: DatasetSpec, cub_archive: str, cache_directory: Path, output_directory: Path
) -> None:
    """Fetch a dataset's archives, and copy them to `output_directory` under their official names."""
    paths = fetch_dataset_archives(spec, cub_archive, cache_directory)
    for archive, path in zip(spec.archives, paths, strict=True):
        shutil.copyfile(path, output_directory / archive.name)
