"""Zero-shot classification from class attributes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .distance import Distance
from .method import Method, Setup, State, class_means

DISCOUNT_INVERSE_TEMPERATURE = 10


class AttributePrototypes(Method):
    """Zero-shot Prototypical Networks (Snell et al. 2017).

    The support set has one attribute vector per class. One linear map projects it to a unit-length
    prototype, and another projects a query's embedding into the same space.

    Args:
        attribute_count: The length of an attribute vector.
        projection_dim: The dimension of the shared space.
        anchor_count: If nonzero, attributes are first replaced by their `RBFKernel` similarities to this
            many training classes.
        use_discount: Whether projected queries go through `SeenClassDiscount`.
        name_dim: If nonzero, each support row ends with a class-name embedding of this size. Its cosine
            with the query's last `name_dim` features is added to the logit, times `name_weight`.
    """

    name_weight: Tensor | None

    def __init__(
        self,
        setup: Setup,
        attribute_count: int,
        projection_dim: int,
        anchor_count: int,
        use_discount: bool,
        name_dim: int = 0,
    ) -> None:
        super().__init__(setup)
        self.attribute_count, self.feature_dim = attribute_count, setup.embedding_dim - name_dim
        self.describe = RBFKernel(attribute_count, anchor_count) if anchor_count else nn.Identity()
        self.class_map = nn.Linear(anchor_count or attribute_count, projection_dim)
        self.query_map = nn.Linear(self.feature_dim, projection_dim)
        self.discount = SeenClassDiscount(anchor_count, projection_dim) if use_discount else nn.Identity()
        self.distance = Distance(setup.params.distance, projection_dim, setup.params.temperature)
        self.register_buffer("name_weight", torch.zeros(()) if name_dim else None)

    def fit(self, support: Tensor, labels: Tensor) -> State:
        attributes, name_embeddings = class_means(support, labels).tensor_split(
            [self.attribute_count], dim=-1
        )
        return F.normalize(self.class_map(self.describe(attributes)), dim=-1), name_embeddings

    def score(self, state: State, queries: Tensor) -> Tensor:
        logits = -self.distance(self.discount(self.project_queries(queries)), state[0])
        if self.name_weight is None:
            return logits
        name_features = F.normalize(queries[..., self.feature_dim :], dim=-1)
        return logits + self.name_weight * name_features @ state[1].mT

    def project_queries(self, queries: Tensor) -> Tensor:
        """Project embeddings [..., D] into the shared space, [..., projection_dim]."""
        return self.query_map(queries[..., : self.feature_dim])


class RBFKernel(nn.Module):
    """Maps attribute vectors [..., attribute_count] to their RBF similarity to each anchor, [..., anchors].

    The vectors are first power-transformed, centered, optionally standardized, and L2-normalized.
    """

    anchors: Tensor  # the attribute vectors of training classes
    shape: Tensor  # the hyperparameters: power, standardize (0 or 1), inverse temperature

    def __init__(self, attribute_count: int, anchor_count: int) -> None:
        super().__init__()
        self.register_buffer("anchors", torch.zeros(anchor_count, attribute_count))
        self.register_buffer("shape", torch.ones(3))

    def forward(self, attributes: Tensor) -> Tensor:
        power, standardize, inverse_temperature = self.shape
        attributes, anchors = (values.sign() * values.abs() ** power for values in (attributes, self.anchors))
        mean, std = anchors.mean(0), anchors.std(0)
        scale = torch.where(std > 0, std**-standardize, 0)
        attributes, anchors = (
            F.normalize((values - mean) * scale, dim=-1) for values in (attributes, anchors)
        )
        return (inverse_temperature * (attributes @ anchors.T - 1)).exp()


class SeenClassDiscount(nn.Module):
    """Subtracts from a normalized query a fraction of the seen-class means, weighted by their similarity.

    Otherwise the query is close to every prototype that was regressed from those same seen classes.
    """

    seen: Tensor  # the L2-normalized means of the seen classes, [classes, projection_dim]
    share: Tensor  # the fraction to subtract

    def __init__(self, class_count: int, projection_dim: int) -> None:
        super().__init__()
        self.register_buffer("seen", torch.zeros(class_count, projection_dim))
        self.register_buffer("share", torch.zeros(()))

    def forward(self, queries: Tensor) -> Tensor:
        queries = F.normalize(queries, dim=-1)
        attention = (DISCOUNT_INVERSE_TEMPERATURE * queries @ self.seen.T).softmax(-1)
        return queries - self.share * attention @ self.seen
