"""Baseline++: supervised pretraining, then a fine-tuned cosine classifier."""

from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ..core.config import PositiveFloat
from .distance import Distance
from .method import Method, Setup, State, class_means, compute_support_loss

PRETRAINING_LOGIT_SCALE = 16.0
INITIAL_WEIGHT_STD = 0.01  # small weights change direction quickly; a class is sampled only a few dozen times


class Baseline(Method):
    """Baseline++ (Chen et al. 2019).

    The encoder is trained without episodes, under a cosine classifier of all training classes. A new cosine
    classifier is then fine-tuned on each support set.
    """

    default_distance = None

    class Options(Method.Options):
        steps: Annotated[int, Field(ge=0, le=10_000)] = 10
        lr: PositiveFloat = 0.005
        sharpness: PositiveFloat = 5.0  # the inverse temperature during fine-tuning

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.embedding_dim = setup.embedding_dim
        self.distance = Distance("cosine", setup.embedding_dim, setup.params.temperature)
        self.distance.requires_grad_(False)  # unused during training

    def training_classifier(self, classes: int) -> nn.Module:
        return CosineClassifier(classes, self.embedding_dim)

    def fit(self, support: Tensor, labels: Tensor) -> State:
        return self.finetune_classifier(support, labels)

    def score(self, state: State, queries: Tensor) -> Tensor:
        (weights,) = state
        return -self.distance(queries, weights)

    @torch.enable_grad()
    def finetune_classifier(
        self, support: Tensor, labels: Tensor, regularizer: Callable[[Tensor], Tensor | float] = lambda _: 0
    ) -> State:
        """Fine-tune class weights [E, classes, D] with Adam, starting from the prototypes.

        Args:
            regularizer: Added to the support loss. It gets the weights scaled to the norm `sharpness`, so
                that their product with a unit vector gives its logits.
        """
        support = F.normalize(support.detach(), dim=-1)
        weights = class_means(support, labels).requires_grad_()
        optimizer = torch.optim.Adam([weights], self.options.lr, fused=True)
        for _ in range(self.options.steps):
            scaled_weights = self.options.sharpness * F.normalize(weights, dim=-1)
            optimizer.zero_grad()
            loss = compute_support_loss(scaled_weights @ support.mT, labels) + regularizer(scaled_weights)
            loss.backward()
            optimizer.step()
        return (weights.detach(),)


class CosineClassifier(nn.Module):
    """Maps embeddings [N, D] to scaled cosine similarities with learned class weights, [N, classes]."""

    def __init__(self, class_count: int, embedding_dim: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(INITIAL_WEIGHT_STD * torch.randn(class_count, embedding_dim))

    def forward(self, embeddings: Tensor) -> Tensor:
        # Scaling the products is faster than normalizing thousands of weight vectors.
        products = PRETRAINING_LOGIT_SCALE * F.normalize(embeddings, dim=-1) @ self.weights.T
        return products * self.weights.square().sum(1).rsqrt()
