"""Fitting a head to a user's classes. The stage, the commands and Python all go through this module."""

import logging
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ..core.errors import InputError
from ..core.formatting import format_list
from ..data.labeled_images import validate_label_consistency
from .anomaly import fit_anomaly_head, select_normal_examples
from .embeddings import LabeledEmbeddings
from .groups import assign_groups
from .head import Head
from .model import Model
from .pool import UnlabeledPool
from .serialization import ModelAndHead

logger = logging.getLogger(__name__)

STORED_EXAMPLE_NAME = "a stored example, which `fewshot edit --relabel` or --rename-class can correct"


def fit_head(
    model: Model,
    examples: LabeledEmbeddings,
    groups_enabled: bool = True,
    unlabeled: LabeledEmbeddings | None = None,
    previous: Head | None = None,
) -> Head:
    """Deduplicate and group the examples, embed the class names, then fit and calibrate a head.

    Args:
        model: The model that embedded the examples.
        examples: In any order.
        groups_enabled: See `assign_groups`.
        unlabeled: Images for self-training, whose labels are ignored. They may include the examples. Time and
            memory are quadratic in their number, so callers pass at most `MAX_UNLABELED_COUNT`.
        previous: The head that some of `examples` come from. Only the model `anomaly` needs it.

    Raises:
        InputError: If an image has two labels, or a class has neither images nor a usable name.
    """
    examples = examples[select_distinct_rows(examples)]
    if model.config.detects_anomalies:
        examples = select_normal_examples(examples, previous)
    examples, _ = assign_groups(model, examples, groups_enabled)
    examples = embed_class_names(model, replace(examples, groups_enabled=groups_enabled))
    if model.config.detects_anomalies:
        return fit_anomaly_head(model, examples, previous)
    return Head.fit(model.scorer, examples, UnlabeledPool.from_embeddings(model.scorer, unlabeled, examples))


def disable_names(loaded: ModelAndHead) -> ModelAndHead:
    """Return a model, and a head on the same examples, that do not use the class names.

    A refitted head has no stored thresholds.
    """
    model, head = loaded.model.copy_without_names(), loaded.head
    if head and head.text_prior:
        head = Head.fit(model.scorer, embed_class_names(model, head.examples), head.unlabeled)
    return ModelAndHead(model, head)


def select_distinct_rows(examples: LabeledEmbeddings) -> np.ndarray:
    """Return the first row of each distinct image, and refuse an image that has two labels."""
    fingerprints = examples.pixel_hashes.cpu().numpy()
    labels = (str(examples.labels[target]) for target in examples.targets.tolist())
    paths = (path or STORED_EXAMPLE_NAME for path in examples.paths)
    validate_label_consistency(zip(map(str, fingerprints), labels, paths, strict=True))
    return np.sort(np.unique(fingerprints, return_index=True)[1])


def embed_class_names(model: Model, examples: LabeledEmbeddings) -> LabeledEmbeddings:
    """Set `examples.name_embeddings` if the model uses class names, and clear it otherwise."""
    name_only_labels = [
        str(examples.labels[index]) for index in np.flatnonzero(examples.class_sizes.cpu() == 0)
    ]
    if not model.uses_class_names:
        if name_only_labels:
            raise InputError(
                "these classes have no images, and this model does not use class names; add images, remove "
                f"the classes, or use the model `photos` with names enabled:{format_list(name_only_labels)}"
            )
        return replace(examples, name_embeddings=None)
    if examples.name_embeddings is None:
        try:
            examples = replace(examples, name_embeddings=model.embed_names(list(map(str, examples.labels))))
        except InputError as error:
            if name_only_labels:
                raise
            logger.warning(f"the class names are not used: {error}")  # as when a saved classifier is offline
    if name_only_labels:
        _validate_distinct_names(examples, set(name_only_labels))
    return examples


def _validate_distinct_names(examples: LabeledEmbeddings, name_only_labels: set[str]) -> None:
    assert examples.name_embeddings is not None
    labels_by_vector = defaultdict(list)
    for label, vector in zip(examples.labels, examples.name_embeddings.cpu().numpy(), strict=True):
        labels_by_vector[vector.tobytes()].append(str(label))
    if collisions := [
        " and ".join(labels)
        for labels in labels_by_vector.values()
        if len(labels) > 1 and name_only_labels.intersection(labels)
    ]:
        raise InputError(
            "the text encoder reads these class names as the same text; rename them, or add images of each:"
            + format_list(collisions)
        )
