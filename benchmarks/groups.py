"""Data leakage through dependent images, with and without grouping.

Each source (an object, a tile, an augmented image) gets an arbitrary label, so any accuracy above chance is
leakage. The sources are hidden from the classifier, unless a data set declares them as subdirectories.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from PIL import Image

from benchmarks.tables import DrawsOption, PublishOption, format_percent, print_table
from benchmarks.user_classes import EmbeddedDataset, compute_rejection_rate, format_caption, score_predictions
from pipeline.core.device import select_device
from pipeline.core.process import configure_malloc_thresholds
from pipeline.data.layouts.reader import read_train_and_test_images
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.fitting import fit_head
from pipeline.model.groups import assign_groups, list_fold_masks
from pipeline.model.head import Head
from pipeline.model.loading import load_or_create_model
from pipeline.model.model import Model

LABEL_COUNT, SOURCE_COUNT, FOLD_COUNT = 4, 24, 10
FRAME_SHIFT_PIXELS = 2


def _cross_validate(model: Model, examples: LabeledEmbeddings) -> float:
    predictions = torch.full_like(examples.targets, -1)
    for mask in list_fold_masks(examples, FOLD_COUNT):
        head = Head.fit_uncalibrated(model.scorer, examples[~mask])
        predictions[mask] = head.compute_probabilities(examples[mask].embeddings).argmax(1)
    is_scored = predictions >= 0
    return score_predictions(predictions[is_scored], examples.targets[is_scored])


def _clear_groups(examples: LabeledEmbeddings) -> LabeledEmbeddings:
    return replace(examples, declared_groups=examples.pixel_hashes, groups=examples.pixel_hashes)


def _load_shifted_image(path: str) -> Image.Image:
    with Image.open(path) as image:
        return image.crop((FRAME_SHIFT_PIXELS, FRAME_SHIFT_PIXELS, *image.size))


def measure_leakage(model: Model, directory: Path, draw_count: int) -> list[float]:
    """Return the cross-validated accuracy on arbitrary labels, without and with groups."""
    images, _ = read_train_and_test_images(directory, nested=False, groups="auto")
    dataset = LabeledEmbeddings.from_images(model, images)
    if images.group_sources == ["subdirectories"]:
        sources = [item.group for item in images.items]
    else:  # hide the file names, so that only near-duplicate detection can find the sources
        sources = [Path(item.path).name.split("_")[0] for item in images.items]
        dataset = _clear_groups(dataset)
    accuracies = []
    for seed in range(draw_count):
        sampled_sources = np.random.default_rng(seed).permutation(sorted(set(sources)))[:SOURCE_COUNT]
        labels = {source: index % LABEL_COUNT for index, source in enumerate(sampled_sources)}
        targets = dataset.targets.new_tensor([labels.get(source, -1) for source in sources])
        examples = replace(dataset, labels=list(range(LABEL_COUNT)), targets=targets)[targets >= 0]
        variants = _clear_groups(examples), assign_groups(model, examples)[0]
        accuracies.append([_cross_validate(model, variant) for variant in variants])
    return np.mean(accuracies, axis=0).tolist()


def measure_false_rejections(model: Model, directory: Path, n_shot: int, draw_count: int) -> list[float]:
    """Return the false-rejection rate when each example has a shifted copy, without and with groups."""
    images, _ = read_train_and_test_images(directory, nested=False, groups="auto")
    rates = []
    for support, queries in EmbeddedDataset.from_directory(directory, model).sample_tasks(
        [n_shot], draw_count
    ):
        paths = set(support.paths)
        frames = [
            item._replace(image=_load_shifted_image(item.path)) for item in images.items if item.path in paths
        ]
        support = support.concatenate(LabeledEmbeddings.from_images(model, replace(images, items=frames)))
        heads = Head.fit(model.scorer, support), fit_head(model, support)  # only fit_head detects groups
        rates.append([compute_rejection_rate(head, queries.embeddings) for head in heads])
    return np.mean(rates, axis=0).tolist()


def main(
    datasets: Annotated[list[Path], typer.Argument(help="Laid out as CLASS/SOURCE/image or CLASS/SOURCE_*.")],
    frames: Annotated[list[Path] | None, typer.Option(help="A data set to add shifted frames to.")] = None,
    model_name: Annotated[
        str, typer.Option("--model", help="An encoder's name or a model directory.")
    ] = "photos",
    draw_count: DrawsOption = 10,
    publish: PublishOption = False,
) -> None:
    """Print how grouping affects data leakage and false rejections."""
    configure_malloc_thresholds()
    model, results = load_or_create_model(model_name, select_device()).model, {}
    for directory in datasets:
        results[f"{directory.name}: accuracy on arbitrary labels"] = measure_leakage(
            model, directory, draw_count
        )
    for directory in frames or ():
        for n_shot in (4, 16):
            label = f"{directory.name}, {n_shot} per class with second frames: false rejections"
            results[label] = measure_false_rejections(model, directory, n_shot, draw_count)
    rows = [["%", "without groups", "with groups"]]
    rows += [[label, *map(format_percent, values)] for label, values in results.items()]
    print_table("groups", rows, format_caption(model.device, draw_count), publish)


if __name__ == "__main__":
    typer.run(main)
