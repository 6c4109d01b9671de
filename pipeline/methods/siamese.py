"""Siamese networks."""

import torch
from torch import Tensor

from .distance import Distance
from .method import Method, Setup, State, compute_class_maxima


class Siamese(Method):
    """A Siamese network (Koch et al. 2015) with the contrastive loss (Hadsell et al. 2006).

    A query gets the class of its nearest neighbor in the support set.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # 2 is the squared distance of orthogonal unit vectors, so negative pairs start just past the margin.
        params = setup.params
        self.distance = Distance(
            params.distance, setup.embedding_dim, params.temperature, initial_distance=2.0
        )
        self.margin = params.margin

    def score(self, state: State, queries: Tensor) -> Tensor:
        support, labels = state
        return compute_class_maxima(-self.distance(queries, support), labels)

    def loss(self, support: Tensor, labels: Tensor, queries: Tensor, targets: Tensor) -> Tensor:
        # Clamping keeps the square root's gradient finite for identical images.
        distances = self.distance(queries, support).clamp_min(1e-12).sqrt()
        is_positive = targets[:, None] == labels
        return torch.where(is_positive, distances, (self.margin - distances).relu()).square().mean() / 2
