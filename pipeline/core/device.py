"""Selecting the device and the numeric precision."""

import logging
import os
import platform
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .distributed import get_launcher_value
from .errors import InputError, summarize_error

# For each CPU feature, the values of ONEDNN_MAX_CPU_ISA that disable it.
ISA_LIMITS_BELOW = {
    "avx2": r"SSE\w*|AVX",
    "avx512_bf16": r"SSE\w*|AVX2?(_\w+)?|AVX512_CORE(_VNNI)?",
    "amx_bf16": r"SSE\w*|AVX(?!\w*AMX|10_2)\w*",
}

logger = logging.getLogger(__name__)
_warn_once = cache(logger.warning)


def select_device(name: str = "auto", parameter: str = "train.device") -> torch.device:
    """Resolve a device name. Under torchrun, each process gets the GPU of its local rank.

    Args:
        name: "cuda", "mps", "cpu", or "auto" for the first of those that works.
        parameter: What an error message calls `name`.

    Raises:
        InputError: If the named device is absent or unusable.
    """
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [device for device in is_available if is_available[device]]
    if name not in ("auto", *available):
        raise InputError(f"{parameter}: this machine has no {name}; use auto or {' or '.join(available)}")
    if (device_type := available[0] if name == "auto" else name) != "cuda":
        return torch.device(device_type)
    gpu = torch.device("cuda", get_launcher_value("LOCAL_RANK", 0))
    if not (failure := _probe_gpu(gpu)):
        return gpu
    cause = f"this PyTorch cannot compute on {gpu} ({failure})"
    if name == "cuda":
        raise InputError(f"{parameter}: {cause}; install a build for that GPU, or use cpu")
    _warn_once(f"{cause}, so the CPU is used.")
    return torch.device("cpu")


def _probe_gpu(gpu: torch.device) -> str:
    """Return the error of a trivial kernel, if any: a GPU is "available" even without kernels for it."""
    try:
        torch.ones(1, device=gpu).add(1).item()
    except RuntimeError as error:
        return summarize_error(error)
    return ""


def get_module_device(module: nn.Module) -> torch.device:
    """Return the device of the first parameter, or the CPU if the module has none."""
    return next((parameter.device for parameter in module.parameters()), torch.device("cpu"))


def enable_deterministic_algorithms(device: torch.device) -> None:
    """On CUDA, select deterministic kernels for the whole process. PyTorch warns of a layer without one."""
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        # This would add a kernel to every allocation, and no code here reads uninitialized memory.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def get_fastest_precision(device: torch.device) -> str:
    """Return "bfloat16" if the device has native instructions for it, and otherwise "float32"."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and _has_cpu_feature("avx512_bf16")
    return "bfloat16" if is_native else "float32"


def is_int8_fastest(device: torch.device) -> bool:
    """Return whether dynamic int8 quantization is faster than `get_fastest_precision`.

    That holds for x86 processors from AVX2 on, except with AMX, whose bfloat16 products take so little time
    that quantizing the activations would cancel the gain.
    """
    return device.type == "cpu" and _has_cpu_feature("avx2") and not _has_cpu_feature("amx_bf16")


def _has_cpu_feature(name: str) -> bool:
    """oneDNN reports its slow emulation as support, so query the processor, and obey oneDNN's ISA limit."""
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()
    return bool(torch.cpu.get_capabilities().get(name)) and not re.fullmatch(ISA_LIMITS_BELOW[name], max_isa)


def describe_device(device: torch.device) -> str:
    """Return `get_device_name`; for a CPU, with the thread count."""
    name, thread_count = get_device_name(device), torch.get_num_threads()
    return name if device.type == "cuda" else f"{name}, {thread_count} thread{'s' * (thread_count > 1)}"


def get_device_name(device: torch.device) -> str:
    """Return the hardware's name; for a CPU, with its instruction set."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    return f"{name} ({device.type}, {torch.backends.cpu.get_cpu_capability()})"


def convert_pixels_to_batch(pixels: np.ndarray, device: torch.device | str) -> Tensor:
    """Convert uint8 [N, H, W, C] to float [N, C, H, W] in 0..1, in channels-last memory format."""
    return torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 255


_PRECISION_LOCK = threading.Lock()
_saved_precisions: list[str] = []  # one for each open `disable_tf32` block; the first is the caller's


@contextmanager
def disable_tf32(device: torch.device) -> Iterator[None]:
    """Disable TF32, cuDNN's default, with which an embedding would vary with the size of its batch.

    The flag is process-wide, so the last thread to leave restores it.
    """
    if device.type != "cuda":
        yield
        return
    convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with _PRECISION_LOCK:
        _saved_precisions.append(convolutions.fp32_precision)
        convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _PRECISION_LOCK:
            convolutions.fp32_precision = _saved_precisions.pop()
