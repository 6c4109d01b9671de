"""The metrics of held-out predictions on a user's classes."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.statistics import (
    apply_class_weights,
    compute_accuracy_interval,
    compute_auroc,
    compute_balanced_accuracy,
    compute_calibration_error,
)
from ..methods.method import rank_within_class
from ..model.embeddings import LabeledEmbeddings
from ..model.head import Head
from .coverage import compute_coverage
from .results import (
    ClassResult,
    ClassScore,
    Confusion,
    DuplicatePair,
    HeldOutPrediction,
    LearningCurvePoint,
    Metrics,
    Misclassification,
    NearestExample,
)

CURVE_SAMPLE_COUNT = 10  # support sets over all folds, for each point of the learning curve
CURVE_MAX_SHOT_FRACTION = 0.75  # relative to the size of the largest class
MIN_SUSPECT_PROBABILITY = 0.8  # a misclassification this confident is listed as a possible label error
MAX_LISTED_ERRORS = 100
MIN_AUROC_IMAGES = 10
NEAREST_EXAMPLES_PER_CLASS = 2


@dataclass
class Fold:
    """A fitted head and its held-out queries."""

    head: Head
    queries: LabeledEmbeddings
    mask: Tensor  # [N], True for the images that are `queries`


def score_folds(
    folds: Iterable[Fold],
    fold_count: int,
    images: LabeledEmbeddings,
    rows: np.ndarray,
    pairs: np.ndarray,
    seed: int,
    full_head: Head | None = None,
) -> ClassResult:
    """Pool the predictions of all folds.

    Args:
        folds: Consumed one at a time, since each may hold a model of its own.
        fold_count: 0 for a single test set.
        images: All N images, with their groups.
        rows: [N], each image's index in the caller's input, which may have had exact duplicates.
        pairs: [pair_count, 2] near-duplicates, as indices into `images`.
        seed: The seed of the learning curve and the open-set AUROC.
        full_head: See `compute_coverage`.
    """
    predicted, confidence = np.full(len(images), -1), np.zeros(len(images), np.float32)
    rng, repeat_count = np.random.default_rng(seed), math.ceil(CURVE_SAMPLE_COUNT / max(1, fold_count))
    curve: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    fold_indices, calibrated = np.zeros(len(images), int), True
    aurocs, examples_per_class = [], []
    nearest_indices: dict[int, list[int]] = {}
    for fold_index, fold in enumerate(folds):
        head, mask = fold.head, fold.mask.cpu().numpy()
        best = head.compute_probabilities(fold.queries.embeddings).max(1)
        confidence[mask], predicted[mask] = best.values.cpu(), best.indices.cpu()
        fold_indices[mask], calibrated = fold_index, calibrated and head.calibrated
        nearest_indices |= _find_nearest_examples(fold, images, best.indices, best.values)
        examples_per_class.append(len(head.examples) / max(1, len(head.support_classes)))
        # Subsampling the examples is meaningless if the encoder was trained on all of them.
        if len(head.examples) and not head.examples.mark_training_images(head.scorer.training_hashes).any():
            for _ in range(repeat_count):
                for shot, is_correct in _iter_learning_curve(fold, rng):
                    curve[shot].append((is_correct, fold.queries.targets))
                aurocs.append(compute_open_set_auroc(head, fold.queries, rng))

    scored = np.flatnonzero(predicted >= 0)
    targets, groups = (values.cpu().numpy()[scored] for values in (images.targets, images.groups))
    correct = predicted[scored] == targets
    accuracy = compute_balanced_accuracy(correct, targets)
    low, high = compute_accuracy_interval(correct, targets, groups, cross_validated=fold_count > 0)
    metrics = {
        "accuracy": accuracy,
        "ci95": max(accuracy - low, high - accuracy),
        "calibration_error": compute_calibration_error(confidence[scored], correct),
    }
    if len(scored) >= MIN_AUROC_IMAGES and not np.isnan(aurocs).all():
        metrics["unknown_auroc"] = float(np.nanmean(aurocs))
    classes = _score_classes(images.labels, targets, predicted[scored])
    errors = _list_errors(images, rows, scored[~correct], predicted, confidence, nearest_indices)
    listed_errors = errors[:MAX_LISTED_ERRORS]
    return ClassResult(
        metrics=Metrics(**{name: round(float(value), 5) for name, value in metrics.items()}),
        interval=[round(low, 5), round(high, 5)],
        fold_count=fold_count,
        image_count=len(scored),
        image_accuracy=round(float(correct.mean()), 5),
        group_count=len(images.groups.unique() if fold_count else np.unique(groups)),
        group_sources=images.group_sources,
        classes=classes,
        unscored_labels=[label for label in images.labels if label not in classes],
        learning_curve=[
            LearningCurvePoint(shot=shot, accuracy=round(_compute_pooled_accuracy(curve[shot]), 5))
            for shot in sorted(curve)
            if len(curve[shot]) == len(curve[1])
        ],
        examples_per_class=round(float(np.mean(examples_per_class)), 1),
        coverage=compute_coverage(confidence[scored], correct, groups, calibrated, full_head),
        confusions=_count_confusions(errors),
        errors=listed_errors,
        suspected_label_errors=[
            error for error in listed_errors if error.probability >= MIN_SUSPECT_PROBABILITY
        ],
        near_duplicates=[
            DuplicatePair(files=images.paths[pair].tolist(), rows=rows[pair].tolist())
            for pair in np.unique(np.sort(pairs), axis=0)
        ],
        sample_accuracies=apply_class_weights(correct, targets).round(6).tolist(),
        sample_rows=rows[scored].tolist(),
        sample_groups=np.unique(groups, return_inverse=True)[1].tolist(),
        sample_predictions=[
            HeldOutPrediction(
                images.labels[predicted[index]], float(confidence[index]), int(fold_indices[index])
            )
            for index in scored
        ],
    )


def _score_classes(
    labels: Sequence[Hashable], targets: np.ndarray, predicted: np.ndarray
) -> dict[Hashable, ClassScore]:
    counts = (
        np.bincount(values, minlength=len(labels)).tolist()
        for values in (targets, predicted, targets[targets == predicted])
    )
    return {
        label: ClassScore(
            image_count=size,
            recall=round(correct_count / size, 5),
            precision=round(correct_count / predicted_count, 5) if predicted_count else None,
        )
        for label, size, predicted_count, correct_count in zip(labels, *counts, strict=True)
        if size
    }


def _find_nearest_examples(
    fold: Fold, images: LabeledEmbeddings, predicted: Tensor, confidence: Tensor
) -> dict[int, list[int]]:
    """Map a fold's most confident errors to their nearest examples of the predicted and the true class.

    Keys and values index `images`. The similarity is the cosine of the last layer's features.
    """
    examples, queries = fold.head.examples, fold.queries
    index_by_hash = {pixel_hash: index for index, pixel_hash in enumerate(images.pixel_hashes.tolist())}
    example_indices = [index_by_hash.get(pixel_hash, -1) for pixel_hash in examples.pixel_hashes.tolist()]
    if -1 in example_indices:  # a saved classifier stores no images
        return {}
    errors = (predicted != queries.targets).nonzero()[:, 0]
    errors = errors[confidence[errors].argsort(descending=True, stable=True)[:MAX_LISTED_ERRORS]]
    dimension = queries.embeddings.shape[1] // fold.head.scorer.feature_group_count
    features = examples.embeddings[:, :dimension]
    cosines = F.normalize(queries.embeddings[errors, :dimension]) @ features.T / features.norm(dim=1)
    query_indices, nearest_indices = fold.mask.nonzero()[:, 0].tolist(), {}
    for error, order in zip(errors.tolist(), cosines.argsort(descending=True, stable=True), strict=True):
        nearest_indices[query_indices[error]] = [
            example_indices[index]
            for target in (predicted[error], queries.targets[error])
            for index in order[examples.targets[order] == target][:NEAREST_EXAMPLES_PER_CLASS].tolist()
        ]
    return nearest_indices


def _list_errors(
    images: LabeledEmbeddings,
    rows: np.ndarray,
    indices: np.ndarray,
    predicted: np.ndarray,
    confidence: np.ndarray,
    nearest_indices: dict[int, list[int]],
) -> list[Misclassification]:
    labels = [images.labels[target] for target in images.targets.tolist()]
    return [
        Misclassification(
            file=str(images.paths[index]),
            row=int(rows[index]),
            label=labels[index],
            predicted_label=images.labels[predicted[index]],
            probability=round(float(confidence[index]), 4),
            nearest_examples=[
                NearestExample(file=str(images.paths[example]), row=int(rows[example]), label=labels[example])
                for example in nearest_indices.get(index, [])
            ],
        )
        for index in indices[np.argsort(-confidence[indices], kind="stable")]
    ]


def _count_confusions(errors: list[Misclassification]) -> list[Confusion]:
    counts = Counter((error.label, error.predicted_label) for error in errors)
    return [
        Confusion(label=label, predicted_label=predicted_label, image_count=count)
        for (label, predicted_label), count in counts.most_common()
    ]


def _iter_learning_curve(fold: Fold, rng: np.random.Generator) -> Iterator[tuple[int, Tensor]]:
    """Yield which queries are correct with at most 1, 2, 4 ... random examples per class."""
    shuffled = fold.head.examples[rng.permutation(len(fold.head.examples))]
    ranks, shot = rank_within_class(shuffled.targets), 1
    while shot == 1 or shot <= CURVE_MAX_SHOT_FRACTION * int(shuffled.class_sizes.max()):
        head = Head.fit_uncalibrated(fold.head.scorer, shuffled[ranks < shot], fold.head.unlabeled)
        yield shot, head.compute_probabilities(fold.queries.embeddings).argmax(1) == fold.queries.targets
        shot *= 2


def _compute_pooled_accuracy(samples: list[tuple[Tensor, Tensor]]) -> float:
    return compute_balanced_accuracy(
        *(torch.cat(parts).cpu().numpy() for parts in zip(*samples, strict=True))
    )


def compute_open_set_auroc(head: Head, queries: LabeledEmbeddings, rng: np.random.Generator) -> float:
    """Leave out half of the classes, and measure how well similarity separates their queries.

    Returns:
        The AUROC, or NaN if the queries are all known or all unknown.
    """
    known_classes = head.support_classes[
        rng.permutation(len(head.support_classes))[: (len(head.support_classes) + 1) // 2].tolist()
    ]
    is_known = torch.isin(queries.targets, known_classes).cpu().numpy()
    if is_known.all() or not is_known.any():
        return math.nan
    known_head = Head.fit_uncalibrated(
        head.scorer, head.examples[torch.isin(head.examples.targets, known_classes)]
    )
    logits = known_head.compute_logits(queries.embeddings)
    similarity = known_head.compute_top_class_similarity(queries.embeddings, logits).cpu().numpy()
    return compute_auroc(similarity[is_known], similarity[~is_known])
