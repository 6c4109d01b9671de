"""A user's labeled images, from files or from memory."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from ..core.errors import InputError
from ..core.formatting import format_list
from .images.decoding import ImageInput

type Label = str | int
type NamedImage = tuple[str, ImageInput]  # the name is a path, or an index for an image in memory

PROBABILITY_PREFIX = re.compile(r"[01]\.\d{3}_")  # of a file name in a review directory


class LabeledImage(NamedTuple):
    """An image with its label and its group."""

    path: str  # for an image in memory, its index, as in "image 0"
    image: ImageInput
    label: Label
    group: str = ""  # empty if none is declared


@dataclass
class LabeledImages:
    """Images sorted by label. `labels` also has the classes that are known only by name."""

    items: list[LabeledImage] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    group_sources: list[str] = field(default_factory=list)  # such as "column patient"

    def __post_init__(self) -> None:
        self.labels = sort_labels([*self.labels, *(item.label for item in self.items)])
        self.items = sorted(self.items, key=lambda item: item.label)

    def group_by_label(self) -> dict[Any, list[NamedImage]]:
        """Return each class's (path, image) pairs."""
        images: dict[Label, list[NamedImage]] = {label: [] for label in self.labels}
        for item in self.items:
            images[item.label].append((item.path, item.image))
        return images

    def match_labels(self, known_labels: Iterable[Label]) -> Self:
        """Adopt each known label that has the same text: the directory `7` is the class 7."""
        known_by_text = {str(label): label for label in known_labels}
        label_mapping = {label: known_by_text.get(str(label), label) for label in self.labels}
        items = [item._replace(label=label_mapping[item.label]) for item in self.items]
        return replace(self, items=items, labels=list(label_mapping.values()))


def sort_labels(labels: Iterable[Label]) -> list[Label]:
    """Sort the distinct labels, which must be all strings or all integers."""
    try:
        return sorted(set(labels))
    except TypeError:
        raise InputError("some labels are strings and some are integers; use one type") from None


def validate_label_consistency(images: Iterable[tuple[str, str, str]]) -> None:
    """Raise an `InputError` if identical images have different labels.

    Args:
        images: The content hash, label and display name of each image.
    """
    first_occurrences: dict[str, tuple[str, str]] = {}
    conflicts = []
    for content_hash, label, name in images:
        first_label, first_name = first_occurrences.setdefault(content_hash, (label, name))
        if first_label != label:
            conflicts.append(f"{first_name} ({first_label}) and {name} ({label})")
    if conflicts:
        raise InputError(
            f"the same image has two labels; remove the incorrect one of each pair:{format_list(conflicts)}"
        )
