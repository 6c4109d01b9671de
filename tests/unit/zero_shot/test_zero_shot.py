import dataclasses
import os
import tempfile
from pathlib import Path

import pytest
import torch
from clips import create_clip_directory
from helpers import ROOT, create_cub_archive, create_photo, create_timm_directory, encode_image
from torch.nn import functional as F

from pipeline import Classifier
from pipeline.core.errors import InputError
from pipeline.data.images.transform import ImageTransform
from pipeline.data.sources.cub import decode_and_crop, read_cub
from pipeline.data.spec import load_dataset_spec
from pipeline.encoders.features import Features, extract_features
from pipeline.methods.method import class_means
from pipeline.prediction.onnx_export import export_onnx
from pipeline.reporting.tables import format_zero_shot_table
from pipeline.zero_shot import evaluation, kernel_ridge, prototypical
from pipeline.zero_shot.evaluation import evaluate_generalized, fit_zero_shot_head, sample_stratified_holdout
from pipeline.zero_shot.heads import ClassSubset, build_zero_shot_model

CPU = torch.device("cpu")
CUB = load_dataset_spec(ROOT / "sources/cub.yaml")
SMALL_TRANSFORM = ImageTransform(kind="photos", size=16, fit="stretch")
TINY_TRANSFORM = SMALL_TRANSFORM.model_copy(update={"size": 8})  # below the minimum of a saved model


def select_first_classes(source, count):
    """Keep `count` classes, divided evenly among the splits, so that an encoder has few images to embed."""
    classes = dict(list(source.classes.items())[:count])
    kept_images = {image for images in classes.values() for image in images}
    return dataclasses.replace(
        source,
        classes=classes,
        iter_images=lambda: ((name, image) for name, image in source.iter_images() if name in kept_images),
        splits={"standard": {name: list(classes)[i::3] for i, name in enumerate(("train", "val", "test"))}},
        attributes={name: source.attributes[name] for name in classes},
    )


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return create_cub_archive(tmp_path_factory.mktemp("cub") / "cub.tgz")


@pytest.fixture(scope="module")
def data(archive):
    return extract_features(
        read_cub(archive, CUB, True), "pixels", TINY_TRANSFORM, False, {"data": "synthetic birds"}, CPU
    )


@pytest.fixture(scope="module")
def five_image_data(tmp_path_factory):
    """Five images per class, so that one can be held out for the test and one for validation."""
    archive = create_cub_archive(tmp_path_factory.mktemp("cub") / "cub.tgz", images=5)
    return extract_features(read_cub(archive, CUB, True), "pixels", TINY_TRANSFORM, False, {}, CPU)


@pytest.fixture(scope="module")
def data_with_names(archive, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data_with_names")
    image_encoder = str(create_timm_directory(directory / "timm"))
    text_encoder = str(create_clip_directory(directory / "clip")[0])
    preparation = SMALL_TRANSFORM.model_copy(update={"size": 32})
    source = select_first_classes(read_cub(archive, CUB, True), 15)
    features = extract_features(
        source, image_encoder, preparation, False, {"data": "birds"}, CPU, text_encoder
    )
    features.save(directory / "features")
    with pytest.raises(InputError, match="no text tower"):
        extract_features(source, "pixels", preparation, False, {}, CPU, image_encoder)
    return Features.load(directory / "features")


@pytest.fixture(autouse=True)
def limit_epochs(monkeypatch):
    monkeypatch.setattr(prototypical, "MAX_EPOCHS", 30)


def compute_test_accuracy(data, method):
    split = data.splits["standard"]
    head = fit_zero_shot_head(data, split, method, 0).head
    return ClassSubset.from_features(data, split["test"]).compute_class_accuracies(head).mean()


def test_cub_splits_are_disjoint(data):
    for split in data.splits.values():
        assert [len(names) for names in split.values()] == [100, 50, 50]
        assert len({name for names in split.values() for name in names}) == 200


def test_read_cub_extracts_no_archive_member(tmp_path, monkeypatch):
    # Extraction beside the archive, or in the working or temporary directory, would write under tmp_path.
    inner = tmp_path / "outer/inner"
    inner.mkdir(parents=True)
    monkeypatch.chdir(inner)
    monkeypatch.setattr(tempfile, "tempdir", str(inner))
    escaping = ["../up.txt", "CUB_200_2011/images/../../../up.jpg", str(tmp_path / "absolute.txt")]
    archive = create_cub_archive(inner / "cub.tgz", images=1, extra=dict.fromkeys(escaping, b"x"))
    assert len(list(read_cub(archive, CUB, True).iter_images())) == 200
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [archive]


@pytest.mark.real_data
def test_real_cub_has_published_split_sizes():
    archive_paths = list(Path(os.environ["FEWSHOT_MIRROR"]).parent.glob("**/CUB_200_2011*.tgz"))
    if not archive_paths:
        pytest.skip("there is no CUB archive in or beside FEWSHOT_MIRROR")
    source = read_cub(archive_paths[0], CUB, True)
    sizes = [
        sum(len(source.classes[name]) for name in source.splits[split]["test"])
        for split in CUB.zero_shot_splits
    ]
    assert (sizes, len(source.attribute_names)) == ([2933, 2967], 312)


@pytest.mark.parametrize("method", ["ridge", "prototypical"])
def test_head_is_accurate_with_true_attributes_and_at_chance_with_shuffled_ones(data, method):
    assert compute_test_accuracy(data, method) > 0.4
    rows = list(data.attributes.values())
    order = torch.randperm(200, generator=torch.Generator().manual_seed(0))
    shuffled = {name: rows[index] for name, index in zip(data.attributes, order, strict=True)}
    assert compute_test_accuracy(dataclasses.replace(data, attributes=shuffled), method) < 0.08


@pytest.mark.parametrize("method", ["ridge", "prototypical"])
def test_fit_zero_shot_head_ignores_test_classes(data, method, monkeypatch):
    monkeypatch.setattr(prototypical, "MAX_EPOCHS", 3)
    split = data.splits["proposed"]
    is_test_image = torch.isin(
        data.labels, torch.tensor([data.classes.index(name) for name in split["test"]])
    )
    masked_data = dataclasses.replace(
        data,
        values=data.values.masked_fill(is_test_image[:, None, None], torch.nan),
        attributes={name: row for name, row in data.attributes.items() if name not in split["test"]},
    )
    expected, actual = (fit_zero_shot_head(features, split, method, 0) for features in (data, masked_data))
    # A leak would give NaN. The last digits depend on memory alignment on some processors.
    torch.testing.assert_close(expected.head.state_dict(), actual.head.state_dict(), rtol=1e-3, atol=1e-4)
    assert expected.hyperparameters == actual.hyperparameters
    assert expected.logit_scale == pytest.approx(actual.logit_scale, rel=1e-3)


def test_saved_model_accepts_attribute_columns_in_any_order(archive, tmp_path, monkeypatch):
    single_point_grid = {name: values[:1] for name, values in kernel_ridge.HYPERPARAMETER_GRID.items()}
    monkeypatch.setattr(kernel_ridge, "HYPERPARAMETER_GRID", single_point_grid)
    data = extract_features(read_cub(archive, CUB, True), "pixels", SMALL_TRANSFORM, False, {"data": ""}, CPU)
    split = data.splits["standard"]
    build_zero_shot_model(data, fit_zero_shot_head(data, split, "ridge", 0), "ridge").save(tmp_path / "model")
    rows = [
        ["label", *data.attribute_names[::-1]],
        *([name, *map(str, data.attributes[name][::-1])] for name in split["test"]),
    ]
    (tmp_path / "table.csv").write_text("\n".join(map(",".join, rows)))
    classifier = Classifier(attributes=tmp_path / "table.csv", model=tmp_path / "model")
    assert [p.label for p in classifier.predict([create_photo(4, 9), create_photo(6, 9)])] == [
        "004.Bird",
        "006.Bird",
    ]
    with pytest.raises(InputError, match="from class attributes"):
        Classifier({"a": [create_photo(1, 1)]}, tmp_path / "model")


def test_name_weight_follows_validation_accuracy(data):
    split = data.splits["standard"]
    attributes = torch.rand(200, 312, generator=torch.Generator().manual_seed(0))
    random_attributes = dataclasses.replace(
        data, attributes=dict(zip(data.classes, attributes.tolist(), strict=True))
    )
    means = F.normalize(class_means(data.values[None, :, 0], data.labels)[0])
    doubled_features = data.values.repeat(1, 1, 2)
    correct_names = dataclasses.replace(random_attributes, values=doubled_features, name_embeddings=means)
    assert compute_test_accuracy(random_attributes, "ridge") < 0.08
    assert compute_test_accuracy(correct_names, "ridge") > 0.4
    incorrect_names = dataclasses.replace(data, values=doubled_features, name_embeddings=means.flip(0))
    with_names, without_names = (
        fit_zero_shot_head(features, split, "ridge", 0).val_accuracy for features in (incorrect_names, data)
    )
    assert with_names > without_names - 0.01


@pytest.mark.parametrize("method", ["ridge", "prototypical"])
def test_saved_model_with_name_embeddings_matches_fitted_head(data_with_names, method, tmp_path):
    data, split = data_with_names, data_with_names.splits["standard"]
    fitted, test = fit_zero_shot_head(data, split, method, 0), ClassSubset.from_features(data, split["test"])
    fitted.head.name_weight = torch.tensor(8.0)
    build_zero_shot_model(data, fitted, method).save(tmp_path / "model")
    Classifier(
        attributes={name: data.attributes[name] for name in split["test"]}, model=tmp_path / "model"
    ).save(tmp_path / "saved")
    classifier = Classifier.load(tmp_path / "saved")
    logits = test.compute_logits(fitted.head, torch.from_numpy(classifier.embed(create_photo(4, 9))))
    expected = (fitted.logit_scale * logits).softmax(1).numpy()
    assert classifier.predict_proba(create_photo(4, 9)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_onnx_export_with_name_embeddings_matches_classifier(data_with_names, tmp_path):
    import onnxruntime

    split = data_with_names.splits["standard"]
    fitted = fit_zero_shot_head(data_with_names, split, "ridge", 0)
    fitted.head.name_weight = torch.tensor(8.0)
    model = build_zero_shot_model(data_with_names, fitted, "ridge")
    classifier = Classifier(
        attributes={name: data_with_names.attributes[name] for name in split["test"]}, model=model
    )
    expected = classifier.predict_proba(create_photo(4, 9))
    export_onnx(classifier.model, classifier.head, tmp_path / "birds.onnx")
    pixels = model.config.preparation(create_photo(4, 9))[None]
    [actual] = onnxruntime.InferenceSession(tmp_path / "birds.onnx").run(None, {"pixels": pixels})
    assert actual == pytest.approx(expected, abs=0.02)


def test_kernel_ridge_handles_anchor_limit_and_duplicate_attributes(data, monkeypatch):
    monkeypatch.setattr(kernel_ridge, "MAX_ANCHORS", 75)
    monkeypatch.setattr(evaluation, "MAX_VALIDATION_CLASSES", 20)
    split = data.splits["standard"]
    duplicated_attributes = data.attributes | dict.fromkeys(
        split["train"][:5], data.attributes[split["train"][0]]
    )
    head = fit_zero_shot_head(
        dataclasses.replace(data, attributes=duplicated_attributes), split, "ridge", 0
    ).head
    assert len(head.describe.anchors) == 75
    assert ClassSubset.from_features(data, split["test"]).compute_class_accuracies(head).mean() > 0.4


def test_kernel_ridge_in_float32_agrees_with_float64(data, monkeypatch):
    split = data.splits["standard"]
    expected = fit_zero_shot_head(data, split, "ridge", 0)
    monkeypatch.setattr(kernel_ridge, "MAX_FLOAT64_CLASSES", 0)
    actual = fit_zero_shot_head(data, split, "ridge", 0)
    test = ClassSubset.from_features(data, split["test"])
    logits = (test.compute_logits(fitted.head, test.features[:, 0]) for fitted in (actual, expected))
    torch.testing.assert_close(*logits, rtol=0, atol=1e-3)


def test_stratified_holdout_has_expected_sizes_and_ignores_training_seed():
    labels = torch.repeat_interleave(torch.tensor([60, 2, 41, 3]))
    all_images = torch.ones(106, dtype=torch.bool)
    first = sample_stratified_holdout(labels, all_images)
    second = sample_stratified_holdout(labels, ~first)
    assert torch.bincount(labels, first.double()).tolist() == [12, 0, 8, 1]
    assert torch.bincount(labels, second.double()).tolist() == [10, 0, 7, 0]
    assert not (first & second).any()
    torch.manual_seed(1)
    assert sample_stratified_holdout(labels, all_images).equal(first)


@pytest.mark.parametrize("method", ["ridge", "prototypical"])
def test_generalized_tuning_ignores_test_classes_and_held_out_images(five_image_data, method):
    split = five_image_data.splits["proposed"]
    metrics, details = evaluate_generalized(five_image_data, split, method, 0)
    assert metrics["seen"] > 0.5 and metrics["unseen"] > 0.3
    assert metrics["harmonic_mean"] == pytest.approx(2 / (1 / metrics["seen"] + 1 / metrics["unseen"]))
    assert (details["classes"], details["held_out_images"]) == (200, 150)

    is_held_out = sample_stratified_holdout(five_image_data.labels, torch.ones(1000, dtype=torch.bool))
    is_test_image = torch.isin(
        five_image_data.labels, torch.tensor([five_image_data.classes.index(name) for name in split["test"]])
    )
    for mask, affected_metric, unaffected_metric in (
        (is_held_out & ~is_test_image, "seen", "unseen"),
        (is_test_image, "unseen", "seen"),
    ):
        masked_data = dataclasses.replace(
            five_image_data, values=five_image_data.values.masked_fill(mask[:, None, None], torch.nan)
        )
        masked_metrics, masked_details = evaluate_generalized(masked_data, split, method, 0)
        assert masked_details == details
        assert masked_metrics[unaffected_metric] == pytest.approx(metrics[unaffected_metric])
        assert masked_metrics[affected_metric] < 0.05


def test_evaluate_generalized_requires_a_training_class_with_four_images(data, five_image_data):
    split = data.splits["proposed"]
    assert evaluate_generalized(data, split, "ridge", 0) is None
    # Odd classes keep two images: they can be predicted, but contribute no query to the mean.
    mask = (five_image_data.labels % 2 == 0) | (torch.arange(1000) % 5 < 2)
    imbalanced = dataclasses.replace(
        five_image_data, values=five_image_data.values[mask], labels=five_image_data.labels[mask]
    )
    metrics, details = evaluate_generalized(imbalanced, split, "ridge", 0)
    assert details["held_out_images"] < 90 and metrics["seen"] > 0.7


def test_zero_shot_table_has_generalized_columns_only_if_measured():
    params = {f"zero_shot.{key}": key for key in ("data", "method", "encoder", "crop")}
    row = {"accuracy": 0.9, "seen": 0.75, "unseen": 0.5, "harmonic_mean": 0.6}
    text = format_zero_shot_table({"params": params, "metrics": {"own": row}})
    assert "| 75.0 | 50.0   | 60.0" in text and "generalized zero-shot" in text
    assert "seen" not in format_zero_shot_table({"params": params, "metrics": {"own": {"accuracy": 0.9}}})


def test_bounding_box_crop_is_clipped_to_image():
    assert decode_and_crop(encode_image(create_photo(1, 1)), (-3, 10, 100, 100)).size == (40, 20)


@pytest.mark.parametrize("fraction", [0, 0.5, 0.99])
def test_read_cub_rejects_truncated_archive(archive, tmp_path, fraction):
    (tmp_path / "cut.tgz").write_bytes(archive.read_bytes()[: int(fraction * archive.stat().st_size)])
    with pytest.raises(InputError, match=r"cut.tgz is truncated or corrupt.*cub.archive"):
        read_cub(tmp_path / "cut.tgz", CUB, True)


@pytest.mark.slow
def test_googlenet_ten_crop_features_match_saved_model(archive, tmp_path, monkeypatch):
    from torchvision.models import GoogLeNet_Weights, googlenet

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    weights = tmp_path / "hub/checkpoints" / Path(GoogLeNet_Weights.IMAGENET1K_V1.url).name
    weights.parent.mkdir(parents=True)
    torch.save(googlenet(init_weights=False).state_dict(), weights)
    source = select_first_classes(read_cub(archive, CUB, False), 6)
    data = extract_features(
        source, "googlenet", ImageTransform(kind="photos", size=32, fit="centre"), True, {"data": ""}, CPU
    )
    assert data.values.shape == (18, 10, 1024)
    build_zero_shot_model(
        data, fit_zero_shot_head(data, data.splits["standard"], "prototypical", 0), "prototypical"
    ).save(tmp_path / "model")
    model = Classifier(attributes=data.attributes, model=tmp_path / "model").model
    pixels = model.config.preparation(encode_image(create_photo(2, 0), "JPEG"))
    torch.testing.assert_close(model.embed(pixels[None].copy())[0], data.values[3, 0])
