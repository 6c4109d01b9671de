"""The model `anomaly`, through the Python API."""

import numpy as np
import pytest
import torch
from anomaly_helpers import create_anomaly_model, create_part, create_parts, use_tiny_backbone  # noqa: F401
from torch.nn import functional as F

import pipeline
from pipeline import Classifier, InputError
from pipeline.methods import nearest_patch
from pipeline.methods.nearest_patch import MemoryBank
from pipeline.model import anomaly
from pipeline.model.config import ModelParams, resolve_model_params
from pipeline.prediction.onnx_export import export_onnx
from pipeline.sklearn import FewShotClassifier

GOOD = create_parts(range(8))
QUERIES = [create_part(100), create_part(101, has_defect=True)]


@pytest.fixture(scope="module")
def model():
    return create_anomaly_model()


@pytest.fixture(scope="module")
def classifier(model):
    return Classifier({"good": GOOD}, model, unknown=0.01)


def compute_reference_similarity(model, query, examples):
    """With 16 patches, the worst 1% is the single worst patch."""
    query_patches, *patches = (
        model.encoder.embed_patches(model.config.preparation(image), model.device)
        for image in [query, *examples]
    )
    return float(1 - torch.cdist(query_patches, torch.cat(patches)).amin(1).amax() ** 2 / 2)


def test_predict_rejects_and_locates_a_defect(classifier, model):
    good, defective = classifier.predict(QUERIES)
    assert (good.label, defective.label) == ("good", "")
    assert np.unravel_index(defective.anomaly_map.argmax(), (4, 4)) == (1, 3)
    assert defective.similarity == pytest.approx(
        compute_reference_similarity(model, QUERIES[1], GOOD), abs=1e-3
    )


def test_calibration_leaves_out_a_whole_group(model):
    head = Classifier({"good": GOOD[:6]}, model, groups=list("aabbcc")).head
    expected = [
        compute_reference_similarity(
            model, GOOD[row], [GOOD[other] for other in range(6) if other // 2 != row // 2]
        )
        for row in range(6)
    ]
    assert head.similarities == pytest.approx(sorted(expected), abs=1e-3)
    assert head.false_rejection_rate == 0.05


def test_known_defects_and_example_order_change_no_prediction(classifier, model, capsys):
    defects, expected = create_parts(range(50, 60), has_defect=True), classifier.predict(QUERIES)
    fitted = Classifier({"crack": defects, "good": GOOD[::-1]}, model, unknown=0.01)
    assert "not stored, and serve only as test images: crack" in capsys.readouterr().err
    assert fitted.predict(QUERIES) == expected
    assert fitted.add("dent", defects).predict(QUERIES) == expected
    assert fitted.head.similarities == classifier.head.similarities


def test_saved_classifier_predicts_the_same_and_can_be_extended(classifier, tmp_path):
    classifier.save(tmp_path / "saved")
    loaded = Classifier.load(tmp_path / "saved", "cpu")
    assert loaded.predict(QUERIES) == classifier.predict(QUERIES)
    loaded.rename_class("good", "passed").add("passed", create_part(9, has_defect=True))
    assert loaded.predict(QUERIES[1])[0].label == "passed"
    assert (loaded.unknown, len(loaded.head.similarities)) == (0.01, 9)
    with pytest.raises(InputError, match="cannot remove an example"):
        loaded.relabel(GOOD[0], "crack")


def test_fit_bounds_the_bank_and_the_held_out_images(model, monkeypatch):
    monkeypatch.setattr(nearest_patch, "MAX_BANK_SIZE", 40)
    monkeypatch.setattr(anomaly, "MAX_HELD_OUT_COUNT", 5)
    head = Classifier({"good": GOOD}, model).head
    assert (len(MemoryBank(*head.states[0]).patches), len(head.similarities)) == (40, 5)
    assert not head.examples.pixel_loaders.any()


def test_full_bank_keeps_a_rare_patch_and_two_groups_of_a_common_one(monkeypatch):
    monkeypatch.setattr(nearest_patch, "MAX_BANK_SIZE", 3)
    torch.manual_seed(0)
    bank = MemoryBank.create_empty(torch.eye(2))
    for group in torch.arange(6):
        patches = F.normalize(torch.eye(2)[[0, 0, int(group == 4)]] + 0.01 * torch.randn(3, 2))
        bank = bank.insert(patches, group, group, bank.pixel_hashes)
    assert sorted(zip(bank.patches.argmax(1).tolist(), bank.pixel_hashes.tolist(), strict=True)) == [
        (0, 0),
        (0, 1),
        (1, 4),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"support": {"good": GOOD[:3]}}, "needs 4 normal images in at least 2 groups, not 3 in 3"),
        ({"support": {"good": GOOD}, "groups": ["a"] * 8}, "not 8 in 1"),
        ({"support": {"a": GOOD[:4], "b": GOOD[4:]}}, "cannot tell which class is normal"),
        ({"classes": ["good"]}, "needs example images"),
    ],
)
def test_fit_refuses_unusable_examples(model, arguments, message):
    with pytest.raises(InputError, match=message):
        Classifier(model=model, **arguments)


def test_uses_that_need_several_classes_are_refused(model):
    with pytest.raises(InputError, match=r"model\.frozen has no effect on the encoder anomaly"):
        resolve_model_params(ModelParams(encoder="anomaly", frozen=False), "photos")
    with pytest.raises(InputError, match="cannot tell classes apart"):
        pipeline.evaluate({"a": GOOD[:4], "b": GOOD[4:]}, model, ways=2, shots=1)
    with pytest.raises(InputError, match="has no class probabilities"):
        FewShotClassifier(model).fit(GOOD, ["good"] * 6 + ["crack"] * 2)


def test_evaluate_agrees_with_predict_and_ignores_known_defects(classifier, model):
    # The mislabeled images make the metrics differ from 0 and 1.
    tests = {
        "good": [*create_parts(range(20, 24)), create_part(24, has_defect=True)],
        "crack": [*create_parts(range(30, 33), has_defect=True), create_part(33)],
    }
    good, cracked = (classifier.predict(images) for images in tests.values())
    [saved] = pipeline.evaluate(tests, classifier)
    detection = saved["detection"]
    assert (detection["target_rate"], detection["caught"], detection["false_alarms"]) == (0.01, 0.75, 0.2)
    auroc = np.mean([first.similarity > second.similarity for first in good for second in cracked])
    assert detection["auroc"] == pytest.approx(auroc)
    for known in ({}, {"dent": create_parts([40, 41], has_defect=True)}):
        [result] = pipeline.evaluate({"good": GOOD} | known, model, test=tests, unknown=0.01)
        assert result["detection"] == detection


def test_evaluate_holds_out_normal_groups_only_if_the_tests_have_none(classifier, model):
    defects = {"crack": create_parts([30, 31], has_defect=True)}
    [result] = pipeline.evaluate({"good": GOOD} | defects, model)
    assert (result["examples"], result["classes"]["good"]["images"], result["detection"]["auroc"]) == (
        4,
        4,
        1,
    )
    with pytest.raises(InputError, match="add test images of that class"):
        pipeline.evaluate(defects | {"dent": create_parts([32, 33], has_defect=True)}, classifier)


@pytest.mark.slow
def test_onnx_gives_the_labels_of_predict(classifier, model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    export_onnx(model, classifier.head, tmp_path / "good.onnx")
    pixels = np.stack([model.config.preparation(image) for image in QUERIES])
    [probabilities] = onnxruntime.InferenceSession(tmp_path / "good.onnx").run(None, {"pixels": pixels})
    assert probabilities.tolist() == [[1, 0], [0, 1]]
