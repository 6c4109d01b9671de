"""Transforming many images in threads or processes, and reporting all failures in one error."""

import math
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import NoReturn, Protocol

import numpy as np
from PIL import Image

from ...core.errors import InputError, summarize_error
from ...core.formatting import format_list
from .decoding import ImageInput
from .limits import PIXEL_BUDGET, LargeImageError
from .transform import ImageTransform

MAX_WORKERS = 16
MAX_REPORTED_FAILURES = 500
DEFAULT_BATCH_SIZE, MAX_BATCH_BYTES = 64, 1 << 27
MAX_TASK_IMAGES, MAX_TASK_BYTES = 256, 1 << 22  # limits of one task for a worker process
MIN_SECONDS_FOR_THREADS = 0.001  # per image; below this, GIL contention outweighs the parallel decoding
MIN_SECONDS_FOR_PROCESSES = 2.0  # estimated remaining time; starting the pool takes about 0.5 seconds
TIMING_SAMPLE_SIZE = 512  # images timed to estimate the remaining work

type TransformFunction = Callable[[ImageInput], np.ndarray]
type DecodeResult = np.ndarray | Exception


class SizedInBytes(Protocol):
    @property
    def nbytes(self) -> int: ...


@dataclass
class InvalidImage:
    """An `ImageInput` that fails to load, so that it is reported in order, like an unreadable file."""

    cause: str

    def __call__(self) -> NoReturn:
        raise ValueError(self.cause)


def transform_in_batches[Key](
    keyed_images: Iterable[tuple[Key, ImageInput]],
    transform: TransformFunction,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> Iterator[tuple[list[Key], np.ndarray]]:
    """Transform a stream of images, in order.

    Args:
        keyed_images: Pairs of a key, which identifies the image in error messages, and an image.
        transform: Returns an array of the same shape for every image.
        batch_size: The maximum batch size.

    Yields:
        The keys of a batch, and its stacked arrays.

    Raises:
        InputError: After the last batch, if any image failed. It lists the failures.
    """
    return collate_results(transform_in_threads(keyed_images, transform, batch_size))


def collate_results[Key](
    batches: Iterable[list[tuple[Key, DecodeResult]]],
) -> Iterator[tuple[list[Key], np.ndarray]]:
    """Yield each batch's successful keys and stacked arrays, then raise one InputError for any failures."""
    failures = []
    for batch in batches:
        keys, arrays = [], []
        for key, result in batch:
            if isinstance(result, Exception):
                failures.append(f"{key}: {result}")
            else:
                keys.append(key)
                arrays.append(result)
        if keys:
            yield keys, np.stack(arrays)
    report_failures(failures)


def report_failures(failures: list[str]) -> None:
    """Raise one InputError that lists the failed images, if there are any."""
    if failures:
        failure_list = format_list(sorted(failures), MAX_REPORTED_FAILURES)
        raise InputError(f"cannot use these images; fix or remove them:{failure_list}")


def try_transform[Result](transform: Callable[[ImageInput], Result], image: ImageInput) -> Result | Exception:
    """Return `transform(image)`, or a ValueError that says why the image is invalid."""
    try:
        return transform(image)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        # A new exception, since the original's traceback would keep the image in memory.
        cause = getattr(error, "strerror", None) or summarize_error(error)  # without the path
        return ValueError(cause or type(error).__name__)


def transform_in_threads[Key, Result: SizedInBytes](
    keyed_images: Iterable[tuple[Key, ImageInput]],
    transform: Callable[[ImageInput], Result],
    batch_size: int = DEFAULT_BATCH_SIZE,
    prefetch: bool = False,
) -> Iterator[list[tuple[Key, Result | Exception]]]:
    """Yield batches of keys and results, in order. A batch uses threads only if its first image is slow.

    Args:
        prefetch: Whether the threads work on the next batch while the caller processes one. Only the
            caller's thread iterates over `keyed_images`.
    """
    remaining = iter(keyed_images)
    pending: deque[Iterator[tuple[Key, Result | Exception]]] = deque()
    pool = ThreadPoolExecutor(_get_worker_count())
    try:
        for first_key, first_image in remaining:
            start_time = time.perf_counter()
            first_result = try_transform(transform, first_image)
            map_images = pool.map if time.perf_counter() - start_time > MIN_SECONDS_FOR_THREADS else map
            max_count = 0 if isinstance(first_result, Exception) else MAX_BATCH_BYTES // first_result.nbytes
            items = list(islice(remaining, min(batch_size - 1, max_count)))
            results = map_images(partial(try_transform, transform), [image for _, image in items])
            keys = [first_key, *(key for key, _ in items)]
            pending.append(zip(keys, chain([first_result], results), strict=True))
            if len(pending) > prefetch:
                yield list(pending.popleft())
        yield from map(list, pending)
    finally:
        pool.shutdown(cancel_futures=True)


def transform_in_processes[Key](
    keyed_images: Iterable[tuple[Key, ImageInput]], transform: ImageTransform
) -> Iterator[list[tuple[Key, DecodeResult]]]:
    """As `transform_in_threads`, but use processes for long sequences of small images.

    Each process imports the main module again, so do not call this on behalf of a user's script.

    Raises:
        InputError: If a worker process is killed.
    """
    remaining, start_time = iter(keyed_images), time.perf_counter()
    yield from transform_in_threads(islice(remaining, TIMING_SAMPLE_SIZE), transform)
    min_count = math.ceil(MIN_SECONDS_FOR_PROCESSES * TIMING_SAMPLE_SIZE / (time.perf_counter() - start_time))
    lookahead = list(islice(remaining, min_count + 1))
    remaining = chain(lookahead, remaining)
    if _get_worker_count() > 1 and len(lookahead) > min_count:
        try:
            yield from _run_process_pool(remaining, transform)
        except BrokenProcessPool:
            raise InputError("an image worker process was killed; free some memory and run again") from None
    yield from transform_in_threads(remaining, transform)


def _get_worker_count() -> int:
    return min(MAX_WORKERS, os.process_cpu_count() or 1)


def _run_process_pool[Key](
    remaining: Iterator[tuple[Key, ImageInput]], transform: ImageTransform
) -> Iterator[list[tuple[Key, DecodeResult]]]:
    """Consume `remaining` until half of a task's images are large. Large images fall back to threads."""
    size, _, channels = transform.shape
    task_size = max(1, min(MAX_TASK_IMAGES, MAX_TASK_BYTES // (size * size * channels)))
    worker_count = _get_worker_count()
    pending: deque[tuple[list[tuple[Key, ImageInput]], Future[list[DecodeResult | None]]]] = deque()
    is_submitting = True
    # Spawn: a forked process would inherit locks that other threads hold.
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _initialize_worker)
    try:
        while True:
            while (
                is_submitting
                and len(pending) < 2 * worker_count
                and (task := list(islice(remaining, task_size)))
            ):
                pending.append((task, pool.submit(_run_task, transform, [image for _, image in task])))
            if not pending:
                return
            task, future = pending.popleft()
            results = future.result()
            large_items = [item for item, result in zip(task, results, strict=True) if result is None]
            large_batches = transform_in_threads(large_items, transform)
            large_results = chain.from_iterable(large_batches)
            yield [
                next(large_results) if result is None else (key, result)
                for (key, _), result in zip(task, results, strict=True)
            ]
            is_submitting = is_submitting and 2 * len(large_items) < len(task)
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker() -> None:
    PIXEL_BUDGET.rejects_large_images = True
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # only the main process reports Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_task(transform: ImageTransform, images: list[ImageInput]) -> list[DecodeResult | None]:
    """Transform images in a worker process. The result is None for each large image."""
    results: list[DecodeResult | None] = []
    for image in images:
        try:
            results.append(try_transform(transform, image))
        except LargeImageError:
            results.append(None)
    return results
