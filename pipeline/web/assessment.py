"""Cross-validating a session's labels: the accuracy on its random sample, and the likely label errors."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from ..model.head import Head

FOLD_COUNT = 5
MIN_SAMPLE_SIZE = 6  # below it, the interval spans most of the scale
# A label is suspect if another class is this many times as probable, and its own class has this many groups.
MIN_SUSPECT_ODDS = 10.0
MIN_SUSPECT_GROUP_COUNT = 3


@dataclass
class AccuracyEstimate:
    """The fraction of a random sample that is classified correctly, with its 95% interval."""

    value: float
    low: float
    high: float
    sample_size: int
    group_count: int  # in the sample


@dataclass
class Suspect:
    """A label that the other examples contradict."""

    label: str
    predicted_label: str
    probability: float


@dataclass
class Assessment:
    """The result of `assess_head`."""

    accuracy: AccuracyEstimate | None = None
    suspects: dict[str, Suspect] = field(default_factory=dict)  # by image name, the most likely error first


def assess_head(head: Head, sample_names: Collection[str], calibration_factor: float) -> Assessment:
    """Predict each example from the others, holding out its whole group.

    Active learning selects hard and typical images, so only a random sample estimates the accuracy. Each
    call predicts the sample again from the current labels: predictions made on arrival would describe
    earlier, worse classifiers.

    Args:
        head: With grouped examples, whose paths are the image names.
        sample_names: The examples that are a uniform random sample of the images.
        calibration_factor: The ratio of the calibrated logit scale to the model's own.
    """
    examples = head.examples
    can_hold_out = ~examples.mark_training_images(head.scorer.training_hashes).cpu().numpy()
    is_sample = np.array([name in sample_names for name in examples.paths], bool) & can_hold_out
    groups, targets = examples.groups.cpu().numpy(), examples.targets.cpu().numpy()
    probabilities = _predict_out_of_fold(head, _assign_folds(groups, is_sample), calibration_factor).numpy()
    predictions, confidences = probabilities.argmax(1), probabilities.max(1)

    assessment = Assessment()
    if is_sample.sum() >= MIN_SAMPLE_SIZE:
        is_correct = (predictions == targets) & (confidences > 0)
        assessment.accuracy = estimate_accuracy(is_correct[is_sample], groups[is_sample])

    own_probabilities = probabilities[np.arange(len(targets)), targets]
    has_enough_groups = examples.group_counts.cpu().numpy()[targets] >= MIN_SUSPECT_GROUP_COUNT
    rows = np.flatnonzero((confidences > MIN_SUSPECT_ODDS * own_probabilities) & has_enough_groups)
    for row in rows[(own_probabilities / confidences.clip(1e-9))[rows].argsort(stable=True)]:
        label, predicted_label = examples.labels[targets[row]], examples.labels[predictions[row]]
        assessment.suspects[examples.paths[row]] = Suspect(label, predicted_label, float(confidences[row]))
    return assessment


def estimate_accuracy(is_correct: np.ndarray, groups: np.ndarray) -> AccuracyEstimate:
    """Compute the Clopper-Pearson interval, at Kish's effective number of groups.

    Wilson's interval, which `compute_accuracy_interval` uses, covers too rarely with 10 or 20 images.
    """
    accuracy, group_sizes = float(is_correct.mean()), np.unique(groups, return_counts=True)[1]
    size = len(groups) ** 2 / np.sum(group_sizes**2)
    successes, failures = accuracy * size, (1 - accuracy) * size
    low = float(betaincinv(successes, failures + 1, 0.025)) if successes else 0.0
    high = float(betaincinv(successes + 1, failures, 0.975)) if failures else 1.0
    return AccuracyEstimate(accuracy, low, high, len(groups), len(group_sizes))


def _assign_folds(groups: np.ndarray, is_sample: np.ndarray) -> np.ndarray:
    """Return [N] fold indices. The sample has folds of its own, so that few labels are withheld from it.

    Unlike in `model.groups.assign_folds`, a class's only example is held out too: its error stands for the
    classes that have no example yet.
    """
    _, indices = np.unique(groups, return_inverse=True)
    has_sample = np.bincount(indices, is_sample) > 0
    ranks = np.where(has_sample, has_sample.cumsum(), (~has_sample).cumsum())
    return (ranks % FOLD_COUNT + FOLD_COUNT * has_sample)[indices]


def _predict_out_of_fold(head: Head, folds: np.ndarray, calibration_factor: float) -> Tensor:
    """Return probabilities [N, classes], which are all 0 for an example that nothing else can predict."""
    examples = head.examples
    probabilities = torch.zeros(len(examples), len(examples.labels))
    for fold in np.unique(folds):
        mask = torch.from_numpy(folds == fold)
        fold_head = Head.fit_uncalibrated(head.scorer, examples[~mask])
        fold_head.logit_scale *= calibration_factor
        if fold_head.text_prior:
            probabilities[mask] = fold_head.compute_probabilities(examples.embeddings[mask]).cpu()
        elif fold_head.states:
            columns = fold_head.support_classes.cpu()
            probabilities[mask.nonzero(), columns] = fold_head.compute_probabilities(
                examples.embeddings[mask]
            ).cpu()
    return probabilities
