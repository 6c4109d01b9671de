"""Registering methods and encoders, and the research options of `pipeline.train` and `pipeline.evaluate`."""

import json

import numpy as np
import pytest
import torch
from clips import create_clip_directory
from helpers import create_textured_photo
from torch import nn
from torchvision import transforms
from typer.testing import CliRunner

import pipeline
from pipeline import InputError
from pipeline.cli.app import app
from pipeline.core.tensors import hash_serialized_tensors
from pipeline.encoders import ENCODERS
from pipeline.methods import METHODS
from pipeline.methods.prototypical import Prototypical
from pipeline.model.model import Model

TINY_PARAMS = {"episodes": 3, "size": 16, "validations": 1, "way": 4}
EPISODE_PARAMS = {"ways": 3, "shots": 2, "episodes": 10}


def create_arrays(labels):
    images = [create_textured_photo(label, number) for label in labels for number in range(4)]
    return np.stack(images), np.repeat(labels, 4)


KNOWN, UNSEEN = create_arrays(range(6)), create_arrays(range(10, 14))


class Constant(pipeline.Method):
    """Predicts the first class, so its accuracy is exactly 1 / way."""

    def forward(self, support, labels, queries):
        return queries.new_zeros(*queries.shape[:2], int(labels.max()) + 1) + 0 * queries.sum()


def create_linear_encoder(channels, size):
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * size * size, 8))


@pytest.fixture(autouse=True)
def restore_registries():
    copies = [(registry, dict(registry)) for registry in (METHODS, ENCODERS)]
    yield
    for registry, copy in copies:
        registry.clear()
        registry.update(copy)


@pytest.fixture(scope="module")
def model():
    return pipeline.train(KNOWN, "resnet", method="prototypical", **TINY_PARAMS)


def test_model_with_registered_components_loads_only_where_they_are_registered(tmp_path):
    assert pipeline.register_method("mine", Constant) is Constant

    @pipeline.register_method("mine")
    class Replacement(Prototypical):
        pass

    pipeline.register_encoder("linear")(create_linear_encoder)
    model = pipeline.train(KNOWN, "linear", method="mine", **TINY_PARAMS)
    model.save(tmp_path / "model")
    loaded = Model.load(tmp_path / "model")
    assert type(loaded.method) is Replacement
    assert hash_serialized_tensors(loaded.state_dict()) == hash_serialized_tensors(model.state_dict())
    for registry, name, function in [
        (METHODS, "mine", "register_method"),
        (ENCODERS, "linear", "register_encoder"),
    ]:
        del registry[name]
        with pytest.raises(InputError, match=f"'{name}', which this code lacks.*pipeline.{function}"):
            Model.load(tmp_path / "model")


def test_registration_rejects_reserved_names_and_invalid_components():
    class RequiredOption(Constant):
        class Options(Constant.Options):
            power: float

    for register, arguments, message in [
        (pipeline.register_method, ("prototypical", Constant), "'prototypical' is built in"),
        (pipeline.register_method, ("auto", Constant), "'auto' is built in"),
        (pipeline.register_method, (Constant,), "takes a name"),
        (pipeline.register_method, ("mine", nn.Linear), "subclass of pipeline.Method"),
        (pipeline.register_method, ("mine", RequiredOption), "Options.power has no default"),
        (pipeline.register_encoder, ("conv4", create_linear_encoder), "'conv4' is built in"),
        (pipeline.register_encoder, ("photos", create_linear_encoder), "'photos' is built in"),
        (pipeline.register_encoder, ("resnet18", create_linear_encoder), "'resnet18' is built in"),
        (pipeline.register_encoder, ("mine", nn.Flatten()), "not an instance of Flatten"),
    ]:
        with pytest.raises(InputError, match=message):
            register(*arguments)
    assert METHODS["prototypical"] is Prototypical and "mine" not in METHODS | ENCODERS


def test_train_returns_the_learning_curve_with_the_model(model):
    assert [point["episode"] for point in model.learning_curve] == [1, 2, 3]
    assert model.learning_curve[-1].keys() == {"episode", "loss", "val_accuracy"}


def test_train_applies_transform_to_every_sampled_training_image():
    seen_shapes = []

    def record_shape(image):
        seen_shapes.append(tuple(image.shape))
        return image

    def train_for_losses(**params):
        model = pipeline.train(KNOWN, "resnet", **TINY_PARAMS, **params)
        return [point["loss"] for point in model.learning_curve]

    plain_losses = train_for_losses(augment=False)
    assert train_for_losses(transform=record_shape) == pytest.approx(plain_losses, abs=1e-3)
    assert seen_shapes == [(3, 16, 16)] * (3 * 4 * 4)  # episodes * way * (shot + query)
    first, second = (train_for_losses(transform=transforms.RandomErasing(1)) for _ in range(2))
    assert first == second != pytest.approx(plain_losses, abs=1e-3)


@pytest.mark.parametrize(
    ("encoder", "transform", "message"),
    [
        ("resnet", transforms.ToTensor(), "omit any ToTensor"),
        ("resnet", transforms.CenterCrop(8), r"returned \[3, 8, 8\]"),
        ("resnet", transforms.Normalize(0.5, 0.2), "omit any Normalize"),
        ("resnet", "flip", "must be a function"),
        ("pixels", torch.fliplr, "frozen encoder embeds each image once"),
    ],
)
def test_train_rejects_an_unusable_transform(encoder, transform, message):
    with pytest.raises(InputError, match=message):
        pipeline.train(KNOWN, encoder, transform=transform, **TINY_PARAMS)


def test_evaluate_returns_each_episode_accuracy_on_request(model):
    [row] = pipeline.evaluate(UNSEEN, model, per_episode=True, **EPISODE_PARAMS)
    accuracies = row.pop("episode_accuracies")
    assert len(accuracies) == 10 and np.mean(accuracies) == pytest.approx(row["accuracy"], abs=1e-4)
    assert [row] == pipeline.evaluate(UNSEEN, model, **EPISODE_PARAMS)


def test_evaluate_puts_other_methods_on_the_encoder_without_changing_the_model(model):
    pipeline.register_method("constant", Constant)
    weights_hash = hash_serialized_tensors(model.state_dict())
    [expected] = pipeline.evaluate(UNSEEN, model, **EPISODE_PARAMS)
    own, constant, ridge = pipeline.evaluate(
        UNSEEN, model, method=["prototypical", "constant", "ridge"], **EPISODE_PARAMS
    )
    assert own["accuracy"] == expected["accuracy"]
    assert constant["accuracy"] == pytest.approx(1 / 3, abs=1e-4) and constant["difference"]["paired"]
    assert ridge["accuracy"] > 0.8 and ridge["model"] == "ridge on prototypical with resnet"
    assert hash_serialized_tensors(model.state_dict()) == weights_hash
    with pytest.raises(InputError, match="trained on"):
        pipeline.evaluate(KNOWN, model, method="matching", distance="euclidean", **EPISODE_PARAMS)


def test_evaluate_with_another_method_matches_a_pretrained_model_built_with_it(tmp_path):
    encoder = str(create_clip_directory(tmp_path / "encoder")[0])
    built = pipeline.train(KNOWN, encoder, method="matching")
    [expected] = pipeline.evaluate(UNSEEN, built, per_episode=True, **EPISODE_PARAMS)
    [row] = pipeline.evaluate(UNSEEN, encoder, method="matching", per_episode=True, **EPISODE_PARAMS)
    assert row["episode_accuracies"] == expected["episode_accuracies"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"per_episode": True}, "per_episode requires episodes"),
        ({"method": "relation"}, "relation has weights to train"),
        ({"method": "missing"}, "'missing' is not one of"),
        ({"distance": "cosine"}, "distance applies only to another method"),
    ],
)
def test_evaluate_rejects_inapplicable_arguments(model, arguments, message):
    with pytest.raises(InputError, match=message):
        pipeline.evaluate(UNSEEN, model, **arguments)


def test_split_arrays_are_trained_on_and_evaluated_by_their_own_splits(tmp_path):
    (source := tmp_path / "arrays").mkdir()
    for name, labels in {"train": range(6), "val": range(6, 8), "test": range(10, 13)}.items():
        images, targets = create_arrays(labels)
        np.savez(source / f"{name}.npz", features=images, targets=targets - labels[0])
    model = pipeline.train(source, "resnet", **TINY_PARAMS)
    assert model.config.class_names == [f"train {label}" for label in range(6)]
    model.save(tmp_path / "model")
    for data, options, setting in [
        (source, ["--ways", "3", "--shots", "1", "--episodes", "5"], "3way_1shot"),
        (source / "test.npz", [], "all_classes"),
    ]:
        result = CliRunner().invoke(
            app, ["evaluate", str(data), "--model", str(tmp_path / "model"), "--json", *options]
        )
        [row] = json.loads(result.stdout)
        assert row["setting"] == setting and row["accuracy"] > 0.6


@pytest.mark.parametrize(
    ("distort", "message"),
    [
        (lambda logits: logits.log_softmax(1), "scores a query differently"),
        (lambda logits: logits.flip(1), "scores a query differently"),
        (lambda logits: logits.mT, r"shape \[\d+, 4, 12\]; expected .* = \[\d+, 12, 4\]"),
    ],
    ids=["normalized_over_queries", "reads_query_order", "transposed"],
)
def test_train_rejects_a_method_that_mixes_up_the_queries(distort, message):
    @pipeline.register_method("faulty")
    class Faulty(Prototypical):
        def score(self, state, queries):
            return distort(super().score(state, queries))

    with pytest.raises(InputError, match=message):
        pipeline.train(KNOWN, nn.Flatten(), method="faulty", frozen=False, **TINY_PARAMS)


def test_train_names_the_loss_term_that_is_not_finite():
    @pipeline.register_method("faulty")
    class Faulty(Prototypical):
        def loss(self, *args):
            return {"entropy": (loss := super().loss(*args)), "penalty": (-loss).log()}

    with pytest.raises(InputError, match="loss term penalty became nan at episode 1; no weight"):
        pipeline.train(KNOWN, "conv4", method="faulty", **TINY_PARAMS)


def test_evaluate_numbers_models_with_the_same_title(model):
    titles = [row["model"] for row in pipeline.evaluate(UNSEEN, [model, model], **EPISODE_PARAMS)]
    assert titles == ["prototypical with resnet (1)", "prototypical with resnet (2)"]
