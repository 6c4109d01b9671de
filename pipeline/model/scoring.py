"""Computing a model's logits and predictions on episodes, and calibrating them by temperature scaling."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..core import distributed
from ..core.errors import InputError
from ..core.statistics import compute_calibration_error, compute_episode_half_width
from ..data.episodes import Episodes
from ..data.split import Split
from ..encoders.extraction import fill_embeddings, is_in_shard, iter_split_batches
from .model import Model
from .scorer import Scorer

MAX_CHUNK_ELEMENTS = 1 << 22  # in the largest intermediate tensor of a chunk of episodes

INDEPENDENCE_TOLERANCE = 0.005  # relative to the largest logit; far above float32 rounding
MAX_CALIBRATION_QUERIES = 50_000
MIN_LOGIT_SCALE, MAX_LOGIT_SCALE = 1e-6, 1e6
BISECTION_STEPS = 20


class SplitEmbeddings:
    """A split's embeddings, indexed by item and computed on first use. The encoder must not change."""

    def __init__(self, model: Model, split: Split) -> None:
        self.model, self.split = model, split
        self._table = torch.empty(len(split), model.embedding_dim, device=model.device)
        self._is_computed = np.zeros(len(split), bool)

    def embed_missing(self, items: np.ndarray) -> None:
        """Embed those of `items` that have not been embedded yet."""
        missing = np.unique(items[~self._is_computed[items]])
        if len(missing):
            batches = iter_split_batches(self.split, missing, self.model.device)
            fill_embeddings(self._table, batches, self.model.embed, len(missing))
            self._is_computed[missing] = True

    def compute_sharded(self, items: np.ndarray) -> Self:
        """Under torchrun, embed one shard of `items` per process and gather them. All ranks must call it."""
        if distributed.WORLD_SIZE > 1:
            self._table.zero_()
            self._is_computed[:] = False
            self.embed_missing(items[is_in_shard(items)])
            distributed.all_reduce_sum(self._table)
            self._is_computed[items] = True
        return self

    def __getitem__(self, items: np.ndarray) -> Tensor:
        self.embed_missing(items)
        return self._table[items]


@dataclass
class EpisodePredictions:
    """A model's top-1 predictions on the episodes of one setting. Each array is [episodes, queries]."""

    predicted: np.ndarray
    confidence: np.ndarray
    correct: np.ndarray

    @property
    def accuracies(self) -> np.ndarray:
        """The accuracy of each episode."""
        return self.correct.mean(1)

    def compute_metrics(self) -> dict[str, float]:
        """Return the mean accuracy, its 95% half-width and the expected calibration error."""
        accuracies = self.accuracies
        metrics = {
            "accuracy": accuracies.mean(),
            "ci95": compute_episode_half_width(accuracies),
            "calibration_error": compute_calibration_error(self.confidence, self.correct),
        }
        return {name: round(float(value), 5) for name, value in metrics.items()}


def predict_episodes(embeddings: SplitEmbeddings, episodes: Episodes) -> EpisodePredictions:
    """Classify the queries of every episode, with the model's calibrated logit scale."""
    logit_scale = embeddings.model.scorer.get_logit_scale(episodes.shot)
    shape = len(episodes.items), episodes.targets.shape[-1]
    confidence, predicted = np.empty(shape, np.float32), np.empty(shape, np.int16)
    for chunk, logits in iter_episode_logits(embeddings, episodes):
        top = (logit_scale * logits).softmax(-1).max(-1)
        confidence[chunk], predicted[chunk] = top.values.numpy(), top.indices.numpy()
    return EpisodePredictions(predicted, confidence, predicted == episodes.targets)


def iter_episode_logits(embeddings: SplitEmbeddings, episodes: Episodes) -> Iterator[tuple[slice, Tensor]]:
    """Yield a slice of the episodes and its unscaled logits [E, Q, way], one chunk at a time.

    Copy results into preallocated arrays. Small tensors that outlive their chunk fragment the heap, and
    memory then grows with every chunk.
    """
    embeddings.embed_missing(episodes.items)
    episode_count, way, images_per_class = episodes.items.shape
    model, scorer = embeddings.model, embeddings.model.scorer
    elements_per_image = (
        way * model.embedding_dim
        if model.method.learns_comparison
        else max(model.embedding_dim, way * episodes.shot)
    )
    chunk_size = max(1, MAX_CHUNK_ELEMENTS // (way * images_per_class * elements_per_image))
    for start in range(0, episode_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        support, labels, queries, _ = split_support_and_queries(
            embeddings._table[episodes.items[chunk]], episodes.shot
        )
        if episodes.query_indices is not None:
            queries = queries[torch.arange(len(queries))[:, None], episodes.query_indices[chunk]]
        if episodes.transductive:
            logits = scorer.compute_transductive_logits(support, labels, queries)
        else:
            logits = scorer.compute_inductive_logits(scorer.fit(support, labels), queries)
            if not start:
                _validate_query_independence(scorer, support[:1], labels, queries[:1], logits[:1])
        yield chunk, logits.cpu()


def _validate_query_independence(
    scorer: Scorer, support: Tensor, labels: Tensor, queries: Tensor, logits: Tensor
) -> None:
    """Rescore half of an episode's queries in reverse, and raise `InputError` if their `logits` change.

    Queries are balanced and sorted by class, so a method that reads their order or each other gains unfairly.
    """
    indices = torch.arange(queries.shape[1] // 2, device=queries.device).flip(0)
    rescored = scorer.compute_inductive_logits(scorer.fit(support, labels), queries[:, indices])
    expected = logits[:, indices].log_softmax(-1)
    tolerance = INDEPENDENCE_TOLERANCE * (1 + logits.abs().max())
    if ((rescored.log_softmax(-1) - expected).abs() > tolerance).any():
        raise InputError(
            f"{type(scorer.method).__name__} scores a query differently when the other queries or their "
            "order change. Check its dimensions, and that it is not random in eval mode; a transductive "
            "method sets is_transductive and defines score_together"
        )


def split_support_and_queries(embeddings: Tensor, shot: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Split episodes [E, way, shot + query, D] into the arguments of `Method.loss`.

    Returns:
        The support [E, way * shot, D], its labels [way * shot], the queries [E, way * query, D], and
        their targets [way * query].
    """
    _, way, images_per_class, _ = embeddings.shape
    classes = torch.arange(way, device=embeddings.device)
    support, queries = embeddings[:, :, :shot].flatten(1, 2), embeddings[:, :, shot:].flatten(1, 2)
    return (
        support,
        classes.repeat_interleave(shot),
        queries,
        classes.repeat_interleave(images_per_class - shot),
    )


def fit_temperature(logits: Tensor, targets: Tensor, image_count: int) -> float:
    """Fit temperature scaling (Guo et al. 2017), by minimizing the cross-entropy on held-out queries.

    As in Platt scaling, the targets are smoothed by 1 / (image_count + 2). Otherwise a small validation
    set without errors would drive the scale to infinity.

    Args:
        logits: [N, classes]. Only the first MAX_CALIBRATION_QUERIES rows are used.
        targets: [N] class indices.
        image_count: The number of distinct images among the queries.

    Returns:
        The inverse temperature, which multiplies the logits, to 4 significant digits.
    """
    logits, targets = logits[:MAX_CALIBRATION_QUERIES], targets[:MAX_CALIBRATION_QUERIES]
    margins = logits - logits.gather(1, targets[:, None])
    smoothed_target_margin = margins.sum(1).mean() / (margins.shape[1] - 1) / (image_count + 2)
    # The loss is convex in the scale, so bisect on the sign of its derivative.
    low, high = math.log(MIN_LOGIT_SCALE), math.log(MAX_LOGIT_SCALE)
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        expected_margin = (torch.softmax(math.exp(middle) * margins, 1) * margins).sum(1).mean()
        low, high = (low, middle) if expected_margin - smoothed_target_margin > 0 else (middle, high)
    return float(f"{math.exp(low):.4g}")
