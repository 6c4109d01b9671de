"""Estimating an episode's peak memory, to fail with a message before the OOM killer ends the process."""

import copy
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from ..core import distributed
from ..core.device import convert_pixels_to_batch
from ..core.errors import InputError
from ..model.model import Model
from ..model.scoring import split_support_and_queries
from .config import ResolvedTrainParams

CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # v2, v1
PEAK_TO_ACTIVATION_RATIO = 1.5  # measured: a step's peak memory over the activations saved for backward
FLOAT32_BYTES = 4


def validate_episode_memory(model: Model, params: ResolvedTrainParams, device: torch.device) -> None:
    """Raise `InputError` if a training episode would not fit in the memory of `device`."""
    required_bytes, available_bytes = estimate_episode_bytes(model, params), get_available_bytes(device)
    if required_bytes > available_bytes:
        raise InputError(
            f"an episode of {params.way} classes with {model.config.shot + params.query} images each, at "
            f"{model.config.preparation.size} pixels, needs about {required_bytes / 1e9:,.1f} GB, but the "
            f"{device.type} has {available_bytes / 1e9:,.1f} GB free. "
            "Lower data.size, train.way, train.shot or train.query."
        )


def get_available_bytes(device: torch.device) -> float:
    """Return the free memory of a GPU, or this process's part of the host's, within any cgroup limit."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    limits = [Path(path).read_text().strip() for path in CGROUP_LIMIT_PATHS if os.path.exists(path)]
    available = min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])
    return available / distributed.LOCAL_WORLD_SIZE  # each process samples its own episode


def estimate_episode_bytes(model: Model, params: ResolvedTrainParams) -> float:
    """Extrapolate a step's peak memory from tiny episodes, without changing the model or the RNG state."""
    images_per_class = model.config.shot + params.query
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        bytes_per_image = 0.0 if model.config.model.frozen else _measure_image_bytes(model, params.precision)
        method_bytes = _estimate_method_bytes(model, params.way, params.query)
    encoder_bytes = params.way * images_per_class * bytes_per_image
    support_set_count = images_per_class if params.take_turns else 1
    return PEAK_TO_ACTIVATION_RATIO * (encoder_bytes + method_bytes * support_set_count)


def _measure_image_bytes(model: Model, precision: str) -> float:
    def measure_batch(batch_size: int) -> int:
        pixels = np.zeros((batch_size, *model.config.preparation.shape), np.uint8)
        batch = convert_pixels_to_batch(pixels, model.device)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            return _measure_saved_bytes(lambda: model.encoder(batch))

    return measure_batch(2) - measure_batch(1)  # the weights cancel out


def _estimate_method_bytes(model: Model, n_way: int, n_query: int) -> float:
    """The activations for one support set: a term for each image, and one for each (query, class) pair."""
    method, n_shot, embedding_dim = (
        copy.deepcopy(model.method).train(),
        model.config.shot,
        model.setup.embedding_dim,
    )

    def measure_episode(class_count: int) -> int:
        embeddings = torch.rand(1, class_count, n_shot + 1, embedding_dim).to(model.device).requires_grad_()
        return _measure_saved_bytes(lambda: method.loss(*split_support_and_queries(embeddings, n_shot)))

    class_counts = (2, 3, 4)
    measurements = [measure_episode(class_count) for class_count in class_counts]
    bytes_per_pair, bytes_per_class, _ = np.polyfit(class_counts, measurements, 2).clip(0)
    bytes_per_image = bytes_per_class / (n_shot + 1) + FLOAT32_BYTES * embedding_dim
    return bytes_per_image * n_way * (n_shot + n_query) + bytes_per_pair * n_way * n_way * n_query


def _measure_saved_bytes(forward: Callable[[], object]) -> int:
    """The size of the distinct storages that autograd saves for the backward pass."""
    storages: dict[int, torch.UntypedStorage] = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()  # a method with an inner gradient loop unpacks it

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        forward()
    return sum(storage.nbytes() for storage in storages.values())
