"""Speed on Omniglot, compared with easyfsl."""

import tempfile
import zipfile
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks.tables import ROOT, PublishOption, print_table
from benchmarks.workload import DEVICE, run_timer
from pipeline.core.device import describe_device, get_fastest_precision
from pipeline.core.process import exit_on_error
from pipeline.data.config import DataParams
from pipeline.data.preprocessing import write_splits
from pipeline.data.sources.base import DataSource
from pipeline.data.sources.omniglot import read_omniglot
from pipeline.data.spec import DatasetSpec, fetch_dataset_archives
from pipeline.data.split import Split
from pipeline.model.config import ModelParams
from pipeline.project.paths import get_cache_directory
from pipeline.training.trainer import create_model

PRECISION = get_fastest_precision(DEVICE)
IMAGES_PER_CLASS, SUPPORT_WAY, SUPPORT_SHOT = 20, 20, 5


class Comparison(NamedTuple):
    """A table row: a function of both `pipeline_timing` and `easyfsl_baseline`, and its arguments in each."""

    label: str
    timer: str
    arguments: tuple[str | bool, ...] = ()
    baseline_arguments: tuple[str | bool, ...] = ()


FLOAT32_COMPARISON = Comparison("episode, in float32", "time_episode", ("float32",), (False,))
COMPARISONS = [
    Comparison("one 60-way 1-shot 5-query training episode", "time_episode", (PRECISION,), (False,)),
    *([FLOAT32_COMPARISON] if PRECISION != "float32" else []),
    Comparison("episode, easyfsl with our allocator settings", "time_episode", (PRECISION,), (True,)),
    Comparison("training to 94.5%, same images", "time_training_to_target", ("snell",)),
    Comparison("training to 94.5%, with `model.all_views`", "time_training_to_target", ("snell", True)),
    Comparison("training to 94.5%, default preprocessing", "time_training_to_target", ("default",)),
    Comparison("evaluating four settings, from images", "time_evaluation", (False,), (False,)),
    Comparison("evaluating four settings, from embeddings", "time_evaluation", (True,), (True,)),
    Comparison("predicting 13,080 files, in Python", "time_prediction"),
    Comparison("predicting as a command, including start-up", "time_prediction_command"),
]


def fetch_omniglot() -> tuple[DatasetSpec, list[Path]]:
    """Return Omniglot's specification and its archives."""
    spec = DatasetSpec.from_yaml(ROOT / "sources/omniglot.yaml")
    return spec, fetch_dataset_archives(spec, "", get_cache_directory("downloads"))


def prepare_workload(source: DataSource, spec: DatasetSpec, directory: Path) -> None:
    """Write the splits with Snell's and with the default preprocessing, and an untrained Conv-4 model."""
    write_splits(source, spec, DataParams(size=28, fit="stretch", mirrors=False), directory / "snell")
    write_splits(source, spec, DataParams(), directory / "default")
    params = ModelParams(encoder="conv4", temperature=False)
    create_model(params, Split.load(directory / "snell/train"), 1, seed=0).save(directory / "model")


def _extract_support_and_queries(archive_path: Path, directory: Path) -> None:
    with zipfile.ZipFile(archive_path) as archive:
        for index, name in enumerate(sorted(name for name in archive.namelist() if name.endswith(".png"))):
            label, image_index = divmod(index, IMAGES_PER_CLASS)
            subset = "support" if label < SUPPORT_WAY and image_index < SUPPORT_SHOT else "queries"
            path = directory / subset / str(label) / f"{image_index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.read(name))


def main(
    to_accuracy: Annotated[
        bool, typer.Option(help="Train to 94.5%, which takes easyfsl about 20 minutes.")
    ] = True,
    publish: PublishOption = False,
) -> None:
    """Time training, evaluation and prediction against easyfsl, on a GPU if there is one."""
    rows = [["task", "fewshot, s", "easyfsl, s", "speedup"]]
    with exit_on_error(), tempfile.TemporaryDirectory() as temporary_directory:
        directory, (spec, archives) = Path(temporary_directory), fetch_omniglot()
        prepare_workload(read_omniglot(archives, spec), spec, directory)
        _extract_support_and_queries(archives[1], directory)
        for label, timer, arguments, baseline_arguments in COMPARISONS:
            if to_accuracy or timer != "time_training_to_target":
                seconds = run_timer(directory, "pipeline_timing", timer, *arguments)
                baseline = run_timer(directory, "easyfsl_baseline", timer, *baseline_arguments)
                rows.append([label, f"{seconds:.3g}", f"{baseline:.4g}", f"{baseline / seconds:.1f}x"])
    print_table(f"speed-{DEVICE.type}-{PRECISION}", rows, f"{describe_device(DEVICE)}, {PRECISION}", publish)


if __name__ == "__main__":
    typer.run(main)
