"""The part of a model that comes after the encoder: from embeddings to logits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..methods.method import Method, State
from .config import ModelConfig
from .training_hashes import TrainingHashes


@dataclass(frozen=True)
class Scorer:
    """Applies a model's method to each view of the embeddings, and averages the logits.

    The averaging is test-time augmentation. A method may take gradient steps internally, so each call
    enables gradients and detaches its result. Training calls the method directly.

    Attributes:
        method: Shared with the model.
        config: The model's config.
        feature_group_count: See `Setup`.
        training_hashes: The images that the model was trained on, which cannot be held out.
    """

    method: Method
    config: ModelConfig
    feature_group_count: int
    training_hashes: TrainingHashes

    @torch.enable_grad()
    def fit(self, support: Tensor, labels: Tensor) -> list[State]:
        """Fit the method to `support` [E, S, D] and `labels` [S], and return its state for each view."""
        states = (self._method_class.fit(self.method, view, labels) for view in self._split_views(support))
        return [tuple(tensor.detach() for tensor in state) for state in states]

    @torch.enable_grad()
    def compute_inductive_logits(self, states: list[State], queries: Tensor) -> Tensor:
        """Return logits [E, Q, way] for `queries` [E, Q, D], each independent of the other queries."""
        pairs = zip(states, self._split_views(queries), strict=True)
        return _average_views([self._method_class.score(self.method, state, view) for state, view in pairs])

    @torch.enable_grad()
    def compute_transductive_logits(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        """Return logits [E, Q, way] from scoring each episode's queries jointly."""
        pairs = zip(self._split_views(support), self._split_views(queries), strict=True)
        return _average_views(
            [
                self.method.score_together(support_view, labels, query_view)
                for support_view, query_view in pairs
            ]
        )

    def get_logit_scale(self, shot: float) -> float:
        """Return the calibrated inverse temperature for `shot` examples per class, or 1 if uncalibrated.

        It is interpolated linearly in 1 / shot, to which the variance of a class mean is proportional.
        """
        points = sorted((1 / int(key), scale) for key, scale in self.config.calibration.items())
        return float(np.interp(1 / shot, *np.array(points).T)) if points else 1.0

    @property
    def _method_class(self) -> type[Method]:
        # A method's own `forward` overrides any `fit` and `score` that it inherits.
        return Method if self.method.has_own_forward() else type(self.method)

    def _split_views(self, embeddings: Tensor) -> tuple[Tensor, ...]:
        return embeddings.chunk(len(self.config.views), dim=-1)


def _average_views(logits: list[Tensor]) -> Tensor:
    return (torch.stack(logits).mean(0) if len(logits) > 1 else logits[0]).detach()
