"""Accuracy against the number of labels, with suggested labels and unlabeled images.

Each draw splits a data set into a pool and a disjoint test set, as `benchmarks.user_classes` does. A
simulated user labels the pool in one batch for each budget, and skips images of other classes.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from benchmarks.tables import ROOT, DrawsOption, PublishOption, Row, format_percent, print_table
from benchmarks.user_classes import Benchmark, EmbeddedDataset, format_caption, score_predictions
from pipeline.core.process import configure_malloc_thresholds
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.head import Head
from pipeline.model.pool import UnlabeledPool
from pipeline.model.scorer import Scorer
from pipeline.prediction.sample_selection import select_samples

PAGE = ROOT / "docs/unlabeled.md"
BUDGETS = (1, 2, 3, 8)  # labels per class, on average
IMBALANCE_RATIO = 10  # of the pool's largest class to its smallest
RARE_CLASS_SIZE, RARE_SUGGESTION_COUNT, COMMON_CLASS_COUNT = 4, 20, 4
OTHER_CLASS = -1
POOL_KINDS = ("balanced", "imbalanced 10 to 1", "a third of other classes")
RANDOM, SUGGESTED, SUGGESTED_UNLABELED = "random", "suggested", "suggested, with `--unlabeled`"


@dataclass
class Task:
    """A pool whose targets are the user's answers, and a test set."""

    scorer: Scorer
    pool: LabeledEmbeddings
    tests: LabeledEmbeddings
    random_order: list[int]

    def get_examples(self, rows: list[int]) -> LabeledEmbeddings:
        """Return the images that the user has labeled after seeing `rows`."""
        seen = self.pool[np.array(rows, int)]
        return seen[seen.targets != OTHER_CLASS]

    def fit_head(self, rows: list[int], use_unlabeled: bool = False) -> Head | None:
        """Fit an uncalibrated head, or return None if there are neither examples nor class names."""
        examples = self.get_examples(rows)
        if examples.name_embeddings is None:  # then a class is unknown until it has an example
            classes, targets = examples.targets.unique(return_inverse=True)
            examples = replace(
                examples, labels=[examples.labels[index] for index in classes], targets=targets
            )
        unlabeled = UnlabeledPool.from_embeddings(self.scorer, self.pool if use_unlabeled else None, examples)
        is_empty = not examples and examples.name_embeddings is None
        return None if is_empty else Head.fit_uncalibrated(self.scorer, examples, unlabeled)

    def score_head(self, rows: list[int], use_unlabeled: bool = False) -> float:
        """Return the built-in head's balanced accuracy. Unnamed classes without examples score 0."""
        if not (head := self.fit_head(rows, use_unlabeled)):
            return 0.0
        classes = torch.tensor([self.pool.labels.index(label) for label in head.examples.labels])
        predictions = head.compute_probabilities(self.tests.embeddings).argmax(1)
        return score_predictions(classes[predictions.cpu()], self.tests.targets)

    def fit_regression(self, rows: list[int]) -> LogisticRegression | None:
        """Fit scikit-learn's logistic regression, or return None with fewer than 2 classes."""
        examples = self.get_examples(rows)
        if len(examples.targets.unique()) < 2:
            return None
        with threadpool_limits(1, "blas"), warnings.catch_warnings(action="ignore", category=UserWarning):
            return LogisticRegression(max_iter=1000).fit(examples.embeddings.cpu(), examples.targets.cpu())

    def score_regression(self, rows: list[int]) -> float:
        """Return the logistic regression's balanced accuracy, or that of a constant answer."""
        if not (estimator := self.fit_regression(rows)):
            return 1 / len(self.pool.labels)
        return score_predictions(
            torch.from_numpy(estimator.predict(self.tests.embeddings.cpu())), self.tests.targets
        )

    def select_by_margin(self, rows: list[int], count: int) -> list[int]:
        """Select the logistic regression's smallest top-two margins, or at random until it can be fitted."""
        order = self.random_order
        if estimator := self.fit_regression(rows):
            probabilities = np.sort(estimator.predict_proba(self.pool.embeddings.cpu()))
            order = (probabilities[:, -1] - probabilities[:, -2]).argsort().tolist()
        return [row for row in order if row not in rows][:count]

    def select_suggested(self, rows: list[int], count: int) -> list[int]:
        """Select as `fewshot suggest` does."""
        return select_samples(self.scorer, self.pool, count, self.fit_head(rows), rows)

    def run_labeling(self, select: Callable[[list[int], int], list[int]]) -> list[int]:
        """Return the rows that the user sees, in order."""
        rows: list[int] = []
        for budget in BUDGETS:
            rows += select(rows, budget * len(self.pool.labels) - len(rows))
        return rows


def sample_task(scorer: Scorer, dataset: EmbeddedDataset, pool_kind: str, seed: int) -> Task:
    """Put up to half of each class in the pool. The other classes are a third of the data set's own."""
    *_, (pool, tests) = dataset.sample_tasks([len(dataset.examples)], seed + 1)
    rng, class_count = np.random.default_rng(seed), len(pool.labels)
    classes, targets = rng.permutation(class_count), pool.targets.cpu().numpy()
    class_rows = [rng.permutation(np.flatnonzero(targets == target)) for target in classes]
    if pool_kind == POOL_KINDS[1]:
        fractions = np.geomspace(1, 1 / IMBALANCE_RATIO, class_count)
        class_rows = [
            rows[: round(part * len(rows))] for rows, part in zip(class_rows, fractions, strict=True)
        ]
    known = classes[: class_count - round(class_count / 3)] if pool_kind == POOL_KINDS[2] else classes
    new_targets = pool.targets.new_full([class_count], OTHER_CLASS)
    new_targets[known.tolist()] = torch.arange(len(known), device=new_targets.device)
    pool, tests = (
        replace(
            images,
            labels=[images.labels[target] for target in known],
            targets=new_targets[images.targets],
            name_embeddings=None
            if images.name_embeddings is None
            else images.name_embeddings[known.tolist()],
        )
        for images in (pool[np.concatenate(class_rows)], tests)
    )
    return Task(scorer, pool, tests[tests.targets != OTHER_CLASS], rng.permutation(len(pool)).tolist())


def iter_accuracies(task: Task, with_baseline: bool) -> Iterator[tuple[str, list[float]]]:
    """Yield each strategy's name, and its accuracy at each of BUDGETS."""

    def score_budgets(rows: list[int], score: Callable[..., float], *arguments: bool) -> list[float]:
        return [score(rows[: budget * len(task.pool.labels)], *arguments) for budget in BUDGETS]

    if with_baseline:
        rows = task.run_labeling(task.select_by_margin)
        yield "margin sampling, logistic regression", score_budgets(rows, task.score_regression)
    yield RANDOM, score_budgets(task.random_order, task.score_head)
    yield "random, with `--unlabeled`", score_budgets(task.random_order, task.score_head, True)
    rows = task.run_labeling(task.select_suggested)
    yield SUGGESTED, score_budgets(rows, task.score_head)
    yield SUGGESTED_UNLABELED, score_budgets(rows, task.score_head, True)


def tabulate_accuracy(benchmark: Benchmark) -> tuple[list[Row], list[Row]]:
    """Return a table of the means over the data sets, and one of each data set's balanced pool."""
    accuracies: dict[tuple[str, str], dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for pool_kind, use_names in [*((kind, True) for kind in POOL_KINDS), (POOL_KINDS[0], False)]:
        title = pool_kind if use_names else f"{pool_kind}, `--no-names`"
        for dataset in benchmark.datasets:
            if not use_names:
                dataset = replace(dataset, examples=replace(dataset.examples, name_embeddings=None))
            for seed in range(benchmark.draw_count):
                task = sample_task(benchmark.model.scorer, dataset, pool_kind, seed)
                for strategy, values in iter_accuracies(task, with_baseline=use_names):
                    accuracies[title, strategy][dataset.name].append(values)
    means = [["pool", "labels per class", *map(str, BUDGETS)]]
    means += [
        [*key, *map(format_percent, np.mean(list(values.values()), axis=(0, 1)))]
        for key, values in accuracies.items()
    ]
    columns = {
        "3 random": (RANDOM, 3),
        "1 suggested, with `--unlabeled`": (SUGGESTED_UNLABELED, 1),
        "8 random": (RANDOM, 8),
        "3 suggested, with `--unlabeled`": (SUGGESTED_UNLABELED, 3),
    }
    by_dataset = [["labels per class", *columns]]
    for dataset in benchmark.datasets:
        cells = (
            np.mean(accuracies[POOL_KINDS[0], strategy][dataset.name], axis=0)[BUDGETS.index(budget)]
            for strategy, budget in columns.values()
        )
        by_dataset.append([dataset.name, *map(format_percent, cells)])
    return means, by_dataset


def tabulate_rare_classes(benchmark: Benchmark) -> list[Row]:
    """Reduce one class to RARE_CLASS_SIZE images, and count how often a first batch includes it."""
    table = [["a rare class is found", "suggested", "random"]]
    for dataset in benchmark.datasets:
        targets, outcomes = dataset.examples.targets.cpu().numpy(), []
        for seed in range(2 * benchmark.draw_count):
            rng = np.random.default_rng(seed)
            rare_class, *common_classes = rng.permutation(targets.max() + 1)[: COMMON_CLASS_COUNT + 1]
            rare_rows = rng.permutation(np.flatnonzero(targets == rare_class))[:RARE_CLASS_SIZE]
            pool = dataset.examples[np.append(rare_rows, np.flatnonzero(np.isin(targets, common_classes)))]
            rows = select_samples(benchmark.model.scorer, pool, RARE_SUGGESTION_COUNT)
            miss_rate = math.comb(len(pool) - RARE_CLASS_SIZE, len(rows)) / math.comb(len(pool), len(rows))
            outcomes.append([min(rows) < RARE_CLASS_SIZE, 1 - miss_rate])
        table.append([dataset.name, *(format_percent(rate, 0) for rate in np.mean(outcomes, axis=0))])
    return table


def main(
    directory: Annotated[Path, typer.Argument(help="Data sets, laid out as DATASET/CLASS/image.")],
    model: Annotated[str, typer.Option(help="An encoder's name or a model directory.")] = "photos",
    draw_count: DrawsOption = 4,
    publish: PublishOption = False,
) -> None:
    """Print the balanced accuracy at 1, 2, 3 and 8 labels per class. --publish writes docs/unlabeled.md."""
    configure_malloc_thresholds()
    benchmark = Benchmark.from_directory(directory, model, draw_count)
    caption = format_caption(benchmark.model.device, draw_count)
    print_table(
        "rare-classes",
        tabulate_rare_classes(benchmark),
        format_caption(benchmark.model.device, 2 * draw_count),
        publish,
        PAGE,
    )
    for name, rows in zip(("labels", "labels-by-dataset"), tabulate_accuracy(benchmark), strict=True):
        print_table(name, rows, caption, publish, PAGE)


if __name__ == "__main__":
    typer.run(main)
