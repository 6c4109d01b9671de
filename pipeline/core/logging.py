"""Log output and progress bars.

Modules log through `logging.getLogger(__name__)`. Only commands and stages install a handler.
"""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

PROGRESS_DELAY_SECONDS = 3
_are_progress_bars_enabled = True


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which leaves standard output to results."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


_HANDLER = _StderrHandler()


def configure_logging(*other_logger_names: str) -> None:
    """Print the messages of this package, and of any other named loggers, from level INFO upwards."""
    for name in (__name__.partition(".")[0], *other_logger_names):
        logger = logging.getLogger(name)
        logger.addHandler(_HANDLER)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # a library may have installed a root handler


def set_progress_bars(enabled: bool) -> None:
    """Enable or disable the progress bars of this package, for the whole process.

    Args:
        enabled: Whether to show them. They are enabled by default.

    Example:
        >>> pipeline.set_progress_bars(False)
    """
    global _are_progress_bars_enabled
    _are_progress_bars_enabled = enabled


def create_progress_bar(
    items: Iterable[Any] | None, description: str, total: int | None = None, **options: Any
) -> tqdm[Any]:
    """Create a tqdm bar that `set_progress_bars` can disable. `options` are passed to tqdm."""
    if not _are_progress_bars_enabled:
        options["disable"] = True
    return tqdm(items, description, total, mininterval=1, **options)


def track_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `items`, with a transient bar if that takes more than a few seconds."""
    return create_progress_bar(items, description, total, leave=False, delay=PROGRESS_DELAY_SECONDS)
