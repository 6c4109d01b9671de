"""Selective classification on held-out predictions: precision against coverage."""

from contextlib import suppress

import numpy as np

from ..core.errors import InputError
from ..model.head import Head
from ..model.precision import (
    OperatingPoint,
    compute_risk_coverage_curve,
    count_required_examples,
    find_operating_point,
)
from .results import Coverage, CoveragePoint, PrecisionTarget

TARGET_PRECISIONS = (0.9, 0.95, 0.98, 0.99)
MAX_CURVE_POINTS = 100


def compute_coverage(
    confidences: np.ndarray,
    correct: np.ndarray,
    groups: np.ndarray,
    calibrated: bool,
    full_head: Head | None = None,
) -> Coverage:
    """Return the accuracy-coverage curve, and the coverage at each of `TARGET_PRECISIONS`.

    Args:
        confidences: [N], the probability of each held-out image's predicted class.
        correct: [N], whether that class is the true one.
        groups: [N] group IDs.
        calibrated: Whether every fold's head was calibrated.
        full_head: The head that `fit` would save for these images. If given, it supplies the thresholds,
            since a borderline target could otherwise pass in only one of `evaluate` and `fit`.
    """
    thresholds, coverages, precisions, _ = compute_risk_coverage_curve(confidences, correct, groups)
    targets = []
    for precision in TARGET_PRECISIONS:
        if full_head:
            point = _find_stored_point(full_head, precision)
        else:
            point = find_operating_point(confidences, correct, groups, precision)
        targets.append(
            PrecisionTarget(
                precision=precision,
                coverage=round(point.coverage, 5) if point else 0,
                threshold=point.threshold if point else None,
                hindsight_coverage=round(float(coverages[precisions >= precision].max(initial=0)), 5),
                min_groups=count_required_examples(precision),
            )
        )
    indices = np.unique(np.linspace(0, len(thresholds) - 1, MAX_CURVE_POINTS).round().astype(int))
    points = np.column_stack([thresholds, coverages, precisions])[indices].round(5).tolist()
    curve = [CoveragePoint(threshold=row[0], coverage=row[1], precision=row[2]) for row in points]
    return Coverage(calibrated=calibrated, matches_fit=bool(full_head), targets=targets, curve=curve)


def _find_stored_point(head: Head, precision: float) -> OperatingPoint | None:
    if len(head.examples) >= count_required_examples(precision):  # otherwise, skip the cross-validation
        with suppress(InputError):
            return head.fit_thresholds(0, precision).operating_point
    return None
