"""The base class of few-shot methods, and per-class reductions.

Shapes: E episodes, S support examples, Q queries, D embedding dimensions.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..core.config import ConfigSection
from ..core.errors import InputError

State = tuple[Tensor, ...]  # what `Method.fit` returns and `Method.score` takes
type Loss = Tensor | dict[str, Tensor]


class SharedParams(Protocol):
    """The keys of params.yaml's `model` section that methods read, with every `auto` resolved."""

    @property
    def distance(self) -> str: ...
    @property
    def temperature(self) -> bool: ...
    @property
    def fce(self) -> bool: ...
    @property
    def margin(self) -> float: ...


@dataclass(frozen=True)
class Setup:
    """The constructor argument of a method."""

    params: SharedParams
    shape: tuple[int, ...]  # of one feature map: channels, height, width
    shot: int  # of the training episodes
    options: dict[str, Any] = field(default_factory=dict)  # validated by `Method.Options`
    feature_group_count: int = 1  # equal-sized, one per layer; the last layer is first

    @property
    def embedding_dim(self) -> int:
        """The embedding dimension, D."""
        return math.prod(self.shape)


class Method(nn.Module):
    """Maps support and query embeddings to class logits, for a batch of episodes.

    A subclass defines either `fit` and `score`, or `forward` alone. Neither step keeps state in the module,
    and both may use gradients. An embedding is a flattened feature map. Classes may differ in size.

    Attributes:
        default_distance: What `model.distance: auto` resolves to, or None if the method takes no distance.
        learns_comparison: Whether training changes the predictions even with a frozen encoder.
        scores_pairs: Whether the logit of a one-example class measures the similarity of two images.
        uses_feature_groups: Whether it takes intermediate-layer features and class names, where available.
        is_transductive: Whether it also defines `score_together`.
        is_capturable: False if training depends on Python state, which a CUDA graph would freeze.
        training_defaults: What `auto` resolves to in the section `train`, for any of the keys `episodes`,
            `way`, `query`, `optimizer`, `lr`, `weight_decay` and `schedule`.
    """

    default_distance: str | None = "euclidean"
    learns_comparison = False
    scores_pairs = True
    uses_feature_groups = False
    is_transductive = False
    is_capturable = True
    training_defaults: Mapping[str, object] = {}

    class Options(ConfigSection):
        """The method's keys under `model.options`, each with a type and a default."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.options: Any = self.Options(**setup.options)
        self.all_classes: nn.Module | None = None  # the result of `training_classifier`, during training

    def fit(self, support: Tensor, labels: Tensor) -> State:
        """Compute all that `score` needs from the support set.

        Args:
            support: Embeddings, [E, S, D].
            labels: Class indices, [S], shared by the episodes.
        """
        return support, labels

    def score(self, state: State, queries: Tensor) -> Tensor:
        """Map queries [E, Q, D] to logits [E, Q, classes]. No query's logits may depend on another query."""
        if not self.has_own_forward():
            raise NotImplementedError(f"{type(self).__name__} must define `score` or `forward`")
        return self(*state, queries)

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        """Run `fit`, then `score`."""
        return self.score(self.fit(support, labels), queries)

    def score_together(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        """As `forward`, but transductive: a query's logits may depend on the episode's other queries."""
        raise NotImplementedError(
            f"{type(self).__name__} is transductive, so it must define `score_together`"
        )

    def loss(self, support: Tensor, labels: Tensor, queries: Tensor, targets: Tensor) -> Loss:
        """Return the mean training loss over episodes and queries, whose class indices are `targets` [Q].

        A subclass may return a dict of scalar terms: their sum is minimized, and each is logged.
        """
        logits = self(support, labels, queries)
        if logits.shape[:-1] != queries.shape[:-1]:
            raise InputError(
                f"{type(self).__name__} returned logits of shape {list(logits.shape)}; expected "
                f"[episodes, queries, classes] = {[*queries.shape[:-1], count_classes(labels)]}"
            )
        return F.cross_entropy(logits.flatten(0, 1), targets.repeat(len(logits)))

    def start_from_scratch(self) -> None:
        """Reinitialize the parameters, if they should differ for training with an untrained encoder."""

    def training_classifier(self, classes: int) -> nn.Module | None:
        """Return a layer from embeddings [N, D] to logits [N, classes], or None to train on episodes.

        Its cross-entropy over all training classes replaces `loss`. It is discarded after training.
        """
        return None

    @classmethod
    def has_own_forward(cls) -> bool:
        """Return whether a subclass overrides `forward`."""
        return cls.forward is not Method.forward


def mark_balanced(labels: Tensor, class_size: int) -> Tensor:
    """Declare that `labels` are sorted, with `class_size` examples per class, and return them.

    The reductions below then know their output shapes without reading the labels back from the device.
    """
    labels.class_size = class_size  # type: ignore[attr-defined]
    return labels


def get_marked_class_size(labels: Tensor) -> int | None:
    """Return the argument of `mark_balanced`, or None if `labels` are unmarked."""
    return getattr(labels, "class_size", None)


def count_classes(labels: Tensor) -> int:
    """Return the number of classes."""
    class_size = get_marked_class_size(labels)
    return len(labels) // class_size if class_size else int(labels.max()) + 1


def count_class_sizes(labels: Tensor) -> Tensor:
    """Return the number of examples of each class, [classes]."""
    class_size = get_marked_class_size(labels)
    return labels.new_full((count_classes(labels),), class_size) if class_size else torch.bincount(labels)


def compute_support_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the class-balanced cross-entropy of support logits [E, classes, S].

    It is summed over the episodes, so that an episode's gradient does not depend on the batch size.
    """
    class_weights = 1 / count_class_sizes(labels).to(logits.dtype)
    return len(logits) * F.cross_entropy(logits, labels.expand(len(logits), -1), class_weights)


def compute_class_sums(values: Tensor, labels: Tensor, dim: int) -> Tensor:
    """Sum `values` by class along `dim`, whose size changes from S to the number of classes."""
    if class_size := get_marked_class_size(labels):  # the deterministic `index_add` is slow on CUDA
        return reduce(torch.add, values.unflatten(dim, (-1, class_size)).unbind(dim % values.ndim + 1))
    shape = list(values.shape)
    shape[dim] = count_classes(labels)
    return values.new_zeros(shape).index_add(dim, labels, values)


def class_means(support: Tensor, labels: Tensor) -> Tensor:
    """Average embeddings [E, S, D] by class, giving prototypes [E, classes, D]."""
    return compute_class_sums(support, labels, dim=1) / count_class_sizes(labels)[:, None]


def compute_class_maxima(scores: Tensor, labels: Tensor) -> Tensor:
    """Reduce scores [E, Q, S] to each class's maximum, [E, Q, classes]."""
    classes = torch.arange(count_classes(labels), device=labels.device)
    if get_marked_class_size(labels) or labels.equal(classes.repeat_interleave(len(labels) // len(classes))):
        return scores.unflatten(-1, (len(classes), -1)).amax(-1)  # five times as fast as scatter_reduce
    maxima = scores.new_full((*scores.shape[:-1], len(classes)), -math.inf)
    return maxima.scatter_reduce(-1, labels.expand_as(scores), scores, "amax")


def rank_within_class(labels: Tensor) -> Tensor:
    """Return each example's zero-based index among the examples of its class, [S]."""
    order, class_sizes = labels.argsort(stable=True), count_class_sizes(labels)
    return order.argsort() - (class_sizes.cumsum(0) - class_sizes)[labels]
