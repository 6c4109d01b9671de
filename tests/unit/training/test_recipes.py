"""Resolving the optimizer's parameters and a method's defaults, pretraining, and named loss terms."""

import numpy as np
import pytest
import torch
from helpers import ROOT

from pipeline.core.errors import InputError
from pipeline.core.tensors import hash_serialized_tensors
from pipeline.data.config import EpisodeParams
from pipeline.data.episodes import sample_validation_index
from pipeline.data.images.transform import ImageTransform
from pipeline.data.split import Split
from pipeline.methods import METHODS
from pipeline.methods.prototypical import Prototypical
from pipeline.model.config import ModelParams
from pipeline.project.config import Params
from pipeline.training import loop, step
from pipeline.training.config import TrainParams
from pipeline.training.trainer import Trainer

NEW_KEYS = {"momentum", "weight_decay", "schedule", "pretrain_steps", "pretrain_lr"}
TWO_PHASES = {
    "pretrain_steps": 4,
    "episodes": 4,
    "validations": 2,
    "optimizer": "sgd",
    "schedule": "constant",
}


def create_split(class_names, seed):
    transform = ImageTransform(kind="drawings", size=16, fit="stretch")
    images = np.random.default_rng(seed).integers(0, 256, (5 * len(class_names), *transform.shape), np.uint8)
    return Split(images, list(class_names), [5] * len(class_names), [0], transform, "")


def create_trainer(method="prototypical", encoder="resnet", **train_params):
    validation_split = create_split("xy", 1)
    return Trainer.from_class_split(
        ModelParams(method=method, encoder=encoder),
        TrainParams(**{"way": 3} | train_params),
        0,
        create_split("abcdef", 0),
        validation_split,
        sample_validation_index(validation_split, EpisodeParams(validation=2)),
    )


def add_method(monkeypatch, **members):
    monkeypatch.setitem(METHODS, "custom", type("Custom", (Prototypical,), members))


def hash_weights(model):
    return hash_serialized_tensors(model.encoder.state_dict())


@pytest.mark.parametrize(
    ("train_params", "expected"),
    [
        ({}, {}),
        ({"optimizer": "adam", "halve_every": 10}, {}),
        ({"optimizer": "sgd"}, {"momentum": 0.9, "weight_decay": 0.0005}),
        ({"schedule": "cosine", "weight_decay": 0.0}, {"schedule": "cosine", "weight_decay": 0.0}),
        ({"pretrain_steps": 3, "lr": 0.5}, {"pretrain_steps": 3, "pretrain_lr": 0.03}),
    ],
)
def test_run_params_include_new_keys_only_where_they_change_training(train_params, expected):
    values = create_trainer(**train_params).params.to_run_params()
    assert {key: values[key] for key in NEW_KEYS & values.keys()} == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"schedule": "cosine", "halve_every": 5}, "train.schedule is cosine and train.halve_every is 5"),
        ({"schedule": "step"}, "train.schedule is step and train.halve_every is 0"),
        ({"pretrain_steps": 2, "encoder": "pixels"}, "train.pretrain_steps trains the encoder"),
    ],
)
def test_conflicting_params_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        create_trainer(**arguments)


def test_method_defaults_replace_auto_and_yield_to_explicit_values(monkeypatch):
    declared = {"episodes": 7, "way": 4, "query": 2, "optimizer": "sgd", "lr": 0.25, "schedule": "cosine"}
    add_method(monkeypatch, training_defaults=declared)
    assert create_trainer("custom", way="auto").params.to_run_params().items() >= declared.items()
    params = create_trainer("custom", lr=0.5, episodes=3, halve_every=2).params
    assert (params.lr, params.episodes, params.schedule) == (0.5, 3, "step")
    assert create_trainer("custom", optimizer="adam").params.lr == 0.001  # 0.25 is for SGD


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"shot": 5}, "Custom.training_defaults cannot set 'shot'"),
        ({"lr": -1}, "Custom.training_defaults:\n.*lr"),
    ],
)
def test_invalid_method_defaults_are_rejected(monkeypatch, declared, message):
    add_method(monkeypatch, training_defaults=declared)
    with pytest.raises(InputError, match=message):
        create_trainer("custom")


def test_named_terms_are_summed_and_logged(monkeypatch):
    def compute_terms(self, support, *args):
        return {"classification": Prototypical.loss(self, support, *args), "norm": support.square().mean()}

    add_method(monkeypatch, loss=compute_terms)
    curve = (named := create_trainer("custom", episodes=3)).run()
    add_method(monkeypatch, loss=lambda *args: sum(compute_terms(*args).values()))
    (summed := create_trainer("custom", episodes=3)).run()
    torch.testing.assert_close(named.model.state_dict(), summed.model.state_dict())
    assert len(curve) == 3
    for point in curve:
        assert point["loss/norm"] > 0
        assert point["loss"] == pytest.approx(point["loss/classification"] + point["loss/norm"], abs=1e-4)


@pytest.mark.parametrize(
    ("create_terms", "message"),
    [
        (lambda support: {"a:b": support.mean()}, "invalid term 'a:b'"),
        (lambda support: {"vector": support}, "invalid term 'vector'"),
        (lambda support: {}, "returned no terms"),
        (lambda support: {f"term{torch.randint(10**9, ())}": support.mean()}, "the same terms at every step"),
    ],
)
def test_invalid_terms_are_rejected(monkeypatch, create_terms, message):
    add_method(monkeypatch, loss=lambda self, support, *_: create_terms(support))
    with pytest.raises(InputError, match=message):
        create_trainer("custom", episodes=2).run()


@pytest.mark.parametrize(("accuracies", "best_index"), [([0.6, 0.4, 0.7, 0.5], 2), ([0.6, 0.4, 0.3, 0.5], 3)])
def test_each_phase_ends_with_the_best_weights_on_validation(monkeypatch, accuracies, best_index):
    trainer, validated, initial = create_trainer(**TWO_PHASES), [], []
    model, initial_scale = trainer.model, trainer.model.method.distance.log_scale.item()

    def compute_accuracy():
        validated.append((hash_weights(model), model.method.distance.log_scale.item()))
        return accuracies[len(validated) - 1]

    def create_step(*args):
        initial.append((hash_weights(model), type(model.method.all_classes).__name__))
        return step.TrainingStep(*args)

    monkeypatch.setattr(trainer.validator, "compute_accuracy", compute_accuracy)
    monkeypatch.setattr(loop, "TrainingStep", create_step)
    curve = trainer.run()
    assert [point["episode"] for point in curve if "val_accuracy" in point] == [2, 4, 6, 8]
    assert initial[0][1] == "Linear" and initial[1] == (validated[0][0], "NoneType")
    assert [scale == initial_scale for _, scale in validated] == [True, True, False, False]
    assert (hash_weights(model), model.method.distance.log_scale.item()) == validated[best_index]
    assert model.method.all_classes is None


def test_pretraining_without_episodes_records_the_training_classes():
    trainer = create_trainer(pretrain_steps=2, episodes=0)
    initial_weights = hash_weights(trainer.model)
    assert [point["episode"] for point in trainer.run()] == [1, 2]
    assert hash_weights(trainer.model) != initial_weights
    assert trainer.model.config.class_names == list("abcdef")


@pytest.mark.parametrize("interrupted_step", [3, 7])
def test_two_phase_training_resumes_with_identical_results(monkeypatch, tmp_path, interrupted_step):
    def interrupt(point):
        if point["episode"] == interrupted_step:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", -1)
    expected_curve = (expected := create_trainer(**TWO_PHASES)).run()
    with pytest.raises(KeyboardInterrupt):
        create_trainer(**TWO_PHASES).run(tmp_path / "checkpoint", interrupt)
    resumed, new_points = create_trainer(**TWO_PHASES), []
    assert resumed.run(tmp_path / "checkpoint", new_points.append) == expected_curve
    assert new_points[0]["episode"] == interrupted_step
    assert hash_serialized_tensors(resumed.model.state_dict()) == hash_serialized_tensors(
        expected.model.state_dict()
    )


def test_meta_baseline_preset_starts_with_a_learned_cosine_scale_of_ten():
    params, split = Params.from_yaml(ROOT / "presets/meta-baseline.yaml"), create_split("abcdef", 0)
    train_params = params.train.model_copy(update={"way": 3, "query": 2, "include_validation": True})
    distance = Trainer.from_class_split(params.model, train_params, 0, split, split, []).model.method.distance
    assert distance.name == "cosine" and distance.log_scale.requires_grad
    assert distance.log_scale.exp().item() == pytest.approx(10)
