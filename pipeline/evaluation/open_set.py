"""Pair verification and open-set recognition metrics on a benchmark's classes."""

import math

import numpy as np
import torch

from ..core.statistics import compute_auroc
from ..data.episodes import Episodes, sample_episodes
from ..model.open_set import compute_nearest_similarity, compute_paired_similarity
from ..model.scoring import SplitEmbeddings

MAX_TRIPLET_COUNT = 10_000  # each gives one positive and one negative pair
TRIPLET_CHUNK_SIZE = 256
MAX_OPEN_SET_EPISODES = 200


def evaluate_verification(test: SplitEmbeddings, validation: SplitEmbeddings) -> dict[str, float]:
    """Evaluate same-class verification on balanced pairs (Koch et al. 2015).

    Returns:
        The `auroc` on `test`, and the `accuracy` at the threshold that is optimal on `validation`.
    """
    threshold = _fit_threshold(*_compute_pair_scores(validation))
    positive_scores, negative_scores = _compute_pair_scores(test)
    accuracy = ((positive_scores >= threshold).mean() + (negative_scores < threshold).mean()) / 2
    auroc = compute_auroc(positive_scores, negative_scores)
    return {"auroc": round(auroc, 5), "accuracy": round(float(accuracy), 5)}


def compute_episodic_open_set_auroc(embeddings: SplitEmbeddings, episodes: Episodes) -> float:
    """Measure how well nearest-neighbor similarity separates the queries of known and unknown classes.

    The first half of each episode's classes are known. The others are removed from its support set.
    """
    way, shot = episodes.items.shape[1], episodes.shot
    known_count, feature_groups = (way + 1) // 2, embeddings.model.setup.feature_group_count
    rows = []
    for items in episodes.items[:MAX_OPEN_SET_EPISODES]:
        support = embeddings[items[:known_count, :shot].ravel()]
        queries = embeddings[items[:, shot:].ravel()]
        rows.append(compute_nearest_similarity(queries, support, feature_groups).view(way, -1).cpu().numpy())
    similarities = np.array(rows)  # [episodes, way, query]
    return compute_auroc(similarities[:, :known_count].ravel(), similarities[:, known_count:])


def _fit_threshold(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Return the threshold with the fewest errors, midway between two adjacent scores."""
    candidates = np.sort(np.concatenate([positive_scores, negative_scores]))
    false_negatives = np.searchsorted(np.sort(positive_scores), candidates)
    true_negatives = np.searchsorted(np.sort(negative_scores), candidates)
    best_index = int((false_negatives - true_negatives).argmin())
    return float(candidates[max(0, best_index - 1) : best_index + 1].mean())


@torch.no_grad()
def _compute_pair_scores(embeddings: SplitEmbeddings) -> tuple[np.ndarray, np.ndarray]:
    """Sample (anchor, positive, negative) triplets, and return the positive and the negative scores."""
    model, split = embeddings.model, embeddings.split
    # A triplet is the first three images of a 2-way episode with two images per class.
    items = sample_episodes(split, np.random.default_rng(0), min(MAX_TRIPLET_COUNT, len(split)), 2, 2)
    triplets = items.reshape(-1, 4)[:, :3]
    embeddings.embed_missing(triplets)
    scores = []
    for chunk in np.array_split(triplets, math.ceil(len(triplets) / TRIPLET_CHUNK_SIZE)):
        anchors, candidates = embeddings[chunk].split([1, 2], dim=1)
        if model.method.scores_pairs:
            states = model.scorer.fit(anchors, anchors.new_zeros(1, dtype=torch.long))
            scores.append(model.scorer.compute_inductive_logits(states, candidates)[..., 0])
        else:
            pairs = anchors.expand_as(candidates).flatten(0, 1), candidates.flatten(0, 1)
            scores.append(compute_paired_similarity(*pairs, model.setup.feature_group_count).view(-1, 2))
    positive_scores, negative_scores = torch.cat(scores).cpu().numpy().T
    return positive_scores, negative_scores
