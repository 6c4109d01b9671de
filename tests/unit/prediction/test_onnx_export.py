"""`export_onnx` against ONNX Runtime."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from classifier_helpers import create_photos, create_pixel_model
from clips import create_clip_directory
from helpers import ROOT, create_drawing

from pipeline import Classifier, InputError
from pipeline.methods import METHODS
from pipeline.methods.method import Method, class_means
from pipeline.model.precision import OperatingPoint
from pipeline.prediction.onnx_export import export_onnx

PHOTO_QUERIES = [photo for label in range(5) for photo in create_photos(label, 6, first=20)]


class Manhattan(Method):
    default_distance = None

    def forward(self, support, labels, queries):
        return -torch.cdist(queries, class_means(support, labels), p=1) / 16


def export_and_run(classifier, queries, path):
    """Return the labels in the file's metadata, and its only output."""
    onnxruntime = pytest.importorskip("onnxruntime")

    export_onnx(classifier.model, classifier.head, path)
    assert str(ROOT).encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    pixels = np.stack([classifier.model.config.preparation(image) for image in queries])
    [probabilities] = session.run(None, {"pixels": pixels})
    assert session.run(None, {"pixels": pixels[:1]})[0] == pytest.approx(probabilities[:1], abs=1e-4)
    return json.loads(session.get_modelmeta().custom_metadata_map["labels"]), probabilities


def assert_onnx_predicts_alike(classifier, path):
    labels, probabilities = export_and_run(classifier, PHOTO_QUERIES, path)
    expected = classifier.predict(PHOTO_QUERIES)
    assert [labels[index] for index in probabilities.argmax(1)] == [each.label for each in expected]
    assert probabilities.max(1) == pytest.approx([each.probability for each in expected], abs=0.01)
    assert {each.label == "" for each in expected} == {True, False}


def test_export_refuses_a_one_class_classifier_without_a_threshold(tmp_path):
    classifier = Classifier({"good": create_photos(0, 1)}, create_pixel_model())
    with pytest.raises(InputError, match="would accept every image"):
        export_onnx(classifier.model, classifier.head, tmp_path / "good.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("method", [*METHODS, "manhattan"])
def test_onnx_matches_pytorch_for_every_method(method, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "manhattan", Manhattan)
    encoder, views = ("resnet", [0, 1, 6]) if method == "prototypical" else ("pixels", [0])
    examples = {label: [create_drawing(label, n) for n in range(label + 1)] for label in range(3)}
    classifier = Classifier(examples, create_pixel_model(method, "drawings", encoder, views=views))
    queries = [create_drawing(number % 3, 9 + number) for number in range(5)]
    labels, probabilities = export_and_run(classifier, queries, tmp_path / "classifier.onnx")
    assert labels == [0, 1, 2]
    assert probabilities == pytest.approx(classifier.predict_proba(queries), abs=1e-3)


@pytest.mark.slow
def test_onnx_rejects_as_a_one_class_classifier_does(tmp_path):
    classifier = Classifier({"good": create_photos(0, 8)}, create_pixel_model(), unknown=0.2)
    assert_onnx_predicts_alike(classifier, tmp_path / "good.onnx")


@pytest.mark.slow
def test_onnx_applies_both_thresholds_with_feature_groups_and_unequal_classes(tmp_path):
    model = create_pixel_model()
    model.setup = replace(model.setup, feature_group_count=3)
    classifier = Classifier(
        {label: create_photos(label, 4 + 4 * label) for label in range(3)}, model, unknown=0.3
    )
    accepted = [each.probability for each in classifier.predict(PHOTO_QUERIES) if each.label != ""]
    point = OperatingPoint((min(accepted) + max(accepted)) / 2, 0.5, 1)
    classifier.head = replace(classifier.head, target_precision=0.9, operating_point=point)
    assert_onnx_predicts_alike(classifier, tmp_path / "classifier.onnx")


@pytest.mark.slow
def test_onnx_never_rejects_a_class_without_examples(tmp_path):
    examples = {"cat": create_photos(0, 6)}
    encoder = create_clip_directory(tmp_path / "clip")[0]
    classifier = Classifier(examples, encoder, classes=["ant", "dog", "owl"], unknown=0.5)
    labels, probabilities = export_and_run(classifier, PHOTO_QUERIES, tmp_path / "classifier.onnx")
    expected = [prediction.label for prediction in classifier.predict(PHOTO_QUERIES)]
    assert [labels[index] for index in probabilities.argmax(1)] == expected
    assert set(expected) - {"cat", ""}
