"""Precision, coverage and nearest examples, from held-out predictions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from classifier_helpers import create_pixel_model

from pipeline.evaluation.class_metrics import _score_classes
from pipeline.evaluation.coverage import compute_coverage
from pipeline.evaluation.cross_validation import evaluate_embeddings
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.fitting import fit_head
from pipeline.model.head import Head
from pipeline.model.precision import find_operating_point

IMAGE_COUNT = 60


@pytest.fixture(scope="module")
def model():
    return create_pixel_model()


@pytest.fixture(scope="module")
def images(model):
    """Three overlapping classes, in groups of two images."""
    generator, indices = torch.Generator().manual_seed(0), torch.arange(IMAGE_COUNT)
    centers, noise = (torch.randn(count, 64, generator=generator) for count in (3, IMAGE_COUNT))
    tensors = centers[indices // 20] + 4 * noise, indices // 20, indices
    return LabeledEmbeddings(
        list("abc"),
        *(tensor.to(model.device) for tensor in tensors),
        declared_groups=(indices // 2).to(model.device),
    )


@pytest.fixture(scope="module")
def result(model, images):
    return evaluate_embeddings(model, images)


def test_class_precision_is_null_for_a_class_that_is_never_predicted():
    scores = _score_classes("abc", np.array([0, 0, 1, 1, 2]), np.array([0, 0, 0, 1, 0]))
    assert [score.to_json() for score in scores.values()] == [
        {"images": 2, "recall": 1, "precision": 0.5},
        {"images": 2, "recall": 0.5, "precision": 1},
        {"images": 1, "recall": 0, "precision": None},
    ]


def test_probabilities_come_from_a_head_calibrated_without_the_fold(model, images, result):
    _, probabilities, folds, _ = map(np.array, zip(*result.sample_predictions, strict=True))
    assert (folds[::2] == folds[1::2]).all() and result.coverage.calibrated
    head = Head.fit(model.scorer, images[folds != 3])
    expected = head.compute_probabilities(images[folds == 3].embeddings).amax(1)
    assert probabilities[folds == 3] == pytest.approx(expected.tolist(), abs=1e-5)


def test_nearest_examples_are_the_most_similar_outside_the_fold(images, result):
    folds = [prediction.fold_index for prediction in result.sample_predictions]
    assert len(result.errors) > 5
    for error in result.errors:
        order = torch.cosine_similarity(images.embeddings[error.row], images.embeddings).argsort(
            descending=True
        )
        support = [(row, "abc"[row // 20]) for row in order.tolist() if folds[row] != folds[error.row]]
        assert [(example.row, example.label) for example in error.nearest_examples] == [
            pair
            for label in (error.predicted_label, error.label)
            for pair in [pair for pair in support if pair[1] == label][:2]
        ]


def test_cross_validation_reports_the_threshold_that_fit_stores(model, images):
    signal = 8 * torch.eye(3, 64, device=model.device)[images.targets]
    separable = replace(
        images, embeddings=images.embeddings + 4 * signal, declared_groups=images.pixel_hashes
    )
    coverage = evaluate_embeddings(model, separable).coverage
    expected = fit_head(model, separable).fit_thresholds(0, 0.9).operating_point
    assert coverage.matches_fit and coverage.targets[0].threshold == expected.threshold
    assert coverage.targets[-1].threshold is None


def test_coverage_separates_supported_thresholds_from_hindsight():
    confidences, correct, groups = np.linspace(1, 0.5, 200), np.arange(200) < 100, np.arange(200)
    coverage = compute_coverage(confidences, correct, groups, calibrated=True)
    supported, *_, unsupported = coverage.targets
    assert supported.threshold == find_operating_point(confidences, correct, groups, 0.9).threshold
    assert 0.5 <= supported.coverage < supported.hindsight_coverage == pytest.approx(111 / 200)
    assert (unsupported.threshold, unsupported.coverage) == (None, 0) and unsupported.min_groups > 200
    assert unsupported.hindsight_coverage == pytest.approx(101 / 200)
    assert coverage.curve[-1].to_json() == {"threshold": 0.5, "coverage": 1, "precision": 0.5}
    assert compute_coverage(confidences, correct, groups // 20, True).targets[0].threshold is None
