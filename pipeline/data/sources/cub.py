"""CUB-200-2011, streamed from its tar archive. Nothing is extracted, so member names never become paths."""

import tarfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from PIL import Image

from ...core.errors import InputError, summarize_error
from ...core.formatting import format_list
from ..images.decoding import open_image
from ..labeled_images import NamedImage
from ..spec import DatasetSpec
from .base import DataSource, partition_classes

ROOT_PREFIX = "CUB_200_2011/"
IMAGES_PREFIX = ROOT_PREFIX + "images/"
ATTRIBUTES_TABLE = "attributes/class_attribute_labels_continuous.txt"
ATTRIBUTE_NAMES_TABLE = "attributes.txt"  # optional
REQUIRED_TABLES = (
    "classes.txt",
    "images.txt",
    "image_class_labels.txt",
    "bounding_boxes.txt",
    ATTRIBUTES_TABLE,
)
MAX_MEMBER_BYTES = 100_000_000
ARCHIVE_HINT = "Download it again, or set cub.archive to a complete CUB_200_2011.tgz."


def read_cub(archive: Path, spec: DatasetSpec, crop_to_box: bool) -> DataSource:
    """Read the archive's tables. The images are read in a second pass, since they may precede the tables.

    Raises:
        InputError: If the archive is corrupt or incomplete.
    """
    tables = _read_tables(archive)
    class_names = {row[0]: row[1] for row in tables["classes.txt"]}
    image_names = {row[0]: row[1] for row in tables["images.txt"]}
    boxes = {image_names[image_id]: tuple(map(float, box)) for image_id, *box in tables["bounding_boxes.txt"]}
    classes: dict[str, list[str]] = {name: [] for name in class_names.values()}
    for image_id, class_id in tables["image_class_labels.txt"]:
        classes[class_names[class_id]].append(image_names[image_id])

    def iter_images() -> Iterator[NamedImage]:
        remaining = set(image_names.values())
        for member, content in _iter_members(
            archive, lambda name: name.removeprefix(IMAGES_PREFIX) in remaining
        ):
            name = member.removeprefix(IMAGES_PREFIX)
            remaining.remove(name)
            yield name, partial(decode_and_crop, content, boxes[name]) if crop_to_box else content
        if remaining:
            raise InputError(
                f"{archive.resolve()} is missing images. {ARCHIVE_HINT}{format_list(sorted(remaining), 5)}"
            )

    splits = {}
    for protocol, held_out in spec.splits.items():
        assignments = {
            class_names.get(str(class_id)): split_name
            for split_name, class_ids in held_out.items()
            for class_id in class_ids
        }
        splits[protocol] = partition_classes(classes, lambda name: assignments.get(name, "train"))  # noqa: B023
    vectors = [list(map(float, row)) for row in tables[ATTRIBUTES_TABLE]]
    attribute_names = [row[1] for row in tables.get(ATTRIBUTE_NAMES_TABLE, [])]
    return DataSource(
        classes,
        iter_images,
        splits,
        attributes=dict(zip(classes, vectors, strict=True)),
        attribute_names=attribute_names or [str(index + 1) for index in range(len(vectors[0]))],
        crop="box crops" if crop_to_box else "whole frames",
    )


def decode_and_crop(content: bytes, box: tuple[float, ...]) -> Image.Image:
    """Decode an image, and crop it to `box`, which is (x, y, width, height)."""
    image, (x, y, width, height) = open_image(content), box
    # Some boxes extend beyond the image, and Pillow would pad them with black.
    return image.crop((max(0, x), max(0, y), min(image.width, x + width), min(image.height, y + height)))


def _read_tables(archive: Path) -> dict[str, list[list[str]]]:
    table_names = (*REQUIRED_TABLES, ATTRIBUTE_NAMES_TABLE)
    tables = {
        name.removeprefix(ROOT_PREFIX): [
            line.split() for line in content.decode().splitlines() if line.strip()
        ]
        for name, content in _iter_members(
            archive, lambda name: name.removeprefix(ROOT_PREFIX) in table_names
        )
    }
    if missing := [name for name in REQUIRED_TABLES if name not in tables]:
        raise InputError(f"{archive.resolve()} is missing {', '.join(missing)}. {ARCHIVE_HINT}")
    return tables


def _iter_members(archive: Path, should_read: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                name = member.name.removeprefix("./")
                if member.isfile() and should_read(name) and (file := tar.extractfile(member)):
                    if member.size > MAX_MEMBER_BYTES:
                        raise tarfile.ReadError(f"{name} exceeds {MAX_MEMBER_BYTES:,} bytes")
                    yield name, file.read()
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise InputError(
            f"{archive.resolve()} is truncated or corrupt ({summarize_error(error)}). {ARCHIVE_HINT}"
        ) from None
