"""The thresholds that a classifier stores: `unknown` and `target_precision`."""

import copy

import numpy as np
import pytest
from classifier_helpers import create_examples, create_photos, create_pixel_model

from pipeline import Classifier, InputError


def create_noisy_examples(count, seed=0, labels=("cat", "dog", "fox")):
    """Return classes of independent noise images that overlap, so that some predictions are wrong."""
    rng = np.random.default_rng(seed)
    means = np.random.default_rng(99).normal(128, 4, (len(labels), 16, 16, 3))
    images = rng.normal(means[:, None], 40, (len(labels), count, 16, 16, 3)).clip(0, 255).astype(np.uint8)
    return dict(zip(labels, map(list, images), strict=True))


QUERIES = create_noisy_examples(100, seed=1)
IMAGES, LABELS = np.concatenate(list(QUERIES.values())), np.repeat(list(QUERIES), 100)


def predict_labels(classifier, images=IMAGES, **arguments):
    return np.array([prediction.label for prediction in classifier.predict(images, **arguments)])


@pytest.fixture(scope="module")
def shared_classifier():
    return Classifier(create_noisy_examples(60), create_pixel_model(), target_precision=0.9)


@pytest.fixture
def classifier(shared_classifier):
    return copy.copy(shared_classifier)


def test_target_precision_holds_on_fresh_images(classifier):
    labels = predict_labels(classifier)
    is_accepted = labels != ""
    assert 0.3 < is_accepted.mean() < 1 and (labels == LABELS)[is_accepted].mean() >= 0.9
    assert (is_accepted == (classifier.predict_proba(IMAGES).max(1) >= classifier.head.min_probability)).all()
    labels = predict_labels(classifier.set_thresholds(target_precision=0))
    assert "" not in labels and (labels == LABELS).mean() < 0.9


def test_thresholds_survive_saving_and_can_be_overridden(classifier, tmp_path):
    classifier.set_thresholds(unknown=0.3).save(tmp_path)
    loaded = Classifier.load(tmp_path)
    assert (loaded.unknown, loaded.target_precision) == (0.3, 0.9)
    assert loaded.predict(IMAGES) == classifier.predict(IMAGES) == loaded.predict(IMAGES, unknown=0.3)
    off, stored, strict = (sum(predict_labels(loaded, unknown=rate) == "") for rate in (0, None, 0.8))
    assert 0 < off < stored < strict
    assert "" not in predict_labels(Classifier(model=tmp_path, unknown=0, target_precision=0))
    assert Classifier(create_examples(), tmp_path).target_precision == 0  # only the encoder is used


def test_thresholds_are_refitted_after_each_change(classifier):
    previous_point = classifier.set_thresholds(unknown=0.1, target_precision=0.8).head.operating_point
    for change in (
        lambda: classifier.add(create_noisy_examples(5, 2)),
        lambda: classifier.remove_class("fox"),
    ):
        assert (change().unknown, classifier.target_precision) == (0.1, 0.8)
        assert classifier.head.operating_point not in (None, previous_point)
        previous_point = classifier.head.operating_point


def test_change_that_cannot_keep_the_target_is_refused():
    classifier = Classifier(create_examples(8), create_pixel_model(), target_precision=0.8)
    with pytest.raises(InputError, match="needs 2 classes"):
        classifier.remove_class("dog")
    assert classifier.labels == ["cat", "dog"]


def test_target_precision_counts_groups_instead_of_images():
    groups = {label: [f"{label}{index % 4}" for index in range(8)] for label in ("cat", "dog")}
    with pytest.raises(InputError, match=r"at least 14 independent.*16 examples.*worth 8 independent"):
        Classifier(create_examples(8), create_pixel_model(), groups=groups, target_precision=0.8)


def test_one_class_classifier_predicts_with_its_stored_rate():
    classifier = Classifier({"good": create_photos(0, 8)}, create_pixel_model(), unknown=0.01)
    assert list(predict_labels(classifier, create_photos(0, 1, 9) + create_photos(1, 1))) == ["good", ""]
    with pytest.raises(InputError, match="with one class"):
        classifier.predict(IMAGES, unknown=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target_precision": 98}, "target_precision must be a fraction.*not 98"),
        ({"unknown": "0.05"}, "unknown must be a fraction"),
        ({"unknown": 0.05}, "takes 4 examples"),
        ({"target_precision": 0.98}, "at least 149 independent examples"),
    ],
)
def test_unusable_threshold_is_refused_when_fitting(arguments, message):
    with pytest.raises(InputError, match=message):
        Classifier(create_examples(1), create_pixel_model(), **arguments)
