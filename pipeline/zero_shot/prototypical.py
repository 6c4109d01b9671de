"""The zero-shot head of Prototypical Networks (Snell et al. 2017), trained on episodes."""

import copy
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional as F

from ..data.episodes import sample_without_replacement
from ..methods.attributes import AttributePrototypes
from .heads import ClassSubset, TuningResult, create_head

# The paper's hyperparameters for CUB.
EMBEDDING_DIM, N_WAY, N_QUERY = 1024, 50, 10
LEARNING_RATE, WEIGHT_DECAY = 1e-4, 1e-5

MAX_EPOCHS = 1000
EARLY_STOPPING_EPOCHS = 20  # without a lower validation loss


def tune_prototypical(train: ClassSubset, val: ClassSubset, trainval: ClassSubset, seed: int) -> TuningResult:
    """Select the epoch count by early stopping on `val`, and retrain on `trainval` for that many epochs."""
    best_loss, best_epoch = torch.inf, 0
    for epoch, head in enumerate(_train_epochs(train, seed), start=1):
        loss = F.cross_entropy(val.compute_logits(head, val.features[:, 0]), val.labels).item()
        if loss < best_loss:
            best_loss, best_epoch, best_head = loss, epoch, copy.deepcopy(head)
        if epoch in (best_epoch + EARLY_STOPPING_EPOCHS, MAX_EPOCHS):
            break
    final_head = next(itertools.islice(_train_epochs(trainval, seed), best_epoch - 1, None))
    return TuningResult(best_head, final_head, {"epochs": best_epoch})


def _train_epochs(seen: ClassSubset, seed: int) -> Iterator[AttributePrototypes]:
    """Train indefinitely, and yield the same head object after each epoch."""
    torch.manual_seed(seed)
    rng, head = np.random.default_rng(seed), create_head(seen, "euclidean", EMBEDDING_DIM)
    parameters = [parameter for parameter in head.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    class_sizes = torch.bincount(seen.labels).numpy()
    class_starts = np.cumsum(class_sizes) - class_sizes
    n_way, n_query = min(N_WAY, len(class_sizes)), min(N_QUERY, class_sizes.min())
    class_vectors, support_labels = seen.class_vectors, torch.arange(n_way)
    query_labels = support_labels.repeat_interleave(int(n_query))
    while True:
        for _ in range(max(1, len(seen.labels) // (n_way * n_query))):
            classes = rng.choice(len(class_sizes), n_way, replace=False).tolist()
            indices = (
                class_starts[classes, None] + sample_without_replacement(rng, class_sizes[classes], n_query)
            ).ravel()
            views = rng.integers(seen.features.shape[1], size=len(indices)).tolist()
            queries = seen.features[indices, views]
            optimizer.zero_grad()
            loss = head.loss(class_vectors[classes][None], support_labels, queries[None], query_labels)
            assert isinstance(loss, torch.Tensor)
            loss.backward()
            optimizer.step()
        yield head
