"""The exception for invalid input, and helpers for its messages."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

type ArgumentStyle = Literal["python", "command", "stage"]

MAX_SUMMARY_LENGTH = 200
STAGE_KEYS = {"groups": "data.groups", "nested": "data.nested"}  # the arguments that params.yaml also has
_argument_style: ArgumentStyle = "python"


class InputError(ValueError):
    """Invalid input. The message names the cause and the fix, and commands print it without a traceback."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's exception, short enough to quote in an error message."""
    return str(error).strip().partition("\n")[0].rstrip(":")[:MAX_SUMMARY_LENGTH]


def format_argument(name: str, value: str | float | Literal[True] | None = None) -> str:
    """Spell an argument as the user passes it: `groups='none'`, `--groups none` or `data.groups: none`."""
    if _argument_style == "python":
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    if _argument_style == "stage" and name in STAGE_KEYS:
        suffix = "" if value is None else f": {'true' if value is True else value}"
        return f"`{STAGE_KEYS[name]}{suffix}`"
    suffix = "" if value is None or value is True else f" {shlex.quote(str(value))}"
    return f"`--{name.replace('_', '-')}{suffix}`"


@contextmanager
def use_argument_style(style: ArgumentStyle) -> Iterator[None]:
    """Set the style of `format_argument` for the whole process. Only commands and stages call this."""
    global _argument_style
    previous_style, _argument_style = _argument_style, style
    try:
        yield
    finally:
        _argument_style = previous_style
