"""Detecting defects from good examples only: the model `anomaly` against one-class `photos`.

Each draw fits a `Classifier` to random good parts, and predicts all other parts. There is one image per part.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from benchmarks.tables import ROOT, DrawsOption, PublishOption, format_percent, print_table
from pipeline import Classifier
from pipeline.core.device import get_device_name, select_device
from pipeline.core.process import configure_malloc_thresholds
from pipeline.core.statistics import compute_auroc
from pipeline.model.loading import load_or_create_model
from pipeline.model.model import Model

PAGE = ROOT / "docs/defects.md"
GOOD_PREFIXES = ("good", "functional")  # of the class directories
EXAMPLE_COUNTS = (4, 16)
FALSE_ALARM_RATE = 0.05
MAX_PART_COUNT = 128


def sample_one_image_per_part(directory: Path) -> list[Path]:
    """The text before `_` in a file's name identifies its part. A large set is subsampled evenly."""
    paths_by_part, rng = defaultdict(list), np.random.default_rng(0)
    for path in sorted(directory.glob("*/*.jpg")):
        paths_by_part[path.stem.partition("_")[0]].append(path)
    step = math.ceil(len(paths_by_part) / MAX_PART_COUNT)
    return [paths[rng.integers(len(paths))] for paths in paths_by_part.values()][step - 1 :: step]


def measure_detection(model: Model, paths: list[Path], example_count: int, seed: int) -> list[float]:
    """Return the AUROC, the AUROC on odd-numbered parts, the fraction caught and the false-alarm rate."""
    is_good = np.array([path.parent.name.startswith(GOOD_PREFIXES) for path in paths])
    examples = np.random.default_rng(seed).permutation(np.flatnonzero(is_good))[:example_count]
    tests = np.setdiff1d(np.arange(len(paths)), examples)
    classifier = Classifier({"good": [paths[index] for index in examples]}, model)
    predictions = classifier.predict([paths[index] for index in tests], unknown=FALSE_ALARM_RATE)
    similarities = np.array([prediction.similarity for prediction in predictions])
    is_rejected, is_good = np.array([not prediction.label for prediction in predictions]), is_good[tests]
    aurocs = [
        compute_auroc(similarities[is_good & mask], similarities[~is_good & mask])
        for mask in (True, tests % 2 == 1)
    ]
    return [*aurocs, is_rejected[~is_good].mean(), is_rejected[is_good].mean()]


def describe_speed(model: Model, paths: list[Path]) -> str:
    """Time fitting 16 examples, which fill the memory bank, and predicting 4 other images."""
    model.set_embedding_cache(False)
    start = time.process_time()
    classifier = Classifier({"good": paths[:16]}, model)
    middle = time.process_time()
    classifier.predict(paths[16:20], unknown=FALSE_ALARM_RATE)
    fit_seconds, predict_seconds = (middle - start) / 16, (time.process_time() - middle) / 4
    model.set_embedding_cache(True)
    return f"`anomaly` fits an image in {fit_seconds:.2f} CPU seconds, and predicts in {predict_seconds:.2f}."


def memoize_patches(embed_patches: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Embed each image once. The embedding cache does not hold patch features."""
    patches_by_image: dict[bytes, torch.Tensor] = {}

    def get_patches(image: np.ndarray, device: torch.device) -> torch.Tensor:
        if (key := image.tobytes()) not in patches_by_image:
            patches_by_image[key] = embed_patches(image, device)
        return patches_by_image[key]

    return get_patches


def main(
    datasets: Annotated[list[Path], typer.Argument(help="Directories of class directories.")],
    draw_count: DrawsOption = 5,
    publish: PublishOption = False,
) -> None:
    """Print the AUROC, and the defects caught and the false alarms with `--unknown 0.05`."""
    configure_malloc_thresholds()
    device = select_device()
    models = {name: load_or_create_model(name, device).model for name in ("photos", "anomaly")}
    speed = describe_speed(models["anomaly"], sample_one_image_per_part(datasets[0]))
    encoder = models["anomaly"].encoder
    vars(encoder)["embed_patches"] = memoize_patches(encoder.embed_patches)  # type: ignore[arg-type]
    rows = [["data set", "good parts", "model", "AUROC", "AUROC, odd parts", "caught", "false alarms"]]
    for directory in datasets:
        paths = sample_one_image_per_part(directory)
        for count in EXAMPLE_COUNTS:
            for name, model in models.items():
                draws = [measure_detection(model, paths, count, seed) for seed in range(draw_count)]
                rows.append([directory.name, str(count), name, *map(format_percent, np.mean(draws, axis=0))])
    caption = f"Percent, mean of {draw_count} draws. {get_device_name(device)}. {speed}"
    print_table("anomaly", rows, caption, publish, PAGE)


if __name__ == "__main__":
    typer.run(main)
