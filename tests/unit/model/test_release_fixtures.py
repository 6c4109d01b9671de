"""Models and classifiers saved by release 0.3.0 must give the outputs that it gave."""

import json

import numpy as np
import pytest
from fixture_inputs import (
    CLASS_ATTRIBUTES,
    RELEASE_DIRECTORY,
    compute_outputs,
    copy_fixture,
    generate_images,
    generate_support,
)

from pipeline import Classifier
from pipeline.model.model import Model

EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_bytes())
CLASSIFIERS = ("class-names", "one-class", "equivariant", "ridge", "baseline", "anil", "zero-shot")


@pytest.fixture
def text_tower(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_fixture("clip", tmp_path / "clip")


def assert_outputs_match(classifier, expected, keys=None):
    # A rounded encoder computes in bfloat16 or in float32, depending on the processor, which can break a tie.
    is_rounded = classifier.model.config.rounded
    tolerances = {"probabilities": 0.04 if is_rounded else 1e-3, "similarities": 5e-3 if is_rounded else 1e-4}
    actual = compute_outputs(classifier)
    for key in keys or expected:
        if key in tolerances:
            np.testing.assert_allclose(actual[key], expected[key], atol=tolerances[key], err_msg=key)
        elif not (is_rounded and key == "predicted_labels"):
            assert actual[key] == expected[key], key


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_saved_classifier_reproduces_outputs_before_and_after_resaving(name, tmp_path):
    directory = copy_fixture(name, tmp_path / name)
    classifier = Classifier.load(directory)
    assert_outputs_match(classifier, EXPECTED[name])
    classifier.save(directory)
    assert_outputs_match(Classifier.load(directory), EXPECTED[name])


def test_trained_model_keeps_its_training_record_and_outputs(tmp_path):
    model = Model.load(RELEASE_DIRECTORY / "trained-model")
    model.save(tmp_path / "model")
    assert len(model.training_hashes.pixel_hashes) == 24 and len(model.config.class_names) == 6
    for name in ("seen.safetensors", "model.safetensors"):
        original = RELEASE_DIRECTORY / "trained-model" / name
        assert (tmp_path / "model" / name).read_bytes() == original.read_bytes()
    # Calibration is refitted here, and its folds are not part of the stored format.
    classifier = Classifier(generate_support("photos"), tmp_path / "model")
    assert_outputs_match(
        classifier, EXPECTED["trained-model"], ("labels", "predicted_labels", "similarities")
    )


def test_add_keeps_the_examples_of_a_saved_classifier(text_tower, tmp_path):
    directory = copy_fixture("class-names", tmp_path / "classifier")
    added = {"kiwi": generate_images("photos", 1, 2, start=10), "fig": generate_images("photos", 20, 4)}
    Classifier.load(directory).add(added).save(directory)
    classifier, expected = Classifier.load(directory), EXPECTED["class-names after add"]
    assert classifier.labels == expected["labels"] and "21 examples" in repr(classifier)
    actual = compute_outputs(classifier)
    # The first four queries now belong to a class.
    assert actual["predicted_labels"][:4] == expected["predicted_labels"][:4]
    assert actual["similarities"][:4] == pytest.approx(expected["similarities"][:4], abs=5e-3)


def test_zero_shot_model_embeds_class_names_as_before(text_tower):
    classifier = Classifier(model=RELEASE_DIRECTORY / "zero-shot", attributes=CLASS_ATTRIBUTES)
    assert_outputs_match(classifier, EXPECTED["zero-shot"])
