"""Point estimates and 95% confidence intervals of an accuracy, and of a difference of two."""

from typing import NamedTuple

from ..core.statistics import (
    combine_half_widths,
    compute_ci_half_width,
    compute_episode_half_width,
    compute_paired_half_width,
)
from .run_groups import Scores

STORED_DECIMALS = 5  # as in metrics.json


class Estimate(NamedTuple):
    """An accuracy, or a difference of two, with its 95% confidence interval."""

    value: float
    half_width: float  # NaN for a single sample
    variance_sources: list[str]  # what the interval is over, such as seeds and classes
    paired: bool = True
    episode_half_width: float | None = None  # of an accuracy, over episodes alone

    @property
    def interval_unit(self) -> str:
        return " and ".join(self.variance_sources)

    @property
    def has_second_interval(self) -> bool:
        """Whether `half_width` is another interval than `episode_half_width`."""
        return self.episode_half_width is not None and self.variance_sources != ["episodes"]

    @property
    def interval_label(self) -> str:
        return f"episodes ({self.interval_unit})" if self.has_second_interval else self.interval_unit

    @property
    def includes_zero(self) -> bool:
        return abs(self.value) <= self.half_width


def estimate_accuracy(scores: Scores) -> Estimate:
    """Estimate the mean accuracy: over seeds if there are enough, and otherwise over samples."""
    value, sample_means = float(scores.values.mean()), scores.sample_means
    if scores.image_half_width is not None:  # more seeds do not reduce the sampling error of the images
        return Estimate(value, scores.image_half_width, [scores.unit])
    episode_width = None
    if scores.unit == "episodes" and len(sample_means) > 1:
        episode_width = round(compute_episode_half_width(sample_means), STORED_DECIMALS)
    unit, samples = ("seeds", scores.seed_means) if scores.has_enough_seeds else (scores.unit, sample_means)
    sources = [unit, "classes"] if scores.class_means else [unit]
    width = compute_ci_half_width(samples, *scores.class_means)
    if episode_width is not None and not scores.has_enough_seeds:  # as in the run's metrics.json
        width = round(min(1.0, width), STORED_DECIMALS) if scores.class_means else episode_width
    return Estimate(value, width, sources, episode_half_width=episode_width)


def estimate_difference(baseline: Scores, candidate: Scores) -> Estimate:
    """Estimate `candidate` minus `baseline`, paired if both were scored on the same samples."""
    value, both = float(candidate.values.mean() - baseline.values.mean()), (baseline, candidate)
    has_seeds = baseline.has_enough_seeds and candidate.has_enough_seeds
    seed_means = [baseline.seed_means, candidate.seed_means] if has_seeds else []
    sources = ["seeds", candidate.unit] if has_seeds else [candidate.unit]

    if baseline.pairing_key != candidate.pairing_key:
        class_means = baseline.class_means + candidate.class_means
        width = compute_ci_half_width(
            baseline.sample_means, candidate.sample_means, *seed_means, *class_means
        )
        if baseline.image_half_width is not None and candidate.image_half_width is not None:
            # Only the stored intervals account for groups of correlated images.
            width = max(width, combine_half_widths(baseline.image_half_width, candidate.image_half_width))
        return Estimate(value, width, [*sources, "classes"] if class_means else sources, paired=False)

    differences = candidate.sample_means - baseline.sample_means
    if candidate.image_half_width is not None:
        image_width = max(compute_paired_half_width(differences, scores.image_groups) for scores in both)
        seed_width = compute_ci_half_width(*seed_means) if has_seeds else 0
        return Estimate(value, combine_half_widths(image_width, seed_width), sources)

    class_differences = [
        new - old for old, new in zip(baseline.class_means, candidate.class_means, strict=False)
    ]
    width = compute_ci_half_width(*(seed_means or [differences]), *class_differences)
    unit = "seeds" if has_seeds else candidate.unit
    return Estimate(value, width, [unit, "classes"] if class_differences else [unit])
