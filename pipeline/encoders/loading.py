"""Loading a pretrained network by name, from open_clip, timm or torchvision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..core.constants import (
    ANOMALY_ENCODER,
    DEFAULT_PHOTO_SIZE,
    DINOV2_ENCODER,
    ENCODER_ALIASES,
    ENCODER_INPUT_SIZES,
)
from ..core.errors import InputError, summarize_error
from .open_clip_loader import (
    build_image_tower,
    find_open_clip_source,
    get_image_size,
    load_image_tower,
    read_open_clip_config,
)
from .timm_loader import build_timm_network, find_timm_model, load_timm_network

IMAGENET_NORMALIZATION = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}

ANOMALY_BACKBONE = DINOV2_ENCODER
# A patch's features are summed over the blocks at these relative depths; see `python -m benchmarks.anomaly`.
ANOMALY_BLOCK_DEPTHS = (0.75, 1.0)

# What rebuilds a network offline. It is stored with a model, and always has "mean" and "std". An open_clip
# model also has "library", a timm model has "name", and GoogLeNet has neither.
type Architecture = dict[str, Any]


@contextmanager
def wrap_load_errors(name: str) -> Iterator[None]:
    """Convert any exception to an InputError that names the encoder."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot load the encoder {name!r}: {error}") from error
    except Exception as error:  # the hub, timm and torchvision share no error type
        raise InputError(
            f"cannot load the encoder {name!r} ({summarize_error(error)}). Use `photos`, `dinov2`, "
            "a built-in encoder (params.yaml lists them), a timm or open_clip model such as "
            "resnet50.tv_in1k or hf-hub:OWNER/NAME (downloaded on first use), or the directory of an "
            "encoder or a saved classifier."
        ) from error


def get_default_input_size(name: str) -> int:
    """Return a pretrained encoder's default side length, in pixels. This may download its config."""
    name = ENCODER_ALIASES.get(name, name)
    if name in ENCODER_INPUT_SIZES:
        return ENCODER_INPUT_SIZES[name]
    with wrap_load_errors(name):
        if source := find_open_clip_source(name):
            return get_image_size(read_open_clip_config(source))
        spec = find_timm_model(name)
    return DEFAULT_PHOTO_SIZE if "dinov2" in spec.model_name else spec.native_size


def load_network(name: str, size: int) -> tuple[nn.Module, Architecture]:
    """Return a pretrained network without a classifier, for `size` pixels per side, and its architecture."""
    name = ENCODER_ALIASES.get(name, name)
    if name == "googlenet":
        return _build_googlenet(pretrained=True), IMAGENET_NORMALIZATION
    if name == ANOMALY_ENCODER:
        return _load_anomaly_backbone(size)
    if source := find_open_clip_source(name):
        return load_image_tower(source, size)
    return load_timm_network(name, size)


def build_network(architecture: Architecture, size: int) -> nn.Module:
    """Build the network that `load_network` returned, without pretrained weights and with no download."""
    if "library" in architecture:
        return build_image_tower(architecture)
    if "name" in architecture:
        return build_timm_network(architecture, size)
    return _build_googlenet(pretrained=False)


def _load_anomaly_backbone(size: int) -> tuple[nn.Module, Architecture]:
    """Only the patches need the full `size`. The pooled embedding serves to find near-duplicates."""
    network, architecture = load_timm_network(ANOMALY_BACKBONE, size, dynamic_img_size=True)
    block_count = len(list(network.get_submodule("blocks").children()))
    indices = [round(depth * block_count) - 1 for depth in ANOMALY_BLOCK_DEPTHS]
    return network, architecture | {"size": min(size, DEFAULT_PHOTO_SIZE), "patch_blocks": indices}


def _build_googlenet(pretrained: bool) -> nn.Module:
    """The encoder of the zero-shot experiment of Snell et al. 2017."""
    from torchvision.models import googlenet

    if pretrained:
        network = googlenet(weights="IMAGENET1K_V1")
    else:
        network = googlenet(aux_logits=False, transform_input=True, init_weights=False)
    network.fc = nn.Identity()
    return network
