"""Evaluating a one-class classifier as a detector, for which every other class is an anomaly."""

import logging

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.statistics import (
    apply_class_weights,
    compute_accuracy_interval,
    compute_auroc,
    compute_balanced_accuracy,
)
from ..model.anomaly import DEFAULT_FALSE_ALARM_RATE, AnomalyHead, iter_pixels
from ..model.embeddings import LabeledEmbeddings
from ..model.groups import sample_holdout
from ..model.head import Head
from ..model.model import Model
from .class_metrics import MAX_LISTED_ERRORS
from .results import ClassResult, ClassScore, Detection, HeldOutPrediction, Metrics, Misclassification

logger = logging.getLogger(__name__)

NORMAL_TEST_FRACTION = 0.5  # of the normal class's groups, if the test set has none


def select_test_images(images: LabeledEmbeddings, is_test: Tensor, normal_class: int) -> Tensor:
    """Extend the mask `is_test` [N], so that it has both anomalies and normal images."""
    is_normal = images.targets == normal_class
    selected = is_test.clone() if (is_test & ~is_normal).any() else is_test | ~is_normal
    if (is_test & is_normal).any():
        return selected
    logger.info(f"Half of the groups of {images.labels[normal_class]!r} are held out, to count false alarms.")
    selected[is_normal] = selected.new_tensor(sample_holdout(images[is_normal], NORMAL_TEST_FRACTION))
    return selected


def score_detection(
    model: Model, head: Head, images: LabeledEmbeddings, rows: np.ndarray, false_alarm_rate: float = 0
) -> ClassResult:
    """Measure how well a one-class head rejects the other classes.

    Args:
        model: The model that embedded the images.
        head: Fitted on none of the groups of `images`.
        images: N test images.
        rows: [N], each image's index in the caller's input.
        false_alarm_rate: The target that sets the threshold. With 0, the head's own or else the default.

    Raises:
        InputError: If `images` lack the normal class, or have no other.
    """
    normal_label, labels = str(head.examples.labels[0]), np.array(images.labels)[images.targets.tolist()]
    is_anomaly, groups = labels != normal_label, images.groups.cpu().numpy()
    if is_anomaly.all() or not is_anomaly.any():
        raise InputError(
            f"a one-class classifier is evaluated on new images of {normal_label!r} and of other classes; "
            f"add test images of {'that class' if is_anomaly.all() else 'anomalies'}"
        )
    target_rate = false_alarm_rate or head.false_rejection_rate or DEFAULT_FALSE_ALARM_RATE
    threshold = float(head.compute_thresholds(target_rate)[0])
    similarities = _compute_similarities(model, head, images)
    is_rejected = similarities < threshold
    correct, targets = is_rejected == is_anomaly, is_anomaly.astype(int)
    accuracy = compute_balanced_accuracy(correct, targets)
    low, high = compute_accuracy_interval(correct, targets, groups)
    auroc = round(compute_auroc(similarities[~is_anomaly], similarities[is_anomaly]), 5)
    # The highest threshold that rejects at most `target_rate` of the normal test images.
    exact_threshold = np.sort(similarities[~is_anomaly])[int(target_rate * (~is_anomaly).sum())]

    def estimate_rejection(mask: np.ndarray) -> list[float]:
        limits = compute_accuracy_interval(is_rejected[mask], np.zeros(mask.sum(), int), groups[mask])
        return np.round([is_rejected[mask].mean(), *limits], 5).tolist()

    caught, *caught_interval = estimate_rejection(is_anomaly)
    false_alarms, *false_alarm_interval = estimate_rejection(~is_anomaly)
    predicted = np.where(is_rejected, "", normal_label).tolist()
    errors = [
        index for index in np.argsort(-abs(similarities - threshold), stable=True) if not correct[index]
    ]
    return ClassResult(
        metrics=Metrics(
            accuracy=round(accuracy, 5),
            ci95=round(max(accuracy - low, high - accuracy), 5),
            unknown_auroc=auroc,
        ),
        detection=Detection(
            normal_label=normal_label,
            auroc=auroc,
            target_rate=target_rate,
            threshold=threshold,
            caught=caught,
            caught_interval=caught_interval,
            false_alarms=false_alarms,
            false_alarm_interval=false_alarm_interval,
            hindsight_caught=round(float((similarities[is_anomaly] < exact_threshold).mean()), 5),
        ),
        interval=[round(low, 5), round(high, 5)],
        fold_count=0,
        image_count=len(images),
        group_count=len(np.unique(groups)),
        group_sources=images.group_sources,
        classes={
            label: ClassScore(image_count=int(mask.sum()), recall=round(float(correct[mask].mean()), 5))
            for label in images.labels
            if (mask := labels == label).any()
        },
        examples_per_class=len(head.examples),
        errors=[
            Misclassification(
                file=str(images.paths[index]),
                row=int(rows[index]),
                label=str(labels[index]),
                predicted_label=predicted[index],
                probability=1.0,
            )
            for index in errors[:MAX_LISTED_ERRORS]
        ],
        sample_accuracies=apply_class_weights(correct, targets).round(6).tolist(),
        sample_rows=rows.tolist(),
        sample_groups=np.unique(groups, return_inverse=True)[1].tolist(),
        sample_predictions=[
            HeldOutPrediction(label, 1.0, 0, similarity)
            for label, similarity in zip(predicted, similarities.tolist(), strict=True)
        ],
    )


def _compute_similarities(model: Model, head: Head, images: LabeledEmbeddings) -> np.ndarray:
    queries = images.embeddings
    if isinstance(head, AnomalyHead):
        queries = torch.cat([head.embed_queries(model, image[None]) for image in iter_pixels(model, images)])
    return (
        head.compute_similarity(queries, torch.zeros_like(images.targets)[:, None])[:, 0]
        .cpu()
        .double()
        .numpy()
    )
