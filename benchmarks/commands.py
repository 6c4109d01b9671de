"""Time and peak memory of every stage and command, at three input sizes."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from subprocess import DEVNULL
from typing import Annotated, NamedTuple

import typer
import urllib3

from benchmarks.synthetic_data import write_drawings, write_photographs
from benchmarks.tables import PublishOption, print_table
from pipeline.core.device import describe_device, select_device
from pipeline.project.config import write_params

logger = logging.getLogger("benchmarks")  # __name__ is "__main__"


class InputSize(NamedTuple):
    """One column of the table."""

    class_count: int  # of 20 drawings each
    n_way: int
    test_episode_count: int  # per setting
    photograph_count: int


SIZES = {
    "small": InputSize(150, 5, 100, 12),
    "medium": InputSize(1_500, 20, 1_000, 30),
    "large": InputSize(15_000, 100, 10_000, 300),
}
TRAINING_EPISODE_COUNT, SUPPORT_CLASS_COUNT = 20, 20
# A child inherits its parent's peak RSS, so this small process launches each command.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
type Measurements = Iterator[tuple[str, str]]  # row labels and cells


def measure_command(command: str, directory: Path) -> str:
    """Run a command, and format its time and the peak RSS of its largest process."""
    arguments = [sys.executable, "-c", LAUNCHER_SCRIPT, *command.split()]
    process = subprocess.run(arguments, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{process.stderr}")
    seconds, kilobytes = map(float, process.stdout.split())
    return f"{seconds:.1f} s, {kilobytes / 1e6:.1f} GB"


def measure_ui_start_up(project: Path) -> str:
    """Format the time until `fewshot ui` responds to a health check."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    retries = urllib3.Retry(1000, backoff_factor=1, backoff_max=0.1)
    start, command = time.perf_counter(), ["fewshot", "ui", f"--port={port}"]
    with subprocess.Popen(command, cwd=project, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True) as ui:
        try:
            urllib3.request("GET", f"http://{host}:{port}/health", retries=retries)
            return f"{time.perf_counter() - start:.1f} s"
        finally:
            os.killpg(ui.pid, signal.SIGKILL)


def _copy_one_shot_support(images: Path, support: Path) -> None:
    for class_directory in sorted(images.iterdir())[:SUPPORT_CLASS_COUNT]:
        (support / class_directory.name).mkdir(parents=True)
        shutil.copy(min(class_directory.iterdir()), support / class_directory.name)


def measure_drawings(size: InputSize, directory: Path, methods: list[str]) -> Measurements:
    """Measure each stage, without DVC, and the project commands."""
    write_drawings(directory / "images", size.class_count, directory / "attributes.csv")
    _copy_one_shot_support(directory / "images", directory / "support")
    project = directory / "project"
    yield "`fewshot --help`", measure_command("fewshot --help", directory)
    yield (
        "`fewshot init`",
        measure_command("fewshot init project --data images --attributes attributes.csv", directory),
    )
    measure = partial(measure_command, directory=project)
    yield "`fewshot preset`", measure("fewshot preset default")
    overrides = {
        "data.kind": "drawings",
        "data.split": "classes",
        "train.episodes": TRAINING_EPISODE_COUNT,
        "train.validations": 1,
        "train.way": size.n_way,
        "evaluate.ways": [size.n_way],
        "evaluate.episodes": size.test_episode_count,
        "zero_shot.encoder": "pixels",
        "zero_shot.size": 20,
    }
    write_params(project / "params.yaml", overrides)
    for stage in ("inputs", "download", "preprocess", "episodes"):
        yield f"`{stage}`", measure(f"python -m stages.{stage}")
    measure("dvc commit --force inputs download preprocess")
    yield "`dvc repro`, with unchanged images", measure("dvc repro preprocess")
    for method in methods:
        write_params(project / "params.yaml", {"model.method": method})
        for stage in ("train", "evaluate"):
            yield f"`{stage}`, {method}", measure(f"python -m stages.{stage}")
    for stage in ("features", "zero_shot"):
        yield f"`{stage}`", measure(f"python -m stages.{stage} own")
    yield "`report`", measure("python -m stages.report")
    yield "`fewshot predict`, all images", measure("fewshot predict --support ../support ../images")
    yield "`fewshot compare`", measure("fewshot compare workspace workspace")
    yield "`fewshot record`", measure("fewshot record")
    yield "`fewshot ui`", measure_ui_start_up(project)


def measure_photographs(size: InputSize, directory: Path) -> Measurements:
    """Measure the pipeline and the classifier commands, on 12-megapixel images."""
    write_photographs(directory / "images", size.photograph_count)
    measure_command("fewshot init project --data images", directory)
    yield "photographs: `dvc repro`, first run", measure_command("dvc repro", directory / "project")
    for name, arguments in {
        "evaluate": "images",
        "fit": "images -o classifier",
        "predict": "--model classifier images",
        "export": "classifier -o classifier.onnx",
    }.items():
        yield f"photographs: `fewshot {name}`", measure_command(f"fewshot {name} {arguments}", directory)


def main(
    sizes: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(SIZES)}. Default: all.")
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option(help="A method to train. Default: prototypical.")
    ] = None,
    publish: PublishOption = False,
) -> None:
    """Print the time, including start-up, and the peak memory of every stage and command."""
    sizes = sizes or list(SIZES)
    if unknown := set(sizes) - set(SIZES):
        raise typer.BadParameter(f"unknown size {min(unknown)!r}")
    os.environ["FEWSHOT_CACHE"] = "off"
    cells = {"stage or command": sizes}
    for size in sizes:
        for measure in (partial(measure_drawings, methods=method or ["prototypical"]), measure_photographs):
            with tempfile.TemporaryDirectory() as directory:
                for label, cell in measure(SIZES[size], Path(directory)):
                    logger.info(f"{size}: {label}: {cell}")
                    cells.setdefault(label, []).append(cell)
    rows = [[label, *row] for label, row in cells.items()]
    print_table("commands", rows, describe_device(select_device()), publish)


if __name__ == "__main__":
    typer.run(main)
