"""Selective classification: a confidence threshold above which predictions reach a target precision.

Precision is the fraction of accepted predictions that are correct, and coverage is the fraction accepted.
Thresholds are tested as in Learn then Test (Angelopoulos et al. 2021), by multi-start fixed-sequence testing
of Clopper-Pearson bounds. For a fixed classifier and independent images, the chance of selecting a threshold
that misses the target is at most SIGNIFICANCE_LEVEL. The images of a group count as perfectly correlated.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..core.errors import InputError
from ..core.formatting import format_count

SIGNIFICANCE_LEVEL = 0.05
START_SPACING = 2  # one more sequence of tests for each such factor above the smallest usable sample size
# For the advice in a refusal: the multiples of the data, and the lower targets, that are tried.
SAMPLE_SIZE_FACTORS = 1.1 ** np.arange(1, 50)
FALLBACK_TARGETS = np.arange(99, 49, -1) / 100


@dataclass(frozen=True)
class OperatingPoint:
    """A threshold, and the held-out coverage and precision of the confidences that are at least as high."""

    threshold: float
    coverage: float
    precision: float


class RiskCoverageCurve(NamedTuple):
    """The risk-coverage curve, with an entry for each distinct confidence, in descending order."""

    thresholds: np.ndarray
    coverages: np.ndarray
    precisions: np.ndarray
    effective_sizes: np.ndarray


def find_operating_point(
    confidences: np.ndarray, correct: np.ndarray, groups: np.ndarray, target_precision: float
) -> OperatingPoint | None:
    """Find the lowest threshold whose precision is significantly above `target_precision`.

    Args:
        confidences: [N], the probability of each held-out image's predicted class.
        correct: [N], whether that class is the true one.
        groups: [N] group IDs.
        target_precision: Between 0 and 1.

    Returns:
        None if these predictions support no threshold. `describe_shortfall` then says why.
    """
    return _select_threshold(compute_risk_coverage_curve(confidences, correct, groups), target_precision)


def fit_operating_point(
    confidences: np.ndarray, correct: np.ndarray, groups: np.ndarray, target_precision: float
) -> OperatingPoint:
    """Return the result of `find_operating_point`, and raise InputError if there is none."""
    if point := find_operating_point(confidences, correct, groups, target_precision):
        return point
    raise InputError(describe_shortfall(confidences, correct, groups, target_precision))


def describe_shortfall(
    confidences: np.ndarray, correct: np.ndarray, groups: np.ndarray, target_precision: float
) -> str:
    """Say how many examples `target_precision` needs, and which target these predictions do support."""
    curve, count = compute_risk_coverage_curve(confidences, correct, groups), len(confidences)
    message = (
        f"a precision of {target_precision:g} needs at least {count_required_examples(target_precision):,} "
        f"independent examples, and more if some are misclassified; {format_count(count, 'example')} could "
        "be held out"
    )
    if count:
        message += f", with {format_count(count - int(correct.sum()), 'mistake')}"
        if (effective_size := int(curve.effective_sizes[-1])) < count:
            message += f", and their groups make them worth {effective_size:,} independent ones"
    advice = "Add examples"
    for factor in SAMPLE_SIZE_FACTORS:
        if _select_threshold(
            curve._replace(effective_sizes=factor * curve.effective_sizes), target_precision
        ):
            advice += f" (about {int(float(f'{factor * count:.2g}')):,} in all, if they are like these)"
            break
    else:
        if count and not correct.all():
            advice = (
                "Even the most probable predictions are wrong too often; correct the labels, add examples"
            )
    lower_targets = FALLBACK_TARGETS[target_precision > FALLBACK_TARGETS]
    if supported := next((target for target in lower_targets if _select_threshold(curve, target)), None):
        advice += f", or lower the target to {supported:g}"
    return f"{message}. {advice}"


def count_required_examples(target_precision: float, level: float = SIGNIFICANCE_LEVEL) -> int:
    """Return how many independent predictions, all correct, it takes to show `target_precision`."""
    return math.ceil(math.log(level) / math.log(target_precision))


def compute_risk_coverage_curve(
    confidences: np.ndarray, correct: np.ndarray, groups: np.ndarray
) -> RiskCoverageCurve:
    order = np.argsort(-confidences, stable=True)
    confidences, correct, groups = confidences[order], correct[order], groups[order]
    counts = np.arange(1, len(order) + 1)
    # Kish's effective sample size is n² / sum(group size²). A group's k-th image adds 2k - 1 to that sum.
    by_group, ranks = groups.argsort(stable=True), np.empty_like(counts)
    ranks[by_group] = counts - groups[by_group].searchsorted(groups[by_group])
    columns = (
        confidences,
        counts / len(order),
        correct.cumsum() / counts,
        counts**2 / (2 * ranks - 1).cumsum(),
    )
    is_last_of_tie = np.diff(confidences, append=-np.inf) < 0
    return RiskCoverageCurve(*(column[is_last_of_tie] for column in columns))


def _select_threshold(curve: RiskCoverageCurve, target_precision: float) -> OperatingPoint | None:
    from scipy.special import betainc  # slow to import

    sizes, precisions = curve.effective_sizes, curve.precisions
    # The binomial tail P(X >= size * precision) at the target, extended to fractional counts.
    p_values = betainc(sizes * precisions, sizes * (1 - precisions) + 1, target_precision)
    starts, level = _plan_sequences(sizes, target_precision)
    is_significant = np.append(p_values <= level, False)
    start = max((index for index in starts if is_significant[index]), default=None)
    if start is None:
        return None
    index = start + is_significant[start:].argmin() - 1
    return OperatingPoint(
        *(float(column[index]) for column in (curve.thresholds, curve.coverages, precisions))
    )


def _plan_sequences(sizes: np.ndarray, target_precision: float) -> tuple[list[int], float]:
    """Return the index at which each sequence starts, and their Bonferroni-corrected significance level.

    A sequence stops at its first failure, so with one start a single confident mistake would end the search.
    """
    max_size, min_size = sizes.max(initial=0), count_required_examples(target_precision)
    if max_size < min_size:
        return [], SIGNIFICANCE_LEVEL
    start_count = 1 + int(math.log(max_size / min_size, START_SPACING))
    level = SIGNIFICANCE_LEVEL / start_count
    start_sizes = np.geomspace(count_required_examples(target_precision, level), max_size, start_count)
    return (sizes >= start_sizes[:, None]).argmax(1).tolist(), level
