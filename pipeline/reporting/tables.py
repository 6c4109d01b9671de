"""Formatting table cells, and rendering tables as Markdown or LaTeX with all user text escaped."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..data.episodes import Setting

ACRONYM_METHODS = ("anil", "tim")
UNPAIRED_MARK, NOT_SIGNIFICANT_MARK = "†", "≈"
# A single tilde, or an underscore inside a word, is not markup.
MARKDOWN_MARKUP = re.compile(r"[\\`*\[\]<|&$]|~(?=.*~)|(?<![^\W_])_|_(?![^\W_])")
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, [ and * would be arguments of the preceding \\
    "*": "{*}",
    "\n": " ",
    "±": r"$\pm$",
    NOT_SIGNIFICANT_MARK: r"$\approx$",
    UNPAIRED_MARK: r"$\dagger$",
}


# The headings of a LaTeX table that `_format_heading` does not derive from a column's key.
PAPER_HEADINGS = {
    "train.lr": "Learning rate",
    "train.episodes": "Training episodes",
    "train.way": "Training way",
    "train.shot": "Training shot",
    "train.query": "Training queries",
    "evaluate.episodes": "Test episodes",
    "evaluate.query": "Test queries",
    "evaluate.seed": "Test seed",
    "episodes.validation": "Validation episodes",
    "episodes.seed": "Validation seed",
    "data.source": "Data set",
    "data.size": "Image size",
    "model.fce": "Full context embeddings",
    "over": "Interval over",
}
ESTIMATE_PATTERN = re.compile(
    r"(?P<mean>[+-]?\d+\.\d+)(?P<interval> ± \S+)?(?P<wider> \(± \S+\))?(?P<marks>.*)"
)


@dataclass
class Table:
    """A table of unescaped text."""

    title: str
    rows: list[list[str]]  # the first is the header
    notes: list[str]
    metric_columns: range = range(0)  # their cells are formatted estimates
    best_cells: set[tuple[int, int]] = field(default_factory=set)  # (row, column), shown in bold

    def to_markdown(self) -> str:
        """Render the title, the rows and each note as separate paragraphs."""
        body = format_table([list(map(_escape_markdown, row)) for row in self.rows])
        return "\n\n".join([f"{_escape_markdown(self.title)}:", body, *map(_escape_markdown, self.notes)])

    def to_latex(self) -> str:
        """Render a booktabs table for a paper. It shrinks to the line width if graphicx is loaded."""
        cells_by_key = {key: cells for key, *cells in zip(*self.rows, strict=True)}
        caption_keys = [
            key
            for key, cells in cells_by_key.items()
            if key == "over" or (key == "seeds" and len(set(cells)) == 1)
        ]
        columns = [
            index for index, key in enumerate(self.rows[0]) if key not in (*caption_keys, "experiments")
        ]
        sentences = [f"{self.title}.", *(_describe_column(key, cells_by_key[key]) for key in caption_keys)]
        caption = " ".join([*sentences, *["The highest is in bold."] * bool(self.best_cells), *self.notes])
        for key in self.rows[0][: self.metric_columns.start]:
            caption = caption.replace(f"{key}=", f"{_format_heading(key).lower()} ")
        header_line, *body_lines = (
            " & ".join(self._format_latex_cell(row, column) for column in columns) + r" \\"
            for row in range(len(self.rows))
        )
        alignment = "".join("c" if column in self.metric_columns else "l" for column in columns)
        lines = [
            r"\begin{table}",
            r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{_escape_latex(caption)}}}\smallskip",
            r"\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", header_line, r"\midrule", *body_lines, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
        return "\n".join(lines)

    def _format_latex_cell(self, row: int, column: int) -> str:
        text = self.rows[row][column]
        if row == 0:
            return _escape_latex(_format_heading(text))
        if column not in self.metric_columns or not (match := ESTIMATE_PATTERN.fullmatch(text)):
            return _escape_latex(text)
        mean, interval, wider, marks = map(_escape_latex, match.groups(""))
        cell = rf"\textbf{{{mean}}}" if (row, column) in self.best_cells else mean.replace("-", "$-$")
        cell += interval + marks
        if not wider:
            return cell
        # The second interval goes on a line of its own, so that four settings fit the page.
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{cell}\\{wider.strip()}\end{{tabular}}"


def _describe_column(key: str, cells: list[str]) -> str:
    """Return a caption's sentence in place of a column, as in "Seeds: 3."."""
    if len(set(cells)) == 1:
        return f"{_format_heading(key)}: {cells[0]}."
    return f"{_format_heading(key)}, by row: {'; '.join(cells)}."


def _format_heading(key: str) -> str:
    """Convert a key such as "train.halve_every" to "Halve every"."""
    words = key if " " in key else key.rpartition(".")[2].replace("_", " ")
    return PAPER_HEADINGS.get(key, words[:1].upper() + words[1:])


def _escape_markdown(text: str) -> str:
    return MARKDOWN_MARKUP.sub(r"\\\g<0>", " ".join(text.splitlines()))


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(LATEX_ESCAPES))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format a Markdown table with aligned columns and no escaping. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |" for line in lines)


def format_setting(name: str) -> str:
    """Return the display title of a setting's name, or of another column such as "all_classes"."""
    setting = Setting.parse(name)
    return setting.format_title() if setting else name.replace("_", " ")


def format_method(name: str) -> str:
    """Capitalize a method's name for a title."""
    return name.upper() if name in ACRONYM_METHODS else name.capitalize()


def format_estimate(value: float, half_width: float) -> str:
    """Format two fractions as percentages, as in "97.95 ± 0.12". A NaN `half_width` is shown as "?"."""
    return f"{100 * value:z.2f} ± " + ("?" if math.isnan(half_width) else f"{100 * half_width:.2f}")


def format_difference(value: float, half_width: float) -> str:
    """Format as `format_estimate` does, with an explicit sign."""
    return ("+" if round(value, 4) >= 0 else "") + format_estimate(value, half_width)


def format_zero_shot_table(metadata: dict[str, Any]) -> str:
    """Format the metrics of each class split, from the run.json of a `zero_shot` stage."""
    params, metrics = metadata["params"], metadata["metrics"]
    details = [params[f"zero_shot.{key}"] for key in ("method", "encoder", "crop")]
    if attribute_table := params.get("zero_shot.attributes"):
        details.append(f"attributes from {attribute_table}")
    if params.get("zero_shot.names"):
        details.append("with class names")
    columns, note = {"accuracy": "balanced accuracy %"}, ""
    if all("harmonic_mean" in values for values in metrics.values()):
        columns |= {"seen": "seen", "unseen": "unseen", "harmonic_mean": "harmonic mean"}
        note = (
            "The last three columns are generalized zero-shot: all classes are candidates, "
            "and 20% of the seen classes' images are held out.\n"
        )
    rows = [[name, *(f"{100 * values[key]:.1f}" for key in columns)] for name, values in metrics.items()]
    table = format_table([["split", *columns.values()], *rows])
    return f"Zero-shot on {params['zero_shot.data']} ({', '.join(details)}):\n{table}\n{note}"
