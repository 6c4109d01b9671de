"""`pipeline.train` and `pipeline.evaluate`."""

import json

import numpy as np
import pytest
import torch
from classifier_helpers import create_examples, create_photos, create_pixel_model
from clips import create_clip_directory
from helpers import (
    create_photo,
    create_photo_directory,
)
from safetensors.torch import save_file
from torch import nn

import pipeline
from pipeline import Classifier, InputError
from pipeline.core.tensors import hash_serialized_tensors
from pipeline.model.loading import load_or_create_model
from pipeline.model.model import Model

TINY_PARAMS = {"episodes": 3, "size": 16, "validations": 1, "way": 4}


def create_arrays(labels, count=4):
    images = [create_photo(label, number) for label in labels for number in range(count)]
    return np.stack(images), np.repeat(labels, count)


@pytest.fixture(scope="module")
def model():
    return pipeline.train(
        {f"class {label}": [create_photo(label, n) for n in range(4)] for label in range(8)},
        "resnet",
        **TINY_PARAMS,
    )


@pytest.fixture(scope="module")
def classifier():
    return Classifier({0: [create_photo(0, 0)], 1: [create_photo(1, 0)]}, create_pixel_model())


@pytest.fixture(scope="module")
def clip_model(tmp_path_factory):
    directory, _ = create_clip_directory(tmp_path_factory.mktemp("clip") / "clip")
    return load_or_create_model(str(directory), torch.device("cpu")).model


def save_in_format_2(model, directory, **config):
    model.save(directory)
    (directory / "seen.safetensors").unlink()
    values = json.loads((directory / "config.json").read_text())
    newer_keys = {"classifies_from", "rounded", "similarities", "started_trained", "class_names", "unlisted"}
    values = {key: value for key, value in values.items() if key not in newer_keys} | {"format": 2} | config
    (directory / "config.json").write_text(json.dumps(values))
    return directory


def test_module_is_trained_in_place_then_evaluated_and_used():
    module = nn.Sequential(nn.Flatten(), nn.Linear(16 * 16 * 3, 32))
    before = module[1].weight.clone()
    trained = pipeline.train(create_arrays(range(8)), module, method="matching", **TINY_PARAMS)
    assert not module[1].weight.cpu().equal(before)
    first, second = pipeline.evaluate(
        create_arrays(range(10, 15)), trained, ways=3, shots=[1, 2], episodes=20
    )
    assert (first["setting"], second["setting"]) == ("3way_1shot", "3way_2shot") and first["accuracy"] > 0.8
    assert pipeline.evaluate(create_arrays(range(10, 15)), module, size=16, groups="none")[0]["images"] == 20
    assert Classifier(create_arrays([20, 21]), trained).predict(create_photo(21, 9))[0].label == 21
    with pytest.raises(InputError, match="no parameter 'episods'"):
        pipeline.train(create_arrays(range(8)), module, episods=3)


def test_train_reports_a_module_with_the_wrong_input_shape():
    with pytest.raises(InputError, match=r"cannot take photos of the shape \[1, 3, 32, 32\]"):
        pipeline.train(create_arrays(range(14)), torch.nn.Conv2d(1, 4, 3), size=32, episodes=1)


def test_train_refuses_a_random_transform(tmp_path):
    from torchvision import datasets, transforms

    torch.manual_seed(0)
    dataset = datasets.ImageFolder(
        create_photo_directory(tmp_path, range(8), 2), transforms.RandomHorizontalFlip()
    )
    with pytest.raises(InputError, match="random transform"):
        pipeline.train(dataset, "conv4", size=16, episodes=1)


def test_train_starts_from_a_model_or_a_weights_file(model, tmp_path):
    model.save(tmp_path / "model")
    weights = {name: weight.contiguous() for name, weight in model.encoder.state_dict().items()}
    save_file(weights, tmp_path / "weights.safetensors")
    data, params = create_arrays(range(20, 28)), TINY_PARAMS | {"episodes": 0, "seed": 1}
    for name, encoder in {"model": "auto", "weights.safetensors": "resnet"}.items():
        initialized = pipeline.train(data, encoder, start_from=str(tmp_path / name), **params)
        assert hash_serialized_tensors(initialized.encoder.state_dict()) == hash_serialized_tensors(weights)
        assert initialized.config.class_names == (model.config.class_names if name == "model" else [])
    with pytest.raises(InputError, match="does not fit the encoder conv4"):
        pipeline.train(data, "conv4", start_from=str(tmp_path / "model"), **params)


def test_evaluate_refuses_training_classes_by_name_or_by_image(model, tmp_path):
    model.save(tmp_path / "model")
    [name, *_] = model.config.class_names
    label, others = int(name.split()[1]), {"other": [create_photo(50, 0), create_photo(50, 1)]}
    for classes in (
        {name: [create_photo(label, 20), create_photo(label, 21)]},
        {"renamed": [create_photo(label, 0), create_photo(label, 21)]},
    ):
        with pytest.raises(InputError, match=f"(?s)trained on these classes.*{next(iter(classes))}"):
            pipeline.evaluate(classes | others, tmp_path / "model", shots=1)


def test_evaluate_refuses_a_format_2_model_until_its_classes_are_listed(model, tmp_path):
    old = save_in_format_2(model, tmp_path / "old", training_classes="a hash")
    new = create_arrays(range(20, 28))
    for setting in ({"ways": 3}, {}):
        with pytest.raises(InputError, match="kept no list"):
            pipeline.evaluate(new, old, **setting)
    with pytest.raises(InputError, match=r"model\.safetensors"):
        pipeline.train(new, start_from=str(old), **TINY_PARAMS)
    assert Classifier(new, old).predict(create_photo(21, 9))[0].label == 21

    old = save_in_format_2(model, tmp_path / "listed", training_classes="a hash", class_names=["cat"])
    assert pipeline.evaluate(new, old, ways=3, shots=1, episodes=5)[0]["accuracy"] > 1 / 3


def test_evaluate_refuses_an_image_in_memory_with_two_labels(classifier):
    examples = create_examples()
    examples["dog"].append(examples["cat"][0])
    with pytest.raises(InputError, match=r"(?s)two labels.*cat, image 0.*dog, image 4"):
        pipeline.evaluate(examples, classifier.model)


def test_names_only_classifier_can_be_evaluated(clip_model, tmp_path):
    classifier, examples = Classifier(model=clip_model, classes=["cat", "dog"]), create_examples()
    classifier.save(tmp_path)
    correct = [
        prediction.label == label for label in examples for prediction in classifier.predict(examples[label])
    ]
    [result] = pipeline.evaluate(examples, tmp_path)
    assert (result["accuracy"], result["images"], result["examples"]) == (np.mean(correct), 8, 0)


def test_json_results_have_no_nan(classifier):
    results = pipeline.evaluate(create_examples(), [classifier.model] * 2, ways=2, shots=1, episodes=1)
    assert json.loads(json.dumps(results, allow_nan=False))[1]["difference"]["ci95"] is None


def test_evaluate_scores_a_classifier_as_it_scores_its_saved_copy(tmp_path):
    fitted = Classifier(create_examples(), create_pixel_model())
    fitted.save(tmp_path)
    tests = {"cat": create_photos(0, 3, 10), "dog": create_photos(1, 2, 10) + create_photos(0, 1, 20)}
    [in_memory], [saved] = (pipeline.evaluate(tests, source) for source in (fitted, tmp_path))
    assert in_memory.pop("model") == "Classifier of 2 classes from 8 examples"
    assert saved.pop("model") == str(tmp_path)
    assert in_memory == saved and (saved["accuracy"], saved["folds"]) == (pytest.approx(5 / 6, abs=1e-3), 0)


def test_evaluate_with_names_false_ignores_the_text_tower(clip_model, monkeypatch):
    embedded_names, embed_names = [], Model.embed_names
    monkeypatch.setattr(
        Model, "embed_names", lambda self, names: embedded_names.extend(names) or embed_names(self, names)
    )
    pipeline.evaluate(create_examples(), clip_model, names=False)
    assert embedded_names == []
    pipeline.evaluate(create_examples(), clip_model)
    assert set(embedded_names) == {"cat", "dog"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ways": 2, "test": {}}, "`test` has no effect on episodes; omit it, or omit `ways`"),
        ({"shots": 1, "groups": "patient"}, "`groups` has no effect on episodes"),
        ({"size": 32}, "apply only to an nn.Module"),
        ({"ways": 9}, "`ways`: 9"),
    ],
)
def test_evaluate_names_the_invalid_parameter(classifier, arguments, message):
    with pytest.raises(InputError, match=message):
        pipeline.evaluate(create_examples(), classifier.model, **arguments)
