"""Encoders that wrap pretrained networks."""

import sys
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..core.device import convert_pixels_to_batch, disable_tf32
from ..core.errors import InputError
from ..core.io import hash_values
from ..core.tensors import hash_tensors
from .cache import get_embedding_cache_directory, get_or_compute_embeddings
from .loading import Architecture, build_network, load_network, wrap_load_errors
from .precision import (
    enable_mixed_precision,
    get_matmul_parameters,
    get_numerics_fingerprint,
    round_to_bfloat16,
    select_int8_weights,
)
from .siglip import SiglipImageTower

MPS_BATCH_SIZE = 32
CUDA_BYTES_PER_PIXEL = 1024  # a generous bound on activation memory: 24 GB takes about 500 photos at a time

# raw: the network's pooled features.
# pooled: the same, RMS-normalized.
# feature_groups: the same, followed by any features of intermediate layers, each RMS-normalized.
type OutputMode = Literal["raw", "pooled", "feature_groups"]


class PretrainedEncoder(nn.Module):
    """A pretrained network with its input normalization: [N, C, H, W] in 0..1 to [N, embedding_dim, 1, 1].

    Embedding and saving modify no weight, so threads may share an instance.

    Args:
        name: See `load_network`.
        size: The side length of the images, in pixels.
        architecture: If given, the network is built from it offline, and the caller loads the weights.
        output_mode: Which features to return.
        round_weights: Whether to round linear and convolution parameters to bfloat16, which rules out
            training. They then take half the space and, with hardware support, a third of the time.

    Attributes:
        feature_group_count: The number of equal-sized feature groups in an embedding.
        allow_int8: Whether `embed` quantizes a transformer's linear layers, on a CPU where that is faster.
        use_cache: Whether `embed` uses the embedding cache. The weights must not change once it does.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        size: int,
        architecture: Architecture | None,
        output_mode: OutputMode,
        round_weights: bool = False,
    ) -> None:
        super().__init__()
        with wrap_load_errors(name):
            if architecture:
                network, self.architecture = build_network(architecture, size), architecture
            else:
                network, self.architecture = load_network(name, size)
        self.network, self.output_mode, self.round_weights = network.eval(), output_mode, round_weights
        self._network_group_count = (
            network.feature_group_count if isinstance(network, SiglipImageTower) else 1
        )
        self.feature_group_count = self._network_group_count if output_mode == "feature_groups" else 1
        self.allow_int8 = self.use_cache = False
        self._model_hash = ""
        for key in ("mean", "std"):
            channel_values = torch.tensor(self.architecture[key]).view(1, -1, 1, 1)
            self.register_buffer(key, channel_values, persistent=False)
        if isinstance(network, SiglipImageTower):
            self.embedding_dim = self.feature_group_count * network.hidden_dim
        else:
            with wrap_load_errors(name), torch.no_grad():
                self.embedding_dim = self(torch.zeros(1, 3, size, size)).shape[1]
        if not architecture:
            round_to_bfloat16(self._get_rounded_weights())
        self.register_state_dict_post_hook(_restore_stored_dtype)

    def forward(self, images: Tensor) -> Tensor:
        return self._postprocess_features(self._extract_features(images))[..., None, None]

    @torch.no_grad()
    def embed(self, pixels: np.ndarray, device: torch.device) -> Tensor:
        """Embed uint8 images [N, H, W, C] as [N, embedding_dim], with mixed precision and the cache."""
        int8_weights = select_int8_weights(self.network, device) if self.allow_int8 else []
        batch_size = self._get_batch_size(pixels.shape[1], device)

        def compute_features(images: np.ndarray) -> Tensor:
            images = np.require(images, requirements=["C_CONTIGUOUS", "WRITEABLE"])
            batches = (
                convert_pixels_to_batch(images[start : start + batch_size], device)
                for start in range(0, len(images), batch_size)
            )
            with enable_mixed_precision(self._get_rounded_weights(), device, int8_weights):
                return torch.cat([self._extract_features(batch).float() for batch in batches])

        # A GPU embeds an image in about the time that hashing it takes.
        if device.type == "cuda" or not (self.use_cache and get_embedding_cache_directory()):
            return self._postprocess_features(compute_features(pixels))
        namespace = hash_values(
            self._get_model_hash(), pixels.shape[1:], bool(int8_weights), get_numerics_fingerprint(device)
        )
        features = get_or_compute_embeddings(
            namespace, [image.tobytes() for image in pixels], lambda rows: compute_features(pixels[rows])
        )
        return self._postprocess_features(features.to(device))

    def extract_patches(self, images: Tensor) -> Tensor:
        """Map images [N, C, H, W] in 0..1 to the `anomaly` encoder's unit patch features [N, patches, D]."""
        network: Any = self.network
        features = network.forward_intermediates(
            (images - self.mean) / self.std,
            self.architecture["patch_blocks"],
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        return F.normalize(F.normalize(torch.stack(features).float(), dim=-1).sum(0), dim=-1)

    @torch.no_grad()
    def embed_patches(self, image: np.ndarray, device: torch.device) -> Tensor:
        """Embed one uint8 image [H, W, C] as [patches, D]. The result is too large to be worth caching."""
        with disable_tf32(device), enable_mixed_precision(self._get_rounded_weights(), device):
            return self.extract_patches(convert_pixels_to_batch(np.array([image]), device))[0]

    def _get_batch_size(self, image_size: int, device: torch.device) -> int:
        if device.type != "cuda":
            # One image saturates a CPU, and its rounding errors then depend on no other image.
            return 1 if device.type == "cpu" else MPS_BATCH_SIZE
        pixel_count = max(image_size, self.architecture.get("size", 0)) ** 2
        memory_bytes = torch.cuda.get_device_properties(device).total_memory
        return max(1, memory_bytes // (CUDA_BYTES_PER_PIXEL * pixel_count))

    def _get_model_hash(self) -> str:
        if not self._model_hash:  # threads that race here compute the same value
            library = sys.modules[type(self.network).__module__.partition(".")[0]]
            self._model_hash = hash_values(
                hash_tensors(self.state_dict()), self.architecture, getattr(library, "__version__", "")
            )
        return self._model_hash

    def _get_rounded_weights(self) -> list[nn.Parameter]:
        return get_matmul_parameters(self.network) if self.round_weights else []

    def _extract_features(self, images: Tensor) -> Tensor:
        if (size := self.architecture.get("size", images.shape[-1])) != images.shape[-1]:
            images = F.interpolate(images, size, mode="bicubic", antialias=True)
        return self.network((images - self.mean) / self.std)  # grayscale broadcasts to RGB

    def _postprocess_features(self, features: Tensor) -> Tensor:
        """Apply `output_mode`. The cache holds features from before this step, so all modes share it."""
        groups = features.float().unflatten(1, (self._network_group_count, -1))[:, : self.feature_group_count]
        if self.output_mode != "raw":
            groups = groups * (groups.square().mean(-1, keepdim=True) + torch.finfo().eps).rsqrt()
        return groups.flatten(1)


def _restore_stored_dtype(
    encoder: PretrainedEncoder, state_dict: dict[str, Tensor], prefix: str, metadata: Any
) -> None:
    """Keep rounded weights in bfloat16 after `float()`, or after they were loaded into float32 parameters."""
    rounded_ids = set(map(id, encoder._get_rounded_weights()))
    for name, weight in encoder.named_parameters(remove_duplicate=False):
        if id(weight) in rounded_ids:
            state_dict[prefix + name] = state_dict[prefix + name].to(torch.bfloat16)


class DualEncoder(nn.Module):
    """Concatenates the embeddings of two image encoders, for zero-shot classification.

    Args:
        main: Its embedding is compared with class attributes.
        name_encoder: Its embedding is compared with class names, so it needs a text tower. It is stored
            under the key `reader`.
    """

    def __init__(self, main: nn.Module, name_encoder: PretrainedEncoder) -> None:
        super().__init__()
        if "text" not in name_encoder.architecture:
            raise InputError(
                "zero_shot.names: the encoder has no text tower; use photos or an open_clip model"
            )
        self.main, self.reader = main, name_encoder
        self.architecture = {
            "main": getattr(main, "architecture", None),
            "reader": name_encoder.architecture,
            "text": name_encoder.architecture["text"],
        }

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self.main(images).flatten(1), self.reader(images).flatten(1)], dim=1)


def find_pretrained_encoders(encoder: nn.Module) -> list[PretrainedEncoder]:
    """Return each `PretrainedEncoder` among `encoder` and its submodules."""
    return [module for module in encoder.modules() if isinstance(module, PretrainedEncoder)]
