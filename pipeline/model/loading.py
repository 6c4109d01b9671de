"""Resolving a model argument: a directory, or the name of a pretrained encoder."""

from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path

import torch

from ..core.constants import ENCODER_ALIASES
from ..core.device import select_device
from ..core.errors import InputError
from ..core.io import retry_while_in_use
from ..data.images.transform import ImageTransform
from ..encoders import ENCODERS
from ..encoders.hub import HUB_PREFIX
from ..encoders.loading import get_default_input_size
from ..encoders.open_clip_loader import OPEN_CLIP_CONFIG_FILENAME
from .config import ModelConfig, ModelParams, resolve_model_params
from .model import Model
from .open_set import DEFAULT_SIMILARITY_QUANTILES
from .serialization import ModelAndHead, isolate_construction, load_model
from .storage import CONFIG_FILE


def load_or_create_model(name: str, device: torch.device) -> ModelAndHead:
    """Load a model directory, or build a model around a pretrained encoder.

    Args:
        name: A model's, saved classifier's or encoder's directory, or a pretrained encoder's name.
        device: Where the result is placed.

    Returns:
        The model, with a head if `name` is a saved classifier.

    Raises:
        InputError: If `name` is none of these, or cannot be loaded.
    """
    directory = Path(name, "artifacts/model") if Path(name, "MLmodel").exists() else Path(name)
    # A directory of images may be called `photos`.
    is_alias = name in ENCODER_ALIASES and not (directory / CONFIG_FILE).exists()
    if directory.is_dir() and not (is_alias or _is_encoder_directory(directory)):
        return load_model(directory, device)
    if name in ENCODERS:
        raise InputError(f"{name} has no pretrained weights; train it with `dvc repro`, or name a timm model")
    try:
        size = get_default_input_size(name)
    except InputError as error:
        if directory.is_dir() or name.startswith((HUB_PREFIX, "timm/")):
            raise
        raise InputError(_describe_missing_directory(name, error)) from None
    params = resolve_model_params(ModelParams(encoder=name), "photos")
    config = ModelConfig(
        model=params,
        preparation=ImageTransform(kind="photos", size=size, fit="stretch"),
        rounded=True,
        similarities=DEFAULT_SIMILARITY_QUANTILES.get(params.encoder, []),
    )
    with isolate_construction():
        return ModelAndHead(Model(config).to(device))


def ensure_on_device(model: Model, device_name: str) -> Model:
    """Return `model` if `device_name` is "auto" or its current device, and otherwise a moved copy."""
    device = model.device if device_name == "auto" else select_device(device_name, "device")
    return model if device == model.device else deepcopy(model).to(device)


def _is_encoder_directory(directory: Path) -> bool:
    config_path = directory / CONFIG_FILE
    return (directory / OPEN_CLIP_CONFIG_FILENAME).exists() or (
        config_path.exists() and b'"pretrained_cfg"' in retry_while_in_use(config_path.read_bytes)
    )


def _describe_missing_directory(name: str, encoder_error: InputError) -> str:
    path = Path(name)
    if path.exists():
        return f"the model {name!r} is a file; name the directory that contains {CONFIG_FILE}"
    message = f"the model directory {name!r} does not exist"
    candidates = [config_path.parent.name for config_path in path.parent.glob(f"*/{CONFIG_FILE}")]
    if matches := get_close_matches(path.name, candidates, n=1):
        return f"{message}; did you mean {str(path.with_name(matches[0]))!r}?"
    # Without a separator, it may be a mistyped encoder name instead.
    return f"{message}; also {encoder_error}" if name == path.name else f"{message}; check the path"
