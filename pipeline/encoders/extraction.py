"""The embedding loop: batches that suit the device, decoded ahead, and sharded under torchrun."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..core import distributed, process
from ..core.logging import PROGRESS_DELAY_SECONDS, create_progress_bar
from ..data.images.batching import (
    DecodeResult,
    TransformFunction,
    collate_results,
    transform_in_processes,
    transform_in_threads,
)
from ..data.images.decoding import ImageInput
from ..data.images.device_decoding import decode_deferred, defer_jpeg, supports_device_decoding
from ..data.images.transform import ImageTransform
from ..data.split import Split

# (pixel bytes, images) of one batch. A CPU gains nothing from more, and its progress bar would stall.
CPU_BATCH_LIMITS = 1 << 22, 256
GPU_BATCH_LIMITS = 512 * 224 * 224 * 3, 4096

type Batches[Keys] = Iterable[tuple[Keys, np.ndarray]]


def get_batch_size(image_shape: tuple[int, ...], device: torch.device) -> int:
    """Return how many images of `image_shape` to load and embed at a time."""
    max_bytes, max_images = GPU_BATCH_LIMITS if device.type == "cuda" else CPU_BATCH_LIMITS
    return max(1, min(max_images, max_bytes // math.prod(image_shape)))


def decode_batches[Key](
    keyed_images: Iterable[tuple[Key, ImageInput]],
    transform: TransformFunction,
    image_shape: tuple[int, ...],
    device: torch.device,
) -> Iterator[tuple[list[Key], np.ndarray]]:
    """As `transform_in_batches`. On an accelerator, the next batch is decoded while this one is embedded."""
    batch_size, prefetch = get_batch_size(image_shape, device), device.type != "cpu"
    return collate_results(transform_in_threads(keyed_images, transform, batch_size, prefetch))


def decode_query_batches[Key](
    keyed_images: Iterable[tuple[Key, ImageInput]], transform: ImageTransform, device: torch.device
) -> Iterator[list[tuple[Key, DecodeResult]]]:
    """Yield batches of keys with their pixels or errors, in order.

    A CUDA device decodes the JPEG files, so the pixels may differ from those of `decode_batches` by rounding.
    """
    if transform.kind == "drawings" and process.are_worker_processes_allowed:  # these are bound by the GIL
        return transform_in_processes(keyed_images, transform)
    batch_size = get_batch_size(transform.shape, device)
    if device.type != "cuda" or not supports_device_decoding(transform):
        return transform_in_threads(keyed_images, transform, batch_size, prefetch=device.type != "cpu")
    batches = transform_in_threads(keyed_images, partial(defer_jpeg, transform), batch_size, prefetch=True)
    return (decode_deferred(batch, transform, device) for batch in batches)


def iter_split_batches(split: Split, items: np.ndarray, device: torch.device) -> Batches[np.ndarray]:
    """Yield batches of `items` with their preprocessed pixels."""
    batch_size = get_batch_size(split.transform.shape, device)
    for start in range(0, len(items), batch_size):
        batch = items[start : start + batch_size]
        yield batch, split.load_pixels(batch)


def fill_embeddings(
    table: Tensor,
    batches: Batches[np.ndarray | list[int]],
    embed: Callable[[np.ndarray], Tensor],
    image_count: int,
) -> None:
    """Embed each batch of (row indices, pixels) into those rows of `table`, with a progress bar."""
    options = {"unit": "image", "leave": False, "delay": PROGRESS_DELAY_SECONDS}
    with create_progress_bar(None, "embedding", image_count, **options) as bar:
        for rows, pixels in batches:
            table[rows] = embed(pixels).view(len(rows), *table.shape[1:]).to(table.device)
            bar.update(len(rows))


def is_in_shard[Rows: (int, np.ndarray)](rows: Rows) -> Rows:
    """Return whether this process embeds each row. `all_reduce_sum` then gathers a zeroed table."""
    return rows % distributed.WORLD_SIZE == distributed.RANK
