"""Open-set rejection: a query is unknown if its nearest example in the predicted class is too dissimilar.

An embedding may concatenate several equally wide feature groups, with the last layer's first.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.constants import SIGLIP_ENCODER
from .embeddings import LabeledEmbeddings

LAST_LAYER_WEIGHT = 3  # each other feature group has weight 1
MULTI_GROUP_DISTANCE_SCALE = 30  # texture features would otherwise compress all similarities to about 0.99
MIN_DISTANCE = 1e-9  # keeps the logarithm finite
COSINE_CHUNK_SIZE = 1 << 24
MIN_TAIL_COUNT = 2  # samples beyond a quantile, for its empirical estimate to suffice

MAX_DISTANCE_DECAY = 0.3  # near-duplicates among the examples would give far more
MAX_DECAY_SAMPLES_PER_CLASS = 32
SUFFICIENT_DECAY_SAMPLE_COUNT = 500  # the remaining classes are skipped

# Quantiles of the similarity between two images of one class, for when too few examples can be held out.
# `python -m benchmarks.user_classes` prints them.
DEFAULT_SIMILARITY_QUANTILES = {
    SIGLIP_ENCODER: [
        *(0.607, 0.633, 0.655, 0.677, 0.700, 0.726, 0.756, 0.782, 0.804, 0.818),
        *(0.830, 0.841, 0.851, 0.859, 0.868, 0.876, 0.885, 0.895, 0.907),
    ]
}


class NearestExampleIndex:
    """Exact nearest-neighbor search within each class of a support set.

    A class's embeddings are normalized on its first query, and cached. Threads may share an index: at worst,
    two of them compute the same entry.
    """

    def __init__(self, examples: LabeledEmbeddings, feature_group_count: int) -> None:
        self._examples, self._feature_group_count = examples, feature_group_count
        self._has_examples = examples.class_sizes > 0
        self._normalized_by_class: dict[int, Tensor] = {}

    def compute_similarity(self, queries: Tensor, classes: Tensor) -> Tensor:
        """Compute each query's similarity to the nearest example of each of its classes.

        Args:
            queries: [Q, D] embeddings.
            classes: [Q, K] class indices.

        Returns:
            [Q, K], with NaN for a class without examples. No value depends on another class.
        """
        similarities = queries.new_full(classes.shape, math.nan)
        for target in classes[self._has_examples[classes]].unique().tolist():
            rows, columns = (classes == target).nonzero(as_tuple=True)
            similarities[rows, columns] = _search_support(queries[rows], self._get_normalized_support(target))
        return similarities

    def _get_normalized_support(self, target: int) -> Tensor:
        if target not in self._normalized_by_class:
            support = self._examples.embeddings[self._examples.targets == target]
            self._normalized_by_class[target] = normalize_feature_groups(support, self._feature_group_count)
        return self._normalized_by_class[target]


def compute_nearest_similarity(queries: Tensor, support: Tensor, feature_group_count: int) -> Tensor:
    """Return the similarity [Q] of `queries` [Q, D] to their nearest neighbors in `support` [N, D].

    Each feature group has its own nearest neighbor. With one group, the similarity is the cosine.
    """
    return _search_support(queries, normalize_feature_groups(support, feature_group_count))


def compute_paired_similarity(first: Tensor, second: Tensor, feature_group_count: int) -> Tensor:
    """Return the similarity [N] of each row of `first` [N, D] to the same row of `second`."""
    first, second = (normalize_feature_groups(rows, feature_group_count) for rows in (first, second))
    return combine_cosines((first * second).sum(-1))


def estimate_distance_decay(examples: LabeledEmbeddings, feature_group_count: int) -> float:
    """Estimate the exponent p with which the distance to the nearest of n examples decays as n ** -p.

    It varies twofold between encoders, so it is measured, by leaving one example out at a time.
    Each group counts as one example.

    Returns:
        The median estimate, at most MAX_DISTANCE_DECAY; 0 if no class has three groups.
    """
    exponents: list[float] = []
    rows = examples.select_one_per_group()
    targets = examples.targets[rows]
    for target in (torch.bincount(targets) > 2).nonzero()[:, 0].tolist():
        support = examples.embeddings[rows[targets == target][:MAX_DECAY_SAMPLES_PER_CLASS]]
        normalized, count = normalize_feature_groups(support, feature_group_count), len(support)
        is_off_diagonal = ~torch.eye(count, dtype=torch.bool, device=support.device)
        cosines = (normalized @ normalized.mT)[:, is_off_diagonal]
        log_mean = _compute_log_distances(cosines).view(count, -1).mean(1)
        log_nearest = _compute_log_distances(cosines.view(feature_group_count, count, -1).amax(2))
        exponents += ((log_mean - log_nearest) / math.log(count - 1)).tolist()
        if len(exponents) >= SUFFICIENT_DECAY_SAMPLE_COUNT:
            break
    return min(float(np.median(exponents)), MAX_DISTANCE_DECAY) if exponents else 0.0


def compute_rejection_thresholds(
    similarities: Sequence[float],
    false_rejection_rate: float,
    reference_sizes: Tensor,
    class_sizes: Tensor,
    distance_decay: float,
) -> Tensor:
    """Compute a quantile of the held-out similarities, and adjust it to the size of each class.

    Args:
        similarities: Of held-out, in-distribution images.
        false_rejection_rate: The fraction of such images that should fall below the threshold.
        reference_sizes: The sizes of the classes in which `similarities` were measured.
        class_sizes: [classes].
        distance_decay: From `estimate_distance_decay`.

    Returns:
        [classes] similarity thresholds.
    """
    log_distances = np.log(np.maximum(1 - np.array(similarities), MIN_DISTANCE))
    if false_rejection_rate * len(similarities) >= MIN_TAIL_COUNT:
        log_threshold = np.quantile(log_distances, 1 - false_rejection_rate, method="weibull")
    else:  # too few samples in the tail for an empirical quantile, so assume a log-normal distribution
        z_score = NormalDist().inv_cdf(1 - false_rejection_rate)
        log_threshold = log_distances.mean() + z_score * log_distances.std(ddof=1)
    mean_log_size = (reference_sizes * reference_sizes.log()).sum() / reference_sizes.sum()
    return (
        1 - (float(log_threshold) + distance_decay * (mean_log_size - class_sizes.clamp(min=1).log())).exp()
    )


def _search_support(queries: Tensor, normalized_support: Tensor) -> Tensor:
    feature_group_count, support_count, _ = normalized_support.shape
    chunks = queries.split(max(1, COSINE_CHUNK_SIZE // (feature_group_count * support_count)))
    cosines = [
        (normalize_feature_groups(chunk, feature_group_count) @ normalized_support.mT).amax(2)
        for chunk in chunks
    ]
    return combine_cosines(torch.cat(cosines, dim=1))


def normalize_feature_groups(embeddings: Tensor, feature_group_count: int) -> Tensor:
    """Split [N, D] into unit vectors [feature_group_count, N, D / feature_group_count]."""
    features = embeddings.detach().unflatten(1, (feature_group_count, -1)).transpose(0, 1)
    if feature_group_count == 1:
        return F.normalize(features, dim=-1)
    # The signed square root damps a large network's outlier channels. Allocation would dominate the time.
    features = features.abs().sqrt_().copysign_(features)
    return F.normalize(features, dim=-1, out=features)


def combine_cosines(cosines: Tensor) -> Tensor:
    """Reduce [feature groups, N] to [N] by the geometric mean of the distances, whose scales differ."""
    layer_weights = cosines.new_tensor([LAST_LAYER_WEIGHT] + [1] * (len(cosines) - 1))
    distances = (layer_weights @ (1 - cosines).clamp(min=MIN_DISTANCE).log() / layer_weights.sum()).exp()
    return 1 - (distances * (MULTI_GROUP_DISTANCE_SCALE if len(cosines) > 1 else 1)).clamp(max=2)


def _compute_log_distances(cosines: Tensor) -> Tensor:
    return (1 - combine_cosines(cosines)).clamp(min=MIN_DISTANCE).log()
