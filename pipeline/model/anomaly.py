"""The head of the model `anomaly`: a memory bank of one class's patches, with held-out similarities."""

import logging
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError, format_argument
from ..core.formatting import format_truncated_list
from ..core.logging import track_progress
from ..core.statistics import sample_evenly
from ..data.images.batching import TransformFunction
from ..encoders.extraction import decode_batches
from ..encoders.pretrained import PretrainedEncoder
from ..methods.nearest_patch import MemoryBank, match_patches, pool_worst_patches
from .embeddings import LabeledEmbeddings
from .head import MIN_HELD_OUT_COUNT, Head
from .model import Model
from .open_set import MIN_DISTANCE, MIN_TAIL_COUNT

logger = logging.getLogger(__name__)

DEFAULT_FALSE_ALARM_RATE = 0.05
NORMAL_LABELS = ("good", "normal", "ok")
MAX_HELD_OUT_COUNT = 200  # images whose patches are kept until the bank is complete, at 0.8 MB each


class AnomalyHead(Head):
    """A one-class head whose only state is a `MemoryBank`.

    It represents a query by the cosine [patches] of each of its patches to the nearest one in the bank.
    """

    def embed_queries(self, model: Model, pixels: np.ndarray) -> Tensor:
        return torch.stack([self.match_patches(_embed_patches(model, image)) for image in pixels])

    def match_patches(self, patches: Tensor) -> Tensor:
        """Map patch features [..., patches, D] to the head's representation of a query."""
        return match_patches(patches, self._normal_patches)

    def get_anomaly_map(self, query: Tensor) -> np.ndarray:
        return (1 - query).view(math.isqrt(len(query)), -1).cpu().numpy()

    def compute_probabilities(self, queries: Tensor, at_once: bool = False) -> Tensor:
        return torch.ones_like(queries[:, :1])

    def compute_similarity(self, queries: Tensor, classes: Tensor) -> Tensor:
        return pool_worst_patches(queries)[:, None]

    @cached_property
    def _normal_patches(self) -> Tensor:
        return MemoryBank(*self.states[0]).patches.float()

    def _estimate_thresholds(self, false_rejection_rate: float) -> Tensor:
        """Take the empirical quantile. With few groups, raise it to a log-normal prediction limit."""
        from scipy.special import stdtrit  # slow to import

        log_distances = np.log(np.maximum(1 - np.array(self.similarities), MIN_DISTANCE))
        limit = np.quantile(log_distances, 1 - false_rejection_rate, method="weibull")
        count = min(len(log_distances), max(MIN_HELD_OUT_COUNT, int(self.examples.group_counts[0])))
        if false_rejection_rate * count < MIN_TAIL_COUNT:
            factor = stdtrit(count - 1, 1 - false_rejection_rate) * math.sqrt(1 + 1 / count)
            limit = max(limit, log_distances.mean() + factor * log_distances.std(ddof=1))
        return self.examples.embeddings.new_tensor([1 - math.exp(limit)])


def find_normal_class(examples: LabeledEmbeddings) -> int:
    """Return the index of the class that is named as in NORMAL_LABELS, or else of the largest class.

    Raises:
        InputError: If several classes are equally large candidates.
    """
    sizes = examples.class_sizes.cpu().numpy()
    is_named = np.array([str(label).casefold() in NORMAL_LABELS for label in examples.labels]) & (sizes > 0)
    sizes = sizes * is_named if is_named.any() else sizes
    if not sizes.any():
        raise InputError("the model `anomaly` needs example images, and cannot use class names")
    if len(candidates := np.flatnonzero(sizes == sizes.max())) > 1:
        labels = format_truncated_list([str(examples.labels[index]) for index in candidates])
        raise InputError(f"cannot tell which class is normal ({labels}); put all normal images in `good`")
    return int(candidates[0])


def select_class(examples: LabeledEmbeddings, index: int) -> LabeledEmbeddings:
    """Return the examples of one class, with no other label."""
    selected = examples[examples.targets == index]
    return replace(selected, labels=[examples.labels[index]], targets=torch.zeros_like(selected.targets))


def select_normal_examples(examples: LabeledEmbeddings, previous: Head | None) -> LabeledEmbeddings:
    """Drop all classes but the normal one, so that known defects change no group, similarity or threshold.

    Raises:
        InputError: If the normal class is ambiguous, or an example of `previous` has left it.
    """
    if previous:
        is_stored = torch.isin(examples.pixel_hashes, previous.examples.pixel_hashes)
        target, *other_targets = examples.targets[is_stored].unique().tolist()
        if other_targets:
            raise InputError("the model `anomaly` cannot remove an example; fit a new classifier without it")
    else:
        target = find_normal_class(examples)
    if other_labels := [str(label) for index, label in enumerate(examples.labels) if index != target]:
        logger.warning(
            f"The normal class is {examples.labels[target]!r}, and any anomaly gets the empty label. These "
            f"classes are not stored, and serve only as test images: {format_truncated_list(other_labels)}."
        )
    return select_class(examples, target)


@torch.no_grad()
def fit_anomaly_head(model: Model, examples: LabeledEmbeddings, previous: Head | None = None) -> AnomalyHead:
    """Build the memory bank in one pass, and calibrate it by leaving out one group at a time.

    Args:
        model: Of the encoder `anomaly`.
        examples: Of one class, distinct and grouped. Those that `previous` lacks must have `pixel_loaders`.
        previous: A head to extend. Its held-out similarities are kept, since its images are not stored.

    Raises:
        InputError: If too few examples can be held out.
    """
    stored_hashes = previous.examples.pixel_hashes if previous else examples.pixel_hashes[:0]
    examples = examples[examples.compute_canonical_order()]  # by pixel hash
    if len(examples) < MIN_HELD_OUT_COUNT or int(examples.group_counts[0]) < 2:
        raise InputError(
            f"the threshold of `anomaly` needs {MIN_HELD_OUT_COUNT} normal images in at least 2 groups, not "
            f"{len(examples)} in {int(examples.group_counts[0])}; add images of other objects or, if these "
            f"are independent, set {format_argument('groups', 'none')}"
        )
    rows = (~torch.isin(examples.pixel_hashes, stored_hashes)).nonzero()[:, 0]
    bank, similarities = _extend_bank(model, examples, rows, previous)
    examples = replace(examples, pixel_loaders=np.full(len(examples), None))  # releases images in memory
    return AnomalyHead(
        model.scorer, examples, [tuple(bank)], None, 1.0, similarities, DEFAULT_FALSE_ALARM_RATE
    )


def _extend_bank(
    model: Model, examples: LabeledEmbeddings, rows: Tensor, previous: Head | None
) -> tuple[MemoryBank, list[float]]:
    """Insert the images of `rows`, and return the bank with the sorted held-out similarities."""
    held_out_rows = set(rows[sample_evenly(len(rows), MAX_HELD_OUT_COUNT)].tolist())

    def get_groups(bank: MemoryBank) -> Tensor:
        return examples.groups[torch.searchsorted(examples.pixel_hashes, bank.pixel_hashes)]

    bank, held_out = MemoryBank(*previous.states[0]) if previous else None, []
    for row, image in zip(rows.tolist(), iter_pixels(model, examples[rows]), strict=True):
        patches, group = _embed_patches(model, image), examples.groups[row]
        bank = bank or MemoryBank.create_empty(patches)
        bank = bank.insert(patches, examples.pixel_hashes[row], group, get_groups(bank))
        if row in held_out_rows:
            held_out.append((patches.half(), group))
    assert bank
    similarities, bank_groups = list(previous.similarities) if previous else [], get_groups(bank)
    for patches, group in held_out:
        if len(other_patches := bank.patches[bank_groups != group]):
            similarities.append(
                float(pool_worst_patches(match_patches(patches.float(), other_patches.float())))
            )
    return bank, sorted(similarities)


def iter_pixels(model: Model, images: LabeledEmbeddings) -> Iterator[np.ndarray]:
    """Load the preprocessed images again, in order, with a progress bar."""
    loaders = zip(images.paths, track_progress(images.pixel_loaders, "matching patches"), strict=True)
    load = cast(TransformFunction, operator.call)
    for _, pixels in decode_batches(loaders, load, model.config.preparation.shape, model.device):
        yield from pixels


def _embed_patches(model: Model, image: np.ndarray) -> Tensor:
    return cast(PretrainedEncoder, model.encoder).embed_patches(image, model.device)
