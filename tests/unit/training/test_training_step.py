"""The properties that let the training step be a CUDA graph, checked on the CPU."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.core.errors import InputError
from pipeline.core.tensors import hash_serialized_tensors
from pipeline.data.images.transform import ImageTransform
from pipeline.data.split import Split
from pipeline.methods import METHODS
from pipeline.methods.prototypical import Prototypical
from pipeline.model.config import ModelParams
from pipeline.training import loop, step
from pipeline.training.augmentation import sample_splice_masks, splice_classes
from pipeline.training.config import TrainParams
from pipeline.training.optimizers import build_optimizers
from pipeline.training.trainer import create_model, resolve_train_params

aten = torch.ops.aten


class OperatorRecorder(TorchDispatchMode):
    """Records each operator with its arguments, and separately those that would synchronize a GPU."""

    def __init__(self):
        super().__init__()
        self.calls, self.synchronizing = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is aten.index.Tensor:  # only a mask makes its shape depend on the data
            is_synchronizing = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            is_synchronizing = operator in (aten.lift_fresh.default, aten._linalg_check_errors.default) or (
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
            )
        if is_synchronizing:
            self.synchronizing.append(str(operator))
        if operator.namespace == "aten":
            self.calls.append((operator, summarize_argument([args, list((kwargs or {}).values())])))
        return operator(*args, **(kwargs or {}))


def summarize_argument(value):
    """Return what a CUDA graph freezes: the shape of a tensor, and the value of anything else."""
    if isinstance(value, list | tuple):
        return [summarize_argument(item) for item in value]
    return value.shape if isinstance(value, torch.Tensor) else value


def create_split(kind="drawings", size=16):
    transform = ImageTransform(kind=kind, size=size, fit="stretch")
    images = np.random.default_rng(0).integers(0, 256, (36, *transform.shape), np.uint8)
    return Split(images, list("abcdef"), [6] * 6, list(range(8)), transform, "")


def create_run(split, model_options=None, **train_options):
    params = TrainParams(**{"episodes": 4, "way": 3, "query": 2, "device": "cpu"} | train_options)
    model = create_model(ModelParams(**model_options or {}), split, params.shot, 0)
    return model, resolve_train_params(params, model, split)


def record_two_steps(split, model_options, transform=None, **train_options):
    """Return a recorder for each of two steps after the first, which initializes the optimizers."""
    model, params = create_run(split, model_options, **train_options)
    model.method.all_classes = model.method.training_classifier(len(split.label_sizes))
    optimizers = build_optimizers(model.encoder, model.method, params)
    training_step = step.TrainingStep(model, split, optimizers, params, 0, transform)
    training_step(0)
    update, recorders = training_step.update, []

    def record_update():
        with OperatorRecorder() as recorder:
            recorders.append(recorder)
            return update()

    def get_input_addresses():
        learning_rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
        return [tensor.data_ptr() for tensor in (*training_step.buffers.values(), *learning_rates)]

    training_step.update, addresses = record_update, get_input_addresses()
    assert not training_step(1).equal(training_step(2))
    assert get_input_addresses() == addresses
    return recorders


@pytest.fixture
def upload_images(monkeypatch):
    monkeypatch.setattr(step, "should_upload_images", lambda *_: True)


@pytest.mark.parametrize(
    ("split", "model_options", "train_options"),
    [
        *((create_split(), {"method": name, "encoder": "resnet"}, {"shot": 2}) for name in METHODS),
        (create_split(), {}, {"spliced": 0.5, "clip": 1.0}),
        (create_split(), {"method": "matching", "fce": True, "encoder": "conv4"}, {}),
        (create_split(size=28), {"method": "relation", "encoder": "conv4_maps"}, {}),
        (create_split(), {"method": "relation", "encoder": "resnet", "frozen": True}, {}),
        (create_split("photos"), {"method": "prototypical", "encoder": "resnet12"}, {"optimizer": "adam"}),
        (create_split(), {"encoder": "resnet"}, {"optimizer": "sgd", "schedule": "cosine"}),
        (create_split(), {"encoder": "resnet"}, {"optimizer": "adam", "weight_decay": 0.1}),
    ],
    ids=[*METHODS, "spliced", "fce", "relation_maps", "frozen", "photos", "sgd", "adamw"],
)
def test_step_repeats_the_same_operators_without_synchronizing(
    upload_images, split, model_options, train_options
):
    first, second = record_two_steps(split, model_options, **train_options)
    assert first.synchronizing == []
    assert first.calls == second.calls


def test_step_with_named_terms_and_transform_does_not_synchronize(monkeypatch):
    class RegularizedMethod(Prototypical):
        def loss(self, support, *args):
            return {"classification": super().loss(support, *args), "norm": support.square().mean()}

    monkeypatch.setitem(METHODS, "regularized", RegularizedMethod)
    first, second = record_two_steps(
        create_split(), {"method": "regularized", "encoder": "resnet"}, lambda x: x * torch.rand(()).item()
    )
    assert first.synchronizing == []
    assert first.calls == second.calls


@pytest.mark.parametrize(
    "synchronize",
    [
        torch.Tensor.item,
        torch.Tensor.nonzero,
        lambda loss: loss[None][loss[None] > 0],
        lambda _: torch.tensor(1),
    ],
    ids=["item", "nonzero", "mask", "upload"],
)
def test_recorder_detects_synchronizing_method(monkeypatch, synchronize):
    class SynchronizingMethod(Prototypical):
        def loss(self, *args):
            synchronize(loss := super().loss(*args))
            return loss

    monkeypatch.setitem(METHODS, "synchronizing", SynchronizingMethod)
    assert record_two_steps(create_split(), {"method": "synchronizing", "encoder": "pixels"})[0].synchronizing


@pytest.mark.parametrize("kind", ["drawings", "photos"])
def test_device_images_match_split_pixels_in_every_view(monkeypatch, kind):
    monkeypatch.setattr(step, "UPLOAD_CHUNK_SIZE", 7)
    split = create_split(kind).concatenate(create_split(kind).select_images(np.arange(36) % 2 == 0))
    images = step.DeviceImages(split, torch.device("cpu"))
    assert (images[torch.arange(len(split))].numpy() == split.load_pixels(np.arange(len(split)))).all()


def test_uploading_images_does_not_change_trained_weights(request):
    def train_and_hash():
        model, params = create_run(split := create_split(), {"encoder": "resnet"})
        loop.train_model(model, split, None, params, 0)
        return hash_serialized_tensors(model.state_dict())

    expected = train_and_hash()
    request.getfixturevalue("upload_images")
    assert train_and_hash() == expected


def test_non_finite_loss_is_reported_with_its_episode_and_not_checkpointed(monkeypatch, tmp_path):
    model, params = create_run(split := create_split(), {"encoder": "pixels"}, episodes=1000)
    factors, compute_loss = iter([1] * 12 + [torch.nan] * 8), model.method.loss
    model.method.loss = lambda *args: compute_loss(*args) * next(factors)
    with pytest.raises(InputError, match=r"loss became nan at episode 13;.*train.lr"):
        loop.train_model(model, split, None, params, 0)  # reads the losses at episodes 10 and 20

    model.method.loss = lambda *args: compute_loss(*args) * torch.nan
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(InputError, match="at episode 1;"):
        loop.train_model(model, split, None, params, 0, tmp_path / "checkpoint")
    assert not (tmp_path / "checkpoint").exists()


def test_splice_classes_applies_one_mask_per_class():
    images = torch.arange(4.0).repeat_interleave(3).view(12, 1, 1, 1).repeat(1, 1, 32, 32)
    masks = torch.tensor(sample_splice_masks(np.random.default_rng(0), 2, 32)).float()
    classes = splice_classes(images, 4, masks).view(4, 3, -1)
    assert classes[2:].equal(images.view(4, 3, -1)[2:]) and (classes == classes[:, :1]).all()
    for label, source_label in [(0, 0), (0, 1), (1, 1), (1, 2)]:
        assert (classes[label] == source_label).float().mean() > 0.35
