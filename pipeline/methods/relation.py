"""Relation Networks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .method import Method, Setup, State, class_means

MIN_CONVOLUTIONAL_MAP_SIZE = 4  # the paper's relation module pools twice
MIN_HIDDEN_DIM = 128


class Relation(Method):
    """Relation Networks (Sung et al. 2018): a learned relation module scores each class-query pair.

    The logits are the relation scores before their sigmoid. The module is stored as its `first`
    convolution and the `rest`.
    """

    default_distance = None
    learns_comparison = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.map_shape, self.training_shot = setup.shape, setup.shot
        channels, map_size, _ = setup.shape
        if map_size >= MIN_CONVOLUTIONAL_MAP_SIZE:
            self.first, self.rest = _build_convolutional_module(channels, map_size)
        else:
            self.first, self.rest = _build_quadratic_module(setup.embedding_dim)
            self.map_shape = (setup.embedding_dim, 1, 1)

    def fit(self, support: Tensor, labels: Tensor) -> State:
        # At the training shot this is the paper's sum; at any other shot it has the same scale.
        class_features = class_means(support, labels) * self.training_shot
        # The convolution of two concatenated maps is the sum of one convolution of each, so the first layer
        # costs O(classes + queries) instead of O(classes * queries).
        class_weight, _ = self.first.weight.chunk(2, dim=1)
        return (self._convolve_embeddings(class_features, class_weight),)

    def score(self, state: State, queries: Tensor) -> Tensor:
        (class_maps,) = state
        _, query_weight = self.first.weight.chunk(2, dim=1)
        query_maps = self._convolve_embeddings(queries, query_weight)
        if self.map_shape[1] == 1:
            # sum(w * (q + c)²) expands into matrix products, so the pairs are never materialized.
            q, c, (w, bias) = query_maps.flatten(2), class_maps.flatten(2), self.rest.parameters()
            return q.square() @ w.T + 2 * q @ (w * c).mT + w @ c.square().mT + bias
        pairs = class_maps[:, None] + query_maps[:, :, None]
        return self.rest(pairs.flatten(0, 2).movedim(-1, 1)).view(pairs.shape[:3])

    def loss(self, support: Tensor, labels: Tensor, queries: Tensor, targets: Tensor) -> Tensor:
        relations = self(support, labels, queries).sigmoid()
        is_target = targets[:, None] == torch.arange(relations.shape[-1], device=targets.device)
        return F.mse_loss(relations, is_target.float().expand_as(relations))

    def _convolve_embeddings(self, embeddings: Tensor, weight: Tensor) -> Tensor:
        """Map [E, N, D] to [E, N, height, width, channels]."""
        maps = F.conv2d(embeddings.reshape(-1, *self.map_shape), weight, padding=self.first.padding)
        return maps.movedim(1, -1).contiguous().unflatten(0, embeddings.shape[:2])


def _build_convolutional_module(channels: int, map_size: int) -> tuple[nn.Conv2d, nn.Sequential]:
    """Build the paper's relation module."""
    return nn.Conv2d(2 * channels, 64, 3, padding=1, bias=False), nn.Sequential(
        *(nn.BatchNorm2d(64), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        nn.Conv2d(64, 64, 3, padding=1, bias=False),
        *(nn.BatchNorm2d(64), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Linear(64 * (map_size // 4) ** 2, 8), nn.ReLU(), nn.Linear(8, 1)),
    )


def _build_quadratic_module(embedding_dim: int) -> tuple[nn.Conv2d, nn.Sequential]:
    """Build a relation module for vectors: one hidden layer with a square activation.

    It is initialized to 3 - 5 * mean((class - query)²). From a random initialization, it would take many
    episodes to learn a distance.
    """
    hidden_dim = max(embedding_dim, MIN_HIDDEN_DIM)
    first, last = nn.Conv2d(2 * embedding_dim, hidden_dim, 1, bias=False), nn.Linear(hidden_dim, 1)
    with torch.no_grad():
        directions = nn.init.orthogonal_(torch.empty(hidden_dim, embedding_dim))
        first.weight.copy_(torch.cat([directions, -directions], dim=1)[..., None, None])
        last.weight.fill_(-5 / embedding_dim)
        last.bias.fill_(3.0)
    return first, nn.Sequential(nn.Flatten(), Square(), last)


class Square(nn.Module):
    """The elementwise square, as an activation."""

    def forward(self, values: Tensor) -> Tensor:
        return values.square()
