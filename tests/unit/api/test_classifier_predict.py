"""`Classifier`: input forms, streaming, calibration and errors."""

import math

import numpy as np
import pandas
import pytest
from classifier_helpers import create_pixel_model
from helpers import (
    create_photo,
    create_photo_directory,
    create_textured_photo,
    create_timm_directory,
    encode_image,
)
from PIL import Image

from pipeline import Classifier, InputError
from pipeline.methods import METHODS


def create_untrained_model(method="prototypical", **config):
    return create_pixel_model(method, **config)


@pytest.fixture
def support(tmp_path):
    return create_photo_directory(
        create_photo_directory(tmp_path / "support", [0, 1], 3, create_image=create_textured_photo),
        [2],
        images=1,
    )


@pytest.mark.parametrize("method", METHODS)
def test_predict_is_independent_of_input_type_and_batch(support, tmp_path, method):
    classifier = Classifier(support, create_untrained_model(method))
    batch_predictions = classifier.predict(
        create_photo_directory(tmp_path / "queries", range(3), images=2, first=10), top_k=9
    )
    assert len(batch_predictions) == 6
    for prediction in batch_predictions:
        [single_prediction] = classifier.predict(Image.open(prediction.path), top_k=9)
        assert dict(single_prediction.top) == pytest.approx(dict(prediction.top), abs=1e-4)
        assert sum(dict(single_prediction.top).values()) == pytest.approx(1)
        assert method == "relation" or prediction.label in prediction.path


def test_stream_is_lazy_and_does_not_reread_the_support(support):
    classifier = Classifier(support, create_untrained_model())
    support.rename(support.with_name("moved"))
    queries = (create_photo(1, index) for index in range(100_000))
    assert next(classifier.stream(queries)).label == "class 1"
    assert next(queries, None) is not None


def test_predict_returns_errors_in_input_order(support, tmp_path):
    classifier = Classifier(support, create_untrained_model())
    first, second = (encode_image(create_photo(label, 9)) for label in (0, 1))
    queries = [b"", first, first[:60], None, tmp_path / "missing.png", "", np.full((9, 9), -1), second]
    causes = ["an empty file", "", "truncated", "NoneType", "No such file", "No such file", "from -1", ""]
    predictions = classifier.predict(queries, top_k=2, errors="return")
    for prediction, cause in zip(predictions, causes, strict=True):
        assert cause in prediction.error
        assert bool(cause) == bool(prediction.error) == math.isnan(prediction.probability)
        assert len(prediction.top) == (0 if cause else 2)
    assert [prediction.label for prediction in predictions] == ["", "class 0", *[""] * 5, "class 1"]
    assert [predictions[index].path for index in (3, 4)] == ["image 3", str(tmp_path / "missing.png")]
    assert pandas.DataFrame(predictions).error.notna().tolist() == list(map(bool, causes))


def test_stream_raises_after_the_readable_images_by_default(support):
    classifier = Classifier(support, create_untrained_model())
    predictions = classifier.stream([b"", create_photo(1, 9)])
    assert next(predictions).label == "class 1"
    with pytest.raises(InputError, match="image 0: an empty file"):
        next(predictions)
    with pytest.raises(InputError, match='errors must be "raise" or "return"'):
        classifier.stream([], errors="ignore")


def test_logit_scale_is_interpolated_between_calibrated_shots():
    model = create_untrained_model(calibration={"1": 1.0, "5": 3.0})
    assert [model.scorer.get_logit_scale(shot) for shot in (1, 2, 5, 50)] == pytest.approx([1, 2.25, 3, 3])


def test_classifier_calibrates_a_timm_encoder_on_the_support(support, tmp_path):
    classifier = Classifier(support, create_timm_directory(tmp_path / "timm"))
    assert classifier.predict(support / "class 2")[0].label == "class 2"
    assert classifier.calibrated


def test_classifier_reports_unreadable_support_images_and_invalid_models(support, tmp_path):
    create_untrained_model().save(tmp_path / "model")
    (support / "class 0/a.heic").write_text("x")
    (support / "class 1/b.jpg").write_text("y")
    with pytest.raises(InputError, match=r"(?s)a.heic.*b.jpg"):
        Classifier(support, tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="cannot load a model"):
        Classifier(support, tmp_path / "model")
    (tmp_path / "model/config.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="upgrade"):
        Classifier(support, tmp_path / "model")


def test_classifier_merges_splits_and_rejects_conflicting_labels_and_empty_classes(tmp_path):
    create_photo_directory(tmp_path / "train", [0, 1], images=1)
    create_photo_directory(tmp_path / "test", [1, 2], images=1, first=1)
    assert Classifier(tmp_path, create_untrained_model()).labels == ["class 0", "class 1", "class 2"]
    for image in (create_photo(0, 0), encode_image(create_photo(0, 0)), tmp_path / "train/class 0/0_0.png"):
        with pytest.raises(InputError, match=r"(?s)two labels.*\(a\) and .*\(b\)"):
            Classifier({"a": [image], "b": [create_photo(1, 0), image]}, create_untrained_model())
    (tmp_path / "train/class 3").mkdir()
    with pytest.raises(InputError, match=r"(?s)no images.*class 3"):
        Classifier(tmp_path, create_untrained_model())
