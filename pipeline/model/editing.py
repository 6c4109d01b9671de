"""Changing the labels of embedded examples, without their images. The caller refits the head."""

from dataclasses import replace
from pathlib import PurePath

import torch

from ..core.errors import InputError
from ..core.formatting import format_truncated_list
from ..core.io import hash_images
from ..data.images.transform import ImageTransform
from ..data.labeled_images import Label, NamedImage, sort_labels
from ..encoders.extraction import decode_batches
from .embeddings import LabeledEmbeddings, hash_path_suffixes


def remove_class(examples: LabeledEmbeddings, label: Label) -> LabeledEmbeddings:
    """Remove a class and its examples."""
    index = _find_class(examples, label)
    if len(examples.labels) == 1:
        raise InputError(f"{label!r} is the only class, so it cannot be removed")
    return _move_rows(examples[examples.targets != index], set(), None, removed_index=index)


def rename_class(examples: LabeledEmbeddings, label: Label, new_label: Label) -> LabeledEmbeddings:
    """Rename a class, or merge it into the class `new_label` if that exists."""
    index = _find_class(examples, label)
    rows = set((examples.targets == index).nonzero()[:, 0].tolist())
    return _move_rows(examples, rows, new_label, removed_index=index)


def relabel_example(examples: LabeledEmbeddings, row: int, new_label: Label) -> LabeledEmbeddings:
    """Move an example to a new or existing class. A class that loses its last example is removed."""
    index = int(examples.targets[row])
    return _move_rows(examples, {row}, new_label, index if examples.class_sizes[index] == 1 else None)


def find_row_by_pixels(examples: LabeledEmbeddings, image: NamedImage, transform: ImageTransform) -> int:
    """Return the row of the example that has the same preprocessed pixels as `image`."""
    [(_, pixels)] = decode_batches([image], transform, transform.shape, torch.device("cpu"))
    if rows := (examples.pixel_hashes == hash_images(pixels)[0]).nonzero()[:, 0].tolist():
        return rows[0]
    raise InputError(f"{image[0]} is not one of the classifier's examples; add it as a new one")


def find_row_by_path(examples: LabeledEmbeddings, path: str) -> int:
    """Return the row of the example whose file had this name and, if `path` has one, this directory."""
    suffix_hashes = examples.targets.new_tensor(hash_path_suffixes(path)[: len(PurePath(path).parts)])
    # The third component only disambiguates: it may be the data set's directory, which can be renamed.
    for hashes in (suffix_hashes, suffix_hashes[:2]):
        if rows := torch.isin(examples.path_hashes[:, len(hashes) - 1], hashes).nonzero()[:, 0].tolist():
            break
    if len(rows) > 1:
        raise InputError(f"{len(rows)} examples are named {path}; include the directory, or pass the image")
    if not rows:
        raise InputError(
            f"{path} is neither a file nor the name of an example; check the name, or pass the image, which "
            "a classifier of release 0.3.0 requires"
        )
    return rows[0]


def _find_class(examples: LabeledEmbeddings, label: Label) -> int:
    names = list(map(str, examples.labels))
    if str(label) not in names:
        raise InputError(f"there is no class {label!r}; the classes are {format_truncated_list(names)}")
    return names.index(str(label))


def _move_rows(
    examples: LabeledEmbeddings, rows: set[int], new_label: Label | None, removed_index: int | None
) -> LabeledEmbeddings:
    """Give `rows` the class `new_label`, and drop the class that this leaves empty, if any."""
    old_labels = examples.labels
    labels = [label for index, label in enumerate(old_labels) if index != removed_index]
    if new_label is not None:
        new_label = next((label for label in old_labels if str(label) == str(new_label)), new_label)
        labels = sort_labels([*labels, new_label])
    indices = {label: index for index, label in enumerate(labels)}
    targets = [
        indices[new_label if row in rows else old_labels[target]]
        for row, target in enumerate(examples.targets.tolist())
    ]
    # The stored text embeddings serve unless a name is new, so that most edits need no text tower.
    name_embeddings = None
    if examples.name_embeddings is not None and set(labels) <= set(old_labels):
        name_embeddings = examples.name_embeddings[list(map(old_labels.index, labels))]
    return replace(
        examples, labels=labels, targets=examples.targets.new_tensor(targets), name_embeddings=name_embeddings
    )
