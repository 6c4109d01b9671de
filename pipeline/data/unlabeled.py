"""Reading unlabeled images: a sample of bounded size, without the unreadable files."""

import heapq
import logging
import random
from collections.abc import Iterable, Iterator

import numpy as np

from ..core.errors import InputError
from ..core.formatting import format_count, format_list
from .images.batching import DecodeResult

logger = logging.getLogger(__name__)

MAX_UNLABELED_COUNT = 2048  # bounds the time of a fit, and the size of a saved classifier
MAX_LISTED_FAILURES = 10


def sample_unlabeled_images[Image](images: Iterable[Image]) -> list[Image]:
    """Return a seeded uniform sample of at most MAX_UNLABELED_COUNT images, in one pass."""
    rng = random.Random(0)
    return heapq.nsmallest(MAX_UNLABELED_COUNT, images, key=lambda _: rng.random())


def skip_unreadable_images(
    batches: Iterable[list[tuple[str, DecodeResult]]], argument_name: str
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yield the paths and pixels of each batch's readable images, then warn of the others.

    Raises:
        InputError: Naming `argument_name`, if no image is readable.
    """
    failures, is_empty = [], True
    for batch in batches:
        failures += [f"{path}: {result}" for path, result in batch if isinstance(result, Exception)]
        if readable := [(path, result) for path, result in batch if not isinstance(result, Exception)]:
            is_empty = False
            yield [path for path, _ in readable], np.stack([pixels for _, pixels in readable])
    failure_list = f":{format_list(sorted(failures), MAX_LISTED_FAILURES)}" if failures else ""
    if is_empty:
        raise InputError(f"{argument_name} contains no readable image{failure_list}")
    if failures:
        logger.warning(f"Skipped {format_count(len(failures), 'unreadable image')}{failure_list}")
