"""Formatting values for messages and CSV files."""

import os
from collections.abc import Sequence


def format_list(items: Sequence[str], max_count: int = 50) -> str:
    """Format the first `max_count` items as indented lines, each preceded by a newline."""
    remainder = [f"... and {len(items) - max_count} more"] if len(items) > max_count else []
    return "".join(f"\n  {item}" for item in [*items[:max_count], *remainder])


def format_truncated_list(items: Sequence[str], relative_to: str = "", max_count: int = 6) -> str:
    """Format the first `max_count` items on one line, with control characters escaped.

    Args:
        items: Labels or paths.
        relative_to: If given, the items are paths, and are shown relative to this directory.
        max_count: Further items are only counted.
    """
    names = list(items[:max_count])
    if relative_to:
        names = [os.path.relpath(name, relative_to) + "/" * name.endswith("/") for name in names]
    text = ", ".join(name if name.isprintable() else repr(name) for name in names)
    return text + (f" and {len(items) - max_count:,} more" if len(items) > max_count else "")


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 class" or "1,200 images"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def escape_csv_formula(text: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate as a formula (CSV injection)."""
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text
