"""Prototypical Networks."""

from torch import Tensor

from .distance import Distance
from .method import Method, Setup, State, class_means


class Prototypical(Method):
    """Prototypical Networks (Snell, Swersky and Zemel 2017): the nearest class mean."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.distance = Distance(setup.params.distance, setup.embedding_dim, setup.params.temperature)

    def fit(self, support: Tensor, labels: Tensor) -> State:
        return (class_means(support, labels),)

    def score(self, state: State, queries: Tensor) -> Tensor:
        (prototypes,) = state
        return -self.distance(queries, prototypes)
