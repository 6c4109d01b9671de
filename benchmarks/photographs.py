"""Speed on photographs, compared with a plain timm script that has the same encoder and input size."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from benchmarks.tables import ROOT, PublishOption, Row, get_inference_precision, print_table
from benchmarks.workload import DEVICE, time_call
from pipeline import Classifier
from pipeline.core.constants import SIGLIP_ENCODER
from pipeline.core.device import describe_device, get_fastest_precision
from pipeline.core.tensors import filter_state_dict_by_prefix
from pipeline.encoders.open_clip_loader import fetch_open_clip_weights
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.head import Head

logger = logging.getLogger("benchmarks")  # __name__ is "__main__"

LOOP_IMAGE_COUNT, ADDED_IMAGE_COUNT, START_UP_TRIAL_COUNT = 64, 5, 3
TIMM_COMMAND = (sys.executable, ROOT / "benchmarks/timm_baseline.py")
WITHOUT_BFLOAT16 = {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"}  # emulates an older processor
PREDICT_SCRIPT = """
import sys, time
from pipeline import Classifier
classifier = Classifier.load(sys.argv[1])
start = time.perf_counter()
classifier.predict(sys.argv[2:])
print(time.perf_counter() - start)
"""


class CommandResult(NamedTuple):
    """A subprocess's wall-clock time and output."""

    seconds: float
    stdout: str


def run_command(*command: str | Path, **environment: str) -> CommandResult:
    """Run a command with additional environment variables. If it fails, exit with its stderr."""
    start = time.perf_counter()
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)
    return CommandResult(time.perf_counter() - start, process.stdout)


def _format_row(label: str, seconds: float, baseline_seconds: float) -> Row:
    logger.info(f"{label}: {seconds:.2f} s, baseline {baseline_seconds:.2f} s")
    return [label, f"{seconds:.2f}", f"{baseline_seconds:.2f}", f"{baseline_seconds / seconds:.1f}x"]


def compare_with_cold_cache(images: Path) -> Iterator[Row]:
    """Time `fewshot evaluate` with cached embeddings, against its first run."""
    paths = sorted(images.glob("*/*"))
    hidden_paths = {path: path.rename(path.with_name(f".{path.name}")) for path in paths[:ADDED_IMAGE_COUNT]}
    command = ("fewshot", "evaluate", images)
    cold_seconds = run_command(*command).seconds
    label = f"`evaluate` on {len(paths) - ADDED_IMAGE_COUNT} cached images, with `--no-names`"
    yield _format_row(label, run_command(*command, "--no-names").seconds, cold_seconds)
    for path, hidden_path in hidden_paths.items():
        hidden_path.rename(path)
    yield _format_row(
        f"`evaluate` with {ADDED_IMAGE_COUNT} new images", run_command(*command).seconds, cold_seconds
    )


def compare_with_timm(images: Path, directory: Path) -> Iterator[Row]:
    """Time a saved classifier against `timm_baseline`, in a loop and as a command."""
    paths, classifier, weights = (
        sorted(images.glob("*/*")),
        directory / "classifier",
        directory / "timm.safetensors",
    )
    state_dict = load_file(fetch_open_clip_weights(SIGLIP_ENCODER))
    save_file(filter_state_dict_by_prefix("visual.trunk.", state_dict), weights)
    run_command("fewshot", "fit", images, "-o", classifier)
    timm_command = (*TIMM_COMMAND, "--weights", weights)
    environments: dict[str, dict[str, str]] = {"": {}}
    if get_fastest_precision(torch.device("cpu")) == "bfloat16":
        environments[", limited to AVX-512 without bfloat16"] = WITHOUT_BFLOAT16
    for suffix, environment in environments.items():
        seconds, timm_seconds = (
            float(run_command(*command, *paths[:LOOP_IMAGE_COUNT], FEWSHOT_CACHE="off", **environment).stdout)
            for command in ((sys.executable, "-c", PREDICT_SCRIPT, classifier), timm_command)
        )
        yield _format_row(
            f"{LOOP_IMAGE_COUNT} images in Python, with no cache{suffix}", seconds, timm_seconds
        )
    seconds, timm_seconds = (
        min(
            run_command(*command, path, FEWSHOT_CACHE=str(directory / "empty")).seconds
            for path in paths[:START_UP_TRIAL_COUNT]
        )
        for command in (("fewshot", "predict", "--model", classifier), timm_command)
    )
    yield _format_row("`predict` of one image, including start-up", seconds, timm_seconds)


def time_head_fitting(class_count: int = 2000, n_shot: int = 10) -> float:
    """Return the seconds to fit and calibrate a head, on random embeddings of the default encoder's size."""
    model = Classifier(classes=["a"], model="photos").model
    targets, dim = torch.arange(class_count).repeat_interleave(n_shot), model.embedding_dim
    embeddings = torch.randn(class_count, dim)[targets] + 3 * torch.randn(len(targets), dim)
    name_embeddings = F.normalize(torch.randn(class_count, dim // model.setup.feature_group_count))
    labels, pixel_hashes = list(range(class_count)), torch.arange(len(targets))
    return time_call(
        lambda: Head.fit(
            model.scorer, LabeledEmbeddings(labels, embeddings, targets, pixel_hashes, name_embeddings)
        )
    )


def main(
    dataset: Annotated[Path, typer.Argument(help="A directory laid out as CLASS/image.", resolve_path=True)],
    publish: PublishOption = False,
) -> None:
    """Time the default encoder against a cold embedding cache, and against a plain timm script."""
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        chdir(temporary_directory),
    ):  # outside any project
        directory = Path(temporary_directory)
        os.environ["FEWSHOT_CACHE"] = str(directory / "cache")
        images = shutil.copytree(dataset, directory / "images")
        rows = [
            ["task", "fewshot, s", "cold cache or plain timm, s", "speedup"],
            *compare_with_cold_cache(images),
            *compare_with_timm(images, directory),
            ["fitting 2,000 classes of 10, excluding embedding", f"{time_head_fitting():.1f}", "", ""],
        ]
    print_table("photographs", rows, f"{describe_device(DEVICE)}, {get_inference_precision(DEVICE)}", publish)


if __name__ == "__main__":
    typer.run(main)
