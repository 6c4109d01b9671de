"""Whether `--target-precision` holds on fresh images, and at what coverage.

Each draw fits a classifier on half of a data set's groups, and scores it on the other half.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.tables import ROOT, DrawsOption, PublishOption, Row, format_percent, print_table
from benchmarks.user_classes import Benchmark, format_caption
from pipeline.core.errors import InputError
from pipeline.core.process import configure_malloc_thresholds
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.fitting import fit_head
from pipeline.model.groups import assign_folds, assign_groups
from pipeline.model.model import Model

TARGETS = (0.9, 0.95, 0.98)
type Outcomes = dict[float, list[tuple[bool, float]]]  # by target: whether a fit met it, and its coverage


def measure_outcomes(model: Model, dataset: LabeledEmbeddings, draw_count: int) -> Outcomes:
    """Score each draw that is not refused."""
    dataset, _ = assign_groups(model, dataset)
    outcomes: Outcomes = {target: [] for target in TARGETS}
    for seed in range(draw_count):
        is_fresh = assign_folds(dataset, 2, seed) == 0
        head, queries = fit_head(model, dataset[~is_fresh]), dataset[is_fresh]
        confidences, predictions = head.compute_probabilities(queries.embeddings).max(1)
        for target in TARGETS:
            try:
                threshold = head.fit_thresholds(0, target).min_probability
            except InputError:
                continue
            correct = (predictions == queries.targets)[confidences >= threshold].tolist()
            outcomes[target].append((sum(correct) >= target * len(correct), len(correct) / len(queries)))
    return outcomes


def format_cells(outcomes: Outcomes, draw_count: int) -> Row:
    """Return, for each target, the draws that met it, the refused draws and the mean coverage."""
    cells = []
    for fits in outcomes.values():
        met = f"{sum(is_met for is_met, _ in fits)} of {len(fits)}" if fits else ""
        coverage = format_percent(float(np.mean([value for _, value in fits])), 0) if fits else ""
        cells += [met, str(draw_count - len(fits)), coverage]
    return cells


def main(
    directory: Annotated[Path, typer.Argument(help="Data sets, laid out as DATASET/CLASS/image.")],
    model: Annotated[str, typer.Option(help="An encoder's name or a model directory.")] = "photos",
    draw_count: DrawsOption = 20,
    publish: PublishOption = False,
) -> None:
    """Print how often each target precision is met or refused, and the coverage."""
    configure_malloc_thresholds()
    benchmark = Benchmark.from_directory(directory, model, draw_count)
    rows = [["data set", "examples"]]
    rows[0] += [name for target in TARGETS for name in (f"**{target}** met", "refused", "coverage %")]
    pooled: Outcomes = {target: [] for target in TARGETS}
    for dataset in benchmark.datasets:
        outcomes = measure_outcomes(benchmark.model, dataset.examples, draw_count)
        rows.append([dataset.name, str(len(dataset.examples) // 2), *format_cells(outcomes, draw_count)])
        pooled = {target: pooled[target] + outcomes[target] for target in TARGETS}
    rows.append(["all", "", *format_cells(pooled, draw_count * len(benchmark.datasets))])
    caption = format_caption(benchmark.model.device, draw_count)
    print_table("target-precision", rows, caption, publish, ROOT / "docs/shipping.md")


if __name__ == "__main__":
    typer.run(main)
