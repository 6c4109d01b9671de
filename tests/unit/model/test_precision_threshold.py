"""The threshold for a target precision, on simulated predictions whose true precision is known."""

import re

import numpy as np
import pytest
from scipy.stats import binomtest

from pipeline.core.errors import InputError
from pipeline.model.precision import OperatingPoint, find_operating_point, fit_operating_point


def create_predictions(count, mistake_indices=()):
    """Return independent predictions, the most confident first."""
    return np.linspace(1, 0.5, count), ~np.isin(np.arange(count), mistake_indices), np.arange(count)


@pytest.mark.parametrize("group_size", [1, 5])
def test_true_precision_meets_the_target_in_95_percent_of_draws(group_size):
    """Confidences are calibrated and uniform in [0.7, 1], so a threshold t has precision (1 + t) / 2."""
    rng, thresholds = np.random.default_rng(0), []
    for _ in range(200):
        confidences = rng.uniform(0.7, 1, 600)
        columns = confidences, rng.random(600) < confidences, np.arange(600)
        if point := find_operating_point(*(column.repeat(group_size) for column in columns), 0.9):
            thresholds.append(point.threshold)
    assert len(thresholds) > 150 and np.median(thresholds) < 0.92
    assert np.mean(np.array(thresholds) < 0.8) <= 0.05


def test_threshold_is_the_last_that_passes_an_exact_binomial_test():
    confidences, correct, groups = create_predictions(57, [47, 50])
    p_values = [binomtest(correct[:n].sum(), n, 0.9, "greater").pvalue for n in range(29, 58)]
    count = 28 + np.argmax(np.array(p_values) > 0.05)
    expected = OperatingPoint(confidences[count - 1], count / 57, correct[:count].mean())
    assert find_operating_point(confidences, correct, groups, 0.9) == expected


def test_one_confident_mistake_does_not_end_the_search():
    assert find_operating_point(*create_predictions(200, [0]), 0.9).coverage == 1


def test_equal_confidences_are_accepted_or_rejected_together():
    _, correct, groups = create_predictions(100, range(80, 100))
    assert find_operating_point(np.ones(100), correct, groups, 0.9) is None


def test_refusal_names_the_required_count_and_a_supported_target():
    assert fit_operating_point(*create_predictions(149), 0.98).coverage == 1
    with pytest.raises(InputError, match=r"at least 149 independent.*148 examples.*target to 0\.97$"):
        fit_operating_point(*create_predictions(148), 0.98)
    with pytest.raises(InputError, match=r"0 examples could be held out\. Add examples$"):
        fit_operating_point(*create_predictions(0), 0.98)


def test_estimated_count_is_about_right_at_the_same_error_rate():
    with pytest.raises(InputError, match="with 2 mistakes") as error:
        fit_operating_point(*create_predictions(40, [0, 20]), 0.9)
    count = int(re.search(r"about (\d+) in all", str(error.value))[1])
    for factor, is_sufficient in ((0.7, False), (1.2, True)):
        size = int(factor * count)
        assert bool(find_operating_point(*create_predictions(size, range(0, size, 20)), 0.9)) == is_sufficient


def test_images_of_a_group_do_not_count_as_independent():
    confidences, correct, groups = create_predictions(200)
    with pytest.raises(InputError, match="worth 20 independent"):
        fit_operating_point(confidences, correct, groups % 20, 0.9)
