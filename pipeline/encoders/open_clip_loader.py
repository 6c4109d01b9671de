"""Loading the image tower, text tower and tokenizer of a model in open_clip's format.

A `source` is the model's directory or hub repository.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.errors import InputError
from ..core.io import read_json
from .hub import HUB_PREFIX, HubUnreachableError, fetch_file, is_cached, pin_source
from .siglip import SiglipImageTower, resize_position_embeddings

OPEN_CLIP_CONFIG_FILENAME = "open_clip_config.json"
WEIGHTS_FILENAME = "open_clip_model.safetensors"
MODEL_NAME_PATTERN = r"[A-Z]|coca_|convnext_\w+:|\w+-"  # timm's names are lowercase
SUPPORTED_TOKENIZER_OPTIONS = {"clean", "strip_sep_token"}


def find_open_clip_source(name: str) -> str | None:
    """Return the source of an open_clip model, or None if `name` is not one.

    Args:
        name: A directory, a hub repository, or open_clip's `MODEL` or `MODEL:WEIGHTS`.
    """
    if name.startswith(HUB_PREFIX) or os.path.isdir(name):
        try:
            return name if fetch_file(name, OPEN_CLIP_CONFIG_FILENAME) else None
        except HubUnreachableError:
            if is_cached(name, "config.json"):  # timm does not record that the other file is absent
                return None
            raise
    if not re.match(MODEL_NAME_PATTERN, name):
        return None

    import open_clip

    model_name, _, tag = name.partition(":")
    tags = open_clip.list_pretrained_tags_by_model(model_name)
    repository = tags and open_clip.get_pretrained_cfg(model_name, tag or tags[0]).get("hf_hub")
    return HUB_PREFIX + "/".join(repository.split("/")[:2]) if repository else None


def read_open_clip_config(source: str) -> dict[str, Any]:
    """Parse the model's open_clip_config.json, and reject captioning models."""
    config = read_json(_fetch_required_file(source, OPEN_CLIP_CONFIG_FILENAME))
    if "multimodal_cfg" in config["model_cfg"]:
        raise InputError(
            "captioning models such as CoCa and MaMMUT are not supported; use a CLIP or SigLIP model"
        )
    return config


def get_image_size(config: dict[str, Any]) -> int:
    """Return the side length, in pixels, that the image tower was trained at."""
    return int(np.max(config["model_cfg"]["vision_cfg"].get("image_size", 224)))


def fetch_open_clip_weights(source: str) -> Path:
    """Return the local path of the weights of both towers."""
    return _fetch_required_file(source, WEIGHTS_FILENAME)


def load_image_tower(source: str, size: int) -> tuple[nn.Module, dict[str, Any]]:
    """Return the pretrained image tower for images of `size` pixels per side, and its architecture."""
    config = read_open_clip_config(source)
    source = pin_source(source)  # the text tower may be loaded much later, and must match these weights
    model_config, normalization = config["model_cfg"], config["preprocess_cfg"]
    vision_config = model_config["vision_cfg"]
    architecture = {"mean": normalization["mean"], "std": normalization["std"], "text": source}
    if (
        re.fullmatch(r"vit_base_patch16_siglip_\d+", vision_config.get("timm_model_name", ""))
        and vision_config["timm_proj"] == "none"
    ):
        architecture |= {"library": "siglip", "options": {"size": size}}
        weights = resize_position_embeddings(_read_weights(source, "visual.trunk."), size)
    else:
        options = {
            "embed_dim": model_config["embed_dim"],
            "vision_cfg": vision_config,
            "quick_gelu": model_config.get("quick_gelu", False),
        }
        architecture |= {"library": "open_clip", "options": options, "size": get_image_size(config)}
        weights = _read_weights(source, "visual.")
    tower = build_image_tower(architecture)
    tower.load_state_dict({name: _cast_to_float32(weight) for name, weight in weights.items()}, assign=True)
    return tower, architecture


def build_image_tower(architecture: dict[str, Any]) -> nn.Module:
    """Build the image tower that `architecture` describes, without pretrained weights."""
    if architecture["library"] == "siglip":
        with _SkipInitialization():
            return SiglipImageTower(**architecture["options"])
    options = architecture["options"]
    return _build_tower("vision", options["embed_dim"], options["vision_cfg"], options["quick_gelu"])


def load_text_tower(source: str) -> nn.Module:
    """Return the pretrained text tower, frozen and in eval mode."""
    config = read_open_clip_config(source)["model_cfg"]
    with _SkipInitialization():
        tower = _build_tower("text", config["embed_dim"], config["text_cfg"], config.get("quick_gelu", False))
    weights = _read_weights(source, "text.") or _read_weights(source, "")  # the original CLIP has no prefix
    tower.load_state_dict({name: _cast_to_float32(weights[name]) for name in tower.state_dict()}, assign=True)
    return tower.eval().requires_grad_(False)


def _build_tower(
    kind: Literal["vision", "text"], embedding_dim: int, config: dict[str, Any], quick_gelu: bool
) -> nn.Module:
    """Call open_clip's private builder. Without it, build both towers, and make the other one minimal."""
    import open_clip

    if build := getattr(open_clip.model, f"_build_{kind}_tower", None):
        return build(embedding_dim, config, quick_gelu)
    configs = {"vision": {"layers": 1}, "text": {"layers": 1, "vocab_size": 1}, kind: config}
    model = open_clip.CustomTextCLIP(embedding_dim, configs["vision"], configs["text"], quick_gelu)
    return model.visual if kind == "vision" else model.text


def load_tokenizer(source: str) -> Callable[[str], Tensor]:
    """Load the tokenizer, without the `transformers` package that open_clip's `HFTokenizer` needs.

    Returns:
        A function from a text to its token ids, [1, context_length].

    Raises:
        ValueError: The model's `text_cfg` has a tokenizer option that is not supported.
        FileNotFoundError: The model lacks its tokenizer files.
    """
    from open_clip.tokenizer import SimpleTokenizer

    config = read_open_clip_config(source)["model_cfg"]["text_cfg"]
    context_length, options = config.get("context_length", 77), config.get("tokenizer_kwargs") or {}
    unsupported = {key: config[key] for key in ("tokenizer_type", "tokenizer_mode") if config.get(key)}
    if is_hf_tokenizer := config.get("hf_tokenizer_name"):
        unsupported |= {
            key: value for key, value in options.items() if key not in SUPPORTED_TOKENIZER_OPTIONS
        }
    if unsupported:
        raise ValueError(f"unsupported tokenizer options: {unsupported}")
    if is_hf_tokenizer:
        return _load_hf_tokenizer(source, context_length, **options)
    return SimpleTokenizer(context_length=context_length, **options)


def _load_hf_tokenizer(
    source: str, context_length: int, clean: str = "whitespace", strip_sep_token: bool = False
) -> Callable[[str], Tensor]:
    from open_clip.tokenizer import get_clean_fn
    from tokenizers import Tokenizer, Truncation

    tokenizer_path = fetch_file(source, "tokenizer.json")
    settings_path = fetch_file(source, "tokenizer_config.json")
    if not (tokenizer_path and settings_path):
        raise FileNotFoundError("tokenizer.json or tokenizer_config.json is missing")
    tokenizer, settings = Tokenizer.from_file(tokenizer_path).compile(), read_json(settings_path)

    def get_special_token_id(key: str) -> Any:
        token = settings[key]  # a string, or a serialized AddedToken
        return tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)

    clean_text, truncation = get_clean_fn(clean), Truncation(context_length)
    pad_id = get_special_token_id("pad_token")
    stripped_id = get_special_token_id("sep_token") if strip_sep_token else None

    def tokenize(text: str) -> Tensor:
        ids = tokenizer.encode(clean_text(text), padding=None, truncation=truncation).ids
        ids = [pad_id if token_id == stripped_id else token_id for token_id in ids]
        return torch.tensor([ids + [pad_id] * (context_length - len(ids))])

    return tokenize


def _fetch_required_file(source: str, filename: str) -> Path:
    if not (path := fetch_file(source, filename)):
        raise FileNotFoundError(f"{source} has no {filename}")
    return path


def _read_weights(source: str, prefix: str) -> dict[str, Tensor]:
    with safe_open(fetch_open_clip_weights(source), "pt") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
        return {name.removeprefix(prefix): file.get_tensor(name) for name in names}


def _cast_to_float32(weight: Tensor) -> Tensor:
    return weight.float() if weight.is_floating_point() else weight


class _SkipInitialization(TorchFunctionMode):
    """Make `torch.nn.init` a no-op. Random initialization takes a second or more for a large network."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__module__", "") == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)
