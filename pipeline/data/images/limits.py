"""Limits on the size of one image, and on the decoded pixels that all threads hold together."""

import ctypes
import platform
import threading
from collections.abc import Iterator

MAX_PIXELS = 120_000_000
MAX_SIDE = 100_000
RGB16_BYTES_PER_PIXEL = 6
MAX_DECODED_BYTES = RGB16_BYTES_PER_PIXEL * MAX_PIXELS
MAX_CONCURRENT_PIXELS = 100_000_000  # over all threads; a larger image is decoded alone
SMALL_IMAGE_PIXELS = 1 << 20  # images up to this size bypass the budget, and are not split into strips
MALLOC_TRIM_PIXELS = 20_000_000

type Box = tuple[int, int, int, int]  # left, top, right, bottom, as in Pillow


class LargeImageError(Exception):
    """A worker process received an image that must be decoded under the main process's budget."""


class _Reservation(threading.local):
    pixel_count = 0
    nesting_depth = 0


class PixelBudget:
    """A weighted semaphore that bounds the decoded pixels in memory.

    It is a reentrant context manager: a thread's reservation is released when its outermost `with` exits.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = self.available = capacity
        self.rejects_large_images = False
        self._condition = threading.Condition()
        self._reservation = _Reservation()

    def __enter__(self) -> None:
        self._reservation.nesting_depth += 1

    def reserve_pixels(self, pixel_count: int) -> None:
        """Block until `pixel_count` pixels, or else the whole capacity, are available, and reserve them.

        Raises:
            LargeImageError: If `rejects_large_images` is set and `pixel_count` exceeds SMALL_IMAGE_PIXELS.
        """
        # A thread that holds a reservation never waits for a second one, which could deadlock.
        if pixel_count <= SMALL_IMAGE_PIXELS or self._reservation.pixel_count:
            return
        if self.rejects_large_images:
            raise LargeImageError
        pixel_count = min(pixel_count, self.capacity)
        with self._condition:
            self._condition.wait_for(lambda: self.available >= pixel_count)
            self.available -= pixel_count
            self._reservation.pixel_count = pixel_count
        _trim_heap(pixel_count)

    def __exit__(self, *exception_info: object) -> None:
        reservation = self._reservation
        reservation.nesting_depth -= 1
        if reservation.pixel_count and not reservation.nesting_depth:
            _trim_heap(reservation.pixel_count)
            with self._condition:
                self.available += reservation.pixel_count
                reservation.pixel_count = 0
                self._condition.notify_all()


PIXEL_BUDGET = PixelBudget(MAX_CONCURRENT_PIXELS)


def validate_image_size(width: int, height: int, bytes_per_pixel: int = 1) -> None:
    """Raise ValueError if an image is empty or too large. Call it on the header, before decoding."""
    max_pixels = min(MAX_PIXELS, MAX_DECODED_BYTES // bytes_per_pixel)
    if width * height > max_pixels:
        depth_note = f" at {bytes_per_pixel} bytes each" if max_pixels < MAX_PIXELS else ""
        raise ValueError(f"over the limit of {max_pixels:,} pixels{depth_note}; downscale it")
    if max(width, height) > MAX_SIDE:
        raise ValueError(f"over the limit of {MAX_SIDE:,} pixels per side; downscale it")
    if not width * height:
        raise ValueError("has no pixels; save it again")


def reserve_image_memory(width: int, height: int, bytes_per_pixel: int = 1) -> None:
    """Validate an image's size, then block until PIXEL_BUDGET has capacity for it."""
    validate_image_size(width, height, bytes_per_pixel)
    byte_count = width * height * max(RGB16_BYTES_PER_PIXEL, bytes_per_pixel)
    PIXEL_BUDGET.reserve_pixels(byte_count // RGB16_BYTES_PER_PIXEL)


def iterate_strips(width: int, height: int) -> Iterator[Box]:
    """Yield full-width boxes from top to bottom, to process a large image without copying all of it."""
    row_count = max(1, SMALL_IMAGE_PIXELS // width)
    return ((0, top, width, min(top + row_count, height)) for top in range(0, height, row_count))


def _trim_heap(pixel_count: int) -> None:
    """Return freed memory to the OS: glibc would retain a large image's worth in each thread's arena."""
    if pixel_count > MALLOC_TRIM_PIXELS and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
