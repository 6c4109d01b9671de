"""Hashes of the images that a model was trained and validated on, for detecting data leakage."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.split import Split

# Stored models hold these hashes, so changing the sizes or the hyperplanes changes the file format.
THUMBNAIL_SIZE = 16
SIMHASH_BITS = 256
HYPERPLANES = torch.from_numpy(np.random.RandomState(0).randn(THUMBNAIL_SIZE**2, SIMHASH_BITS)).float()
SEARCH_CHUNK_SIZE = 4096


def _create_empty_simhashes() -> Tensor:
    return torch.empty(0, SIMHASH_BITS // 8, dtype=torch.uint8)


@dataclass
class TrainingHashes:
    """The hashes that a model stores in seen.safetensors. Adding two takes their union.

    Attributes:
        fingerprints: Exact hashes of the training images' pixels.
        training: SimHashes of the training images, which tolerate resizing and re-encoding.
        validation: SimHashes of the validation images.
    """

    pixel_hashes: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    training: Tensor = field(default_factory=_create_empty_simhashes)
    validation: Tensor = field(default_factory=_create_empty_simhashes)

    @classmethod
    def from_splits(cls, training: Split, validation: Split | None = None) -> Self:
        """Hash the images of the splits."""
        validation_hashes = _hash_split(validation) if validation else _create_empty_simhashes()
        return cls(torch.tensor(training.compute_pixel_hashes()), _hash_split(training), validation_hashes)

    def __add__(self, other: TrainingHashes) -> TrainingHashes:
        return TrainingHashes(
            _merge_unique_rows(self.pixel_hashes, other.pixel_hashes),
            _merge_unique_rows(self.training, other.training),
            _merge_unique_rows(self.validation, other.validation),
        )


def compute_simhashes(pixels: np.ndarray) -> Tensor:
    """Compute the SimHash (Charikar 2002) of each image's high-pass filtered thumbnail.

    Args:
        pixels: uint8 [N, H, W, C].

    Returns:
        uint8 [N, SIMHASH_BITS / 8], as packed bits. Similar images have a small Hamming distance.
    """
    thumbnails = F.adaptive_avg_pool2d(torch.tensor(pixels).float().mean(3), THUMBNAIL_SIZE)
    edges = thumbnails - F.avg_pool2d(thumbnails, 5, stride=1, padding=2, count_include_pad=False)
    return torch.from_numpy(np.packbits((edges.flatten(1) @ HYPERPLANES > 0).numpy(), axis=1))


def find_nearest_simhashes(
    queries: Tensor, references: Tensor, neighbor_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Search `references` for the nearest neighbors of `queries`, by Hamming distance.

    Returns:
        Three [Q] arrays: the index of the nearest reference, the distance to it, and the distance to
        the `neighbor_count`-th nearest.
    """
    query_signs = _unpack_signs(queries)
    distances, indices = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long)
    for rows in torch.arange(len(references)).split(SEARCH_CHUNK_SIZE):
        chunk_distances = (SIMHASH_BITS - query_signs @ _unpack_signs(references[rows]).T) / 2
        distances, columns = torch.cat([distances, chunk_distances], dim=1).topk(
            neighbor_count, largest=False
        )
        indices = torch.cat([indices, rows.expand(len(queries), -1)], dim=1).gather(1, columns)
    return indices[:, 0].numpy(), distances[:, 0].numpy(), distances[:, -1].numpy()


def _hash_split(split: Split) -> Tensor:
    return torch.cat([compute_simhashes(pixels) for pixels in split.iter_batches_to_hash()])


def _merge_unique_rows(first: Tensor, second: Tensor) -> Tensor:
    rows = torch.cat([first, second])
    return rows.unique(dim=0) if len(rows) else rows


def _unpack_signs(simhashes: Tensor) -> Tensor:
    return 2 * torch.from_numpy(np.unpackbits(simhashes.numpy(), axis=1)).float() - 1
