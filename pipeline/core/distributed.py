"""Collective operations under torchrun. With a single process, they do nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed, nn

from .errors import InputError

LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

# These describe the group that `join_process_group` started, never that of a host program.
# They change, so read them as attributes: `distributed.RANK`.
RANK, WORLD_SIZE, LOCAL_WORLD_SIZE = 0, 1, 1


def get_launcher_value(name: str, default: int) -> int:
    """Read an integer variable of torchrun, or `default` if no such launcher started this process."""
    is_launched = all(os.environ.get(variable) for variable in LAUNCHER_VARIABLES)
    return int(os.environ.get(name, default)) if is_launched else default


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Join the launcher's process group, if there is one, until the block ends."""
    global RANK, WORLD_SIZE, LOCAL_WORLD_SIZE
    if get_launcher_value("WORLD_SIZE", 1) == 1:
        yield
        return
    if device.type == "mps":
        raise InputError(
            "PyTorch has no distributed backend for mps; set train.device to cpu, or leave out torchrun"
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Unless a backend is named, PyTorch gives a machine with an accelerator none for the CPU's tensors.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    # The other ranks wait while rank 0 validates, which is slow for a large encoder.
    distributed.init_process_group(backend, timeout=timedelta(hours=2))
    RANK, WORLD_SIZE = get_launcher_value("RANK", 0), get_launcher_value("WORLD_SIZE", 1)
    LOCAL_WORLD_SIZE = get_launcher_value("LOCAL_WORLD_SIZE", 1)
    try:
        yield
    finally:
        RANK, WORLD_SIZE, LOCAL_WORLD_SIZE = 0, 1, 1
    distributed.destroy_process_group()


def wrap_data_parallel(module: nn.Module) -> nn.Module:
    """Wrap `module` so that its gradients are averaged over the processes."""
    return nn.parallel.DistributedDataParallel(module) if WORLD_SIZE > 1 else module


def all_reduce_sum(tensor: Tensor) -> None:
    """Sum `tensor` over the processes, in place. This gathers rows if each process zeroes the others'."""
    if WORLD_SIZE > 1:
        distributed.all_reduce(tensor)


def broadcast_bytes(content: bytes | None) -> bytes | None:
    """Return rank 0's `content` in every process, since the others may not share its file system."""
    if WORLD_SIZE == 1:
        return content
    length = torch.tensor(len(content or b""))
    distributed.broadcast(length, src=0)
    if not length:
        return None
    buffer = torch.frombuffer(bytearray(content or int(length)), dtype=torch.uint8)
    distributed.broadcast(buffer, src=0)
    return buffer.numpy().tobytes()
