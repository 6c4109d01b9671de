"""Training and photograph throughput at sizes that saturate a GPU. It needs neither DVC nor MLflow."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer

from benchmarks.photographs import TIMM_COMMAND, run_command
from benchmarks.pipeline_timing import TRAINED_MODEL_DIRECTORY
from benchmarks.speed import PRECISION, fetch_omniglot, prepare_workload
from benchmarks.synthetic_data import PHONE_RESOLUTION, write_photographs
from benchmarks.tables import ROOT, PublishOption, Row, print_table
from benchmarks.workload import DEVICE, run_timer
from pipeline.core.device import describe_device
from pipeline.core.process import exit_on_error
from pipeline.data.sources.generated import generate_characters
from pipeline.data.sources.omniglot import read_omniglot
from pipeline.data.spec import DatasetSpec
from pipeline.data.split import Split
from pipeline.evaluation.config import EvaluateParams
from pipeline.evaluation.index import sample_test_episodes
from pipeline.model.model import Model
from pipeline.model.scoring import SplitEmbeddings, predict_episodes

WORKER_COUNT = min(16, os.process_cpu_count() or 1)


class WorkloadSize(NamedTuple):
    """The amount of work in each row."""

    training_episode_count: int
    validation_count: int
    snell_episode_count: int
    batch_size: int  # of the timm loop; also the number of warm-up images on both sides
    photograph_counts: dict[tuple[int, int], int]  # by (width, height)


SIZES = {
    "full": WorkloadSize(2500, 5, 1000, 64, {(500, 375): 16_384, PHONE_RESOLUTION: 1024}),
    "tiny": WorkloadSize(2, 1, 2, 3, {(500, 375): 4}),
}


def _format_row(label: str, value: float, baseline: float, speedup: float, unit: str) -> Row:
    return [label, f"{value:,.1f} {unit}", f"{baseline:,.1f} {unit}", f"{speedup:.1f}x"]


def _compute_test_accuracy(directory: Path) -> float:
    model = Model.load(directory / TRAINED_MODEL_DIRECTORY).to(DEVICE)
    split = Split.load(directory / "default/test")
    [episodes] = (
        episodes
        for episodes in sample_test_episodes(split, EvaluateParams())
        if episodes.name == "20way_1shot"
    )
    return predict_episodes(SplitEmbeddings(model, split), episodes).compute_metrics()["accuracy"]


def measure_training(size: WorkloadSize, directory: Path) -> Iterator[Row]:
    """Time the default recipe, and Snell's episode against easyfsl."""
    count = size.training_episode_count
    seconds = run_timer(directory, "pipeline_timing", "time_default_training", count, size.validation_count)
    result = f"{seconds:.1f} s, {_compute_test_accuracy(directory):.2%}"
    yield [f"the default's {count:,} episodes, and its 20-way 1-shot accuracy", result, "", ""]
    seconds = run_timer(directory, "pipeline_timing", "time_episode", PRECISION, size.snell_episode_count)
    baseline = run_timer(directory, "easyfsl_baseline", "time_episode", False, size.snell_episode_count)
    yield _format_row(
        "Snell's episode, against easyfsl", 1000 * seconds, 1000 * baseline, baseline / seconds, "ms"
    )


def measure_photographs(size: WorkloadSize, directory: Path, model: str, architecture: str) -> Iterator[Row]:
    """Time `Classifier.predict` against a timm DataLoader loop, at each resolution."""
    timm_options = [f"--architecture={architecture}", f"--device={DEVICE}", f"--precision={PRECISION}"]
    timm_options += [
        f"--workers={WORKER_COUNT}",
        f"--batch-size={size.batch_size}",
        f"--warmup={size.batch_size}",
    ]
    for (width, height), count in size.photograph_counts.items():
        paths = write_photographs(directory / f"{width}x{height}", size.batch_size + count, (width, height))
        path_list = directory / f"{width}x{height}.txt"
        path_list.write_text("\n".join(map(str, paths)))
        seconds = run_timer(
            directory, "pipeline_timing", "time_photo_prediction", model, str(path_list), size.batch_size
        )
        baseline = float(run_command(*TIMM_COMMAND, *timm_options, f"@{path_list}").stdout)
        label = f"{count:,} JPEGs of {width} x {height}, against timm with {WORKER_COUNT} workers"
        yield _format_row(label, count / seconds, count / baseline, baseline / seconds, "images/s")


def main(
    model: Annotated[str, typer.Option(help="The encoder of photographs: a name or a directory.")] = "photos",
    architecture: Annotated[
        str, typer.Option(help="timm's name for the same network, which runs with random weights.")
    ] = "vit_base_patch16_siglip_224",
    size: Annotated[
        Literal["full", "tiny"], typer.Option(help="tiny is a smoke test for a CPU, on generated characters.")
    ] = "full",
    only: Annotated[
        Literal["training", "photographs"] | None, typer.Option(help="Skip the other rows.")
    ] = None,
    publish: PublishOption = False,
) -> None:
    """Time training against easyfsl, and photographs against timm, on a GPU if there is one."""
    model = os.path.abspath(model) if os.path.isdir(model) else model  # the timers run in another directory
    rows = [["task", "fewshot", "baseline", "speedup"]]
    with exit_on_error(), tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        if only != "photographs":
            if size == "tiny":
                prepare_workload(
                    generate_characters(), DatasetSpec.from_yaml(ROOT / "sources/generated.yaml"), directory
                )
            else:
                spec, archives = fetch_omniglot()
                prepare_workload(read_omniglot(archives, spec), spec, directory)
            rows += measure_training(SIZES[size], directory)
        if only != "training":
            rows += measure_photographs(SIZES[size], directory, model, architecture)
    print_table("gpu", rows, f"{describe_device(DEVICE)}, {PRECISION}", publish)


if __name__ == "__main__":
    typer.run(main)
