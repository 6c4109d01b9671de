"""Validation during training, on held-out classes or held-out images."""

from typing import Any, Protocol

import numpy as np
import torch

from ..core.statistics import compute_balanced_accuracy
from ..data.episodes import Episodes
from ..data.split import Split
from ..model.embeddings import LabeledEmbeddings
from ..model.head import Head
from ..model.model import Model
from ..model.open_set import compute_paired_similarity
from ..model.scoring import (
    MAX_CALIBRATION_QUERIES,
    SplitEmbeddings,
    fit_temperature,
    iter_episode_logits,
    predict_episodes,
)

SIMILARITY_PERCENTILES = np.arange(1, 100)
MAX_SIMILARITY_PAIRS = 2000


class Validator(Protocol):
    """Scores the current weights of the model that it was created with."""

    image_count: int  # the sample size of the accuracy
    held_out_classes: Split | None  # None in a split by image

    def compute_accuracy(self) -> float:
        """Return the validation accuracy."""

    def compute_calibration(self) -> dict[str, Any]:
        """Return the `ModelConfig` fields that are fitted on the validation data after training."""


class EpisodeValidator:
    """Validates on fixed episodes of held-out classes.

    Args:
        model: The model in training.
        split: The validation classes.
        episode_sets: One set for each shot to calibrate. The accuracy is that of the first.
    """

    def __init__(self, model: Model, split: Split, episode_sets: list[Episodes]) -> None:
        self.model, self.split, self.episode_sets = model, split, episode_sets
        self.image_count = min(len(split.images), episode_sets[0].items.size)
        self.held_out_classes: Split | None = split
        self.frozen_embeddings = None
        if model.config.model.frozen:
            indices = np.concatenate([episodes.items.ravel() for episodes in episode_sets])
            self.frozen_embeddings = SplitEmbeddings(model, split).compute_sharded(indices)

    def compute_accuracy(self) -> float:
        """Return the mean accuracy over the first set of episodes."""
        return float(predict_episodes(self._get_embeddings(), self.episode_sets[0]).correct.mean())

    def compute_calibration(self) -> dict[str, Any]:
        """Return a logit scale for each shot, and the percentiles of the within-class similarity."""
        embeddings = self._get_embeddings()
        scales = {
            str(episodes.shot): _fit_logit_scale(embeddings, episodes) for episodes in self.episode_sets
        }
        return {"calibration": scales, "similarities": self._compute_similarity_percentiles(embeddings)}

    def _get_embeddings(self) -> SplitEmbeddings:
        self.model.eval()
        return self.frozen_embeddings or SplitEmbeddings(self.model, self.split)

    def _compute_similarity_percentiles(self, embeddings: SplitEmbeddings) -> list[float]:
        """Open-set rejection uses these when the user's classes have only one example each."""
        pairs = self.episode_sets[0].items[:, :, :2].reshape(-1, 2)[:MAX_SIMILARITY_PAIRS]
        first, second = (embeddings[indices] for indices in pairs.T)
        similarities = compute_paired_similarity(first, second, self.model.setup.feature_group_count)
        return np.percentile(similarities.cpu().numpy(), SIMILARITY_PERCENTILES).round(5).tolist()


def _fit_logit_scale(embeddings: SplitEmbeddings, episodes: Episodes) -> float:
    """Temperature scaling, on as many of the episodes as calibration uses."""
    subset = Episodes(episodes.items[: MAX_CALIBRATION_QUERIES // episodes.items[0].size + 1], episodes.shot)
    logits = torch.empty(len(subset.items), len(subset.targets), subset.items.shape[1])
    for episode_slice, chunk_logits in iter_episode_logits(embeddings, subset):
        logits[episode_slice] = chunk_logits
    targets = torch.tensor(subset.targets).repeat(len(logits))
    return fit_temperature(logits.flatten(0, 1), targets, len(np.unique(subset.items)))


class ImageValidator:
    """Validates on held-out images of the training classes, with the other images as the support set.

    Args:
        model: The model in training.
        split: The training and validation images.
        is_held_out: [N], true for the validation images.
    """

    def __init__(self, model: Model, split: Split, is_held_out: np.ndarray) -> None:
        self.model, self.split, self.is_held_out = model, split, torch.from_numpy(is_held_out)
        self.image_count = int(is_held_out.sum())
        self.held_out_classes: Split | None = None

    def compute_accuracy(self) -> float:
        """Return the balanced accuracy among all classes."""
        examples = LabeledEmbeddings.from_split(self.model.eval(), self.split)
        head, queries = (
            Head.fit_uncalibrated(self.model.scorer, examples[~self.is_held_out]),
            examples[self.is_held_out],
        )
        correct = head.compute_probabilities(queries.embeddings).argmax(1) == queries.targets
        return compute_balanced_accuracy(correct.cpu().numpy(), queries.targets.cpu().numpy())

    def compute_calibration(self) -> dict[str, Any]:
        """Return no fields: the head is calibrated when it is fitted."""
        return {}
