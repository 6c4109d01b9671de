"""Active learning: selecting the unlabeled images whose labels would help most.

The selection is greedy facility location on a similarity kernel, as in MaxHerding (Bae et al. 2024): each
pick is the image that most improves how well the labeled images cover the pool.
"""

import math
from collections.abc import Collection, Iterable

import numpy as np
import torch
from torch import Tensor

from ..core.statistics import sample_evenly
from ..methods.ridge import compute_gram_matrix
from ..model.embeddings import LabeledEmbeddings
from ..model.head import Head
from ..model.pool import NearDuplicateIndex, compute_features, mark_nearest_neighbors
from ..model.scorer import Scorer

# `python -m benchmarks.labels` measures the effect of these.
KERNEL_SCALE = 0.5  # the kernel is exp(KERNEL_SCALE * (cosine - 1))
# After this many picks, and one for each known class, improvements are raised to a power. A few images that
# are far from every pick, such as those of a rare class, then outweigh many that would be covered better.
LINEAR_GAIN_COUNT, GAIN_EXPONENT = 10, 3
UNCERTAINTY_EXPONENT = 2
SMOOTHING_NEIGHBOR_COUNT = 5
SMOOTHING_SELF_WEIGHT = 2  # a mutual neighbor has 2 as well, and a one-sided neighbor 1

# A larger pool is reduced to a uniform sample, plus the images that are farthest from a smaller one.
UNIFORM_COUNT, DISTANT_COUNT, LANDMARK_COUNT = 2048, 1024, 256
BUFFER_SIZE = 12_288
MAX_SUGGESTION_COUNT = 1000
ROW_CHUNK_SIZE = 1024


@torch.no_grad()
def select_samples(
    scorer: Scorer,
    pool: LabeledEmbeddings,
    count: int,
    head: Head | None = None,
    excluded: Collection[int] = (),
) -> list[int]:
    """Select the images to label next.

    Args:
        scorer: `model.scorer`, of the model that embedded the images.
        pool: The images to select from. Their labels and targets are ignored. They may include the examples.
        count: The number of images to select.
        head: Fitted to the examples and class names so far, if there are any. An example is never selected,
            nor is its near-duplicate.
        excluded: Other rows of `pool` that must not be selected.

    Returns:
        Rows of `pool`, the most useful first. There are fewer than `count` if only near-duplicates remain.
    """
    examples = head.examples if head else pool[:0]
    rows = _shortlist_rows(scorer, pool, examples, excluded)
    if len(rows) + len(examples) < 2 or not len(rows):
        return rows[:count].tolist()
    pool, center = pool[rows], pool.embeddings[rows].mean(0)
    features = compute_features(scorer, pool.embeddings, center)
    cosines = compute_gram_matrix(features.T).cpu()
    if len(examples):
        coverage = _apply_kernel(_compute_max_cosines(scorer, features, examples.embeddings, center))
    else:
        cosines, coverage = _smooth_cosines(cosines), torch.zeros(len(pool))
    kernel, weights = _apply_kernel(cosines), _compute_uncertainty_weights(head, pool)
    linear_count = max(LINEAR_GAIN_COUNT, len(head.examples.labels) if head else 0)

    def compute_gains(covered_rows: Tensor | slice) -> Tensor:
        improvements = (kernel[covered_rows] - coverage[covered_rows, None]).clamp_(min=0)
        return weights[covered_rows] @ improvements.pow_(1 if len(selected) < linear_count else GAIN_EXPONENT)

    index, selected = NearDuplicateIndex(scorer, pool, examples), list[int]()
    is_available, gains = torch.ones(len(pool), dtype=torch.bool), compute_gains(slice(None))
    while len(selected) < count and is_available.any():
        row = int(gains.masked_fill(~is_available, -math.inf).argmax())
        matches = index.mark_matches(torch.tensor([row]))[0]
        is_available &= ~matches[: len(pool)]
        if not (matches[len(pool) :].any() or matches[selected].any()):
            is_improved = kernel[row] > coverage
            gains -= compute_gains(is_improved)
            coverage = coverage.maximum(kernel[row])
            gains += compute_gains(is_improved)
            selected.append(row)
            if len(selected) % linear_count == 0:  # this also discards accumulated rounding errors
                gains = compute_gains(slice(None))
    return rows[selected].tolist()


@torch.no_grad()
def shortlist_candidates(
    scorer: Scorer, batches: Iterable[LabeledEmbeddings], head: Head | None = None
) -> LabeledEmbeddings:
    """Reduce a nonempty stream of embedded images to a pool for `select_samples`, in bounded memory."""
    buffer, row_count = list[LabeledEmbeddings](), 0
    for batch in batches:
        if row_count + len(batch) > BUFFER_SIZE and buffer:
            buffer = [buffer[0].concatenate(*buffer[1:])]
            buffer = [buffer[0][_shortlist_rows(scorer, buffer[0], head.examples if head else batch[:0])]]
            row_count = len(buffer[0])
        buffer.append(batch)
        row_count += len(batch)
    return buffer[0].concatenate(*buffer[1:])


def _shortlist_rows(
    scorer: Scorer, pool: LabeledEmbeddings, examples: LabeledEmbeddings, excluded: Collection[int] = ()
) -> np.ndarray:
    """Return the rows of distinct candidates. The distant ones keep a class that the uniform sample misses.

    The smallest hashes are a uniform sample, which depends on neither the order nor the batches of a stream.
    """
    hashes = pool.pixel_hashes.cpu().numpy()
    rows = np.unique(hashes, return_index=True)[1]
    rows = rows[
        ~np.isin(hashes[rows], np.append(examples.pixel_hashes.cpu().numpy(), hashes[list(excluded)]))
    ]
    if len(rows) <= UNIFORM_COUNT + DISTANT_COUNT:
        return rows
    uniform, others = np.split(rows, [UNIFORM_COUNT])
    center = pool.embeddings[uniform.tolist()].mean(0)
    labeled = examples.embeddings[sample_evenly(len(examples), LANDMARK_COUNT)]
    landmarks = compute_features(
        scorer, torch.cat([pool.embeddings[uniform[:LANDMARK_COUNT].tolist()], labeled]), center
    )
    cosines = torch.empty(len(others))
    for start in range(0, len(others), ROW_CHUNK_SIZE):
        chunk = slice(start, start + ROW_CHUNK_SIZE)
        cosines[chunk] = (
            compute_features(scorer, pool.embeddings[others[chunk]], center) @ landmarks.T
        ).amax(1)
    return np.append(uniform, others[cosines.topk(DISTANT_COUNT, largest=False).indices.numpy()])


def _compute_max_cosines(scorer: Scorer, features: Tensor, embeddings: Tensor, center: Tensor) -> Tensor:
    """Return the cosine [N] of each of `features` with the nearest of `embeddings`."""
    chunks = (compute_features(scorer, chunk, center) for chunk in embeddings.split(ROW_CHUNK_SIZE))
    return torch.stack([(features @ chunk.T).amax(1) for chunk in chunks]).amax(0).cpu()


def _apply_kernel(cosines: Tensor) -> Tensor:
    return (KERNEL_SCALE * (cosines - 1)).exp_()


def _smooth_cosines(cosines: Tensor) -> Tensor:
    """Return the cosines after averaging each feature vector with its neighbors, which sharpens clusters."""
    edges = mark_nearest_neighbors(cosines.clone().fill_diagonal_(-math.inf), SMOOTHING_NEIGHBOR_COUNT)
    averaging = (edges + edges.T).fill_diagonal_(SMOOTHING_SELF_WEIGHT).to_sparse()
    products = averaging @ (averaging @ cosines).T
    scales = products.diagonal().clamp(min=1e-12).rsqrt()
    return products * scales * scales[:, None]


def _compute_uncertainty_weights(head: Head | None, pool: LabeledEmbeddings) -> Tensor:
    """Weight each image by the rank of its top-two margin. Unlike the margin, that needs no calibration."""
    if not head or len(head.support_classes) < 2:
        return torch.ones(len(pool))
    top = head.compute_probabilities(pool.embeddings).topk(2).values.cpu()
    ranks = (top[:, 0] - top[:, 1]).argsort(descending=True, stable=True).argsort() + 1
    return (ranks / len(pool)) ** UNCERTAINTY_EXPONENT
