"""Process-wide settings and exit handling, for commands and stages. The library never calls these."""

import atexit
import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from .errors import InputError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt
SIGINT_EXIT_CODE = 130

# Spawned workers import the main module again, which is safe for `fewshot` but not for a user's script.
are_worker_processes_allowed = False


def allow_worker_processes() -> None:
    """Allow worker processes for decoding long sequences of small query images."""
    global are_worker_processes_allowed
    are_worker_processes_allowed = True


@cache
def configure_malloc_thresholds() -> None:
    """Make glibc reuse freed tensors instead of unmapping them, which can halve a training step's time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)
        libc.mallopt(M_MMAP_THRESHOLD, 1 << 28)


def reduce_garbage_collection() -> None:
    """Avoid scanning the many long-lived objects of PyTorch and MLflow, at import and at exit."""
    gc.set_threshold(20_000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # Triton would report every remaining object as a leak
        gc.freeze()


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with a message and no traceback on invalid input, an OS error or Ctrl-C."""
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(SIGINT_EXIT_CODE)
