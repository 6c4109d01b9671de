"""The forms in which Python code may pass images, labels and groups."""

import io
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ..core.errors import InputError, format_argument
from ..core.io import expand_user_path
from ..data.hashes import FileHashCache
from ..data.images.batching import InvalidImage
from ..data.images.decoding import ImageInput
from ..data.labeled_images import Label, LabeledImage, LabeledImages, NamedImage
from ..data.layouts.reader import read_train_and_test_images
from ..data.layouts.scan_result import iter_image_files
from ..data.sources.arrays import list_array_files, load_labeled_images, read_labeled_arrays
from ..model.storage import has_head
from .arrays import convert_array_to_image, is_missing, is_single_image, unwrap_scalar
from .tables import is_table, iter_table_images, read_table_rows

if TYPE_CHECKING:
    import datasets
    import pandas

logger = logging.getLogger(__name__)

type StrPath = str | os.PathLike[str]
type ImageLike = StrPath | Image.Image | bytes | io.BufferedIOBase | np.ndarray | Tensor
type TableLike = pandas.DataFrame | datasets.Dataset
type Images = ImageLike | Iterable[ImageLike] | Dataset | TableLike  # a path may also be a directory
type LabeledData = StrPath | Mapping[Any, Images] | tuple[Images, Iterable[Label]] | Dataset | TableLike
# "auto", "none" or a table's column; or each image's group, laid out as the labels or the mapping are.
type Groups = str | Iterable[object]

GROUPS_ARGUMENT = "the groups argument"
RANDOMNESS_PROBE_COUNT = 64


def iter_named_images(images: Images, defer_errors: bool = False) -> Iterator[NamedImage]:
    """Yield each image with its path, or for an image in memory with its position, as in "image 0".

    With `defer_errors`, an item that is not an image yields an `InvalidImage` instead of raising.
    """
    for index, item in enumerate(_iter_items(images)):
        name = f"image {index}"
        try:
            yield from _expand_item(item, name)
        except InputError as error:
            if not defer_errors:
                raise
            yield name, InvalidImage(str(error))


def list_samples(samples: Any) -> list[Any]:
    """List scikit-learn's `X`, whose first axis is always the samples, with exactly one image in each."""
    if isinstance(samples, str | bytes) or not isinstance(samples, Iterable):
        raise InputError(f"X must be a list of images, not of type {type(samples).__name__}")
    if isinstance(samples, np.ndarray) and samples.dtype.kind in "OU" and samples.shape[1:] == (1,):
        samples = samples[:, 0]  # one column, as a ColumnTransformer returns it
    items = list(samples if isinstance(samples, np.ndarray | Tensor) else _iter_items(samples))
    for index, item in enumerate(items):
        if isinstance(item, str | os.PathLike) and expand_user_path(item).is_dir():
            raise InputError(f"X[{index}] is the directory {item}; each sample must be one image")
    return items


def convert_labeled_data(
    data: object, nested: bool = False, groups: Groups = "auto"
) -> tuple[LabeledImages, LabeledImages]:
    """Read labeled images in any supported form.

    Args:
        data: See `LabeledData`.
        nested: Whether each subdirectory of a class directory is a class.
        groups: See `Groups`.

    Returns:
        The examples, and the test split. Only a path or a table can have one.
    """
    if isinstance(data, str | os.PathLike):
        if has_head(expand_user_path(data)):
            raise InputError(
                f"{data} is a saved classifier, not labeled images; pass it as {format_argument('model')}"
            )
        if not isinstance(groups, str):
            raise InputError('with a directory or table, groups must be "auto", "none" or a column name')
        if list_array_files(path := expand_user_path(data)):
            example_names, test_names = read_labeled_arrays(
                path, FileHashCache(), groups
            ).get_examples_and_tests()
            return load_labeled_images(path, example_names), load_labeled_images(path, test_names)
        return read_train_and_test_images(data, nested, groups)
    if is_table(data):
        return _convert_table(data, groups)
    if isinstance(groups, str) and groups not in ("auto", "none"):
        raise InputError(f"groups={groups!r} names a column, but the data is not a table; pass a list")
    labels, entries = _list_mapping(data) if isinstance(data, Mapping) else ([], _list_pairs(data))
    group_names = _list_group_names(groups, data, [label for *_, label in entries])
    items = [
        LabeledImage(path, image, label, group)
        for (name, item, label), group in zip(entries, group_names, strict=True)
        for path, image in _expand_item(item, name)
    ]
    return LabeledImages(items, labels, [GROUPS_ARGUMENT] * any(group_names)), LabeledImages()


def convert_support(support: object, nested: bool = False, groups: Groups = "auto") -> LabeledImages:
    """As `convert_labeled_data`, without the test split, except for the classes that only it has."""
    examples, tests = convert_labeled_data(support, nested, groups)
    example_labels = {item.label for item in examples.items}
    kept = [item for item in tests.items if item.label not in example_labels]
    if test_count := len(tests.items) - len(kept):
        source = support if isinstance(support, str | os.PathLike) else type(support).__name__
        logger.info(
            f"{source}: the {test_count:,} images of its last split are for testing, and are not examples."
        )
    return LabeledImages(examples.items + kept, examples.labels, examples.group_sources)


def are_groups_enabled(groups: Groups) -> bool:
    """Return False for `groups="none"`. An array of groups cannot be compared with a string."""
    return not (isinstance(groups, str) and groups == "none")


def validate_deterministic_dataset(data: Any) -> None:
    """Refuse a data set with a random transform: each image is read once, so it would augment nothing."""
    if not (isinstance(data, Dataset) and isinstance(data, Sized) and len(data)):
        return
    for index in np.linspace(0, len(data) - 1, RANDOMNESS_PROBE_COUNT).astype(int).tolist():
        first, second = (data[index] for _ in range(2))
        if isinstance(first, tuple | list) and not np.array_equal(first[0], second[0]):
            raise InputError(
                "the data set has a random transform, which would be applied only once to each image; "
                "remove it, and pass it as `transform` or rely on `augment`"
            )


def convert_label(value: Any) -> Label:
    """Unwrap a NumPy or PyTorch scalar, and check that the label is a nonempty string or an integer."""
    value = unwrap_scalar(value)
    if not isinstance(value, str | int) or value == "":
        raise InputError(f"a label must be a nonempty string or an integer, not {value!r:.60}")
    return value


def convert_fraction(name: str, value: object) -> float | None:
    """Check that the argument `name` is None, or a number that is at least 0 and below 1."""
    if value is not None and not (isinstance(value, int | float | np.floating) and 0 <= value < 1):
        raise InputError(f"{name} must be a fraction between 0 and 1, or 0 to turn it off, not {value!r}")
    return None if value is None else float(value)


def _convert_table(data: Any, groups: Groups) -> tuple[LabeledImages, LabeledImages]:
    rows, group_sources = read_table_rows(data, groups if isinstance(groups, str) else "none")
    if not isinstance(groups, str):
        group_names = _list_group_names(groups, data, [""] * len(data))
        rows = [row._replace(group=group_names[row.position]) for row in rows]
        group_sources = [GROUPS_ARGUMENT] * any(group_names)
    examples: list[LabeledImage] = []
    tests: list[LabeledImage] = []
    for row in rows:
        for path, image in _expand_item(row.image, f"image {row.position}"):
            (tests if row.is_test else examples).append(LabeledImage(path, image, row.label, row.group))
    return LabeledImages(examples, [], group_sources), LabeledImages(tests, [], group_sources)


def _list_mapping(data: Mapping[Any, Any]) -> tuple[list[Label], list[tuple[str, Any, Label]]]:
    labels = list(map(convert_label, data))
    return labels, [
        (f"{label}, image {index}", item, label)
        for label, images in zip(labels, data.values(), strict=True)
        for index, item in enumerate(_iter_items(images))
    ]


def _list_pairs(data: Any) -> list[tuple[str, Any, Label]]:
    if isinstance(data, tuple) and len(data) == 2 and all(isinstance(part, Sized) for part in data):
        if len(data[0]) != len(data[1]):
            raise InputError(f"there are {len(data[0])} images and {len(data[1])} labels; pass one for each")
        pairs: Iterable[Any] = zip(*data, strict=True)
    elif isinstance(data, Dataset):
        pairs = _iter_items(data)
    else:
        raise InputError(
            f"the support cannot be of type {type(data).__name__}; pass a directory, a table, a "
            "mapping from labels to images, a pair (images, labels) or a data set"
        )
    class_names, entries = _get_class_names(data), []
    for index, pair in enumerate(pairs):
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise InputError(
                f"item {index} of the data set is of type {type(pair).__name__}; each must be (image, label)"
            )
        label = convert_label(pair[1])
        label = class_names[label] if isinstance(label, int) and 0 <= label < len(class_names) else label
        entries.append((f"image {index}", pair[0], label))
    return entries


def _list_group_names(groups: Groups, data: Any, image_labels: Sequence[Label]) -> list[str]:
    if isinstance(groups, str):
        return [""] * len(image_labels)
    if not isinstance(groups, Iterable) or (isinstance(groups, Mapping) and not isinstance(data, Mapping)):
        raise InputError(f'groups must be "auto", "none" or a list, not of type {type(groups).__name__}')
    if isinstance(groups, Mapping):
        lists = {label: list(groups.get(label, ())) for label in data}
        labels = [label for label, values in lists.items() for _ in values]
        if labels != image_labels:
            raise InputError("groups must map each label to a list with one group for each of its images")
        groups = [value for values in lists.values() for value in values]
    values = list(map(unwrap_scalar, groups))
    if len(values) != len(image_labels):
        raise InputError(f"there are {len(image_labels)} images and {len(values)} groups; pass one for each")
    return ["" if is_missing(value) else str(value) for value in values]


def _get_class_names(dataset: Any) -> Sequence[str]:
    """torchvision's class names, unless a transform changes its labels."""
    while hasattr(dataset, "indices"):  # a Subset
        dataset = dataset.dataset
    return [] if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", [])


def _iter_items(images: Any) -> Iterable[Any]:
    if isinstance(images, np.ndarray | Tensor):
        return [images] if is_single_image(images) else images
    if is_table(images):
        return iter_table_images(images)
    if isinstance(images, Dataset) and isinstance(images, Sized):
        return (images[index] for index in range(len(images)))
    if hasattr(images, "columns"):
        raise InputError("only a pandas DataFrame is supported; convert this table, or pass its image column")
    is_single = isinstance(images, str | bytes | bytearray | Mapping | io.IOBase)
    return images if isinstance(images, Iterable) and not is_single else [images]


def _expand_item(item: Any, name: str) -> Iterator[NamedImage]:
    """A path keeps its own name, and a directory yields all of its images."""
    if isinstance(item, str | os.PathLike):
        path = os.path.expanduser(item)
        paths = iter_image_files(expand_user_path(item)) if os.path.isdir(path) else [path]
        yield from ((path, path) for path in paths)
    else:
        yield name, _convert_image(item[0] if isinstance(item, tuple) and len(item) == 2 else item, name)


def _convert_image(item: Any, name: str) -> ImageInput:
    if isinstance(item, Image.Image | bytes | InvalidImage):
        return item
    if isinstance(item, io.BufferedIOBase):
        return item.read()
    if isinstance(item, np.ndarray | Tensor):
        return convert_array_to_image(item, name)
    raise InputError(
        f"{name} is of type {type(item).__name__}; pass a path, a PIL image, a file's bytes, an array or "
        "a tensor"
    )
