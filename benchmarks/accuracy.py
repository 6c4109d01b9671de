"""Accuracy tables, from one DVC project per run."""

import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.omniglot_analysis import measure_within_alphabet_error, tabulate_symmetry_errors
from benchmarks.papers import PUBLISHED_ACCURACIES
from benchmarks.tables import ROOT, PublishOption, Row, format_percent, print_table
from pipeline.core.io import read_json, write_json
from pipeline.core.statistics import compute_ci_half_width
from pipeline.data.config import CUB_URL
from pipeline.encoders.features import Features
from pipeline.project.paths import (
    EVALUATE_DIRECTORY,
    FEATURES_DIRECTORY,
    TRAIN_DIRECTORY,
    ZERO_SHOT_DIRECTORY,
)
from pipeline.project.revisions import ExperimentIndex
from pipeline.project.runs import read_few_shot_run
from pipeline.reporting.html import OMNIGLOT_SETTINGS
from pipeline.reporting.tables import format_estimate, format_setting
from pipeline.zero_shot.evaluation import fit_zero_shot_head

SETTING_HEADERS = [format_setting(setting) for setting in OMNIGLOT_SETTINGS]
SHORT_MATCHING = "default model.method=matching train.episodes=600 evaluate.ways=[20] evaluate.shots=[1]"
ABLATIONS = {
    "antialiased resizing": "paper-prototypical train.episodes=1000",
    "nearest-neighbor resizing": "paper-prototypical train.episodes=1000 data.antialias=false",
    "Matching without FCE": SHORT_MATCHING,
    "Matching with FCE": f"{SHORT_MATCHING} model.fce=true",
}
DEFAULT_CUB_ENCODER = "vit_small_patch14_dinov2.lvd142m"
CUB_ENCODERS = ["vit_base_patch14_dinov2.lvd142m", DEFAULT_CUB_ENCODER, "resnet50.tv_in1k"]
SEED_COUNT, FOLD_COUNT = 3, 3


class RunCache:
    """Executes each run once, in a project of its own. A run is a string: "PRESET KEY=VALUE ..."."""

    def __init__(self, directory: Path, cub_archive: str) -> None:
        self.directory, self.cub_archive = directory.resolve(), cub_archive
        self.hardware_names: set[str] = set()  # of the runs read so far

    def ensure_project(self, run: str, stage: str = "evaluate") -> Path:
        """Return the run's project directory, after running it up to `stage` if necessary."""
        preset, *overrides = run.split()
        project = self.directory / run.replace(" ", ",").replace("/", "-")
        if not project.exists():
            subprocess.run(["fewshot", "init", project, "--preset", preset], check=True)
            subprocess.run(["dvc", "cache", "dir", self.directory / "cache"], cwd=project, check=True)
        is_few_shot = stage == "evaluate"
        output_directory = project / (EVALUATE_DIRECTORY if is_few_shot else ZERO_SHOT_DIRECTORY / "cub")
        if not (output_directory / "run.json").exists():
            overrides.append(f"cub.archive='{self.cub_archive}'")
            command = ["dvc", "exp", "run", *(f"--set-param={override}" for override in overrides)]
            if is_few_shot:  # exclude data preparation from the time
                subprocess.run([*command, "episodes"], cwd=project, check=True)
            start = time.perf_counter()
            subprocess.run([*command, stage], cwd=project, check=True)
            write_json(Path(f"{project}.seconds"), time.perf_counter() - start)
        metadata_directory = project / TRAIN_DIRECTORY if is_few_shot else output_directory
        self.record_hardware(read_json(metadata_directory / "run.json"))
        return project

    def record_hardware(self, metadata: dict[str, Any]) -> None:
        """Add a run's hardware to the table's caption."""
        self.hardware_names.add(metadata["provenance"]["hardware"])

    def read_metrics(self, run: str) -> dict[str, dict[str, float]]:
        """Return the test metrics of each setting."""
        return read_json(self.ensure_project(run) / EVALUATE_DIRECTORY / "metrics.json")

    def format_duration(self, run: str) -> str:
        """Format the seconds that training and evaluation took."""
        return f"{read_json(Path(f'{self.ensure_project(run)}.seconds')):.0f}"

    def format_accuracies(self, *runs: str, settings: Sequence[str] = OMNIGLOT_SETTINGS) -> Row:
        """Format each setting's accuracy and interval over episodes, both averaged over `runs`."""
        results = [self.read_metrics(run) for run in runs]
        values = [
            [[result[name]["accuracy"], result[name]["ci95"]] for name in settings] for result in results
        ]
        return [format_estimate(*means) for means in np.mean(values, axis=0)]


def _expand_seeds(run: str) -> list[str]:
    return [f"{run} seed={seed}" for seed in range(SEED_COUNT)]


def _tabulate_omniglot(cache: RunCache) -> Iterator[Row]:
    yield ["model", "runs", *SETTING_HEADERS]
    for label, preset in (("preset `best`", "best"), ("Prototypical, the default", "default")):
        yield [label, str(SEED_COUNT), *cache.format_accuracies(*_expand_seeds(preset))]
    for method in ("matching", "relation", "siamese"):
        yield [method.capitalize(), "1", *cache.format_accuracies(f"default model.method={method}")]


def _tabulate_baselines(cache: RunCache) -> Iterator[Row]:
    def format_row(label: str, overrides: str, suffix: str = "") -> Row:
        run, settings = f"default {overrides}", [setting + suffix for setting in OMNIGLOT_SETTINGS]
        return [label, *cache.format_accuracies(run, settings=settings), cache.format_duration(run)]

    yield ["model", *SETTING_HEADERS, "time, s"]
    yield ["the default (time only)", "", "", "", "", cache.format_duration("default seed=0")]
    yield format_row("`resnet`, with `train.related: 1`", "model.encoder=resnet train.related=1")
    for method in ("ridge", "baseline", "anil"):
        yield format_row(f"`{method}`", f"model.method={method}")
    yield format_row("`resnet12`", "model.encoder=resnet12")
    yield format_row("`tim`, transductive", "model.method=tim", "_transductive")
    yield format_row(
        "`tim`, transductive, imbalanced queries", "model.method=tim", "_transductive_imbalanced"
    )


def _tabulate_verification(cache: RunCache) -> Iterator[Row]:
    yield ["method", "accuracy %", "AUROC %", "open-set AUROC %"]
    for method in PUBLISHED_ACCURACIES:
        run = "default seed=0" if method == "prototypical" else f"default model.method={method}"
        metrics = read_json(cache.ensure_project(run) / EVALUATE_DIRECTORY / "verification.json")
        values = (
            metrics["accuracy"],
            metrics["auroc"],
            cache.read_metrics(run)["20way_1shot"]["unknown_auroc"],
        )
        yield [method.capitalize(), *(format_percent(value, 2) for value in values)]


def _tabulate_symmetry(cache: RunCache) -> Iterator[Row]:
    return tabulate_symmetry_errors(cache.ensure_project("best seed=0"))


def _tabulate_papers(cache: RunCache) -> Iterator[Row]:
    yield ["preset", *SETTING_HEADERS]
    for method, accuracies in PUBLISHED_ACCURACIES.items():
        pairs = zip(cache.format_accuracies(f"paper-{method}"), accuracies, strict=True)
        yield [f"`paper-{method}`", *(f"{measured} ({published})" for measured, published in pairs)]
    yield [
        "`paper-matching`, no temperature",
        *cache.format_accuracies("paper-matching model.temperature=false"),
    ]


def _tabulate_lake(cache: RunCache) -> Iterator[Row]:
    yield ["model", "alphabets", "runs", "error % on the 20 official runs", "on random episodes"]
    split_1, split_2 = (
        _expand_seeds(f"lake-minimal data.source=sources/omniglot-small{n}.yaml") for n in (1, 2)
    )
    for label, alphabet_count, runs in (
        ("preset `lake`", "30", ["lake seed=0"]),
        ("preset `lake-minimal`, split 1", "5", split_1),
        ("preset `lake-minimal`, split 2", "5", split_2),
        ("preset `lake-minimal`, both splits", "5", split_1 + split_2),
    ):
        results = [cache.read_metrics(run)["20way_1shot"] for run in runs]
        official = np.mean([[1 - result["accuracy"], result["ci95"]] for result in results], axis=0)
        sampled = np.mean([measure_within_alphabet_error(cache.ensure_project(run)) for run in runs], axis=0)
        yield [label, alphabet_count, str(len(runs)), format_estimate(*official), format_estimate(*sampled)]
    yield ["Bayesian Program Learning, as published", "30", "", "3.3", ""]
    yield ["Bayesian Program Learning, as published", "5", "", "4.2", ""]
    yield ["humans, as published", "", "", "4.5", ""]


def _tabulate_study(cache: RunCache) -> Iterator[Row]:
    if not (project := cache.directory / "study").exists():
        subprocess.run([ROOT / "benchmarks/study.sh", project], check=True)
    experiments = ExperimentIndex(project)
    accuracies: dict[tuple[str, bool, str], list[float]] = defaultdict(list)
    for experiment in experiments.list_for_head():
        run = read_few_shot_run(experiments.get_snapshot(experiment.name))
        cache.record_hardware(run.training_metadata)
        key = tuple(
            run.training_metadata["params"][f"model.{name}"] for name in ("method", "temperature", "distance")
        )
        accuracies[key].append(np.mean(run.samples["20way_5shot"]["accuracies"]))
    yield ["method", "temperature", "Euclidean", "cosine"]
    for method in ("prototypical", "matching"):
        for temperature, label in ((True, "learned"), (False, "none")):
            samples = (np.array(accuracies[method, temperature, name]) for name in ("euclidean", "cosine"))
            cells = (format_estimate(sample.mean(), compute_ci_half_width(sample)) for sample in samples)
            yield [method.capitalize(), label, *cells]


def _tabulate_ablations(cache: RunCache) -> Iterator[Row]:
    yield ["ablation", "preset and overrides", "20-way 1-shot"]
    for label, run in ABLATIONS.items():
        yield [label, f"`{run}`", *cache.format_accuracies(run, settings=["20way_1shot"])]


def _ensure_zero_shot_project(cache: RunCache, encoder: str, head: str) -> Path:
    run = f"default zero_shot.encoder={encoder} zero_shot.method={head} zero_shot.size=168"
    return cache.ensure_project(run, "zero_shot")


def _format_test_and_validation(metrics: dict[str, float], key: str) -> str:
    return f"{format_percent(metrics[key])} ({format_percent(metrics[f'val_{key}'])})"


def _cross_validate_encoder(project: Path) -> float:
    """Use only classes in neither test set, because one encoder is selected for both splits."""
    features = Features.load(project / FEATURES_DIRECTORY / "cub")
    names = sorted(set(features.classes).difference(*(split["test"] for split in features.splits.values())))
    folds = [names[index::FOLD_COUNT] for index in range(FOLD_COUNT)]
    splits = [{"train": [name for name in names if name not in fold], "val": fold} for fold in folds]
    return float(np.mean([fit_zero_shot_head(features, split, "ridge", 0).val_accuracy for split in splits]))


def _tabulate_zero_shot(cache: RunCache) -> Iterator[Row]:
    yield ["encoder", "head", "standard split", "proposed split", "cross-validation"]
    for encoder in CUB_ENCODERS:
        for head in ("ridge", "prototypical"):
            project = _ensure_zero_shot_project(cache, encoder, head)
            metrics = read_json(project / ZERO_SHOT_DIRECTORY / "cub.json")
            cells = (
                _format_test_and_validation(metrics[name], "accuracy") for name in ("standard", "proposed")
            )
            selection_score = format_percent(_cross_validate_encoder(project)) if head == "ridge" else ""
            yield [f"`{encoder}`", f"`{head}`", *cells, selection_score]


def _tabulate_generalized(cache: RunCache) -> Iterator[Row]:
    yield ["side information", "split", "zero-shot", "seen", "unseen", "harmonic mean"]
    projects = {
        "attributes": _ensure_zero_shot_project(cache, DEFAULT_CUB_ENCODER, "ridge"),
        "attributes and names": cache.ensure_project("default zero_shot.names=photos", "zero_shot"),
    }
    for label, project in projects.items():
        for split_name, metrics in read_json(project / ZERO_SHOT_DIRECTORY / "cub.json").items():
            accuracy, mean = (
                _format_test_and_validation(metrics, key) for key in ("accuracy", "harmonic_mean")
            )
            seen, unseen = (format_percent(metrics[key]) for key in ("seen", "unseen"))
            yield [label, split_name, accuracy, seen, unseen, mean]


def _tabulate_photos(cache: RunCache) -> Iterator[Row]:
    yield SETTING_HEADERS
    yield cache.format_accuracies("photos")


TABLES = {
    "omniglot": _tabulate_omniglot,
    "baselines": _tabulate_baselines,
    "verification": _tabulate_verification,
    "symmetry": _tabulate_symmetry,
    "papers": _tabulate_papers,
    "lake": _tabulate_lake,
    "study": _tabulate_study,
    "ablations": _tabulate_ablations,
    "zero_shot": _tabulate_zero_shot,
    "generalized": _tabulate_generalized,
    "photos": _tabulate_photos,
}


def main(
    directory: Annotated[Path, typer.Argument(help="Where the projects are kept.")],
    tables: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(TABLES)}. Default: all.")
    ] = None,
    cub: Annotated[str, typer.Option(help="The value of cub.archive: a URL or an absolute path.")] = CUB_URL,
    publish: PublishOption = False,
) -> None:
    """Print the accuracy tables. Finished runs in DIRECTORY are reused; running all of them takes hours."""
    if unknown := set(tables or ()) - set(TABLES):
        raise typer.BadParameter(f"unknown table {min(unknown)!r}")
    for name in tables or TABLES:
        cache = RunCache(directory, cub)
        rows = list(TABLES[name](cache))
        print_table(name, rows, "; ".join(sorted(cache.hardware_names)), publish)


if __name__ == "__main__":
    typer.run(main)
