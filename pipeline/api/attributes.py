"""Class attributes as the input of a zero-shot model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..core.errors import InputError
from ..core.formatting import format_list
from ..core.io import expand_user_path
from ..data.labeled_images import sort_labels
from ..data.layouts.attribute_tables import read_attributes
from ..model.embeddings import LabeledEmbeddings
from ..model.model import Model
from .inputs import StrPath, convert_label

type ClassAttributes = StrPath | Mapping[Any, ArrayLike]  # a table's path, or each label's values


def convert_class_attributes(model: Model, attributes: ClassAttributes) -> LabeledEmbeddings:
    """Build a zero-shot model's support set, which has one attribute vector for each class.

    Args:
        model: A zero-shot model. If it also uses class names, their text embeddings are appended.
        attributes: The path of an attribute table, or a mapping from labels to attribute values.

    Raises:
        InputError: If a class does not have a finite value for each of the model's attributes.
    """
    attribute_names = model.config.attributes
    if isinstance(attributes, str | os.PathLike):
        attributes = _read_attribute_table(attributes, attribute_names)
    if not isinstance(attributes, Mapping) or not attributes:
        raise InputError("attributes must be a table's path, or a nonempty mapping from labels to values")
    vectors = {convert_label(label): _convert_to_vector(values) for label, values in attributes.items()}
    if invalid_labels := [
        str(label)
        for label, vector in vectors.items()
        if vector.shape != (len(attribute_names),) or not np.isfinite(vector).all()
    ]:
        raise InputError(
            f"each class needs {len(attribute_names)} numbers as its attributes; these have missing or "
            f"invalid values:{format_list(invalid_labels)}"
        )
    labels = sort_labels(vectors)
    features = torch.from_numpy(np.stack([vectors[label] for label in labels])).to(model.device)
    if model.method.name_weight is not None:
        features = torch.cat([features, model.embed_names(list(map(str, labels)))], dim=1)
    class_indices = torch.arange(len(labels), device=model.device)
    return LabeledEmbeddings(labels, features, class_indices, class_indices)


def _read_attribute_table(path: StrPath, attribute_names: Sequence[str]) -> dict[str, list[float]]:
    """Return each label's values, in the order of `attribute_names`."""
    if not os.path.isfile(table_path := expand_user_path(path)):
        raise InputError(f"{path} is not a file; pass the path of an attribute table")
    column_names, rows = read_attributes(table_path)
    if mismatched_names := sorted(set(column_names) ^ set(attribute_names)):
        raise InputError(
            f"{path} must have the model's attribute columns; these differ:"
            + format_list(mismatched_names, 10)
        )
    column_indices = [column_names.index(name) for name in attribute_names]
    return {label: [row[index] for index in column_indices] for label, row in rows.items()}


def _convert_to_vector(values: ArrayLike) -> np.ndarray:
    """Return an empty vector for non-numeric values, so that the shape check reports them."""
    try:
        return np.asarray(values, np.float32)
    except TypeError, ValueError:
        return np.empty(0)
