"""Classification metrics and 95% confidence intervals."""

import math
from collections.abc import Sequence

import numpy as np

Z_95 = 1.96


def compute_balanced_accuracy(correct: np.ndarray, targets: np.ndarray) -> float:
    """Return the mean of the per-class recalls, from `correct` [N] and class indices `targets` [N]."""
    return float(np.mean(apply_class_weights(correct, targets)))


def apply_class_weights(values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Scale per-image `values` [N] so that their plain mean gives every class the same weight."""
    class_sizes = np.bincount(targets)
    return values * len(targets) / (np.count_nonzero(class_sizes) * class_sizes[targets])


def compute_auroc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Return the probability that a positive's score exceeds a negative's. A tie counts half."""
    negatives = np.sort(negative_scores, axis=None)
    ranks = np.searchsorted(negatives, positive_scores) + np.searchsorted(negatives, positive_scores, "right")
    return float(ranks.mean() / (2 * len(negatives)))


def compute_calibration_error(confidence: np.ndarray, correct: np.ndarray, bin_count: int = 15) -> float:
    """Return the expected calibration error (ECE), over equal-width confidence bins."""
    bins = np.minimum((confidence.ravel() * bin_count).astype(int), bin_count - 1)
    return float(np.abs(np.bincount(bins, (confidence - correct).ravel())).sum() / confidence.size)


def compute_episode_half_width(accuracies: np.ndarray) -> float:
    """Return the half-width that few-shot papers report: 1.96 standard errors over episodes."""
    deviation = accuracies.std(ddof=1) if len(accuracies) > 1 else 0.5  # the maximum for an accuracy
    return float(Z_95 * deviation / np.sqrt(len(accuracies)))


def compute_ci_half_width(*samples: np.ndarray) -> float:
    """Return the half-width of Student's t interval for a mean, or Welch's for a sum of independent means.

    Returns:
        NaN if a sample has fewer than 2 values.
    """
    from scipy.special import stdtrit  # slow to import

    sizes = np.array([len(sample) for sample in samples])
    if sizes.min() < 2:
        return math.nan
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes + 1e-30
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    return float(stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variances.sum()))


def combine_half_widths(first: float, second: float) -> float:
    """Return the half-width for a sum or difference of two independent estimates."""
    return float(np.hypot(first, second))


def compute_paired_half_width(differences: np.ndarray, groups: Sequence[int] | None = None) -> float:
    """Return the 95% half-width of a mean of paired per-image differences, clustered by group."""
    indices = np.arange(len(differences)) if groups is None else np.asarray(groups)
    sizes = np.bincount(indices)
    residuals = np.bincount(indices, differences - differences.mean()) / sizes.mean()
    # Add pseudo-observations of 1 and -1 (Bonett and Price 2012), so that the variance is never zero.
    samples = np.append(differences.mean() + residuals, [1, -1])
    return round(float(Z_95 * samples.std(ddof=1) / np.sqrt(len(samples))), 5)


def compute_accuracy_interval(
    correct: np.ndarray, targets: np.ndarray, groups: np.ndarray | None = None, cross_validated: bool = False
) -> tuple[float, float]:
    """Compute Wilson's 95% interval for the balanced accuracy, at the effective sample size.

    Args:
        correct: [N], whether each image was classified correctly.
        targets: [N] class indices.
        groups: [N] group IDs. By default the images are independent.
        cross_validated: Whether the scored images were also each other's examples.
    """
    accuracy = compute_balanced_accuracy(correct, targets)
    groups = np.arange(len(targets)) if groups is None else np.unique(groups, return_inverse=True)[1]
    size = _estimate_effective_size(correct - accuracy, accuracy, targets, groups)
    if cross_validated:
        # Two similar images then decide each other's prediction. That about doubles the variance at chance
        # level, and matters less as the other examples become informative.
        chance_error = 1 - 1 / len(np.unique(targets))
        size /= 1 + min(1, (1 - accuracy) / chance_error)
    center = (accuracy + Z_95**2 / (2 * size)) / (1 + Z_95**2 / size)
    variance = max(0, accuracy * (1 - accuracy)) / size + (Z_95 / (2 * size)) ** 2
    half_width = Z_95 * math.sqrt(variance) / (1 + Z_95**2 / size)
    return max(0.0, float(center - half_width)), min(1.0, float(center + half_width))


def _estimate_effective_size(
    residuals: np.ndarray, accuracy: float, targets: np.ndarray, groups: np.ndarray
) -> float:
    """The size that the cluster-robust variance implies, between Kish's sizes for groups and for images."""
    from scipy.special import stdtrit  # slow to import

    weights = apply_class_weights(np.ones(len(targets)), targets) / len(targets)
    image_size, group_size = 1 / np.sum(weights**2), 1 / np.sum(np.bincount(groups, weights) ** 2)
    variance = np.sum(np.bincount(groups, weights * residuals) ** 2)
    if group_size < 2 or variance < 1e-12:
        return float(group_size)
    # With few groups that variance is itself uncertain, hence Student's t.
    variance *= group_size / (group_size - 1) * (stdtrit(group_size - 1, 0.975) / Z_95) ** 2
    return float(np.clip(accuracy * (1 - accuracy) / variance, group_size, image_size))


def sample_evenly(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices below `count`."""
    return np.linspace(0, count, min(count, max_count), endpoint=False).astype(int)
