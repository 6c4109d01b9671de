"""The effect of int8 inference, also when a classifier is fitted on one processor and used on another."""

from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from benchmarks.tables import DrawsOption, PublishOption, format_percent, print_table
from benchmarks.user_classes import SHOT_COLUMNS, EmbeddedDataset, compute_rejection_rate, score_predictions
from pipeline.core.device import describe_device, get_fastest_precision, is_int8_fastest
from pipeline.core.process import configure_malloc_thresholds
from pipeline.core.statistics import compute_calibration_error
from pipeline.encoders.pretrained import find_pretrained_encoders
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.fitting import fit_head
from pipeline.model.loading import load_or_create_model
from pipeline.model.model import Model

CPU = torch.device("cpu")


def embed_dataset(directory: Path, model: Model, use_int8: bool) -> EmbeddedDataset:
    """Embed a data set in int8, or in the processor's fastest floating-point format."""
    for encoder in find_pretrained_encoders(model.encoder):
        encoder.allow_int8 = use_int8
    return EmbeddedDataset.from_directory(directory, model)


def measure_task(
    model: Model, supports: list[LabeledEmbeddings], query_sets: list[LabeledEmbeddings]
) -> dict[str, list[float]]:
    """Return each metric for every (support, queries) combination. The first is the reference."""
    metrics, predictions = defaultdict(list), []
    for support in supports:
        head = fit_head(model, support)
        known_head = fit_head(model, support[support.targets % 2 == 0])
        for queries in query_sets:
            confidence, predicted = head.compute_probabilities(queries.embeddings).max(1)
            predictions.append(predicted)
            unknown = queries[queries.targets % 2 == 1].embeddings
            values = {
                "balanced accuracy": score_predictions(predicted, queries.targets),
                "predictions that change": (predicted != predictions[0]).float().mean().item(),
                "expected calibration error": compute_calibration_error(
                    confidence.numpy(), (predicted == queries.targets).numpy()
                ),
                "false rejections at `--unknown 0.05`": compute_rejection_rate(head, queries.embeddings),
                "true rejections, every other class unknown": compute_rejection_rate(known_head, unknown),
            }
            for name, value in values.items():
                metrics[name].append(value)
    return metrics


def main(
    directory: Annotated[Path, typer.Argument(help="Data sets, laid out as DATASET/CLASS/image.")],
    draw_count: DrawsOption = 10,
    publish: PublishOption = False,
) -> None:
    """Print the default encoder's metrics, in %, as means over the data sets, shot counts and draws."""
    if not is_int8_fastest(CPU):
        raise SystemExit("this processor does not use int8; run the benchmark on x86 without AMX")
    configure_malloc_thresholds()
    model, results = load_or_create_model("photos", CPU).model, defaultdict(list)
    for path in sorted(path for path in directory.iterdir() if path.is_dir()):
        datasets = [embed_dataset(path, model, use_int8) for use_int8 in (False, True)]
        for shots in SHOT_COLUMNS.values():
            for tasks in zip(*(dataset.sample_tasks(shots, draw_count) for dataset in datasets), strict=True):
                supports, query_sets = map(list, zip(*tasks, strict=True))
                for name, values in measure_task(model, supports, query_sets).items():
                    results[name].append(values)
    combinations = product((get_fastest_precision(CPU), "int8"), repeat=2)
    rows = [["examples, queries", *map(", ".join, combinations)]]
    rows += [
        [name, *(format_percent(mean, 2) for mean in np.mean(values, 0))] for name, values in results.items()
    ]
    print_table("int8", rows, f"{describe_device(CPU)}; {draw_count} draws", publish)


if __name__ == "__main__":
    typer.run(main)
