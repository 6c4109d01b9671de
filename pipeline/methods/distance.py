"""Pairwise distances between embeddings, with a learned temperature."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Distance(nn.Module):
    """Maps embeddings [..., A, D] and [..., B, D] to distances [..., A, B].

    Args:
        name: "cosine", or "euclidean" for the squared Euclidean distance.
        embedding_dim: D.
        learn_scale: Whether to multiply the distances by a learned inverse temperature.
        initial_distance: The learned scale starts where independent unit-variance embeddings have this
            expected distance, so that the two metrics can be compared fairly.
    """

    def __init__(
        self, name: str, embedding_dim: int, learn_scale: bool, initial_distance: float = 10.0
    ) -> None:
        super().__init__()
        self.name = name
        expected_distance = 1 if name == "cosine" else 2 * embedding_dim
        log_scale = math.log(initial_distance / expected_distance) if learn_scale else 0.0
        self.log_scale = nn.Parameter(torch.tensor(log_scale), requires_grad=learn_scale)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if self.name == "cosine":
            distances = 1 - F.normalize(a, dim=-1) @ F.normalize(b, dim=-1).mT
        else:
            distances = a.square().sum(-1, keepdim=True) - 2 * a @ b.mT + b.square().sum(-1).unsqueeze(-2)
        return self.log_scale.exp() * distances
