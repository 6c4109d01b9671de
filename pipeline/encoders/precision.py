"""Mixed-precision inference with frozen networks."""

import ast
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..core.device import get_device_name, get_fastest_precision, is_int8_fastest
from ..core.io import hash_values
from .quantization import MIN_TOKEN_COUNT, QuantizedLinear, get_quantizable_weights, has_int8_operators

TOKEN_COUNT_HINT = 196  # oneDNN packs weights for this many rows: a ViT-B/16's patches at 224 pixels


def get_matmul_parameters(network: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of linear and convolution layers, which account for nearly all the compute."""
    layers = (layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    return [weight for layer in layers for weight in layer.parameters(recurse=False)]


def round_to_bfloat16(weights: list[nn.Parameter]) -> None:
    """Cast `weights` in place. Call this only while building a network, before threads can share it."""
    for weight in weights:
        weight.data = weight.data.to(torch.bfloat16)


def select_int8_weights(network: nn.Module, device: torch.device) -> list[nn.Parameter]:
    """Return the weights whose products are fastest in int8 on `device`, if any."""
    return get_quantizable_weights(network) if is_int8_fastest(device) and has_int8_operators() else []


@contextmanager
def enable_mixed_precision(
    rounded_weights: list[nn.Parameter], device: torch.device, int8_weights: Sequence[nn.Parameter] = ()
) -> Iterator[None]:
    """Run a frozen network in the fastest dtype of `device`, in this thread, without modifying the network.

    Residual sums and normalization layers stay in float32.

    Args:
        rounded_weights: The parameters that were rounded to bfloat16, if any. Their products are computed
            in bfloat16 where the hardware supports it, and otherwise in float32.
        device: The device of the network.
        int8_weights: From `select_int8_weights`. If there are any, all other products are in float32.
    """
    use_bfloat16 = bool(rounded_weights) and not int8_weights and get_fastest_precision(device) == "bfloat16"
    dtype = torch.bfloat16 if use_bfloat16 else torch.float32
    cast_ids = {id(weight) for weight in rounded_weights if weight.dtype != dtype}
    use_onednn = _prefers_onednn(device)
    mode = _WeightConversionMode(cast_ids, dtype, use_onednn, set(map(id, int8_weights)))
    with (
        torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16),
        mode if cast_ids or use_onednn or int8_weights else nullcontext(),
    ):
        yield


def _prefers_onednn(device: torch.device) -> bool:
    """PyTorch reorders a weight at each call or uses MKL, which leaves AVX-512 idle on AMD's processors.
    With AVX2 alone, PyTorch's own kernels are slightly faster."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return (
        device.type == "cpu" and has_avx512 and torch.backends.mkl.is_available() and _has_onednn_operators()
    )


@cache
def _has_onednn_operators() -> bool:
    """These operators are private, and have no public equivalent. Without them, `F.linear` is used."""
    return all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))


def _pack_onednn_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), TOKEN_COUNT_HINT)


def _apply_onednn_linear(inputs: Tensor, packed_weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, bias, "none", [], "")


class _WeightConversionMode(TorchFunctionMode):
    """Pass each operator a cached copy of its parameters, in the dtype and layout that it computes with."""

    def __init__(self, cast_ids: set[int], dtype: torch.dtype, use_onednn: bool, int8_ids: set[int]) -> None:
        super().__init__()
        self.cast_ids, self.dtype, self.use_onednn, self.int8_ids = cast_ids, dtype, use_onednn, int8_ids

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.int8_ids and function is F.linear:
            arguments = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
            inputs, weight = arguments["input"], arguments["weight"]
            if id(weight) in self.int8_ids and inputs.shape[:-1].numel() >= MIN_TOKEN_COUNT:
                return _get_converted_weight(weight, QuantizedLinear)(inputs, arguments.get("bias"))
        if self.use_onednn and function is F.linear and len(args) == 3:
            inputs, weight, bias = args
            if isinstance(weight, nn.Parameter) and not weight.requires_grad:
                dtype = self.dtype if id(weight) in self.cast_ids else weight.dtype
                inputs, bias = inputs.to(dtype), None if bias is None else bias.to(dtype)
                weight = _get_converted_weight(weight, _pack_onednn_weight, dtype)
                return _apply_onednn_linear(inputs, weight, bias)
        if self.cast_ids:
            args, kwargs = self._cast_weights((args, kwargs))
        return function(*args, **(kwargs or {}))

    def _cast_weights(self, value: Any) -> Any:
        """Replace the parameters of `cast_ids` in nested lists, tuples and dicts."""
        if id(value) in self.cast_ids:
            return _get_converted_weight(value, Tensor.to, self.dtype)
        if type(value) in (list, tuple):
            return type(value)(map(self._cast_weights, value))
        if type(value) is dict:
            return {key: self._cast_weights(item) for key, item in value.items()}
        return value


_CONVERTED_WEIGHTS = WeakTensorKeyDictionary()
_CONVERSION_LOCK = threading.Lock()


def _get_converted_weight[T](weight: nn.Parameter, convert: Callable[..., T], *arguments: object) -> T:
    """Memoize `convert(weight, *arguments)`. A prediction from the embedding cache converts nothing."""
    key = weight.data_ptr(), weight.dtype, _get_modification_count(weight), convert, arguments
    with _CONVERSION_LOCK:
        if _CONVERTED_WEIGHTS.get(weight, [None])[0] != key:
            _CONVERTED_WEIGHTS[weight] = key, convert(weight, *arguments)
        return _CONVERTED_WEIGHTS[weight][1]


def _get_modification_count(weight: Tensor) -> int:
    """The counter of in-place updates is private. Without it, only replacing a weight is detected."""
    return getattr(weight, "_version", 0)


def get_numerics_fingerprint(device: torch.device) -> list[str]:
    """Return what determines an embedding, other than the weights, the input and the thread count."""
    source_hash = hash_python_source(Path(__file__).parent)
    return [source_hash, torch.__version__, get_fastest_precision(device), get_device_name(device)]


@cache
def hash_python_source(directory: Path) -> str:
    """Hash the syntax trees of the modules in `directory`, without comments, docstrings and formatting."""
    trees = [ast.parse(path.read_bytes()) for path in sorted(directory.glob("[!.]*.py"))]
    return hash_values([ast.dump(_remove_docstrings(tree)) for tree in trees])


def _remove_docstrings[T: ast.AST](node: T) -> T:
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
        statements = node.body if ast.get_docstring(node) is None else node.body[1:]
        node.body = [_remove_docstrings(statement) for statement in statements]
    return node
