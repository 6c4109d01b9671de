"""The `paper-*` presets beside the published accuracies, and Relation under its official code's protocol.

It calls the functions that the stages call, on the same episodes, and needs neither DVC nor MLflow.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from ruamel.yaml import YAML

from benchmarks.speed import fetch_omniglot
from benchmarks.tables import ROOT, PublishOption, Row, print_table
from pipeline.core.config import read_yaml
from pipeline.core.device import describe_device, enable_deterministic_algorithms, select_device
from pipeline.core.io import read_json, write_json
from pipeline.core.logging import configure_logging
from pipeline.core.process import configure_malloc_thresholds, exit_on_error
from pipeline.core.statistics import compute_episode_half_width
from pipeline.data.episodes import sample_episodes, sample_validation_index
from pipeline.data.preprocessing import create_split_from_source, resolve_image_transform
from pipeline.data.sources.omniglot import read_omniglot
from pipeline.data.split import Split
from pipeline.evaluation.index import sample_test_episodes
from pipeline.model.model import Model
from pipeline.model.scoring import SplitEmbeddings, predict_episodes
from pipeline.project.config import Params
from pipeline.reporting.html import OMNIGLOT_PAPERS, OMNIGLOT_SETTINGS
from pipeline.reporting.tables import format_estimate, format_setting
from pipeline.training.trainer import Trainer

PUBLISHED_ACCURACIES = {method: accuracies for method, (_, accuracies) in OMNIGLOT_PAPERS.items()}
PUBLISHED_ACCURACIES["relation"] = (99.6, 99.8, 97.6, 99.1)  # under the official code's protocol
ROTATIONS = [0, 1, 2, 3]
OFFICIAL_TRAINING_CHARACTER_COUNT, OFFICIAL_WAY, OFFICIAL_EPISODE_COUNT = 1200, 20, 1000

type Estimate = tuple[float, float]  # an accuracy, and the half-width of its 95% interval


@dataclass
class RunCache:
    """Executes each run once, and resumes an interrupted one. A run is a string: "PRESET KEY=VALUE ..."."""

    directory: Path

    def get_result(self, run: str, has_random_split: bool = False) -> dict:
        """Return the run's learning curve, hardware and test accuracies."""
        name = run.replace(" ", ",") + ",random-split" * has_random_split
        if not (path := self.directory / f"{name}.json").exists():
            checkpoint_path = self.directory / f"{name}.checkpoint"
            write_json(path, train_and_test(parse_run(run), has_random_split, checkpoint_path))
        return read_json(path)


def parse_run(run: str) -> Params:
    """Return the parameters of a preset with overrides."""
    preset, *overrides = run.split()
    values = read_yaml(ROOT / f"presets/{preset}.yaml")
    for override in overrides:
        key, value = override.split("=")
        section, name = key.split(".")
        values.setdefault(section, {})[name] = YAML(typ="safe").load(value)
    return Params.from_values(values, run)


def load_splits(params: Params, has_random_split: bool) -> list[Split]:
    """Return the training, validation and test splits of Omniglot, each with its rotations as classes."""
    spec, archives = fetch_omniglot()
    source, transform = read_omniglot(archives, spec), resolve_image_transform(params.data, spec.kind)
    class_names = [source.get_class_split(spec)[name] for name in ("train", "val", "test")]
    if has_random_split:  # as in Relation's code: alphabets are mixed, and the test classes also validate
        shuffled = np.random.default_rng(params.seed).permutation(list(source.classes))
        training, test = (
            sorted(part.tolist()) for part in np.split(shuffled, [OFFICIAL_TRAINING_CHARACTER_COUNT])
        )
        class_names = [training, test, test]
    return [
        create_split_from_source(source, names, transform, "Omniglot", ROTATIONS) for names in class_names
    ]


def train_and_test(params: Params, has_random_split: bool, checkpoint_path: Path) -> dict:
    """Train as the `train` stage does, and score the `evaluate` stage's episodes."""
    training, validation, test = load_splits(params, has_random_split)
    validation_index = sample_validation_index(validation, params.episodes)
    trainer = Trainer.from_class_split(
        params.model, params.train, params.seed, training, validation, validation_index
    )
    model = trainer.model
    result: dict = {"curve": trainer.run(checkpoint_path), "hardware": describe_device(model.device)}
    embeddings = SplitEmbeddings(model, test)
    for episodes in sample_test_episodes(test, params.evaluate):
        metrics = predict_episodes(embeddings, episodes).compute_metrics()
        result[episodes.name] = metrics["accuracy"], metrics["ci95"]
    if params.model.method == "relation":
        result["official"] = score_with_batch_statistics(model, test)
    return result


@torch.no_grad()
def score_with_batch_statistics(model: Model, split: Split) -> Estimate:
    """Score 20-way 1-shot episodes as Relation's code does, which is transductive.

    An episode has one rotation and one query of each class, and BatchNorm stays in training mode.
    """
    model, rng, accuracies = deepcopy(model).train(), np.random.default_rng(0), []
    labels = torch.arange(OFFICIAL_WAY, device=model.device)
    for items in sample_episodes(replace(split, views=[0]), rng, OFFICIAL_EPISODE_COUNT, OFFICIAL_WAY, 2):
        items = items + rng.choice(ROTATIONS) * len(split.images)
        batches = (torch.as_tensor(split.load_pixels(column), device=model.device) for column in items.T)
        support, queries = (
            model.encoder(pixels.permute(0, 3, 1, 2) / 255).flatten(1)[None] for pixels in batches
        )
        accuracies.append(
            (model.method(support, labels, queries)[0].argmax(1) == labels).float().mean().item()
        )
    return float(np.mean(accuracies)), compute_episode_half_width(np.array(accuracies))


def tabulate_presets(cache: RunCache) -> Iterator[Row]:
    """One row for each preset, with the published figures in parentheses."""
    yield ["preset", "episodes", *map(format_setting, OMNIGLOT_SETTINGS)]
    for method, published in PUBLISHED_ACCURACIES.items():
        result = cache.get_result(f"paper-{method}")
        pairs = zip(OMNIGLOT_SETTINGS, published, strict=True)
        cells = [f"{format_estimate(*result[setting])} ({accuracy})" for setting, accuracy in pairs]
        yield [f"`paper-{method}`", f"{result['curve'][-1]['episode']:,}", *cells]


def tabulate_relation_protocols(cache: RunCache) -> Iterator[Row]:
    """Relation's accuracy as each part of the official protocol replaces ours."""
    yield ["characters", "checkpoint selected on", "our test episodes", "official test episodes"]
    for labels, has_random_split in (
        (["Vinyals's split", "validation"], False),
        (["random split", "**test**"], True),
    ):
        result = cache.get_result("paper-relation", has_random_split)
        yield [*labels, format_estimate(*result["20way_1shot"]), format_estimate(*result["official"])]


def main(
    directory: Annotated[Path, typer.Argument(help="Where results and checkpoints are kept.")],
    run: Annotated[
        list[str] | None,
        typer.Option(help='Print only the validation accuracy of "PRESET KEY=VALUE ...". Repeatable.'),
    ] = None,
    publish: PublishOption = False,
) -> None:
    """Print the tables of the papers' recipes. Finished runs in DIRECTORY are reused."""
    configure_logging()
    configure_malloc_thresholds()
    enable_deterministic_algorithms(select_device())
    directory.mkdir(parents=True, exist_ok=True)
    cache = RunCache(directory)
    with exit_on_error():
        for candidate in run or ():
            curve = cache.get_result(candidate)["curve"]
            print(
                candidate,
                {point["episode"]: point["val_accuracy"] for point in curve if "val_accuracy" in point},
            )
        for name, tabulate in (
            () if run else (("papers", tabulate_presets), ("relation", tabulate_relation_protocols))
        ):
            print_table(name, list(tabulate(cache)), cache.get_result("paper-relation")["hardware"], publish)


if __name__ == "__main__":
    typer.run(main)
