"""Anomaly detection by nearest-patch matching (AnomalyDINO, Damm et al. 2025).

Each patch of an image is matched with the most similar patch of the normal examples, at any position.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.errors import InputError
from .method import Method, State

WORST_PATCH_FRACTION = 0.01  # an image's similarity is the mean over this fraction of its patches
MAX_BANK_SIZE = 16_384  # patches: those of 16 images at 448 pixels
MIN_COSINE = -1.0


class NearestPatch(Method):
    """The method of the encoder `anomaly`. It has no class logits, so it is not among `METHODS`."""

    def score(self, state: State, queries: Tensor) -> Tensor:
        raise InputError(
            "the model `anomaly` detects anomalies of one class, and cannot tell classes apart or score "
            "episodes; use the model `photos`"
        )


class MemoryBank(NamedTuple):
    """A coreset of the normal examples' patches, of at most MAX_BANK_SIZE rows."""

    patches: Tensor  # float16 [M, D], unit vectors
    redundancy: Tensor  # [M], see `insert`
    pixel_hashes: Tensor  # [M], of the image that each patch is from

    @classmethod
    def create_empty(cls, patches: Tensor) -> MemoryBank:
        """Return an empty bank with the dimension and device of `patches` [P, D]."""
        return cls(patches[:0].half(), patches[:0, 0].float(), patches[:0, 0].long())

    def insert(self, patches: Tensor, pixel_hash: Tensor, group: Tensor, bank_groups: Tensor) -> MemoryBank:
        """Add one image's patches, and evict the most redundant patches of a full bank.

        A patch's redundancy is its cosine to the nearest earlier patch of its own group or, if that is
        higher, of the second nearest group. Whichever group calibration holds out, an evicted patch of
        another group thus still has a close substitute.

        Args:
            patches: [P, D] unit vectors.
            pixel_hash: The image's hash, a scalar.
            group: The image's group, a scalar.
            bank_groups: [M], the group of each patch in the bank.
        """
        is_earlier = torch.ones(len(patches), len(patches), dtype=torch.bool, device=patches.device).tril(-1)
        redundancy = (patches @ patches.T).where(is_earlier, MIN_COSINE).amax(1)
        if len(self.patches):
            cosines = patches @ self.patches.float().T
            nearest_groups = bank_groups[cosines.argmax(1)]
            is_nearest_other_group = (nearest_groups[:, None] == bank_groups) & (bank_groups != group)
            redundancy = redundancy.maximum(cosines.masked_fill_(is_nearest_other_group, MIN_COSINE).amax(1))
        added = patches.half(), redundancy, pixel_hash.expand(len(patches))
        bank = MemoryBank(*map(torch.cat, zip(self, added, strict=True)))
        kept = bank.redundancy.argsort(stable=True)[:MAX_BANK_SIZE]
        return MemoryBank(*(tensor[kept] for tensor in bank))


def match_patches(patches: Tensor, normal_patches: Tensor) -> Tensor:
    """Return the cosine [..., P] of each of `patches` [..., P, D] to its nearest `normal_patches` [M, D]."""
    return (patches @ normal_patches.T).amax(-1)


def pool_worst_patches(cosines: Tensor) -> Tensor:
    """Reduce the result [..., P] of `match_patches` to each image's similarity."""
    count = max(1, math.floor(WORST_PATCH_FRACTION * int(cosines.shape[-1])))
    return cosines.topk(count, largest=False).values.mean(-1)
