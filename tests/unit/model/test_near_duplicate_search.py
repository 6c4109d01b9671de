"""Chunking and the lower bound on distances lose no near-duplicate."""

import pytest
import torch

from pipeline.model import near_duplicates


@pytest.mark.parametrize("is_large_class", [False, True])
def test_find_near_duplicates_returns_exactly_the_planted_pairs(is_large_class, monkeypatch):
    if is_large_class:
        monkeypatch.setattr(near_duplicates, "MIN_CLASS_SIZE_FOR_PROJECTION", 0)
        monkeypatch.setattr(near_duplicates, "PROJECTION_DIM", 96)
        monkeypatch.setattr(near_duplicates, "ROW_CHUNK_SIZE", 16)
    torch.manual_seed(0)
    embeddings, targets = torch.randn(200, 128), torch.arange(200) % 2
    hashes = torch.randint(-1, 2, (200, *near_duplicates.HASH_SHAPE), dtype=torch.int8)
    # Similar embeddings, at about 70% of the threshold; rotated copies; and a copy in another class.
    embeddings[100:120] = embeddings[:20] + 0.65 * torch.randn(20, 128)
    hashes[120:130] = hashes[20:30].roll(7, dims=2)
    embeddings[151], hashes[151] = embeddings[50], hashes[50]

    pairs = near_duplicates.find_near_duplicates(embeddings, hashes, targets, targets.argsort(), "photos")
    assert sorted(map(sorted, pairs.tolist())) == [[row, row + 100] for row in range(30)]
