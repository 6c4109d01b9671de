"""SigLIP's image tower (Zhai et al. 2023; Tschannen et al. 2025), the default encoder for photos.

This is timm's `vit_base_patch16_siglip`, with the same parameter names. It is reimplemented because
importing timm would double the startup time of a saved classifier.
"""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PATCH_SIZE = 16
HEAD_DIM = 64
TEXTURE_BLOCK_INDICES = (3, 5, 7, 9, 11)
CENTER_SIGMA = 0.2  # of the Gaussian weighting of patches, as a fraction of the side length


def _compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Multi-head attention. Each argument is [N, tokens, width]."""
    q, k, v = (tensor.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for tensor in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def _build_mlp(width: int) -> nn.Module:
    layers = {"fc1": nn.Linear(width, 4 * width), "act": nn.GELU(), "fc2": nn.Linear(4 * width, width)}
    return nn.Sequential(OrderedDict(layers))


def _build_norm(width: int) -> nn.Module:
    return nn.LayerNorm(width, eps=1e-6)


class TransformerBlock(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2, self.mlp = _build_norm(width), _build_norm(width), _build_mlp(width)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})

    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys, values = self.attn["qkv"](self.norm1(tokens)).chunk(3, dim=-1)
        tokens = tokens + self.attn["proj"](_compute_attention(queries, keys, values))
        return tokens + self.mlp(self.norm2(tokens))


class AttentionPool(nn.Module):
    """Multi-head attention pooling: one learned query attends to all patch tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.latent = nn.Parameter(torch.zeros(1, 1, width))
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.norm, self.mlp = _build_norm(width), _build_mlp(width)

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.q(self.latent).expand(tokens.shape[0], -1, -1)
        pooled = self.proj(_compute_attention(query, *self.kv(tokens).chunk(2, dim=-1))).float()
        return (pooled + self.mlp(self.norm(pooled)))[:, 0]


class SiglipImageTower(nn.Module):
    """Maps images to [N, groups * width]: the pooled embedding, then texture features of several blocks.

    The pooled embedding was trained to match captions. Classes that no caption distinguishes, such as cell
    types or surface defects, are separated better by intermediate blocks.
    """

    def __init__(self, size: int, width: int = 768, depth: int = 12) -> None:
        super().__init__()
        self.grid_size, self.hidden_dim = size // PATCH_SIZE, width
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, PATCH_SIZE, PATCH_SIZE)})
        self.pos_embed = nn.Parameter(torch.zeros(1, self.grid_size**2, width))
        self.blocks = nn.ModuleList(TransformerBlock(width) for _ in range(depth))
        self.norm, self.attn_pool = _build_norm(width), AttentionPool(width)
        self.feature_group_count = 1 + sum(index < depth for index in TEXTURE_BLOCK_INDICES)

    def forward(self, images: Tensor) -> Tensor:
        tokens, textures = self.embed_patches(images), []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in TEXTURE_BLOCK_INDICES:
                textures.append(self.compute_texture_features(tokens))
        return torch.cat([self.attn_pool(self.norm(tokens)), *textures], dim=1)

    def embed_patches(self, images: Tensor) -> Tensor:
        """Return the input tokens, [N, patches, width]."""
        weight, bias = (parameter.float() for parameter in self.patch_embed.parameters())
        # In this layer, bfloat16 loses the most accuracy and saves the least time.
        with torch.autocast(images.device.type, enabled=False):
            maps = F.conv2d(images, weight, bias, stride=PATCH_SIZE)
        return maps.flatten(2).mT + self.pos_embed

    def compute_texture_features(self, tokens: Tensor) -> Tensor:
        """Return the square root of each channel's center-weighted standard deviation, [N, width]."""
        offsets = (torch.arange(self.grid_size, device=tokens.device) + 0.5) / self.grid_size - 0.5
        log_weights = -(offsets[:, None] ** 2 + offsets**2) / (2 * CENTER_SIGMA**2)
        weights = log_weights.flatten().softmax(0)[:, None]
        tokens = F.layer_norm(tokens, tokens.shape[-1:])
        variance = (weights * (tokens - (weights * tokens).sum(1, keepdim=True)).square()).sum(1)
        return (variance + 1e-8) ** 0.25  # power normalization, so that outlier channels do not dominate


def resize_position_embeddings(state_dict: dict[str, Tensor], size: int) -> dict[str, Tensor]:
    """Return `state_dict` with its position embeddings interpolated for images of `size` pixels per side."""
    positions = state_dict["pos_embed"]
    grid = positions.mT.unflatten(2, (math.isqrt(positions.shape[1]), -1)).float()
    if grid.shape[-1] != size // PATCH_SIZE:
        grid = F.interpolate(grid, size // PATCH_SIZE, mode="bicubic", antialias=True)
    return state_dict | {"pos_embed": grid.flatten(2).mT.contiguous()}
