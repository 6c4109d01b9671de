"""Building an encoder by name, and embedding images with it."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..core.device import convert_pixels_to_batch, disable_tf32, get_module_device
from ..core.errors import InputError, summarize_error
from ..data.images.transform import ImageTransform
from . import ENCODERS
from .loading import Architecture
from .pretrained import DualEncoder, OutputMode, PretrainedEncoder

PIXELS_PER_BATCH = 1 << 17  # small enough for the CPU cache
CUDA_PIXELS_PER_BATCH = 1 << 20
MIN_BATCH_SIZE = 16


def build_encoder(
    name: str,
    transform: ImageTransform,
    architecture: Architecture | None = None,
    output_mode: OutputMode = "pooled",
    round_weights: bool = False,
    name_encoder: str = "",
) -> nn.Module:
    """Build an encoder in eval mode.

    Args:
        name: A key of `ENCODERS`, for an untrained network, or the name of a pretrained model.
        transform: Determines the size and channel count of the input.
        architecture: See `PretrainedEncoder`, as for `output_mode` and `round_weights`.
        name_encoder: A model with a text tower. If given, the result is a `DualEncoder` of both.

    Raises:
        InputError: A pretrained model cannot be loaded.
    """
    size, _, channels = transform.shape
    encoder: nn.Module
    if name_encoder:
        architectures = architecture or {}
        encoder = DualEncoder(
            build_encoder(name, transform, architectures.get("main"), output_mode, round_weights),
            PretrainedEncoder(name_encoder, size, architectures.get("reader"), output_mode, round_weights),
        )
    elif name in ENCODERS:
        encoder = ENCODERS[name](channels, size)
    else:
        encoder = PretrainedEncoder(name, size, architecture, output_mode, round_weights)
    return encoder.to(memory_format=torch.channels_last).eval()


@torch.no_grad()
def embed_pixels(encoder: nn.Module, pixels: np.ndarray, device: torch.device) -> Tensor:
    """Embed uint8 images [N, H, W, C] as flattened feature maps [N, D]. `encoder` must be in eval mode."""
    if isinstance(encoder, DualEncoder):
        return torch.cat([embed_pixels(child, pixels, device) for child in encoder.children()], dim=1)
    with disable_tf32(device):
        if isinstance(encoder, PretrainedEncoder):
            return encoder.embed(pixels, device)
        pixel_count = CUDA_PIXELS_PER_BATCH if device.type == "cuda" else PIXELS_PER_BATCH
        batch_size = max(MIN_BATCH_SIZE, pixel_count // pixels.shape[1] ** 2)
        batches = (
            convert_pixels_to_batch(pixels[start : start + batch_size], device)
            for start in range(0, len(pixels), batch_size)
        )
        return torch.cat([encoder(batch).flatten(1) for batch in batches])


@torch.no_grad()
def infer_output_shape(encoder: nn.Module, transform: ImageTransform) -> tuple[int, ...]:
    """Return the (channels, height, width) of the encoder's feature map. A vector counts as a 1 x 1 map.

    Raises:
        InputError: The encoder rejects the images that `transform` produces.
    """
    if isinstance(encoder, DualEncoder):
        return math.prod(infer_output_shape(encoder.main, transform)) + encoder.reader.embedding_dim, 1, 1
    if isinstance(encoder, PretrainedEncoder):
        return encoder.embedding_dim, 1, 1
    images = convert_pixels_to_batch(np.zeros((1, *transform.shape), np.uint8), get_module_device(encoder))
    try:
        shape = encoder(images).shape[1:]
    except RuntimeError as error:
        raise InputError(
            f"the encoder cannot take {transform.kind} of the shape {list(images.shape)}; "
            f"change the encoder, or the images' kind or size ({summarize_error(error)})"
        ) from error
    return (*shape, 1, 1)[:3] if len(shape) < 3 else tuple(shape)
