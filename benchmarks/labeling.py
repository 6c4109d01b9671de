"""`fewshot label` with a simulated user: the coverage of its accuracy interval, label errors and latency.

The user labels a pool of half of each data set, or of its train_* files, and is never wrong. The other images
measure the true accuracy of the classifier that the page would save.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
import typer

from benchmarks.tables import ROOT, DrawsOption, PublishOption, Row, format_percent, print_table
from benchmarks.user_classes import Benchmark, EmbeddedDataset, format_caption
from pipeline.core.process import configure_malloc_thresholds
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.model import Model
from pipeline.web.image_pool import EmbeddedImage
from pipeline.web.label_file import LabelFile
from pipeline.web.session import BATCH_SIZE, RANDOM_COUNT, LabelingSession

PAGE = ROOT / "docs/labeling.md"
BATCH_COUNTS = (3, 7)  # after which the interval is checked
LABEL_ERROR_COUNT = 4  # inserted after the last batch
LATENCY_IMAGE_COUNT, LATENCY_LABEL_COUNTS = 1000, (12, 120, 480, 960)


class Trial(NamedTuple):
    """The page's estimate at one moment, and the truth."""

    estimate: float
    low: float
    high: float
    true_accuracy: float


class SimulatedUser:
    """Labels the images of `pool` through a `LabelingSession`, with their true classes."""

    def __init__(self, model: Model, pool: LabeledEmbeddings, directory: Path, seed: int) -> None:
        # Empty files with neutral names stand for the images, which are already embedded.
        self.labels = {f"{row}.jpg": pool.labels[target] for row, target in enumerate(pool.targets.tolist())}
        for name in self.labels:
            (directory / name).touch()
        file = LabelFile(directory / "labels.csv", [str(directory / name) for name in self.labels])
        self.session = LabelingSession(model, file, pool.labels, seed)
        columns = pool.embeddings, pool.pixel_hashes.tolist(), pool.perceptual_hashes
        for name, *values in zip(self.labels, *columns, strict=True):
            self.session.pool.add_image(name, EmbeddedImage(*values))

    def label_images(self, names: list[str]) -> None:
        """Confirm the true label of each image."""
        self.session.record_labels({name: self.labels[name] for name in names})

    def check_estimate(self, test: LabeledEmbeddings) -> Trial:
        """Compare the page's estimate with the accuracy on `test`."""
        estimate = self.session.update_assessment().accuracy
        head = self.session.learner.fit_classifier(self.session.take_snapshot()).head
        assert head and estimate, "the pool is too small"
        predictions = np.array(head.examples.labels)[
            head.compute_probabilities(test.embeddings).argmax(1).cpu()
        ]
        true_accuracy = np.mean(predictions == np.array(test.labels)[test.targets.cpu()])
        return Trial(estimate.value, estimate.low, estimate.high, true_accuracy)

    def insert_errors(self, rng: np.random.Generator) -> tuple[int, int]:
        """Change some labels, and return how many of these and of the other labels the page then lists."""
        labels, classes = self.session.file.get_labels(), set(self.labels.values())
        names = rng.choice(list(labels), LABEL_ERROR_COUNT, replace=False).tolist()
        self.session.record_labels(
            {name: str(rng.choice(sorted(classes - {labels[name]}))) for name in names}
        )
        suspects = self.session.update_assessment().suspects.keys()
        return len(suspects & names), len(suspects - names)


@contextmanager
def create_user(model: Model, pool: LabeledEmbeddings, seed: int = 0) -> Iterator[SimulatedUser]:
    """Yield a user whose files are in a temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        yield SimulatedUser(model, pool, Path(directory), seed)


def run_sessions(benchmark: Benchmark, dataset: EmbeddedDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the trials [draws, len(BATCH_COUNTS), 4] and the results of `insert_errors` [draws, 2]."""
    trials, error_counts = [], []
    for seed, (pool, test) in enumerate(dataset.sample_tasks([len(dataset.examples)], benchmark.draw_count)):
        with create_user(benchmark.model, pool, seed) as user:
            for batch_count in range(1, max(BATCH_COUNTS) + 1):
                user.label_images(user.session.suggest_batch().names)
                if batch_count in BATCH_COUNTS:
                    trials.append(user.check_estimate(test))
            error_counts.append(user.insert_errors(np.random.default_rng(seed)))
    return np.reshape(trials, (-1, len(BATCH_COUNTS), len(Trial._fields))), np.array(error_counts)


def format_row(name: str, trials: np.ndarray, error_counts: np.ndarray) -> Row:
    """Summarize the results of `run_sessions`."""
    row = [name]
    for estimate, low, high, truth in trials.transpose(1, 2, 0):
        means = (format_percent(values.mean(), 0) for values in (estimate, low, high))
        row += [format_percent(truth.mean(), 0), "{} ({} to {})".format(*means)]
        row.append(f"{((low <= truth) & (truth <= high)).sum()} of {len(truth)}")
    return [*row, *(f"{count:.1f}" for count in error_counts.mean(0))]


def tabulate_latency(model: Model, dataset: EmbeddedDataset) -> list[Row]:
    """Time what the page does after a batch, as the median of three batches."""
    rows = [["labels", "refit and next batch, s", "then the accuracy and label errors, s"]]
    pool = dataset.examples[np.random.default_rng(0).permutation(len(dataset.examples))[:LATENCY_IMAGE_COUNT]]
    with create_user(model, pool) as user:
        for label_count in (count for count in LATENCY_LABEL_COUNTS if count < len(pool)):
            seconds = []
            for offset in (-1, 0, 1):
                names, sample_size = list(user.session.names), label_count * RANDOM_COUNT // BATCH_SIZE
                user.label_images(names[:sample_size] + names[sample_size - label_count - offset :])
                start = time.process_time()
                user.session.suggest_batch()
                user.session.get_state()
                middle = time.process_time()
                user.session.update_assessment()
                seconds.append((middle - start, time.process_time() - middle))
            rows.append([str(label_count), *(f"{value:.2f}" for value in np.median(seconds, 0))])
    return rows


def main(
    directory: Annotated[Path, typer.Argument(help="Data sets, laid out as DATASET/CLASS/image.")],
    model: Annotated[str, typer.Option(help="An encoder's name or a model directory.")] = "photos",
    draw_count: DrawsOption = 10,
    coverage: Annotated[bool, typer.Option(help="Without it, only the latency is measured.")] = True,
    publish: PublishOption = False,
) -> None:
    """Print the latency on the largest data set, and the interval's coverage on each."""
    configure_malloc_thresholds()
    benchmark = Benchmark.from_directory(directory, model, draw_count)
    torch.set_num_threads(1)  # CPU time is then the latency on an idle machine
    caption = format_caption(benchmark.model.device, draw_count)
    largest = max(benchmark.datasets, key=lambda dataset: len(dataset.examples))
    image_count = min(len(largest.examples), LATENCY_IMAGE_COUNT)
    latency_caption = f"{caption.partition(';')[0]}; CPU time, {image_count:,} images of {largest.name}"
    print_table(
        "labeling-latency", tabulate_latency(benchmark.model, largest), latency_caption, publish, PAGE
    )
    if not coverage:
        return
    header = ["data set"]
    for batch_count in BATCH_COUNTS:
        header += [f"{batch_count * BATCH_SIZE} labels: true accuracy", "estimate", "covered"]
    header += [f"errors listed, of {LABEL_ERROR_COUNT}", "right labels listed"]
    results = {dataset.name: run_sessions(benchmark, dataset) for dataset in benchmark.datasets}
    totals = map(np.concatenate, zip(*results.values(), strict=True))
    rows = [header, *(format_row(name, *result) for name, result in results.items())]
    print_table("labeling-coverage", [*rows, format_row("**all**", *totals)], caption, publish, PAGE)


if __name__ == "__main__":
    typer.run(main)
