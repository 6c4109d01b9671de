"""Dynamic int8 quantization of a frozen transformer's linear layers, on x86 processors.

Activations and weights are rotated by a block-diagonal Hadamard matrix, which leaves their product unchanged
and spreads outlier channels (QuaRot, Ashkboos et al. 2024). Each token and each output channel then gets a
scale of its own, so there is no calibration data, and no image affects another.
"""

import itertools
from functools import cache, reduce
from typing import cast

import torch
from torch import Tensor, nn

HADAMARD_SIZE = 32
# Without VNNI, two products are summed in a saturating int16: 2 * 255 * 64 < 2 ** 15.
MAX_WEIGHT = 64
MAX_ACTIVATION = 127
ZERO_POINT = 128  # activations are unsigned: with signed ones, oneDNN can be 1,000 times slower
# Below these sizes, quantizing the activations costs more time than the int8 product saves.
MIN_FEATURE_COUNT = 512
MIN_TOKEN_COUNT = 16
MIN_QUANTIZED_FRACTION = 0.8  # of the parameters; the other layers run in float32, not in bfloat16
# Packing a weight takes as long as it saves in about this many calls. It changes no result.
CALLS_BEFORE_PACKING = 32


def get_quantizable_weights(network: nn.Module) -> list[nn.Parameter]:
    """Return the linear layers' weights to run in int8: none, unless they make up most of a transformer."""
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear)}
    weights = [
        cast(nn.Parameter, layer.weight)
        for layer in layers.values()
        if min(layer.weight.shape) >= MIN_FEATURE_COUNT and layer.in_features % HADAMARD_SIZE == 0
    ]
    is_transformer = any(name.endswith(".qkv") for name in layers)
    min_size = MIN_QUANTIZED_FRACTION * sum(parameter.numel() for parameter in network.parameters())
    return weights if is_transformer and sum(weight.numel() for weight in weights) >= min_size else []


@cache
def has_int8_operators() -> bool:
    """Return whether PyTorch has the operators of `QuantizedLinear`, which have no public equivalent."""
    return torch.backends.mkldnn.is_available() and all(
        hasattr(torch.ops.onednn, name) for name in ("qlinear_prepack", "qlinear_pointwise")
    )


class QuantizedLinear:
    """A linear layer with int8 weights. Threads may share an instance.

    Args:
        weight: [outputs, inputs], which is not modified.
    """

    def __init__(self, weight: Tensor) -> None:
        rotated = _rotate_rows(weight)
        scales = _compute_row_scales(rotated, MAX_WEIGHT)
        integers = rotated.div_(scales).round_().to(torch.int16).to(torch.int8)
        self.weight, self.scales = integers.T.contiguous().to_mkldnn(), scales.flatten()
        self.zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self._call_counter = itertools.count()

    def __call__(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        """Approximate `F.linear(inputs, weight, bias)`, in float32."""
        rotated = _rotate_rows(inputs)
        if next(self._call_counter) == CALLS_BEFORE_PACKING:
            unpacked = self.weight.to_dense().T.contiguous()
            self.weight = torch.ops.onednn.qlinear_prepack(unpacked, list(rotated.shape))
        token_scales = _compute_row_scales(rotated, MAX_ACTIVATION)
        # The cast truncates, so 0.5 makes it round. It is vectorized only by way of int16.
        integers = rotated.mul_(1 / token_scales).add_(ZERO_POINT + 0.5).to(torch.int16).to(torch.uint8)
        outputs = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, ZERO_POINT, self.weight, self.scales, self.zero_points,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        outputs.mul_(token_scales)
        if bias is not None:
            outputs.add_(bias.float())
        return outputs.view(*inputs.shape[:-1], -1)


def _rotate_rows(values: Tensor) -> Tensor:
    """Return a rotated float32 copy of `values` [..., features], as [rows, features]."""
    blocks = values.float().reshape(-1, HADAMARD_SIZE)
    return (blocks @ _build_hadamard_matrix()).view(-1, values.shape[-1])


def _compute_row_scales(rows: Tensor, max_integer: int) -> Tensor:
    magnitudes = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))  # `abs` would copy
    return magnitudes.div_(max_integer).clamp_(min=torch.finfo(torch.float32).tiny)


@cache
def _build_hadamard_matrix() -> Tensor:
    """Sylvester's construction, scaled to be orthogonal."""
    base = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32, device="cpu")
    return reduce(torch.kron, [base] * (HADAMARD_SIZE.bit_length() - 1)) / HADAMARD_SIZE**0.5
