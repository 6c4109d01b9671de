"""CUDA against the CPU, and CUDA graphs against eager execution."""

import random

import numpy as np
import pytest
import torch
from helpers import ROOT, create_photo, create_timm_directory, prepare_splits
from torch import nn
from torch.nn import functional as F

import pipeline
from pipeline.core.device import disable_tf32
from pipeline.core.tensors import hash_serialized_tensors
from pipeline.methods import METHODS
from pipeline.methods.prototypical import Prototypical
from pipeline.model.config import ModelParams
from pipeline.training import loop, step
from pipeline.training.config import TrainParams
from pipeline.training.cuda_graph import WARMUP_STEP_COUNT
from pipeline.training.trainer import create_model, resolve_train_params

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

EPISODE_COUNT = 12
MODEL_VARIANTS = [
    *({"method": name} for name in METHODS),
    {"method": "matching", "fce": True},
    {"method": "relation", "encoder": "conv4_maps"},
    {"method": "relation", "encoder": "resnet", "frozen": True},
    {"encoder": "resnet12"},
]


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return prepare_splits(ROOT / "sources/generated.yaml", tmp_path_factory.mktemp("generated"))["train"]


@pytest.fixture
def deterministic_mode(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def replays(monkeypatch):
    """Gains one element for each graph replay."""
    results, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: results.append(replay(graph)))
    return results


def run_training(split, model_options, is_capturable=True, loop_options=None, **train_options):
    """Return the losses and the hash of the weights."""
    params = TrainParams(**{"episodes": EPISODE_COUNT, "device": "cuda"} | train_options)
    model = create_model(ModelParams(**model_options), split, 1, 0).to(params.device)
    model.is_capturable = is_capturable
    resolved_params = resolve_train_params(params, model, split)
    with disable_tf32(model.device):
        curve = loop.train_model(model, split, None, resolved_params, 0, **loop_options or {})
    return [point["loss"] for point in curve], hash_serialized_tensors(model.state_dict())


@pytest.mark.parametrize("model_options", MODEL_VARIANTS, ids=str)
def test_cuda_losses_match_cpu(split, model_options):
    options = {"episodes": 4, "precision": "float32"}  # few, since each step amplifies rounding errors
    expected, _ = run_training(split, model_options, device="cpu", **options)
    assert run_training(split, model_options, **options)[0] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("model_options", MODEL_VARIANTS, ids=str)
def test_graph_matches_eager(split, deterministic_mode, replays, model_options):
    expected = run_training(split, model_options, is_capturable=False)
    assert not replays
    assert run_training(split, model_options) == expected
    is_capturable = METHODS[model_options.get("method", "prototypical")].is_capturable
    assert len(replays) == (EPISODE_COUNT - WARMUP_STEP_COUNT if is_capturable else 0)


def test_graph_matches_eager_with_images_on_host(split, deterministic_mode, replays, monkeypatch):
    expected = run_training(split, {}, is_capturable=False, spliced=0.5, clip=1.0)
    monkeypatch.setattr(step, "MAX_IMAGE_MEMORY_FRACTION", 0)
    assert run_training(split, {}, spliced=0.5, clip=1.0) == expected
    assert replays


@pytest.mark.parametrize(
    ("side_effect", "reason"),
    [
        (lambda loss: None, None),
        (lambda loss: loss.item(), "synchronizes with the host at test_cuda.py"),
        (lambda loss: random.random(), "draws random numbers on the host"),
        (lambda loss: torch.cuda.is_current_stream_capturing() and loss.item(), "capture failed"),
    ],
    ids=["captured", "synchronization", "host_rng", "failed_capture"],
)
def test_custom_method_is_captured_or_falls_back_with_the_same_result(
    split, deterministic_mode, replays, monkeypatch, capsys, side_effect, reason
):
    class DropoutMethod(Prototypical):
        def loss(self, support, *args):
            side_effect(loss := super().loss(F.dropout(support), *args))
            return loss

    monkeypatch.setitem(METHODS, "dropout", DropoutMethod)
    expected = run_training(split, {"method": "dropout"}, is_capturable=False)
    assert run_training(split, {"method": "dropout"}) == expected
    assert reason in capsys.readouterr().err if reason else replays
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_resumed_graph_training_matches_uninterrupted(split, deterministic_mode, tmp_path, monkeypatch):
    def interrupt_training(point):
        if point["episode"] == 7:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    loop_options = {"checkpoint_path": tmp_path / "checkpoint"}
    with pytest.raises(KeyboardInterrupt):
        run_training(split, {}, loop_options=loop_options | {"on_point": interrupt_training})
    assert run_training(split, {}, loop_options=loop_options) == run_training(split, {})


def test_cuda_embeddings_match_cpu_at_any_batch_size(split):
    model, pixels = create_model(ModelParams(), split, 1, 0), split.load_pixels(np.arange(300))
    expected = model.embed(pixels)
    for count in (1, 300):
        actual = model.cuda().embed(pixels[:count]).cpu()
        assert (actual - expected[:count]).norm() < 2e-5 * expected[:count].norm()


PHOTOS = {label: [create_photo(label, number) for number in range(3)] for label in range(3)}


def test_evaluate_accepts_module_on_gpu():
    module = nn.Sequential(nn.Flatten(), nn.Linear(16 * 16 * 3, 32)).cuda()
    assert pipeline.evaluate(PHOTOS, module, size=16)[0]["images"] == 9


def test_evaluate_does_not_move_cpu_module():
    module = nn.Sequential(nn.Flatten(), nn.Linear(16 * 16 * 3, 32))
    assert pipeline.evaluate(PHOTOS, module, size=16)[0]["images"] == 9
    assert module[1].weight.is_cpu


def test_classifier_predicts_same_label_on_gpu_and_cpu(tmp_path):
    on_gpu = pipeline.Classifier(PHOTOS, create_timm_directory(tmp_path / "encoder"))
    on_cpu = pipeline.Classifier(PHOTOS, on_gpu.model, device="cpu")
    assert (on_gpu.model.device.type, on_cpu.model.device.type) == ("cuda", "cpu")
    assert on_gpu.predict(create_photo(1, 9))[0].label == on_cpu.predict(create_photo(1, 9))[0].label == 1
