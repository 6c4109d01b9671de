"""A pool of unlabeled images, and pseudo-labeling it for self-training.

A pool is a `LabeledEmbeddings` whose labels and targets are ignored.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.statistics import sample_evenly
from ..methods.ridge import ONE_SHOT_LAST_LAYER_PRIOR, compute_gram_matrix
from .embeddings import LabeledEmbeddings
from .near_duplicates import (
    MAX_EMBEDDING_RATIO,
    MAX_GLOBAL_EMBEDDING_RATIO,
    MAX_HASH_RATIOS,
    MIN_CLASS_SIZE_FOR_MEDIAN,
    RingSpectra,
    compute_median_distance,
)
from .scorer import Scorer

# `python -m benchmarks.labels` measures the effect of these.
CONFIDENT_FRACTIONS = (0.4, 0.8)  # of each predicted class, for each round of self-training
NEIGHBOR_COUNT = 7
NEIGHBOR_WEIGHT = 0.7  # in each step of label propagation; the head's own prediction has the rest
PROPAGATION_STEPS = 15
PRIOR_CORRECTION = (
    0.5  # the exponent of the class frequencies that divide the probabilities; 1 equalizes them
)

MAX_CLASS_SIZE = 50  # a class gets no pseudo-labels beyond this size, which bounds the cost of a refit
TYPICAL_NEIGHBOR_RANK = 5  # the distance to this neighbor stands in for the median of an unknown class
ROW_CHUNK_SIZE = 256


def compute_features(scorer: Scorer, embeddings: Tensor, center: Tensor) -> Tensor:
    """Center `embeddings` [N, D] and normalize each feature group, as `Ridge` does, to give unit vectors."""
    weights = embeddings.new_ones(scorer.feature_group_count, 1)
    weights[0] = ONE_SHOT_LAST_LAYER_PRIOR
    groups = (embeddings - center).unflatten(1, (len(weights), -1))
    scales = (weights / weights.sum()).sqrt() / groups.norm(dim=2, keepdim=True).clamp(min=1e-6)
    return groups.mul_(scales).flatten(1)


def mark_nearest_neighbors(cosines: Tensor, count: int) -> Tensor:
    """Return a matrix like `cosines`, with 1 at the `count` largest entries of each row and 0 elsewhere."""
    return torch.zeros_like(cosines).scatter_(1, cosines.topk(min(count, cosines.shape[1])).indices, 1)


class NearDuplicateIndex:
    """Finds the near-duplicates of a pool's images, by the measures of `find_near_duplicates`.

    Matches are not transitive: without labels, a chain of similar images could connect different classes.
    """

    def __init__(self, scorer: Scorer, pool: LabeledEmbeddings, labeled: LabeledEmbeddings) -> None:
        self._normalized = F.normalize(torch.cat([pool.embeddings, labeled.embeddings]))
        self._pixel_hashes = torch.cat([pool.pixel_hashes, labeled.pixel_hashes]).cpu()
        self._spectra = RingSpectra.from_hashes(
            torch.cat([pool.perceptual_hashes, labeled.perceptual_hashes])
        )
        self._hash_ratio = MAX_HASH_RATIOS[scorer.config.preparation.kind]
        self._global_median = compute_median_distance(
            self._normalized, self._pixel_hashes.argsort(stable=True)
        )
        self._class_medians = torch.zeros(len(self._normalized))
        for rows in labeled.compute_canonical_order().cpu().split(labeled.class_sizes.tolist()):
            if len(rows) >= MIN_CLASS_SIZE_FOR_MEDIAN:
                self._class_medians[len(pool) + rows] = compute_median_distance(labeled.embeddings, rows)

    def mark_matches(self, rows: Tensor) -> Tensor:
        """Return a mask [R, pool + labeled] of each of the pool's `rows` and its near-duplicates."""
        distances = (1 - self._normalized[rows] @ self._normalized.T).cpu()
        image_count, typical_distances = distances.shape[1], self._class_medians
        if image_count > TYPICAL_NEIGHBOR_RANK:
            typical_distances = typical_distances.maximum(
                distances.kthvalue(TYPICAL_NEIGHBOR_RANK + 1, 1, True).values
            )
        is_other = rows[:, None] != torch.arange(image_count)
        candidates, hash_distances = self._spectra.find_matches(rows, self._spectra, is_other)
        has_median = image_count >= MIN_CLASS_SIZE_FOR_MEDIAN
        hash_medians = hash_distances.quantile(0.5, 1, True, interpolation="higher") if has_median else 1
        is_transformed_copy = hash_distances < self._hash_ratio * hash_medians
        is_same_scene = (hash_distances < self._hash_ratio / 2) & (
            distances.gather(1, candidates) < MAX_GLOBAL_EMBEDDING_RATIO * self._global_median
        )
        return (
            torch.zeros_like(is_other).scatter_(1, candidates, is_transformed_copy | is_same_scene)
            | (distances < MAX_EMBEDDING_RATIO * typical_distances)
            | (self._pixel_hashes[rows, None] == self._pixel_hashes)
        )


def mark_overlap(
    scorer: Scorer, pool: LabeledEmbeddings, labeled: LabeledEmbeddings
) -> tuple[Tensor, Tensor]:
    """Return masks of the rows of `pool`, and of `labeled`, that have a near-duplicate in the other."""
    index, chunks = NearDuplicateIndex(scorer, pool, labeled), torch.arange(len(pool)).split(ROW_CHUNK_SIZE)
    matches = torch.cat([index.mark_matches(rows)[:, len(pool) :] for rows in chunks]).to(pool.targets.device)
    return matches.any(1), matches.any(0)


@dataclass
class UnlabeledPool:
    """The unlabeled images of a head. None of them duplicates an example or a held-out image."""

    scorer: Scorer
    images: LabeledEmbeddings

    @classmethod
    def from_embeddings(
        cls, scorer: Scorer, pool: LabeledEmbeddings | None, labeled: LabeledEmbeddings
    ) -> UnlabeledPool | None:
        """Keep the distinct images of `pool` that do not overlap `labeled`; None if there are none."""
        if not pool or not labeled:
            return None
        pool = pool[np.unique(pool.pixel_hashes.cpu().numpy(), return_index=True)[1]]  # in a canonical order
        pool = pool[~mark_overlap(scorer, pool, labeled)[0]]
        return cls(scorer, pool) if pool else None

    def compute_transitions(self, examples: LabeledEmbeddings) -> Tensor:
        """Return the row-normalized nearest-neighbor graph [N, N + examples], from the N unlabeled images."""
        center, features, cosines = self._geometry
        example_cosines = features @ compute_features(self.scorer, examples.embeddings, center).T
        edges = mark_nearest_neighbors(torch.cat([cosines, example_cosines], dim=1), NEIGHBOR_COUNT)
        reverse_edges = [edges[:, : len(features)], mark_nearest_neighbors(example_cosines.T, NEIGHBOR_COUNT)]
        return F.normalize(edges + torch.cat(reverse_edges).T, p=1)

    @cached_property
    def _geometry(self) -> tuple[Tensor, Tensor, Tensor]:
        """The center, the features and their pairwise cosines, which every fold shares."""
        center = self.images.embeddings.mean(0)
        features = compute_features(self.scorer, self.images.embeddings, center)
        return center, features, compute_gram_matrix(features.T).fill_diagonal_(-torch.inf)


def propagate_labels(transitions: Tensor, probabilities: Tensor, targets: Tensor) -> Tensor:
    """Smooth the pool's `probabilities` [N, classes] over a graph whose examples keep their `targets`."""
    seeds = F.normalize(probabilities / probabilities.mean(0).clamp(min=1e-6) ** PRIOR_CORRECTION, p=1)
    scores, one_hot = seeds, F.one_hot(targets, seeds.shape[1]).to(seeds.dtype)
    for _ in range(PROPAGATION_STEPS):
        scores = seeds.lerp(transitions @ torch.cat([scores, one_hot]), NEIGHBOR_WEIGHT)
    return scores


def select_pseudo_labels(
    scores: Tensor, supervised_classes: Tensor, class_sizes: Tensor, fraction: float
) -> tuple[Tensor, Tensor]:
    """Return the rows and classes of the `fraction` of each class's images that have the widest margins.

    Args:
        scores: [N, classes], from `propagate_labels`.
        supervised_classes: [N], predicted from the examples alone. A pseudo-label must agree with this, which
            keeps a rare class from absorbing the images of a frequent one.
        class_sizes: [classes]. A class without examples gets no pseudo-labels.
        fraction: Between 0 and 1.
    """
    top = scores.topk(2)
    classes, by_margin = top.indices[:, 0], (top.values[:, 1] - top.values[:, 0]).argsort(stable=True)
    selected = [by_margin[:0]]
    for target, size in enumerate(class_sizes.tolist()):
        if 0 < size < MAX_CLASS_SIZE:
            rows = by_margin[classes[by_margin] == target]
            rows = rows[: round(fraction * len(rows))]
            rows = rows[supervised_classes[rows] == target]
            selected.append(rows[sample_evenly(len(rows), MAX_CLASS_SIZE - size)])
    rows = torch.cat(selected)
    return rows, classes[rows]
