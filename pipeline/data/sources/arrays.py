"""Data sets in NumPy's .npz format: one file, or a directory with one file for each split.

Scanning reads only the labels and the arrays' headers. Pixels are extracted to a temporary file and
memory-mapped, so an array may exceed memory. Nothing is unpickled.
"""

import logging
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from ...core.errors import InputError, format_argument, summarize_error
from ...core.formatting import format_count, format_truncated_list
from ..hashes import FileHashCache
from ..labeled_images import LabeledImage, LabeledImages, NamedImage
from ..layouts.filesystem import (
    SPLIT_ALIASES,
    SPLIT_NAMES,
    TABLE_EXTENSIONS,
    get_extension,
    is_image,
    iter_files,
    list_visible_entries,
    search_split_name,
)
from ..layouts.reader import LabeledFiles, get_dataset_directory
from ..layouts.scan_result import PathsByLabel

logger = logging.getLogger(__name__)

# In order of preference. Each may also have a split's name as a prefix or suffix, as in `x_train`.
IMAGE_KEYS = ("images", "image", "image_data", "imgs", "x", "data", "features", "arr_0")
LABEL_KEYS = ("labels", "label", "y", "targets", "target", "arr_1")
CLASS_NAME_KEYS = ("class_names", "classes", "label_names")
CHANNEL_COUNTS = (1, 3, 4)


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype


@dataclass
class ImageArray:
    """An array of images in an .npz file."""

    path: Path
    key: str
    split_name: str
    labels: list[str] | list[int]  # of each image; integers if the classes have no names
    is_grouped_by_class: bool = False  # whether its shape is [classes, images per class, ...]

    def list_image_names(self) -> list[str]:
        """Return a unique name for each image, which takes the role of a file's path."""
        return [f"{self.path}:{self.key}[{index}]" for index in range(len(self.labels))]

    def iter_images(self) -> Iterator[NamedImage]:
        """Yield each image as a function that reads it. A worker process receives only that image."""
        pixels = _map_array(self.path, self.key)
        low, high = float(pixels.min()), float(pixels.max())
        if not 0 <= low <= high <= 255:
            raise InputError(
                f"{self.path}: {self.key} has values from {low:g} to {high:g}; "
                "store them in 0..255 or 0..1, without normalization"
            )
        indices = np.ndindex(pixels.shape[: 2 if self.is_grouped_by_class else 1])
        for name, index in zip(self.list_image_names(), indices, strict=True):
            yield name, partial(_convert_to_image, pixels[index], 255 if high <= 1 else 1)


def list_array_files(source: Path) -> list[Path]:
    """Return the .npz files of a data set. A directory that has images or a label table has none."""
    if not source.is_dir():
        is_array_file = source.suffix.lower() == ".npz" and source.is_file()
        return [get_dataset_directory(source) / source.name] if is_array_file else []
    names = [entry.name for entry in list_visible_entries(source) if entry.name.lower().endswith(".npz")]
    if not names or any(
        is_image(path) or get_extension(path) in TABLE_EXTENSIONS for path in iter_files(source)
    ):
        return []
    return [source.resolve() / name for name in names]


def read_labeled_arrays(source: Path, hash_cache: FileHashCache, groups: str = "auto") -> LabeledFiles:
    """Read the labels and splits, and log a one-line summary. An image's hash is derived from its file's.

    Raises:
        InputError: If a file is invalid, or `groups` names a column.
    """
    if groups not in ("auto", "none"):
        raise InputError(f"{source} has no columns; use {format_argument('groups', 'auto')}")
    arrays = _scan_arrays(source)
    is_renumbered = _are_classes_numbered_per_split(arrays)
    file_hashes = {path: hash_cache(str(path)) for path in dict.fromkeys(array.path for array in arrays)}
    splits: dict[str, PathsByLabel] = {"train": {}}
    hashes = {}
    is_split = len({array.split_name for array in arrays}) > 1
    for array in arrays:
        split = splits.setdefault(array.split_name if is_split else "train", {})
        for index, (name, label) in enumerate(zip(array.list_image_names(), array.labels, strict=True)):
            split.setdefault(f"{array.split_name} {label}" if is_renumbered else str(label), []).append(name)
            hashes[name] = f"{file_hashes[array.path]}:{array.key}:{index}"
    dataset = LabeledFiles(get_dataset_directory(source), splits, hashes, [])
    sizes = ", ".join(f"{name} {sum(map(len, split.values())):,}" for name, split in splits.items())
    class_count = len(dataset.merge_splits())
    logger.info(
        f"{source}: {format_count(class_count, 'class')}, {format_count(len(hashes), 'image')}"
        + (f" ({sizes})." if is_split else ", no split.")
        + " Each split numbers its own classes from 0." * is_renumbered
    )
    return dataset


def iter_array_images(source: Path, names: Container[str]) -> Iterator[NamedImage]:
    """Yield the images that are in `names`, in stored order. Other arrays are not extracted."""
    for array in _scan_arrays(source):
        if any(name in names for name in array.list_image_names()):
            yield from ((name, image) for name, image in array.iter_images() if name in names)


def load_labeled_images(source: Path, paths_by_label: PathsByLabel) -> LabeledImages:
    """Return the images of a part of the result of `read_labeled_arrays`."""
    labels = {name: label for label, names in paths_by_label.items() for name in names}
    items = [LabeledImage(name, image, labels[name]) for name, image in iter_array_images(source, labels)]
    return LabeledImages(items)


def _scan_arrays(source: Path) -> list[ImageArray]:
    """Return the image arrays of all files, ordered by split."""
    paths = list_array_files(source)
    arrays = [array for path in paths for array in _scan_file(path)]
    if len(paths) > 1 and (unassigned := [array.path.name for array in arrays if not array.split_name]):
        raise InputError(
            f"{source} has several .npz files, but the name {unassigned[0]} has no train, val or test in it; "
            "rename or remove that file, or give the path of one file"
        )
    return sorted(arrays, key=lambda array: ("", *SPLIT_NAMES).index(array.split_name))


def _scan_file(path: Path) -> list[ImageArray]:
    with _open_archive(path) as archive:
        headers = {}
        for name in archive.namelist():
            with archive.open(name) as file:
                headers[name.removesuffix(".npy")] = _read_header(file)
    file_split_name = search_split_name(path.stem)
    arrays = [
        _create_image_array(path, headers, key, affix, SPLIT_ALIASES[affix])
        for affix in SPLIT_ALIASES
        if (key := _find_key(headers, IMAGE_KEYS, affix))
    ]
    if arrays:
        return arrays
    if key := _find_key(headers, IMAGE_KEYS, ""):
        return [_create_image_array(path, headers, key, "", file_split_name)]
    if len(headers) > 1 and all(_is_image_batch(header) for header in headers.values()):  # one for each class
        return [ImageArray(path, key, file_split_name, [key] * headers[key].shape[0]) for key in headers]
    raise InputError(
        f"{path} has the arrays [{format_truncated_list(list(headers))}], and none is named as images; "
        "save it with np.savez(path, images=..., labels=...)"
    )


def _create_image_array(
    path: Path, headers: dict[str, ArrayHeader], key: str, affix: str, split_name: str
) -> ImageArray:
    header, label_key = headers[key], _find_key(headers, LABEL_KEYS, affix)
    is_grouped = not _is_image_batch(header)
    if is_grouped and (label_key or not _is_image_batch(header._replace(shape=header.shape[1:]))):
        raise InputError(
            f"{path}: {key} has shape {list(header.shape)} and type {header.dtype}; expected numbers of "
            "shape [N, height, width], with an optional axis of 1, 3 or 4 channels"
        )
    if label_key:
        labels = _read_vector(path, label_key)
        if len(labels) != header.shape[0]:
            raise InputError(
                f"{path} has {header.shape[0]:,} images in {key} and {len(labels):,} labels in {label_key}; "
                "store one label for each image"
            )
    elif is_grouped and header.shape[0]:
        labels = np.arange(header.shape[0]).repeat(header.shape[1]).tolist()
    else:
        raise InputError(f"{path} has no labels for {key}; add an array named {' or '.join(LABEL_KEYS[:3])}")
    name_key = _find_key(headers, CLASS_NAME_KEYS, affix) or _find_key(headers, CLASS_NAME_KEYS, "")
    if name_key and isinstance(labels[0], int):
        class_names = _read_vector(path, name_key)
        if not 0 <= min(labels) <= max(labels) < len(class_names):
            raise InputError(
                f"{path} has labels from {min(labels)} to {max(labels)}, but {len(class_names)} names in "
                f"{name_key}; each label must be an index of that array"
            )
        labels = [str(class_names[label]) for label in labels]
    return ImageArray(path, key, split_name, labels, is_grouped)


def _find_key(headers: dict[str, ArrayHeader], names: tuple[str, ...], affix: str) -> str:
    """Return the first of `names` that is a key, ignoring case, with `affix` before or after it; or ""."""
    keys = {key.lower(): key for key in headers}
    if affix:
        names = tuple(spelling for name in names for spelling in (f"{name}_{affix}", f"{affix}_{name}"))
    return next((keys[name] for name in names if name in keys), "")


def _is_image_batch(header: ArrayHeader) -> bool:
    shape = header.shape
    has_channel_axis = len(shape) == 4 and (shape[1] in CHANNEL_COUNTS or shape[3] in CHANNEL_COUNTS)
    return header.dtype.kind in "buif" and math.prod(shape) > 0 and (len(shape) == 3 or has_channel_axis)


def _are_classes_numbered_per_split(arrays: list[ImageArray]) -> bool:
    """Whether equal integer labels in different splits are different classes.

    They are if the labels are only positions in an array, or if every split counts from 0 and the others have
    at most half of the first one's classes, as in miniImageNet's 64, 16 and 20.
    """
    label_sets = [set(array.labels) for array in arrays]
    if len(arrays) < 2 or len({array.split_name for array in arrays}) < len(arrays):
        return False
    if any(labels != set(range(len(labels))) for labels in label_sets):
        return False
    return all(array.is_grouped_by_class for array in arrays) or all(
        2 * len(labels) <= len(label_sets[0]) for labels in label_sets[1:]
    )


@contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"cannot read {path} ({summarize_error(error)}); expected a complete file that np.savez wrote"
        ) from None


def _read_header(file: IO[bytes]) -> ArrayHeader:
    if np.lib.format.read_magic(file) == (1, 0):
        return ArrayHeader(*np.lib.format.read_array_header_1_0(file))
    return ArrayHeader(*np.lib.format.read_array_header_2_0(file))


def _map_array(path: Path, key: str) -> np.ndarray:
    """Extract an array to a temporary file, which verifies its checksum, and memory-map that file."""
    with _open_archive(path) as archive, archive.open(f"{key}.npy") as file, tempfile.TemporaryFile() as copy:
        shape, is_fortran_order, dtype = _read_header(file)
        if not dtype.hasobject:
            shutil.copyfileobj(file, copy)
            copy.flush()
            return np.asarray(
                np.memmap(copy, dtype, "r", shape=shape, order="F" if is_fortran_order else "C")
            )
    raise InputError(
        f"{path}: {key} holds pickled Python objects, which are not loaded because they can run code; "
        "save it as an array of numbers or strings"
    )


def _read_vector(path: Path, key: str) -> list:
    """Read [N] or [N, 1] integers or strings."""
    values = _map_array(path, key)
    if values.shape[1:] in ((), (1,)) and values.ndim:
        values = values.ravel()
        if values.dtype.kind in "US":
            texts = np.strings.decode(values, errors="replace") if values.dtype.kind == "S" else values
            if all(texts):
                return texts.tolist()
        elif values.dtype.kind in "buif" and np.isfinite(values).all() and not (values % 1).any():
            return values.astype(int).tolist()
    raise InputError(
        f"{path}: {key} has shape {list(values.shape)} and type {values.dtype}; expected a vector of "
        "integers or of nonempty strings"
    )


def _convert_to_image(pixels: np.ndarray, scale: int) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[-1] not in CHANNEL_COUNTS:
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.dtype != np.uint8 or scale != 1:
        pixels = np.rint(pixels.astype(np.float32) * scale).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
