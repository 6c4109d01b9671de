"""int8 inference with a frozen transformer."""

import json
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pipeline.core.device import get_fastest_precision, is_int8_fastest
from pipeline.core.tensors import hash_tensors
from pipeline.data.images.transform import ImageTransform
from pipeline.encoders import precision
from pipeline.encoders.quantization import CALLS_BEFORE_PACKING, QuantizedLinear, get_quantizable_weights
from pipeline.encoders.siglip import SiglipImageTower
from pipeline.model.config import ModelConfig, ModelParams, ZeroShotHeadConfig, resolve_model_params
from pipeline.model.model import Model

CPU = torch.device("cpu")
SIZE = 64
PIXELS = np.random.default_rng(0).integers(256, size=(3, SIZE, SIZE, 3), dtype=np.uint8)
requires_avx2 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="requires AVX2")


@pytest.fixture(autouse=True)
def int8_hardware(monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", "off")
    monkeypatch.setattr(precision, "is_int8_fastest", lambda device: True)
    monkeypatch.setattr(precision, "get_fastest_precision", lambda device: "float32")


def create_transformer_model(**changes):
    """Return a frozen two-block SigLIP whose random weights are the same at each call."""
    options = {"size": SIZE, "width": 512, "depth": 2}
    config = ModelConfig(
        model=resolve_model_params(ModelParams(), "photos"),
        preparation=ImageTransform(kind="photos", size=SIZE, fit="stretch"),
        architecture={"mean": [0.5] * 3, "std": [0.5] * 3, "library": "siglip", "options": options},
        rounded=True,
    )
    model, generator = Model(config.model_copy(update=changes)), torch.Generator().manual_seed(0)
    for name, weight in model.encoder.named_parameters():
        if "norm" not in name:
            weight.copy_(0.05 * torch.randn(weight.shape, generator=generator).bfloat16())
    for layer in model.encoder.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.reset_parameters()
    return model


def embed_without_int8(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(precision, "is_int8_fastest", lambda device: False)
        return model.embed(PIXELS)


@requires_avx2
def test_quantized_linear_approximates_float32_despite_outliers_and_zero_rows():
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(2, 20, 512), torch.randn(400, 512), torch.randn(400)
    inputs[..., 7] *= 100
    inputs[0, 0] *= 1000
    inputs[0, 1] = weight[3] = 0
    actual, expected = QuantizedLinear(weight)(inputs, bias), F.linear(inputs, weight, bias)
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.03


@requires_avx2
def test_quantized_linear_does_not_saturate_at_the_largest_integers():
    inputs = torch.zeros(16, 512)
    inputs[:, ::32] = 1  # the rotation makes these rows constant
    torch.testing.assert_close(QuantizedLinear(inputs)(inputs, None), inputs @ inputs.T)


@requires_avx2
def test_packing_a_weight_changes_no_result():
    torch.manual_seed(0)
    layer, inputs = QuantizedLinear(torch.randn(400, 512)), torch.randn(20, 512)
    unpacked_weight, expected = layer.weight, layer(inputs, None)
    assert all(layer(inputs, None).equal(expected) for _ in range(CALLS_BEFORE_PACKING + 1))
    assert layer.weight is not unpacked_weight


def test_only_a_wide_transformer_has_quantizable_weights():
    assert get_quantizable_weights(SiglipImageTower(SIZE, width=512, depth=1))
    assert not get_quantizable_weights(SiglipImageTower(SIZE, width=384, depth=1))
    assert not get_quantizable_weights(nn.Sequential(nn.Linear(512, 512)))


@requires_avx2
def test_int8_embeddings_are_close_to_float32_and_cached_separately(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(tmp_path))
    model = create_transformer_model()
    stored_hash = hash_tensors(model.state_dict())
    quantized, exact = model.embed(PIXELS), embed_without_int8(model)
    assert not quantized.equal(exact) and F.cosine_similarity(quantized, exact).min() > 0.995
    assert hash_tensors(model.state_dict()) == stored_hash


@requires_avx2
def test_int8_embedding_is_the_same_alone_in_threads_and_in_copies(tmp_path):
    model = create_transformer_model()
    expected = model.embed(PIXELS)
    with ThreadPoolExecutor(3) as pool:
        embeddings = pool.map(model.embed, np.tile(PIXELS, (12, 1, 1, 1))[:, None])
    assert torch.cat(list(embeddings)).equal(expected.repeat(12, 1))
    assert deepcopy(model).embed(PIXELS).equal(expected)
    model.save(tmp_path)
    assert Model.load(tmp_path).embed(PIXELS).equal(expected)


@pytest.mark.parametrize(
    "changes",
    [
        {"rounded": False},
        {"allow_int8": False},
        {"classifies_from": ZeroShotHeadConfig(names=["red"], space=4, anchors=0, discount=False)},
    ],
    ids=["float32", "opted out", "zero-shot"],
)
def test_model_is_not_quantized(changes):
    model = create_transformer_model(**changes)
    assert model.embed(PIXELS).equal(embed_without_int8(model))


def test_format_3_model_is_not_quantized_even_after_saving_it_again(tmp_path):
    create_transformer_model().save(tmp_path / "old")
    config_path = tmp_path / "old/config.json"
    config = json.loads(config_path.read_bytes()) | {"format": 3}
    del config["allow_int8"], config["checksums"]
    config_path.write_text(json.dumps(config))
    Model.load(tmp_path / "old").save(tmp_path / "new")
    model = Model.load(tmp_path / "new")
    assert model.embed(PIXELS).equal(embed_without_int8(model))


@pytest.mark.parametrize(
    ("features", "max_isa", "expected"),
    [
        ("neon", "", (False, "float32")),
        ("avx2", "", (True, "float32")),
        ("avx2", "SSE41", (False, "float32")),
        ("avx2 avx512_bf16", "", (True, "bfloat16")),
        ("avx2 avx512_bf16 amx_bf16", "", (False, "bfloat16")),
        ("avx2 avx512_bf16 amx_bf16", "AVX512_CORE_AMX", (False, "bfloat16")),
        ("avx2 avx512_bf16 amx_bf16", "avx2", (True, "float32")),
    ],
)
def test_precision_follows_the_cpu_features_and_the_isa_limit(monkeypatch, features, max_isa, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", max_isa)
    assert (is_int8_fastest(CPU), get_fastest_precision(CPU)) == expected
    assert not is_int8_fastest(torch.device("cuda"))
