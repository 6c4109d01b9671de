"""Evaluating a model on a user's classes, by grouped cross-validation or on a test set.

This module decides which images are held out; `class_metrics` scores them.
"""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError, format_argument
from ..core.formatting import format_count, format_list, format_truncated_list
from ..core.logging import track_progress
from ..data.labeled_images import LabeledImages
from ..data.split import Split
from ..model.anomaly import find_normal_class, select_class
from ..model.embeddings import LabeledEmbeddings
from ..model.fitting import embed_class_names, fit_head, select_distinct_rows
from ..model.groups import assign_groups, list_fold_masks
from ..model.head import Head
from ..model.model import Model
from ..model.pool import UnlabeledPool, mark_overlap
from ..model.serialization import ModelAndHead
from ..model.training_hashes import TrainingHashes
from .class_metrics import Fold, score_folds
from .detection import score_detection, select_test_images
from .leakage import validate_no_training_duplicates
from .results import ClassResult

logger = logging.getLogger(__name__)

MAX_FOLD_COUNT = 10
REDUCED_FOLD_COUNT = 5  # when each fold trains a model, or the data set is large
LARGE_IMAGE_COUNT = 300
MAX_KNOWN_FRACTION = 0.5  # if more images overlap a saved classifier's examples, its head is refitted
GROUPS_HINT = "If the images are independent, set"

# Trains a model on the examples with the given indices, and returns it with its embeddings of all examples
# and of the unlabeled images.
type Retrain = Callable[[np.ndarray], tuple[Model, LabeledEmbeddings, LabeledEmbeddings | None]]


def evaluate_images(
    loaded: ModelAndHead,
    examples: LabeledImages,
    tests: LabeledImages,
    seed: int = 0,
    groups_enabled: bool = True,
    unlabeled: LabeledEmbeddings | None = None,
    false_alarm_rate: float = 0,
) -> ClassResult:
    """Embed the images, and evaluate a model or a saved classifier on them.

    A saved classifier is scored as it is, on the groups that are new to it. Where that is impossible,
    only its encoder is used. See `evaluate_embeddings` for the arguments.
    """
    model, head = loaded
    if model.config.attributes:
        raise InputError("this model classifies from class attributes; name one that takes examples")
    model.config.validate_training_class_names()
    embedded, embedded_tests = (LabeledEmbeddings.from_images(model, images) for images in (examples, tests))
    validate_no_training_duplicates(model, (tests if tests.items else examples).group_by_label())
    refit_and_evaluate = partial(
        evaluate_embeddings, model, embedded, embedded_tests, seed, groups_enabled, None
    )
    if head is None:
        return refit_and_evaluate(unlabeled, false_alarm_rate)

    saved = replace(head.examples, labels=list(map(str, head.examples.labels)))
    _validate_label_spelling(saved.labels, embedded.labels)
    if tests.items:
        reason = "there are both examples and tests; to score it as it is, give the tests alone"
    elif unlabeled:
        reason = f"{format_argument('unlabeled')} applies only when fitting"
    elif len(saved.labels) > 1 and (missing_labels := sorted(set(embedded.labels) - set(saved.labels))):
        reason = f"it lacks {format_truncated_list(missing_labels)}"
    else:
        labels = list(dict.fromkeys(saved.labels + embedded.labels))
        saved, images = saved.relabel(labels), embedded.relabel(labels)
        rows = select_distinct_rows(images)
        combined, pairs = assign_groups(model, saved.concatenate(images[rows]), groups_enabled)
        images = combined[len(saved) :]
        is_known = torch.isin(images.groups, combined.groups[: len(saved)])
        is_known |= torch.isin(images.pixel_hashes, saved.pixel_hashes)
        if head.unlabeled:
            unlabeled = head.unlabeled.images
            is_known |= mark_overlap(model.scorer, unlabeled, images)[1]
        if is_known.float().mean() <= MAX_KNOWN_FRACTION:
            pairs = pairs[(pairs >= len(saved)).all(1)] - len(saved)
            return _score_test_images(
                model, head, images, ~is_known, is_known, rows, pairs, seed, false_alarm_rate
            )
        known_images = "examples or unlabeled images" if unlabeled else "examples"
        reason = f"{is_known.sum()} of these images are its own {known_images}, or share a group with one"
    logger.warning(f"The saved classifier's encoder is scored with a newly fitted head, since {reason}.")
    result = refit_and_evaluate(unlabeled, false_alarm_rate or head.false_rejection_rate)
    result.refitted = True
    return result


def evaluate_embeddings(
    model: Model,
    examples: LabeledEmbeddings,
    tests: LabeledEmbeddings | None = None,
    seed: int = 0,
    groups_enabled: bool = True,
    retrain: Retrain | None = None,
    unlabeled: LabeledEmbeddings | None = None,
    false_alarm_rate: float = 0,
) -> ClassResult:
    """Estimate the balanced accuracy on new groups, with all classes at once.

    With examples of one class, or the model `anomaly`, the other classes are anomalies to be rejected.

    Args:
        model: The model that embedded the images.
        examples: The images that heads are fitted on. Without `tests`, these are cross-validated.
        tests: Images of the same classes. Those that share a group with an example are left out.
        seed: The seed of the folds and the learning curve.
        groups_enabled: See `assign_groups`.
        retrain: Required for cross-validation if the model was trained on `examples`.
        unlabeled: Images for self-training. No head sees those that duplicate an example or a test image.
        false_alarm_rate: See `score_detection`.

    Raises:
        InputError: If the held-out images leak into training, or too few classes can be held out.
    """
    is_one_class = model.config.detects_anomalies or len(examples.labels) == 1
    images = examples = examples if is_one_class else embed_class_names(model, examples)
    if tests:
        if repeated := tests[torch.isin(tests.pixel_hashes, examples.pixel_hashes)].paths.tolist():
            raise InputError(
                "these images are both examples and tests; remove them from one or the other:"
                + format_list(repeated, 10)
            )
        labels = examples.labels + [label for label in tests.labels if label not in examples.labels]
        images = examples.relabel(labels).concatenate(tests.relabel(labels))
    rows = select_distinct_rows(images)
    images, pairs = assign_groups(model, images[rows], groups_enabled)
    pool = UnlabeledPool.from_embeddings(model.scorer, unlabeled, images)
    if not (tests or is_one_class):
        return _cross_validate(model, images, rows, pairs, seed, retrain, pool)
    is_test = torch.from_numpy(rows >= len(examples)).to(images.targets.device)
    if is_one_class:
        is_test = select_test_images(images, is_test, normal_class := find_normal_class(examples))
        examples = select_class(images[~is_test], normal_class)
    is_leaked = is_test & torch.isin(images.groups, images.groups[~is_test])
    head = fit_head(model, examples, groups_enabled, pool.images if pool else None)
    is_scored = is_test & ~is_leaked
    return _score_test_images(model, head, images, is_scored, is_leaked, rows, pairs, seed, false_alarm_rate)


def evaluate_image_split(
    model: Model,
    train_split: Split,
    test_split: Split,
    seed: int,
    train_model: Callable[[Split], Model] | None,
    unlabeled_pixels: np.ndarray | None = None,
    false_alarm_rate: float = 0,
) -> ClassResult:
    """Evaluate a prepared split by image, for the `evaluate` stage.

    Args:
        model: The model to evaluate.
        train_split: The examples. They are cross-validated if `test_split` is empty.
        test_split: Images of the same classes.
        seed: The seed of the folds and the learning curve.
        train_model: Trains a model on a fold's examples. None if `model` was not trained on `train_split`.
        unlabeled_pixels: Preprocessed images for self-training.
        false_alarm_rate: See `score_detection`.
    """

    def embed_pool(encoder: Model) -> LabeledEmbeddings | None:
        return (
            None
            if unlabeled_pixels is None
            else LabeledEmbeddings.from_unlabeled_pixels(encoder, unlabeled_pixels)
        )

    def retrain(rows: np.ndarray) -> tuple[Model, LabeledEmbeddings, LabeledEmbeddings | None]:
        assert train_model
        fold_model = train_model(train_split.select_images(np.isin(np.arange(len(train_split.images)), rows)))
        return fold_model, LabeledEmbeddings.from_split(fold_model, train_split), embed_pool(fold_model)

    examples, tests = (LabeledEmbeddings.from_split(model, split) for split in (train_split, test_split))
    return evaluate_embeddings(
        model,
        examples,
        tests,
        seed,
        train_split.groups_enabled,
        retrain if train_model else None,
        embed_pool(model),
        false_alarm_rate,
    )


def _cross_validate(
    model: Model,
    images: LabeledEmbeddings,
    rows: np.ndarray,
    pairs: np.ndarray,
    seed: int,
    retrain: Retrain | None,
    pool: UnlabeledPool | None,
) -> ClassResult:
    fold_count = REDUCED_FOLD_COUNT if retrain or len(images) > LARGE_IMAGE_COUNT else MAX_FOLD_COUNT
    masks = list_fold_masks(images, fold_count, seed)
    is_held_out = torch.stack([torch.zeros_like(images.targets, dtype=torch.bool), *masks]).any(0)
    _validate_held_out_classes(images, is_held_out)
    if not retrain:
        _validate_unseen(model.training_hashes, images[is_held_out])

    def iter_folds() -> Iterator[Fold]:
        for mask in track_progress(masks, "folds"):
            fold_model, fold_images, fold_pool = model, images, pool
            if retrain:
                fold_model, embedded, unlabeled = retrain(rows[~mask.cpu().numpy()])
                fold_images = replace(images, embeddings=embedded[rows].embeddings)
                fold_pool = UnlabeledPool.from_embeddings(fold_model.scorer, unlabeled, fold_images)
                _validate_unseen(fold_model.training_hashes, fold_images[mask])
            yield Fold(Head.fit(fold_model.scorer, fold_images[~mask], fold_pool), fold_images[mask], mask)

    full_head = None if retrain else Head.fit(model.scorer, images, pool)
    return score_folds(iter_folds(), len(masks), images, rows, pairs, seed, full_head)


def _score_test_images(
    model: Model,
    head: Head,
    images: LabeledEmbeddings,
    is_scored: Tensor,
    is_leaked: Tensor,
    rows: np.ndarray,
    pairs: np.ndarray,
    seed: int,
    false_alarm_rate: float,
) -> ClassResult:
    leaked_files = images[is_leaked].paths.tolist()
    if not is_scored.any():
        raise InputError(
            "every test image shares a group with an example (groups from "
            f"{format_truncated_list(images.group_sources)}), "
            f"so the accuracy on new groups cannot be estimated; test on other groups. {GROUPS_HINT} "
            f"{format_argument('groups', 'none')}"
        )
    if leaked_files:
        fitted_images = "examples or unlabeled images," if head.unlabeled else "examples"
        logger.warning(
            f"These images are {fitted_images} or share a group with one, and are not "
            f"scored:{format_list(leaked_files, 5)}"
        )
    _validate_unseen(head.scorer.training_hashes, images[is_scored])
    if len(head.examples.labels) == 1:
        scored_rows = rows[is_scored.cpu().numpy()]
        result = score_detection(model, head, images[is_scored], scored_rows, false_alarm_rate)
    else:
        result = score_folds([Fold(head, images[is_scored], is_scored)], 0, images, rows, pairs, seed)
    result.leaked_files = leaked_files
    return result


def _validate_held_out_classes(images: LabeledEmbeddings, is_held_out: Tensor) -> None:
    scored_classes = set(images.targets[is_held_out].tolist())
    if len(scored_classes) >= 2:
        return
    sizes, group_counts = images.class_sizes.tolist(), images.group_counts.tolist()
    descriptions = [
        f"{label}: {format_count(sizes[index], 'image')} in {format_count(group_counts[index], 'group')}"
        for index, label in enumerate(images.labels)
        if index not in scored_classes
    ]
    hint = (
        f"\nThe groups are from {format_truncated_list(images.group_sources)}. {GROUPS_HINT} "
        f"{format_argument('groups', 'none')}"
        if images.group_sources
        else ""
    )
    raise InputError(
        "the balanced accuracy cannot be estimated: it needs 2 classes that each have a group to hold out "
        "and another to fit on. A class with a single image or group cannot be estimated on new groups; "
        f"add independent images of:{format_list(descriptions, 20)}{hint}"
    )


def _validate_unseen(hashes: TrainingHashes, queries: LabeledEmbeddings) -> None:
    if paths := queries[queries.mark_training_images(hashes)].paths.tolist():
        raise InputError(
            "the model was trained on these images, so it cannot be scored on them; give others:"
            + format_list(paths, 5)
        )


def _validate_label_spelling(saved_labels: list[str], labels: list[str]) -> None:
    def normalize_label(label: str) -> str:
        return re.sub(r"[\s_-]+", "", label).casefold()

    unused = {normalize_label(label): label for label in set(saved_labels) - set(labels)}
    new_labels = sorted(set(labels) - set(saved_labels))
    if renames := [
        f"{label} to {unused[key]}" for label in new_labels if (key := normalize_label(label)) in unused
    ]:
        raise InputError(
            f"the classifier spells these classes another way; rename:{format_list(renames, 10)}"
        )
