"""Printing a benchmark's table, and publishing it in docs/results.md."""

import re
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from pipeline.core.device import get_fastest_precision, is_int8_fastest
from pipeline.reporting.tables import format_table

ROOT = Path(__file__).resolve().parent.parent
RESULTS_PAGE = ROOT / "docs/results.md"
PublishOption = Annotated[bool, Option("--publish", help="Also write the tables to docs/results.md.")]
DrawsOption = Annotated[int, Option("--draws", help="The number of random support sets.", min=1)]
type Row = list[str]


def format_percent(fraction: float, decimals: int = 1) -> str:
    """Format a fraction as a percentage, without the sign."""
    return f"{100 * fraction:.{decimals}f}"


def get_inference_precision(device: torch.device) -> str:
    """Return the precision in which the default encoder of photographs runs on `device`."""
    return "int8" if is_int8_fastest(device) else get_fastest_precision(device)


def print_table(name: str, rows: list[Row], caption: str, publish: bool, page: Path = RESULTS_PAGE) -> None:
    """Print a Markdown table. With `publish`, also replace the block `<!-- table: name -->` of `page`."""
    markdown = f"{format_table(rows)}\n\n<sub>{caption}</sub>\n"
    print(markdown, flush=True)
    if publish:
        block = re.compile(rf"(<!-- table: {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
        text, count = block.subn(lambda match: f"{match[1]}\n{markdown}\n{match[2]}", page.read_text("utf-8"))
        if count != 1:
            raise SystemExit(f"{page} must have one `<!-- table: {name} -->`, followed by `<!-- end -->`")
        page.write_text(text, "utf-8")
