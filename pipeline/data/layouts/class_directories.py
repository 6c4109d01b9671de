"""Reading labels from directory names, and distinguishing classes from split and wrapper directories."""

import os
import shlex
from collections.abc import Iterator

from ...core.errors import InputError
from ...core.formatting import format_count, format_list
from .filesystem import (
    SPLIT_ALIASES,
    SPLIT_NAMES,
    UNLABELED_NAMES,
    Directory,
    is_container_name,
    match_split_name,
    search_split_name,
    tokenize_name,
)
from .review import ReviewManifest, read_manifest
from .scan_result import LayoutScanResult, MissingLabelsError

# A directory without images is an empty class, unless it has one of these names and contains other files.
AUXILIARY_NAMES = {"annotations", "labels", "meta", "metadata", "split", "splits", "lists", "tables", "csv"}
AUXILIARY_NAMES |= {"docs", "doc", "notes", "notebooks", "scripts", "code", "src", "__pycache__", "videos"}
PLACEHOLDER_PREFIXES = ("new folder", "untitled folder")  # file managers' default names


def find_wrapper_directory(directory: Directory) -> Directory | None:
    """Return the subdirectory that contains the entire data set, as after extracting an archive, if any."""
    image_directories = _list_image_directories(directory)
    if len(image_directories) != 1:
        return None
    [child] = image_directories
    if is_container_name(child.name) or match_split_name(child.name):
        return child
    # Next to images or an empty class directory, the subdirectory is a class too.
    has_empty_sibling = not all(sibling.other_files or sibling.images for sibling in directory.children)
    if directory.direct_images or has_empty_sibling:
        return None
    return child if _list_image_directories(child) or child.direct_tables else None


def find_split_directories(directory: Directory) -> dict[str, Directory]:
    """Return the subdirectory of each split, or nothing if the subdirectories are classes.

    Raises:
        InputError: A split has two directories, or possible classes are next to the split directories.
    """
    candidates = [child for child in directory.children if match_split_name(child.name)]
    split_names = {match_split_name(child.name) for child in candidates if child.images}
    if len(split_names) < 2 and not any(map(_list_image_directories, candidates)):
        candidates = []  # a single class may be called `train`
    candidates = candidates or _find_affixed_split_directories(directory)
    splits: dict[str, Directory] = {}
    for child in candidates:
        split_name = search_split_name(child.name)
        if child.images and (first := splits.setdefault(split_name, child)) is not child:
            raise InputError(
                f"{directory.path} has two directories for the {split_name} split, {first.name}/ and "
                f"{child.name}/; merge them, or move one out"
            )
    if not splits:
        return {}
    # Next to two or more splits, a flat directory contains images to predict. Any other may be a class.
    if misplaced := [
        child.name
        for child in _list_image_directories(directory)
        if child not in candidates and (len(splits) < 2 or _list_image_directories(child))
    ]:
        raise InputError(
            f"{directory.path} has the split directory {next(iter(splits.values())).name}/; rename it if it "
            f"is a class, or else move these into train, val or test, or out:{format_list(misplaced, 10)}"
        )
    return {name: splits[name] for name in SPLIT_NAMES if name in splits}


def _find_affixed_split_directories(directory: Directory) -> list[Directory]:
    """Return subdirectories whose names differ only in the split, such as seg_train and seg_test."""
    children_by_affix: dict[tuple[str, ...], list[Directory]] = {}
    for child in directory.children:
        if search_split_name(child.name):
            affix = tuple(word for word in tokenize_name(child.name) if word not in SPLIT_ALIASES)
            children_by_affix.setdefault(affix, []).append(child)
    for children in children_by_affix.values():
        if len({search_split_name(child.name) for child in children if child.images}) > 1:
            return children
    return []


def read_class_directories(directory: Directory, split_name: str, nested: bool) -> LayoutScanResult:
    """Read each subdirectory as a class. In a review directory, its name is the encoded label.

    Args:
        directory: The parent of the class directories.
        split_name: The split that they belong to, or "".
        nested: Whether each subdirectory of a class directory is a class of its own.

    Raises:
        MissingLabelsError: There is no class directory, or no prediction has been reviewed.
        InputError: Some images are outside the class directories, or the layout is ambiguous.
    """
    manifest = read_manifest(directory.path, directory.images)
    classes = _select_class_directories(directory, split_name, keep_empty=manifest is None)
    result = LayoutScanResult({split_name: {}}, class_directories={child.path for child in classes})
    if not directory.is_review:
        result.notes += _check_class_names(classes)
    if manifest and manifest.nested and not nested and any(child.children for child in classes):
        nested = True
        result.notes.append("These are copies from --sort-into, so a nested directory a/b is the label a/b")
    for child in classes:
        nested_classes = list(_iter_nested_classes(child, child.name))
        result.nested_labels |= {label for label, images in nested_classes if images}
        for name, images in nested_classes if nested else [(child.name, child.images)]:
            label = manifest.decode_label(name) if manifest else name
            if images:
                result.splits[split_name].setdefault(label, []).extend(images)
            elif not label.lower().startswith(PLACEHOLDER_PREFIXES):
                result.empty_classes.append(label)
    if manifest:
        _exclude_unreviewed(result, split_name, manifest, directory.path)
    return result


def _exclude_unreviewed(
    result: LayoutScanResult, split_name: str, manifest: ReviewManifest, path: str
) -> None:
    """A classifier that learns from its own predictions loses accuracy, and overestimates it."""
    unreviewed = result.unreviewed_images = set(manifest.find_unreviewed(path, result.get_labels_by_path()))
    if not unreviewed:
        return
    labels = set(result.splits[split_name])
    result.splits[split_name] = {
        label: reviewed
        for label, images in result.splits[split_name].items()
        if (reviewed := [image for image in images if image not in unreviewed])
    }
    result.nested_labels -= labels - result.splits[split_name].keys()
    description = f"{format_count(len(unreviewed), 'unreviewed prediction')} of --sort-into"
    fix = f"`fewshot confirm {shlex.quote(path)}` confirms them all"
    if manifest.nested:
        fix = f"release 0.3.0 did not record which copies you moved. Once all are checked, {fix}"
    else:
        fix = f"move the wrong ones, and name the right ones to `fewshot confirm`; {fix}"
    if not result.splits[split_name]:
        raise MissingLabelsError(f"{path} has only {description}, which are not examples; {fix}")
    result.notes.append(f"Excluded {description}; {fix}")


def _select_class_directories(directory: Directory, split_name: str, keep_empty: bool) -> list[Directory]:
    """`keep_empty` is false in a review directory, where corrections leave empty subdirectories behind."""
    if directory.direct_images and not _list_image_directories(directory):
        raise MissingLabelsError(
            f"the images in {directory.path} have no labels; move each into its class directory, "
            "or add labels.csv with the header filename,label"
        )
    if directory.direct_images:
        names = [path.removeprefix(directory.path + os.sep) for path in directory.direct_images]
        raise InputError(
            f"these images in {directory.path} are in no class directory; move each into "
            f"one:{format_list(names, 10)}"
        )
    classes = [
        child
        for child in directory.children
        if child.name.lower() not in UNLABELED_NAMES
        and (
            child.images or (keep_empty and not (child.other_files and child.name.lower() in AUXILIARY_NAMES))
        )
    ]
    has_only_containers = not directory.is_review and all(
        is_container_name(child.name) and not _list_image_directories(child) for child in classes
    )
    is_unlabeled_test_split = split_name == "test" and [child.name.lower() for child in classes] == [
        "unknown"
    ]
    if not classes or has_only_containers or is_unlabeled_test_split:
        raise MissingLabelsError(
            f"{directory.path} contains no labeled images; expected a directory of images for each class"
        )
    return classes


def _check_class_names(classes: list[Directory]) -> list[str]:
    """Reject a container of class directories, and return notes on other names that may not be classes."""
    notes = []
    for directory in classes:
        if is_container_name(directory.name) and _list_image_directories(directory):
            raise InputError(
                f"{directory.path} seems to contain the classes, but has sibling directories with images; "
                "pass that directory itself, or rename it if it is a class"
            )
        if is_container_name(directory.name) or match_split_name(directory.name) in ("val", "test"):
            notes.append(f"{directory.name}/ is read as a class; move it out if it is not one")
        if len(directory.children) > 1 and all(match_split_name(child.name) for child in directory.children):
            notes.append("Splits inside a class directory are merged; to keep them, use train/CLASS/image")
    return notes


def _iter_nested_classes(directory: Directory, label: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory's direct images, labeled with its path without splits and containers."""
    is_empty_class = not directory.children and not (directory.other_files and "/" in label)
    if directory.direct_images or is_empty_class:
        yield label, directory.direct_images
    has_only_splits = all(match_split_name(child.name) for child in directory.children)
    for child in directory.children:
        inherits_label = has_only_splits or is_container_name(child.name)
        yield from _iter_nested_classes(child, label if inherits_label else f"{label}/{child.name}")


def _list_image_directories(directory: Directory) -> list[Directory]:
    """Return the subdirectories that contain images, except `unlabeled`."""
    return [
        child for child in directory.children if child.images and child.name.lower() not in UNLABELED_NAMES
    ]
