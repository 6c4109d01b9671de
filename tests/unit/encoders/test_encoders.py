"""Pretrained encoders, compared with the libraries that they come from."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from clips import create_clip_directory, update_model_config
from helpers import Project, create_photo, create_photo_directory, create_timm_directory

from pipeline.core.device import convert_pixels_to_batch
from pipeline.core.errors import InputError
from pipeline.core.io import hash_path
from pipeline.data.images.transform import ImageTransform
from pipeline.encoders import precision
from pipeline.encoders.factory import build_encoder, embed_pixels
from pipeline.encoders.loading import get_default_input_size
from pipeline.encoders.siglip import SiglipImageTower, resize_position_embeddings
from pipeline.model.loading import load_or_create_model

CPU = torch.device("cpu")


def create_pixels(model, count=3):
    return np.stack([model.config.preparation(create_photo(1, index)) for index in range(count)])


def test_siglip_image_tower_matches_timm():
    from timm.models import VisionTransformer

    torch.manual_seed(0)
    reference = VisionTransformer(
        48, 16, num_classes=0, global_pool="map", embed_dim=128, depth=4, num_heads=2, class_token=False
    ).eval()
    for weight in reference.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    tower, images = SiglipImageTower(48, 128, 4), torch.randn(2, 3, 48, 48)
    tower.load_state_dict(reference.state_dict())
    assert tower(images).shape == (2, 2 * 128)
    torch.testing.assert_close(tower(images)[:, :128], reference(images), atol=1e-4, rtol=1e-4)
    SiglipImageTower(64, 128, 4).load_state_dict(resize_position_embeddings(reference.state_dict(), 64))


def test_open_clip_directory_matches_open_clip_at_its_native_size(tmp_path):
    import open_clip

    directory, reference = create_clip_directory(tmp_path / "clip")
    model = load_or_create_model(str(directory), CPU).model
    pixels = create_pixels(model)
    assert pixels.shape[1] == 32
    expected_images = reference.encode_image((convert_pixels_to_batch(pixels, CPU) - 0.5) / 0.25)
    assert torch.cosine_similarity(model.embed(pixels), expected_images).min() > 0.999
    expected_texts = reference.encode_text(
        open_clip.tokenize(["a photo of blue jay", "a photo of passion fruit"], 12)
    )
    assert (
        torch.cosine_similarity(model.embed_names(["073.Blue_Jay", "passionFruit"]), expected_texts).min()
        > 0.999
    )


def test_fixed_size_encoder_resizes_its_input(tmp_path):
    directory, _ = create_clip_directory(tmp_path / "clip")
    encoder = build_encoder(str(directory), ImageTransform(kind="drawings", size=20, fit="ink"))
    assert embed_pixels(encoder, np.zeros((2, 20, 20, 1), np.uint8), CPU).shape == (2, 16)


def test_default_input_size_comes_from_the_timm_config(tmp_path):
    assert get_default_input_size(str(create_timm_directory(tmp_path / "timm"))) == 160


def test_default_input_size_of_unknown_encoder_raises_input_error():
    with pytest.raises(InputError, match="cannot load the encoder 'no_such_net'"):
        get_default_input_size("no_such_net")


@pytest.mark.parametrize(("model_name", "size"), [("test_vit", 96), ("test_vit3", 96), ("test_vit3", 64)])
def test_timm_checkpoint_with_another_input_size_loads_after_saving(tmp_path, model_name, size):
    import timm

    directory = tmp_path / "timm"
    timm.models.save_for_hf(timm.create_model(model_name, img_size=96), directory, safe_serialization=True)
    config = json.loads((directory / "config.json").read_text())
    config.pop("model_args", None)  # earlier timm releases record only the input size
    config["pretrained_cfg"]["input_size"] = [3, 96, 96]
    (directory / "config.json").write_text(json.dumps(config))
    preparation = ImageTransform(kind="photos", size=size, fit="stretch")
    original = build_encoder(str(directory), preparation)
    rebuilt = build_encoder(str(directory), preparation, original.architecture)
    rebuilt.load_state_dict(original.state_dict())
    pixels = np.stack([preparation(create_photo(0, 0))])
    assert embed_pixels(rebuilt, pixels, CPU).equal(embed_pixels(original, pixels, CPU))


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [("multimodal_cfg", {"layers": 1}, "CoCa"), ("vision_cfg", {"output_tokens": True}, "cannot load")],
)
def test_unsupported_open_clip_model_raises_input_error(tmp_path, section, values, message):
    directory, _ = create_clip_directory(tmp_path / "clip")
    update_model_config(directory, section, values)
    with pytest.raises(InputError, match=message):
        load_or_create_model(str(directory), CPU)


def test_loaders_give_the_same_embeddings_without_private_functions(tmp_path, monkeypatch):
    import open_clip
    import timm

    directories = create_clip_directory(tmp_path / "clip")[0], create_timm_directory(tmp_path / "timm")

    def compute_embeddings():
        models = [load_or_create_model(str(directory), CPU).model for directory in directories]
        return [models[0].embed_names(["jay"]), *(model.embed(create_pixels(model, 1)) for model in models)]

    monkeypatch.setenv("FEWSHOT_CACHE", "off")
    expected = compute_embeddings()
    monkeypatch.setattr(open_clip, "model", SimpleNamespace())
    monkeypatch.delattr(timm.models._hub, "load_model_config_from_path")
    torch.testing.assert_close(compute_embeddings(), expected, atol=0, rtol=0)


def test_bfloat16_and_float32_agree_and_store_the_same_weights(tmp_path, monkeypatch):
    model, embeddings, output_dtypes = (
        load_or_create_model(str(create_timm_directory(tmp_path / "timm")), CPU).model,
        {},
        [],
    )
    layer = model.encoder.network.blocks[0].mlp.fc1
    layer.register_forward_hook(lambda _module, _args, output: output_dtypes.append(output.dtype))
    if precision.get_fastest_precision(CPU) == "float32":  # oneDNN rejects bfloat16, but PyTorch emulates it
        monkeypatch.setattr(precision, "_prefers_onednn", lambda device: False)
    for name in ("bfloat16", "float32"):
        monkeypatch.setattr(precision, "get_fastest_precision", lambda device, name=name: name)
        embeddings[name] = model.embed(create_pixels(model, 1))
        model.save(tmp_path / name)
    assert output_dtypes == [torch.bfloat16, torch.float32]
    assert torch.cosine_similarity(*embeddings.values()) > 0.999
    assert hash_path(tmp_path / "bfloat16") == hash_path(tmp_path / "float32")


def test_avx2_and_avx512_kernels_give_the_same_embeddings(tmp_path, monkeypatch):
    model, embeddings = load_or_create_model(str(create_timm_directory(tmp_path / "timm")), CPU).model, []
    monkeypatch.setattr(precision, "get_fastest_precision", lambda device: "float32")
    for instruction_set in ("AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda name=instruction_set: name)
        embeddings.append(model.embed(create_pixels(model, 2)))
    assert torch.allclose(*embeddings, atol=1e-4)


@pytest.mark.slow
def test_hub_encoder_logs_its_download_size_only_on_first_use(tmp_path):
    support = create_photo_directory(tmp_path / "support", [0, 1], images=1)
    project = Project(tmp_path, HF_HOME=str(tmp_path / "hub"))
    command = f"fewshot predict --model hf-hub:timm/resnet18.a1_in1k --support {support} {support}"
    output = project.run(command)
    assert "(47 MB)" in output and "0_0.png,class 0" in output
    assert "MB)" not in project.run(command)
