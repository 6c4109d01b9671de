"""Preprocessing images into splits: on disk for a project, or in temporary files for a Python call."""

import io
import math
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core.config import resolve_auto
from ..core.constants import DEFAULT_PHOTO_SIZE
from ..core.errors import InputError
from ..core.formatting import format_list
from ..core.io import write_json
from ..core.logging import create_progress_bar, track_progress
from .config import DataParams, ImageKind
from .drawings.photo_detection import validate_drawing_examples
from .images.batching import (
    collate_results,
    transform_in_batches,
    transform_in_processes,
    transform_in_threads,
)
from .images.transform import ImageTransform
from .labeled_images import NamedImage
from .manifest import DatasetManifest
from .sources.base import DataSource, ImageSplit, hash_training_classes
from .spec import DatasetSpec
from .split import IMAGES_FILE, METADATA_FILE, Split

DEFAULT_DRAWING_SIZE = 32

type _Destinations = dict[str, tuple[io.BufferedWriter, int]]  # each image's output file and byte offset


def resolve_image_transform(params: DataParams, default_kind: ImageKind) -> ImageTransform:
    """Create the image transform that `params` describes, resolving "auto" by the kind of image."""
    kind = default_kind if params.kind == "auto" else params.kind
    is_drawing = kind == "drawings"
    if params.fit == "ink" and not is_drawing:
        raise InputError("data.fit: ink is for drawings; use stretch or centre, or set data.kind to drawings")
    return ImageTransform(
        kind=kind,
        size=resolve_auto(params.size, DEFAULT_DRAWING_SIZE if is_drawing else DEFAULT_PHOTO_SIZE),
        fit=params.fit if params.fit != "auto" else "ink" if is_drawing else "stretch",
        antialias=params.antialias,
    )


def resolve_training_views(params: DataParams, default: bool) -> list[int]:
    """Return the training split's views. `default` replaces "auto" in `data.rotations` and `data.mirrors`."""
    rotations = [0, 1, 2, 3] if resolve_auto(params.rotations, default) else [0]
    mirrored = [4 + rotation for rotation in rotations] if resolve_auto(params.mirrors, default) else []
    return rotations + mirrored


def write_splits(
    source: DataSource, spec: DatasetSpec, params: DataParams, output_directory: Path, processes: bool = False
) -> None:
    """Preprocess a dataset in one streaming pass, and write each split for `Split.load`.

    Args:
        source: The opened dataset.
        spec: Its specification.
        params: The `data` section.
        output_directory: Receives train/, val/ and test/.
        processes: Whether worker processes may be used. Each imports the main module again, so only this
            project's own entry points should enable it.

    Raises:
        InputError: If an image is unusable, or there is not enough disk space.
    """
    transform = resolve_image_transform(params, spec.kind)
    if transform.kind == "drawings" and spec.reader == "own":
        validate_drawing_examples([image for _, image in source.iter_images()])
    image_bytes = math.prod(transform.shape)
    with ExitStack() as open_files:
        destinations: _Destinations = {}
        for split_name, class_names in source.get_class_split(spec).items():
            images_by_class = [source.list_class_images(name, split_name) for name in class_names]
            image_names = [name for names in images_by_class for name in names]
            counts = list(map(len, images_by_class))
            metadata = _build_split_metadata(source, spec, params, transform, split_name, counts)
            if source.image_split:
                metadata |= _build_image_metadata(source.image_split, params, split_name, image_names)
            write_json(output_directory / split_name / METADATA_FILE, metadata)
            # Not a memory map: on a full disk, writing to one kills the process with SIGBUS.
            file = open_files.enter_context((output_directory / split_name / IMAGES_FILE).open("wb"))
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(image_names), *transform.shape)}
            np.lib.format.write_array_header_1_0(file, header)
            start = file.tell()
            destinations |= {name: (file, start + row * image_bytes) for row, name in enumerate(image_names)}
        _check_disk_space(len(destinations), transform, output_directory)
        _write_images(source, transform, destinations, processes)


def _build_split_metadata(
    source: DataSource,
    spec: DatasetSpec,
    params: DataParams,
    transform: ImageTransform,
    split_name: str,
    counts: list[int],
) -> dict[str, Any]:
    class_split = source.get_class_split(spec)
    if split_name == "train":
        views = resolve_training_views(params, spec.rotations)
    else:
        views = source.get_evaluation_views(spec, split_name)
    return {
        "names": class_split[split_name],
        "counts": counts,
        "views": views,
        "preparation": transform.model_dump(),
        "title": source.format_title(spec),
        "private": spec.reader == "own",
        "within_groups": source.has_fixed_episodes and split_name != "train",
        "fixed": source.has_fixed_episodes and split_name == "test",
        "training_classes": hash_training_classes(class_split),
    }


def _build_image_metadata(
    image_split: ImageSplit, params: DataParams, split_name: str, paths: list[str]
) -> dict[str, Any]:
    """Return the keys that only a split by image has."""
    # Without test images, the training images are evaluated by cross-validation.
    is_evaluated = bool(image_split.test_paths) == (split_name == "test")
    metadata: dict[str, Any] = {
        "files": [os.path.relpath(path, image_split.root_directory) for path in paths],
        "content": image_split.content_hash if is_evaluated else "",
    }
    if image_split.groups:
        metadata["image_groups"] = [image_split.groups.get(path, "") for path in paths]
        metadata["group_sources"] = image_split.group_sources
    if params.groups == "none":
        metadata["groups_enabled"] = False
    return metadata


def _check_disk_space(image_count: int, transform: ImageTransform, directory: Path) -> None:
    required_bytes, free_bytes = image_count * math.prod(transform.shape), shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"{image_count:,} images at {transform.size} pixels take {required_bytes / 1e9:,.1f} GB, but the "
            f"disk has {free_bytes / 1e9:,.1f} GB free. Lower data.size, or free disk space."
        )


def _write_images(
    source: DataSource, transform: ImageTransform, destinations: _Destinations, use_processes: bool
) -> None:
    image_count = len(destinations)
    images = create_progress_bar(source.iter_images(), "preparing", image_count, unit="image")
    results = (
        transform_in_processes(images, transform)
        if use_processes
        else transform_in_threads(images, transform)
    )
    for names, batch in collate_results(results):
        for name, pixels in zip(names, batch, strict=True):
            file, offset = destinations[name]
            if file.tell() != offset:  # seeking flushes the write buffer
                file.seek(offset)
            file.write(pixels.tobytes())


def create_split(
    images_by_label: Mapping[Any, Sequence[NamedImage]],
    transform: ImageTransform,
    title: str,
    views: Sequence[int] = (0,),
) -> Split:
    """Preprocess labeled images into a split. A temporary file backs it, so it may exceed memory.

    Raises:
        InputError: If an image is unusable, or there are fewer than 2 classes or 2 images per class.
    """
    if small_classes := [str(label) for label, images in images_by_label.items() if len(images) < 2]:
        raise InputError(
            "episodes need at least 2 images of each class; "
            f"add images to these classes, or remove them:{format_list(small_classes)}"
        )
    if len(images_by_label) < 2:
        raise InputError(f"episodes need at least 2 classes, and {title} has {len(images_by_label)}")
    named_images = [named_image for images in images_by_label.values() for named_image in images]
    if transform.kind == "drawings":
        validate_drawing_examples([image for _, image in named_images])
    with tempfile.TemporaryFile() as file:
        for _, batch in transform_in_batches(track_progress(named_images, "preparing"), transform):
            file.write(batch.tobytes())
        file.flush()
        pixels = np.memmap(file, np.uint8, "r", shape=(len(named_images), *transform.shape))
    names, counts = list(map(str, images_by_label)), list(map(len, images_by_label.values()))
    return Split(pixels, names, counts, list(views), transform, title)


def create_split_from_source(
    source: DataSource,
    class_names: list[str],
    transform: ImageTransform,
    title: str,
    views: Sequence[int] = (0,),
) -> Split:
    """As `create_split`, for the classes of `source` that are in `class_names`."""
    selected = {name for label in class_names for name in source.classes[label]}
    images = {name: image for name, image in source.iter_images() if name in selected}
    images_by_label = {
        label: [(name, images[name]) for name in source.classes[label]] for label in class_names
    }
    return create_split(images_by_label, transform, title, views)


def create_test_split(
    manifest: DatasetManifest, paths: list[Path], crop_to_box: bool, transform: ImageTransform
) -> Split:
    """Preprocess a dataset's test classes with a model's `transform`, under the dataset's own protocol.

    `paths` and `crop_to_box` are the arguments of `DatasetManifest.open`.
    """
    source, spec = manifest.open_source(paths, crop_to_box), manifest.spec
    class_split, views = source.get_class_split(spec), source.get_evaluation_views(spec, "test")
    return replace(
        create_split_from_source(source, class_split["test"], transform, source.format_title(spec), views),
        within_groups=source.has_fixed_episodes,
        has_fixed_episodes=source.has_fixed_episodes,
        training_classes_hash=hash_training_classes(class_split),
    )
