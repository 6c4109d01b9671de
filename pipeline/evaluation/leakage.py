"""Data leakage checks: a model must not be tested on its training classes or images."""

import logging
import re
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.formatting import format_list
from ..core.io import hash_images
from ..core.statistics import sample_evenly
from ..data.images.batching import transform_in_batches
from ..data.labeled_images import NamedImage
from ..data.split import Split
from ..model.model import Model
from ..model.training_hashes import compute_simhashes, find_nearest_simhashes

logger = logging.getLogger(__name__)

# A sample is enough to find near-duplicates that are frequent enough to change a metric.
MAX_SAMPLED_CLASSES = 2000
MAX_SAMPLED_IMAGES_PER_CLASS = 6

# A near-duplicate is much closer to its original than to its neighbor of this rank; a similar image is not.
# Distances are Hamming distances between 256-bit SimHashes.
REFERENCE_NEIGHBOR_RANK = 4
# Strong matches survive resizing and JPEG compression.
STRONG_MATCH_MAX_DISTANCE = 32
STRONG_MATCH_MIN_FRACTION = 1 / 2
# Weak matches also cover drawings that were downscaled to thumbnails.
WEAK_MATCH_MAX_DISTANCE = 52
WEAK_MATCH_MIN_MARGIN = 12
WEAK_MATCH_MIN_FRACTION = 2 / 5


def validate_same_training_data(model: Model, split: Split) -> None:
    """Raise `InputError` unless `model` was trained on the prepared data set that `split` belongs to."""
    config = model.config
    if (config.training_classes, config.preparation) != (split.training_classes_hash, split.transform):
        raise InputError(
            "the model was trained on other data, which may include these test classes; run `dvc repro`"
        )


def validate_unseen_classes(model: Model, split: Split) -> None:
    """Check that no class of `split` is a training class of `model`, and warn of validation classes.

    A class matches by its name, by one identical image, or by near-duplicates of most of its images.

    Raises:
        InputError: If a class matches, or the model has no record of its training data.
    """
    config = model.config
    is_other_data = config.training_classes != split.training_classes_hash
    if is_other_data:
        config.validate_training_class_names()
    if not (config.class_names or len(model.training_hashes.pixel_hashes)):
        return
    is_training_image = np.isin(
        np.array(split.compute_pixel_hashes(), np.int64), model.training_hashes.pixel_hashes.numpy()
    )
    simhashes = {
        split.class_names[index]: compute_simhashes(
            split.images[
                split.label_offsets[index]
                + sample_evenly(split.image_counts[index], MAX_SAMPLED_IMAGES_PER_CLASS)
            ]
        )
        for index in sample_evenly(len(split.class_names), MAX_SAMPLED_CLASSES)
    }
    image_matches = {
        split.class_names[index] for index in split.get_labels(np.flatnonzero(is_training_image))
    }
    image_matches |= _find_duplicated_classes(simhashes, model.training_hashes.training)
    # A name without a letter, such as "007", does not identify a class across data sets.
    shared_names = set(config.class_names) & set(split.class_names)
    name_matches = {name for name in shared_names if re.search(r"[^\W\d_]", name)}
    # Lake's runs are new drawings, under new names, of alphabets that Omniglot's usual split trains on.
    if split.has_fixed_episodes and is_other_data and config.trained_on.startswith("Omniglot"):
        name_matches = {"the alphabets of Lake's runs"}
    if leaked_classes := sorted(image_matches | name_matches):
        evidence = " (matched by image content)" if image_matches else ""
        hint = "" if image_matches else " (or rename any that only share a name)"
        raise InputError(
            f"the model was trained on these classes of {split.title}{evidence}, so they cannot measure "
            f"accuracy on novel classes; remove them{hint}:{format_list(leaked_classes, 10)}"
        )
    if validation_classes := sorted(_find_duplicated_classes(simhashes, model.training_hashes.validation)):
        logger.warning(
            f"These are validation metrics, not test metrics: {len(validation_classes)} of the classes were "
            f"used for model selection and calibration:{format_list(validation_classes, 3)}"
        )


def validate_no_training_duplicates(
    model: Model, images_by_label: Mapping[str, Sequence[NamedImage]]
) -> None:
    """Check for near-duplicates of training images. New images of a training class are allowed.

    Raises:
        InputError: If most of a class's sampled images are near-duplicates.
    """
    if not len(model.training_hashes.training):
        return
    labels, simhashes = list(images_by_label), {}
    for label in (labels[index] for index in sample_evenly(len(labels), MAX_SAMPLED_CLASSES)):
        images = images_by_label[label]
        sample = [images[index] for index in sample_evenly(len(images), MAX_SAMPLED_IMAGES_PER_CLASS)]
        for _, pixels in transform_in_batches(sample, model.config.preparation):
            # The caller reports exact duplicates, by file name.
            is_exact_duplicate = np.isin(hash_images(pixels), model.training_hashes.pixel_hashes.numpy())
            simhashes[label] = compute_simhashes(pixels)[torch.from_numpy(~is_exact_duplicate)]
    if leaked_classes := sorted(_find_duplicated_classes(simhashes, model.training_hashes.training)):
        raise InputError(
            "most images of these classes are near-duplicates of the model's training images; "
            f"use other images:{format_list(leaked_classes, 10)}"
        )


def _find_duplicated_classes(simhashes: Mapping[str, Tensor], known_simhashes: Tensor) -> set[str]:
    """Return the classes whose images are mostly near-duplicates of known images."""
    if len(known_simhashes) < REFERENCE_NEIGHBOR_RANK:
        return set()
    neighbors, distances, reference_distances = find_nearest_simhashes(
        torch.cat(list(simhashes.values())), known_simhashes, REFERENCE_NEIGHBOR_RANK
    )
    class_ends = np.cumsum([len(class_simhashes) for class_simhashes in simhashes.values()])

    def select_classes(is_match: np.ndarray, min_fraction: float) -> set[str]:
        # Count distinct neighbors, since simple shapes may all match the same known image.
        matches_by_class = np.split(np.where(is_match, neighbors, -1), class_ends)
        return {
            label
            for label, matches in zip(simhashes, matches_by_class, strict=False)
            if len(set(matches) - {-1}) > min_fraction * len(matches)
        }

    is_strong = (distances <= STRONG_MATCH_MAX_DISTANCE) & (2 * distances < reference_distances)
    margins = reference_distances - distances
    is_weak = (distances <= WEAK_MATCH_MAX_DISTANCE) & (margins >= WEAK_MATCH_MIN_MARGIN)
    strong_classes = select_classes(is_strong, STRONG_MATCH_MIN_FRACTION)
    weak_classes = select_classes(is_weak, WEAK_MATCH_MIN_FRACTION)
    # About 1% of novel classes match weakly by chance, so weak matches count only if they are frequent.
    if len(weak_classes) > max(2, len(simhashes) / 3):
        return strong_classes | weak_classes
    return strong_classes
