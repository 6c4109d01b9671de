"""ANIL: Almost No Inner Loop."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ..core.config import PositiveFloat
from .method import Method, Setup, State, compute_support_loss, count_classes

INITIAL_LOGIT_SCALE = 3.0


class Anil(Method):
    """ANIL (Raghu et al. 2020): MAML whose inner loop adapts only a linear head.

    The head is initialized to zero, so it suits any number of classes in any order. The inner learning rate
    is meta-learned with the encoder, by differentiating through the inner loop.
    """

    default_distance = None
    scores_pairs = False

    class Options(Method.Options):
        steps: Annotated[int, Field(ge=1, le=1000)] = 5
        lr: PositiveFloat = 1.0  # the initial inner learning rate

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.log_lr = nn.Parameter(torch.tensor(math.log(self.options.lr)))
        self.log_scale = nn.Parameter(
            torch.tensor(math.log(INITIAL_LOGIT_SCALE)), requires_grad=setup.params.temperature
        )

    @torch.enable_grad()
    def fit(self, support: Tensor, labels: Tensor) -> State:
        support, n_way = F.normalize(support, dim=-1), count_classes(labels)
        weights = support.new_zeros(len(support), n_way, support.shape[-1], requires_grad=True)
        for _ in range(self.options.steps):
            # Summed over the classes, so that each class's step size does not depend on n_way.
            loss = n_way * compute_support_loss(weights @ support.mT, labels)
            (gradient,) = torch.autograd.grad(loss, weights, create_graph=self.training)
            weights = weights - self.log_lr.exp() * gradient
        return (weights,)

    def score(self, state: State, queries: Tensor) -> Tensor:
        (weights,) = state
        return self.log_scale.exp() * F.normalize(queries, dim=-1) @ weights.mT
