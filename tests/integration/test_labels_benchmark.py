"""The simulated labeling of `benchmarks.labels`."""

import numpy as np
import pytest
import torch
from classifier_helpers import create_pixel_model

from benchmarks import labels
from benchmarks.user_classes import EmbeddedDataset
from pipeline.model.embeddings import LabeledEmbeddings


@pytest.mark.parametrize(
    ("pool_kind", "expected_sizes"),
    list(zip(labels.POOL_KINDS, [[20, 20, 20], [20, 6, 2], [20, 20]], strict=True)),
)
def test_task_has_the_stated_pool_and_disjoint_tests(pool_kind, expected_sizes):
    torch.manual_seed(0)
    targets = torch.arange(120) // 40
    examples = LabeledEmbeddings(
        list("abc"), torch.randn(3, 64)[targets] + torch.randn(120, 64), targets, torch.arange(120)
    )
    dataset = EmbeddedDataset("name", examples, np.ones(120, bool))
    task = labels.sample_task(create_pixel_model().scorer, dataset, pool_kind, 0)
    assert task.get_examples(task.random_order).class_sizes.tolist() == expected_sizes
    assert not torch.isin(task.tests.pixel_hashes, task.pool.pixel_hashes).any()
    assert dict(labels.iter_accuracies(task, with_baseline=False))[labels.SUGGESTED_UNLABELED][-1] > 0.9
