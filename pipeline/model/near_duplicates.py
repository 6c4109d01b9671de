"""Finding near-duplicates within a class: other frames of a scene, and augmented copies.

Two measures complement each other. Embeddings tolerate shifts and crops. Perceptual hashes tolerate
mirroring, rotation and exposure. Each is relative to the class's typical distance, since parts that were
photographed in one fixture all look alike and are still distinct.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.statistics import sample_evenly
from ..data.config import ImageKind

# Stored classifiers hold these hashes, so changing one of these four values changes the file format.
HASH_SHAPE = RING_COUNT, ANGLE_COUNT = 16, 64
THUMBNAIL_SIZE = 64
BAND_PASS_SIGMAS = (1.5, 3.0)  # pixels of the thumbnail
FLAT_TOLERANCE = 0.3  # gray levels

# Fractions of a median distance. `python -m benchmarks.groups` measures their effect.
MAX_EMBEDDING_RATIO = 0.25  # of the class's median
# Of the median over the image's candidates. Independent drawings of one character align well.
MAX_HASH_RATIOS = {"photos": 0.6, "drawings": 0.2}
# Of the distance to the nearest hash of another class. An equally good match there is a shared layout.
MAX_OTHER_CLASS_RATIO = 0.7
# A class that shows a single scene has no useful median. There, pairs must be this close relative to the
# median over all classes, and have half of the hash distance above.
MAX_GLOBAL_EMBEDDING_RATIO = 0.1

MIN_CLASS_SIZE_FOR_MEDIAN = 4  # in a smaller class, most pairs may be duplicates
MEDIAN_SAMPLE_SIZE = 200
CANDIDATE_COUNT = 32  # hashes that each image is aligned with, which keeps that cost linear
OTHER_CLASS_SAMPLE_SIZE = 2048
ROW_CHUNK_SIZE = 256
ALIGNMENT_CHUNK_SIZE = 8  # rows whose candidates' spectra fit in a CPU cache
PROJECTION_DIM = 256  # of the subspace in which a large class's distances are bounded
MIN_CLASS_SIZE_FOR_PROJECTION = 1024
BOUND_TOLERANCE = 1e-5  # covers float32 rounding


def compute_perceptual_hashes(pixels: np.ndarray) -> Tensor:
    """Sample the sign of a difference of Gaussians on concentric rings.

    Rotating the image shifts each ring circularly, and mirroring reverses it.

    Args:
        pixels: uint8 [N, size, size, channels].

    Returns:
        int8 [N, *HASH_SHAPE], with values -1, 0 and 1.
    """
    gray = torch.tensor(pixels).float().mean(3)[:, None]
    thumbnails = F.interpolate(gray, THUMBNAIL_SIZE, mode="bilinear", antialias=True)
    positions = torch.arange(THUMBNAIL_SIZE)
    fine, coarse = (
        (-((positions[:, None] - positions) ** 2) / (2 * sigma**2)).softmax(1) for sigma in BAND_PASS_SIGMAS
    )
    edges = fine @ thumbnails @ fine.T - coarse @ thumbnails @ coarse.T
    # The rings enclose equal areas, and avoid the corners, which a rotation crops or pads.
    radii = 0.92 * (torch.arange(1, RING_COUNT + 1)[:, None] / RING_COUNT).sqrt()
    angles = torch.arange(ANGLE_COUNT) * 2 * math.pi / ANGLE_COUNT
    grid = torch.stack([radii * angles.cos(), radii * angles.sin()], dim=-1)
    samples = F.grid_sample(edges, grid.expand(len(edges), -1, -1, -1), align_corners=False)[:, 0]
    return (samples.sign() * (samples.abs() > FLAT_TOLERANCE)).to(torch.int8)


def find_near_duplicates(
    embeddings: Tensor, hashes: Tensor, targets: Tensor, order: Tensor, kind: ImageKind
) -> np.ndarray:
    """Find pairs whose connected components are those of all near-duplicate pairs.

    Args:
        embeddings: [N, D].
        hashes: [N, *HASH_SHAPE]. An all-zero hash matches nothing.
        targets: [N] class indices.
        order: [N] row indices, sorted by class. It determines the samples.
        kind: Of the images.

    Returns:
        [pair_count, 2] row indices, with fewer than N pairs.
    """
    class_rows = order.split(torch.bincount(targets).tolist())
    class_rows = tuple(rows for rows in class_rows if len(rows) > 1)
    forests = [np.empty((0, 2), np.int64)]
    if not class_rows:
        return forests[0]
    global_median = compute_median_distance(embeddings, order)
    sample = order[sample_evenly(len(order), OTHER_CLASS_SAMPLE_SIZE)]
    sample_spectra, sample_targets = RingSpectra.from_hashes(hashes[sample]), targets[sample].cpu()
    for rows in class_rows:
        forest, spectra = forests[0], RingSpectra.from_hashes(hashes[rows])
        other_classes = sample_spectra, sample_targets != targets[rows[0]].cpu()
        for pairs in _iter_pairs(
            embeddings[rows], spectra, other_classes, global_median, MAX_HASH_RATIOS[kind]
        ):
            if len(pairs):
                forest = _compute_spanning_forest(np.concatenate([forest, pairs.numpy()]), len(rows))
        forests.append(rows.cpu().numpy()[forest])
    return np.concatenate(forests)


class RingSpectra(NamedTuple):
    """The Fourier transforms of the hashes' rings, with which all rotations are compared at once."""

    coefficients: Tensor  # complex [N, RING_COUNT, frequencies]
    magnitudes: Tensor  # [N, D], invariant to rotation and mirroring
    mean_magnitudes: Tensor  # [D]
    search_keys: Tensor  # [N, D], the magnitudes, centered and normalized

    @classmethod
    def from_hashes(cls, hashes: Tensor) -> Self:
        rings = hashes.cpu().float()
        rings = rings - rings.mean(2, keepdim=True)
        coefficients = torch.fft.rfft(F.normalize(rings.flatten(1)).view_as(rings))
        magnitudes = coefficients.abs().flatten(1)
        mean = magnitudes.mean(0)
        return cls(coefficients, magnitudes, mean, F.normalize(magnitudes - mean))

    def find_matches(self, rows: Tensor, others: RingSpectra, is_allowed: Tensor) -> tuple[Tensor, Tensor]:
        """Align each of `rows` with the `others` that have the most similar magnitudes.

        Args:
            rows: [R] indices.
            others: M hashes.
            is_allowed: [R, M], with equally many True values in each row.

        Returns:
            Indices [R, K] into `others`, and 1 minus the highest correlation with each of them.
        """
        ranking = (self.magnitudes[rows] - others.mean_magnitudes) @ others.search_keys.T
        count = min(CANDIDATE_COUNT, int(is_allowed[0].sum()))
        candidates = ranking.masked_fill_(~is_allowed, -math.inf).topk(count).indices
        correlations = []
        for chunk_rows, indices in zip(
            *(each.split(ALIGNMENT_CHUNK_SIZE) for each in (rows, candidates)), strict=True
        ):
            query, matches = self.coefficients[chunk_rows, None], others.coefficients[indices]
            cross_spectra = torch.stack([(each * matches).sum(2) for each in (query, query.conj())])
            correlations.append(torch.fft.irfft(cross_spectra).amax((0, -1)))
        return candidates, 1 - torch.cat(correlations)


def _iter_pairs(
    embeddings: Tensor,
    spectra: RingSpectra,
    other_classes: tuple[RingSpectra, Tensor],
    global_median: float,
    hash_ratio: float,
) -> Iterator[Tensor]:
    """Yield the [pair_count, 2] near-duplicates of one class, a chunk of rows at a time."""
    normalized, image_count = F.normalize(embeddings), len(embeddings)
    has_median = image_count >= MIN_CLASS_SIZE_FOR_MEDIAN
    class_median = compute_median_distance(embeddings, torch.arange(image_count)) if has_median else 0.0
    max_distance = MAX_EMBEDDING_RATIO * class_median
    projected = _project_onto_sample_span(normalized)
    for rows in torch.arange(image_count).split(ROW_CHUNK_SIZE):
        is_other = rows[:, None] != torch.arange(image_count)
        candidates, hash_distances = spectra.find_matches(rows, spectra, is_other)
        hash_medians = hash_distances.quantile(0.5, 1, True, interpolation="higher") if has_median else 1
        is_transformed_copy = _discard_shared_layouts(
            hash_distances < hash_ratio * hash_medians, hash_distances, rows, spectra, other_classes
        )
        has_close_hash = hash_distances < hash_ratio / 2

        # Filter and refine: only pairs that the lower bound cannot exclude get their exact distance.
        # Those with an earlier row were covered by its chunk.
        is_needed, start = torch.zeros_like(is_other), int(rows[0])
        bounds = torch.cdist(projected[rows], projected[start:]).square_().cpu() / 2
        is_needed[:, start:] = bounds < max_distance + BOUND_TOLERANCE
        is_needed |= torch.zeros_like(is_other).scatter_(1, candidates, has_close_hash)
        distances = _compute_needed_distances(normalized, rows, is_needed & is_other)

        is_same_scene = has_close_hash & (
            distances.gather(1, candidates) < MAX_GLOBAL_EMBEDDING_RATIO * global_median
        )
        matches = torch.zeros_like(is_other).scatter_(1, candidates, is_transformed_copy | is_same_scene)
        first, second = (matches | (distances < max_distance)).nonzero(as_tuple=True)
        yield torch.stack([rows[first], second], dim=1)


def _discard_shared_layouts(
    is_match: Tensor,
    hash_distances: Tensor,
    rows: Tensor,
    spectra: RingSpectra,
    other_classes: tuple[RingSpectra, Tensor],
) -> Tensor:
    """Clear, in place, each of `is_match` [R, K] that is not much closer than any hash of another class."""
    (sample_spectra, is_other_class), has_match = other_classes, is_match.any(1)
    if has_match.any() and is_other_class.any():
        is_allowed = is_other_class.expand(int(has_match.sum()), -1)
        _, other_distances = spectra.find_matches(rows[has_match], sample_spectra, is_allowed)
        is_match[has_match] &= hash_distances[has_match] < MAX_OTHER_CLASS_RATIO * other_distances.amin(
            1, True
        )
    return is_match


def _project_onto_sample_span(normalized: Tensor) -> Tensor:
    """Project [N, D] onto the span of a sample, which holds much of the variance and increases no distance.

    A class that is too small to gain from it is projected onto a point.
    """
    if len(normalized) < MIN_CLASS_SIZE_FOR_PROJECTION:
        return normalized.new_zeros(len(normalized), 1)
    sample = normalized[sample_evenly(len(normalized), PROJECTION_DIM)]
    return normalized @ torch.linalg.qr(sample.T.cpu()).Q.to(sample.device)


def _compute_needed_distances(normalized: Tensor, rows: Tensor, is_needed: Tensor) -> Tensor:
    """Return the cosine distances [R, N] of `rows` to all rows where `is_needed`, and infinity elsewhere."""
    needed_rows, columns = (is_needed.any(dim).nonzero()[:, 0] for dim in (1, 0))
    distances = torch.full(is_needed.shape, math.inf)
    distances[needed_rows[:, None], columns] = (
        1 - (normalized[rows[needed_rows]] @ normalized[columns].T).cpu()
    )
    return distances.masked_fill_(~is_needed, math.inf)


def compute_median_distance(embeddings: Tensor, rows: Tensor) -> float:
    sample = F.normalize(embeddings[rows[:: math.ceil(len(rows) / MEDIAN_SAMPLE_SIZE)]])
    return (1 - sample @ sample.T).fill_diagonal_(math.nan).nanmedian().item()


def _compute_spanning_forest(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Drop redundant pairs: a burst of n frames has n² of them."""
    from scipy.sparse import csgraph, csr_array  # slow to import, and most sets have no pair

    graph = csr_array((np.ones(len(pairs)), tuple(np.sort(pairs).T)), (node_count, node_count))
    return np.stack(csgraph.minimum_spanning_tree(graph).nonzero(), axis=1).astype(np.int64)
