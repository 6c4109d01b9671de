"""The head on synthetic embeddings: ridge, the text prior, calibration, rejection and cross-validation."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from pipeline.core.statistics import compute_accuracy_interval, compute_auroc, compute_balanced_accuracy
from pipeline.data.images.transform import ImageTransform
from pipeline.evaluation.cross_validation import evaluate_embeddings
from pipeline.methods import METHODS
from pipeline.methods.method import Setup
from pipeline.model.config import ModelConfig, ModelParams, resolve_model_params
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.head import Head
from pipeline.model.model import Model
from pipeline.model.open_set import MAX_DISTANCE_DECAY, estimate_distance_decay
from pipeline.model.text_prior import TextPrior
from pipeline.model.training_hashes import TrainingHashes

EMBEDDING_DIM = 768  # 16 x 16 RGB pixels


@pytest.fixture(scope="module")
def model():
    params = resolve_model_params(ModelParams(encoder="pixels"), "photos")
    return Model(ModelConfig(model=params, preparation=ImageTransform(kind="photos", size=16, fit="stretch")))


def create_class_centers(count):
    return torch.randn(count, EMBEDDING_DIM, generator=torch.Generator().manual_seed(0))


def sample_embeddings(sizes, noise, seed, text_embeddings=None):
    """Sample isotropic Gaussian classes with standard deviation `noise`."""
    targets = torch.repeat_interleave(torch.tensor(sizes))
    deviations = torch.randn(len(targets), EMBEDDING_DIM, generator=torch.Generator().manual_seed(seed))
    return LabeledEmbeddings(
        list(range(len(sizes))),
        create_class_centers(len(sizes))[targets] + noise * deviations,
        targets,
        torch.arange(len(targets)),
        text_embeddings,
    )


def compute_recalls(head, queries):
    correct = head.compute_probabilities(queries.embeddings).argmax(1) == queries.targets
    return (torch.bincount(queries.targets, correct.float()) / queries.class_sizes).numpy()


def test_default_method_for_photos_is_ridge_unless_a_distance_is_set():
    def resolve_method(kind, **values):
        return resolve_model_params(ModelParams(**values), kind).method

    assert (resolve_method("photos"), resolve_method("drawings")) == ("ridge", "prototypical")
    assert resolve_method("photos", distance="cosine") == "prototypical"


def test_head_keeps_the_recall_of_a_minority_class(model):
    large, small = compute_recalls(
        Head.fit(model.scorer, sample_embeddings([60, 3], 4, 1)), sample_embeddings([400, 400], 4, 2)
    )
    assert small > 0.8 and large > 0.7


def test_ridge_upweights_the_discriminative_feature_group():
    method = METHODS["ridge"](Setup(ModelParams(), (2 * EMBEDDING_DIM,), 1, feature_group_count=2))
    informative, noise = sample_embeddings([6] * 4, 1, 1), sample_embeddings([24], 100, 2)
    _, weights, _ = method.fit(
        torch.cat([noise.embeddings, informative.embeddings], 1)[None], informative.targets
    )
    assert weights[0, EMBEDDING_DIM:].norm() > 10 * weights[0, :EMBEDDING_DIM].norm()


def test_text_prior_helps_with_correct_names_and_is_harmless_with_wrong_ones(model):
    names, queries = F.normalize(create_class_centers(12)), sample_embeddings([100] * 12, 8, 2)
    without_names, correct_names, wrong_names = (
        compute_recalls(Head.fit(model.scorer, sample_embeddings([1] * 12, 8, 1, vectors)), queries).mean()
        for vectors in (None, names, names.roll(1, 0))
    )
    assert correct_names > without_names + 0.3
    assert wrong_names == pytest.approx(without_names, abs=0.02)


def test_head_predicts_a_class_without_examples_from_its_name(model):
    names, queries = F.normalize(create_class_centers(4)), sample_embeddings([50] * 4, 3, 2)
    for sizes in ([3, 0, 3, 3], [0, 0, 0, 0]):
        head = Head.fit(model.scorer, sample_embeddings(sizes, 3, 1, names))
        assert compute_recalls(head, queries).min() > 0.95
        assert head.compute_probabilities(queries.embeddings).sum(1).tolist() == pytest.approx([1] * 200)
    random_names = F.normalize(torch.randn(4, EMBEDDING_DIM, generator=torch.Generator().manual_seed(5)))
    assert (
        compute_recalls(Head.fit(model.scorer, sample_embeddings([3, 0, 3, 3], 3, 1, random_names)), queries)[
            [0, 2, 3]
        ].min()
        > 0.95
    )


@pytest.mark.parametrize("noise", [4, 7, 12])
def test_calibrated_confidence_matches_accuracy(model, noise):
    head, queries = (
        Head.fit(model.scorer, sample_embeddings([20] * 10, noise, 1)),
        sample_embeddings([200] * 10, noise, 2),
    )
    confidence = head.compute_probabilities(queries.embeddings).amax(1).mean().item()
    assert head.calibrated and confidence == pytest.approx(compute_recalls(head, queries).mean(), abs=0.1)


def test_calibration_excludes_training_images_and_single_example_classes(model, monkeypatch):
    assert not Head.fit(model.scorer, sample_embeddings([1] * 10, 4, 1)).calibrated
    assert Head.fit(model.scorer, sample_embeddings([10, 10], 4, 1)).calibrated
    monkeypatch.setattr(model, "training_hashes", TrainingHashes(torch.arange(20)))
    assert not Head.fit(model.scorer, sample_embeddings([10, 10], 4, 1)).calibrated


def test_thresholds_meet_the_false_rejection_rate_and_reject_out_of_distribution_images(model):
    head, queries = (
        Head.fit(model.scorer, sample_embeddings([100] * 4, 1, 1)),
        sample_embeddings([500] * 4 + [50], 1, 2),
    )
    classes = head.compute_probabilities(queries.embeddings).argmax(1, keepdim=True)
    rejected = (head.compute_similarity(queries.embeddings, classes) < head.compute_thresholds(0.2)[classes])[
        :, 0
    ].float()
    assert rejected[:2000].mean().item() == pytest.approx(0.2, abs=0.08) and rejected[2000:].all()


def test_threshold_is_adjusted_for_a_class_with_one_example(model):
    head, queries = (
        Head.fit(model.scorer, sample_embeddings([30] * 4 + [1], 1, 1)),
        sample_embeddings([1] * 4 + [1000], 1, 2)[4:],
    )
    similarity = head.compute_similarity(queries.embeddings, queries.targets[:, None])
    assert 0.05 < (similarity < head.compute_thresholds(0.5)[4]).float().mean() < 0.95


def test_distance_decay_is_estimated_from_the_examples_and_capped():
    def create_points_on_circle(*degrees):
        angles, count = torch.tensor(degrees).deg2rad(), len(degrees)
        points = torch.stack([angles.cos(), angles.sin()], 1)
        return LabeledEmbeddings([0], points, torch.zeros(count, dtype=torch.long), torch.arange(count))

    # The distances are 1, 1.5 and 1.87, so the median of the three ratios is 1.5.
    assert estimate_distance_decay(create_points_on_circle(0.0, 90.0, 210.0), 1) == pytest.approx(
        np.log2(1.5) / 2, abs=1e-4
    )
    assert estimate_distance_decay(create_points_on_circle(0.0, 120.0, 240.0), 1) == pytest.approx(
        0, abs=1e-4
    )
    assert estimate_distance_decay(create_points_on_circle(0.0, 1.0, 90.0), 1) == MAX_DISTANCE_DECAY
    assert estimate_distance_decay(create_points_on_circle(0.0, 90.0), 1) == 0


def test_similarity_is_the_nearest_neighbor_cosine_regardless_of_other_classes(model):
    examples, queries, first_class = (
        sample_embeddings([3, 3, 3], 1, 1),
        sample_embeddings([5], 1, 2).embeddings,
        torch.zeros(5, 1, dtype=torch.long),
    )
    expected = (F.normalize(queries) @ F.normalize(examples.embeddings[:3]).T).amax(1, keepdim=True)
    for support in (examples, examples[examples.targets == 0]):
        torch.testing.assert_close(
            Head.fit(model.scorer, support).compute_similarity(queries, first_class), expected
        )


def test_cached_similarities_and_thresholds_do_not_depend_on_earlier_or_concurrent_queries(model):
    examples, queries = sample_embeddings([10] * 4, 1, 1), sample_embeddings([2] * 4, 1, 2)

    def score_query(head, row):
        query, thresholds = queries[row : row + 1], head.compute_thresholds(0.1 * (1 + row % 2))
        scores = head.compute_similarity(query.embeddings, query.targets[None]).item(), thresholds.tolist()
        thresholds.zero_()  # a caller's change must not reach the cache
        return scores

    expected = [score_query(Head.fit(model.scorer, examples), row) for row in range(8)]
    shared_head = Head.fit(model.scorer, examples)
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(score_query, [shared_head] * 16, [*range(8)] * 2)) == expected * 2


def test_accuracy_interval_matches_wilson_and_widens_for_imbalanced_classes():
    from scipy.stats import binomtest

    correct = np.arange(40) % 5 > 0
    assert compute_accuracy_interval(correct, np.arange(40) % 2) == pytest.approx(
        binomtest(32, 40).proportion_ci(method="wilson"), abs=1e-4
    )
    balanced, imbalanced = (
        compute_accuracy_interval(np.ones(40), np.arange(40) // size)[0] for size in (20, 37)
    )
    assert imbalanced < balanced - 0.1
    assert compute_balanced_accuracy(np.array([1, 1, 1, 0]), np.array([0, 0, 0, 1])) == 0.5
    assert compute_auroc(np.array([3, 2]), np.array([1, 2])) == 0.875


def evaluate_with_paths(model, images, **options):
    images.paths[:] = [f"image {row}" for row in range(len(images))]
    return evaluate_embeddings(model, images, **options).to_json()


def test_cross_validation_scores_each_image_once_and_gives_chance_for_noise(model):
    result = evaluate_with_paths(model, sample_embeddings([50, 50, 50, 50, 1], 1e4, 1))
    assert (result["images"], result["unscored"], len(result["samples"])) == (200, [4], 200)
    assert result["metrics"]["accuracy"] < 0.35


def test_cross_validation_reports_near_duplicates_without_inflating_accuracy(model):
    images = sample_embeddings([40] * 4, 1e4, 1)
    images.embeddings[1::2] = images.embeddings[::2] * 1.01 + 1
    result = evaluate_with_paths(model, images)
    assert sorted(pair["rows"] for pair in result["near_copies"]) == [
        [row, row + 1] for row in range(0, 160, 2)
    ]
    assert result["metrics"]["accuracy"] < 0.45


def test_cross_validation_reports_a_mislabeled_image_and_a_rising_learning_curve(model):
    images = sample_embeddings([20] * 3, 4, 1)
    images.targets[7] = 2
    result = evaluate_with_paths(model, images)
    assert [(row["file"], row["taken_for"]) for row in result["suspects"]] == [("image 7", 0)]
    assert result["confusions"] == [{"label": 2, "taken_for": 0, "images": 1}]
    assert [point["examples"] for point in result["curve"]] == [1, 2, 4, 8]
    assert result["curve"][0]["accuracy"] < result["curve"][-1]["accuracy"]


def test_text_prior_weight_is_near_zero_for_names_of_similar_classes():
    torch.manual_seed(0)
    centers = torch.randn(10, 64).repeat_interleave(2, 0) + 0.5 * torch.randn(20, 64)
    names, examples, targets = F.normalize(centers), centers + 0.1 * torch.randn(20, 64), torch.arange(20)
    correct, swapped = (TextPrior.fit(vectors, examples, targets) for vectors in (names, names[targets ^ 1]))
    assert swapped.inverse_temperature > 1 and swapped.weight < 0.01 < 1 < correct.weight
