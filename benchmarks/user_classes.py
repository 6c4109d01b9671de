"""Accuracy, calibration and open-set rejection of a frozen encoder, on data sets laid out as CLASS/image.

Each draw samples a support set, and scores all classes at once. If a data set's files are named train_* and
test_*, the support comes from the former and the queries are the latter.
"""

import math
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import torch
import typer
from torch import Tensor

from benchmarks.tables import (
    DrawsOption,
    PublishOption,
    Row,
    format_percent,
    get_inference_precision,
    print_table,
)
from pipeline.core.device import describe_device, select_device
from pipeline.core.errors import InputError
from pipeline.core.process import configure_malloc_thresholds
from pipeline.core.statistics import (
    compute_accuracy_interval,
    compute_balanced_accuracy,
    compute_calibration_error,
)
from pipeline.data.layouts.reader import read_train_and_test_images
from pipeline.evaluation.class_metrics import compute_open_set_auroc
from pipeline.evaluation.cross_validation import evaluate_embeddings
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.fitting import embed_class_names, fit_head
from pipeline.model.head import Head
from pipeline.model.loading import load_or_create_model
from pipeline.model.model import Model

# For each column, the shot counts from which each class draws one.
SHOT_COLUMNS = {"1": [1], "4": [4], "16": [16], "imbalanced": [1, 2, 16]}
HEADER = ["examples per class", *SHOT_COLUMNS]
FALSE_REJECTION_RATE = 0.05
type Metric = Callable[[LabeledEmbeddings, LabeledEmbeddings], float]  # of a support set and its queries
type Predictor = Callable[[LabeledEmbeddings, Tensor], Tensor]  # support and query embeddings to classes


@dataclass
class EmbeddedDataset:
    """A data set that is embedded once, and then sampled many times."""

    name: str
    examples: LabeledEmbeddings
    is_support_candidate: np.ndarray

    @classmethod
    def from_directory(cls, directory: Path, model: Model) -> Self:
        """Embed the images and the class names."""
        images, _ = read_train_and_test_images(directory, nested=False, groups="auto")
        prefixes = [Path(item.path).name.partition("_")[0] for item in images.items]
        is_test = (np.array(prefixes) == "test") & (set(prefixes) == {"train", "test"})
        return cls(
            directory.name, embed_class_names(model, LabeledEmbeddings.from_images(model, images)), ~is_test
        )

    def sample_tasks(
        self, shots: list[int], count: int
    ) -> Iterator[tuple[LabeledEmbeddings, LabeledEmbeddings]]:
        """Yield `count` seeded (support, queries) pairs. The support has at most half of each class."""
        targets, is_candidate = self.examples.targets.cpu().numpy(), self.is_support_candidate
        for seed in range(count):
            rng, is_support = np.random.default_rng(seed), np.zeros(len(targets), bool)
            for target, class_size in enumerate(self.examples.class_sizes.tolist()):
                candidates = rng.permutation(np.flatnonzero((targets == target) & is_candidate))
                is_support[candidates[: min(rng.choice(shots), class_size // 2)]] = True
            is_query = ~is_support if is_candidate.all() else ~is_candidate
            yield self.examples[torch.from_numpy(is_support)], self.examples[torch.from_numpy(is_query)]


@dataclass
class Benchmark:
    """A model, and the data sets that it has embedded."""

    model: Model
    datasets: list[EmbeddedDataset]
    draw_count: int

    @classmethod
    def from_directory(cls, directory: Path, model_name: str, draw_count: int, float32: bool = False) -> Self:
        """Embed each subdirectory. With `float32`, the encoder's weights are not rounded to bfloat16."""
        model = load_or_create_model(model_name, device := select_device()).model
        if float32:
            model = Model(model.config.model_copy(update={"rounded": False, "architecture": None})).to(device)
        paths = sorted(path for path in directory.iterdir() if path.is_dir())
        return cls(model, [EmbeddedDataset.from_directory(path, model) for path in paths], draw_count)

    def predict_classes(self, support: LabeledEmbeddings, queries: Tensor) -> Tensor:
        """Predict with the built-in head."""
        return Head.fit_uncalibrated(self.model.scorer, support).compute_probabilities(queries).argmax(1)

    def compute_row(self, label: str, metric: Metric, columns: Collection[str] = SHOT_COLUMNS) -> Row:
        """Average `metric` over the draws and data sets, in %. Cells outside `columns` are blank."""

        def compute_cell(shots: list[int]) -> str:
            tasks = (
                task for dataset in self.datasets for task in dataset.sample_tasks(shots, self.draw_count)
            )
            return format_percent(float(np.nanmean([metric(*task) for task in tasks])))

        return [
            label,
            *(compute_cell(shots) if name in columns else "" for name, shots in SHOT_COLUMNS.items()),
        ]

    def compute_accuracy_row(self, label: str, predict: Predictor | None = None) -> Row:
        """Average the balanced accuracy of `predict`, or of the built-in head."""
        predictor = predict or self.predict_classes
        return self.compute_row(
            label,
            lambda support, queries: score_predictions(
                predictor(support, queries.embeddings), queries.targets
            ),
        )


def score_predictions(predictions: Tensor, targets: Tensor) -> float:
    """Return the balanced accuracy."""
    return compute_balanced_accuracy((predictions.cpu() == targets.cpu()).numpy(), targets.cpu().numpy())


def compute_rejection_rate(head: Head, queries: Tensor) -> float:
    """Return the fraction of query embeddings that open-set rejection rejects."""
    predictions = head.support_classes[head.compute_logits(queries).argmax(1, keepdim=True)]
    thresholds = head.compute_thresholds(FALSE_REJECTION_RATE)[predictions]
    return (head.compute_similarity(queries, predictions) < thresholds).float().mean().item()


def format_caption(device: torch.device, draw_count: int) -> str:
    """Describe the hardware, the precision and the number of draws."""
    return f"{describe_device(device)}, {get_inference_precision(device)}; {draw_count} draws"


def _predict_with_logistic_regression(support: LabeledEmbeddings, queries: Tensor) -> Tensor:
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    # NumPy's and SciPy's thread pools would oversubscribe the cores. One-example classes cause a warning.
    with threadpool_limits(1, "blas"), warnings.catch_warnings(action="ignore", category=UserWarning):
        estimator = LogisticRegression(max_iter=1000).fit(support.embeddings.cpu(), support.targets.cpu())
    return torch.from_numpy(estimator.predict(queries.cpu()))


def _predict_with_simpleshot(support: LabeledEmbeddings, queries: Tensor) -> Tensor:
    from easyfsl.methods import SimpleShot

    method = SimpleShot(feature_centering=support.embeddings.mean(0), feature_normalization=2)
    method.process_support_set(support.embeddings, support.targets)
    return method(queries).argmax(1)


def tabulate_accuracy(benchmark: Benchmark) -> list[Row]:
    """Compare the built-in head with ablations of the text prior, and with two baselines."""
    model, predict = benchmark.model, benchmark.predict_classes

    def replace_names(embed: Callable[[LabeledEmbeddings], Tensor | None]) -> Predictor:
        return lambda support, queries: predict(replace(support, name_embeddings=embed(support)), queries)

    predictors: dict[str, Predictor] = {"**default**": predict}
    if model.uses_class_names:
        predictors |= {
            "without class names": replace_names(lambda _: None),
            "with permuted class names": replace_names(
                lambda support: model.embed_names(support.labels).roll(1, 0)
            ),
            'with the names "class 0", "class 1" ...': replace_names(
                lambda support: model.embed_names([f"class {index}" for index in range(len(support.labels))])
            ),
            "class names only (zero-shot)": lambda support, queries: predict(
                support[torch.arange(0)], queries
            ),
        }
    predictors["scikit-learn's logistic regression, same features"] = _predict_with_logistic_regression
    predictors["easyfsl's SimpleShot, same features"] = _predict_with_simpleshot
    rows = [HEADER, *(benchmark.compute_accuracy_row(*item) for item in predictors.items())]
    if len(benchmark.datasets) > 1:
        for dataset in benchmark.datasets:
            rows.append(
                replace(benchmark, datasets=[dataset]).compute_accuracy_row(f"default on {dataset.name}")
            )
    return rows


def _compute_coverage(
    benchmark: Benchmark, support: LabeledEmbeddings, queries: LabeledEmbeddings, adjusted: bool = False
) -> float:
    """Return 1 if the support's cross-validation interval contains the test accuracy, and otherwise 0.

    With `adjusted`, the test accuracy's own interval is added in quadrature.
    """
    try:
        result = evaluate_embeddings(benchmark.model, support)
    except InputError:  # fewer than two classes can be held out, so there is no interval
        return math.nan
    low, high = result.interval
    is_evaluated = torch.tensor([label in result.classes for label in support.labels])
    queries = queries[is_evaluated[queries.targets.cpu()]]
    is_correct = (benchmark.predict_classes(support, queries.embeddings) == queries.targets).cpu().numpy()
    targets = queries.targets.cpu().numpy()
    test_width = np.ptp(compute_accuracy_interval(is_correct, targets)) if adjusted else 0
    deviation = abs(compute_balanced_accuracy(is_correct, targets) - (low + high) / 2)
    return float(deviation <= math.hypot(high - low, test_width) / 2)


def tabulate_reliability(benchmark: Benchmark) -> list[Row]:
    """Measure calibration, open-set rejection and the coverage of confidence intervals."""
    model, auroc_rng, rejection_rng = benchmark.model, np.random.default_rng(0), np.random.default_rng(1)

    def compute_ece(support: LabeledEmbeddings, queries: LabeledEmbeddings) -> float:
        confidence, predictions = fit_head(model, support).compute_probabilities(queries.embeddings).max(1)
        return compute_calibration_error(
            confidence.cpu().numpy(), (predictions == queries.targets).cpu().numpy()
        )

    def compute_auroc(support: LabeledEmbeddings, queries: LabeledEmbeddings) -> float:
        return compute_open_set_auroc(Head.fit_uncalibrated(model.scorer, support), queries, auroc_rng)

    def compute_false_rejections(support: LabeledEmbeddings, queries: LabeledEmbeddings) -> float:
        return compute_rejection_rate(fit_head(model, support), queries.embeddings)

    def compute_true_rejections(support: LabeledEmbeddings, queries: LabeledEmbeddings) -> float:
        class_count = len(support.labels)
        known = support.targets.new_tensor(rejection_rng.permutation(class_count)[: class_count // 2])
        head = fit_head(model, support[torch.isin(support.targets, known)])
        return compute_rejection_rate(head, queries[~torch.isin(queries.targets, known)].embeddings)

    coverage, multi_shot = partial(_compute_coverage, benchmark), SHOT_COLUMNS.keys() - {"1"}
    return [
        HEADER,
        benchmark.compute_row("expected calibration error", compute_ece),
        benchmark.compute_row("open-set AUROC, half of the classes unknown", compute_auroc),
        benchmark.compute_row(
            f"false rejections at `--unknown {FALSE_REJECTION_RATE}`", compute_false_rejections
        ),
        benchmark.compute_row("true rejections, half of the classes unknown", compute_true_rejections),
        benchmark.compute_row("coverage of the 95% interval", coverage, multi_shot),
        benchmark.compute_row(
            "coverage, adjusted for test-set noise", partial(coverage, adjusted=True), multi_shot
        ),
    ]


def compute_similarity_quantiles(benchmark: Benchmark) -> list[float]:
    """Return 19 quantiles of one-shot within-class similarity, for DEFAULT_SIMILARITY_QUANTILES."""
    samples = []
    for dataset in benchmark.datasets:
        for support, queries in dataset.sample_tasks([1], benchmark.draw_count):
            head = Head.fit_uncalibrated(benchmark.model.scorer, support)
            similarities = head.compute_similarity(queries.embeddings, queries.targets[:, None]).cpu()
            samples += np.quantile(
                similarities, np.linspace(0.01, 0.99, 50)
            ).tolist()  # equal weight per task
    return np.quantile(samples, np.arange(1, 20) / 20).round(3).tolist()


def main(
    directory: Annotated[Path, typer.Argument(help="Data sets, laid out as DATASET/CLASS/image.")],
    model: Annotated[str, typer.Option(help="An encoder's name or a model directory.")] = "photos",
    draw_count: DrawsOption = 10,
    also: Annotated[list[str] | None, typer.Option(help="Add a row for this model.")] = None,
    float32: Annotated[bool, typer.Option(help="Add a row with no rounding to bfloat16.")] = False,
    reliability: Annotated[
        bool, typer.Option(help="Also measure calibration, rejection and coverage.")
    ] = True,
    table: Annotated[str, typer.Option(help="The table's name in docs/results.md.")] = "user-classes",
    publish: PublishOption = False,
) -> None:
    """Print the balanced accuracy at 1, 4 and 16 examples per class, and with imbalanced classes."""
    configure_malloc_thresholds()
    benchmark = Benchmark.from_directory(directory, model, draw_count)
    rows, caption = tabulate_accuracy(benchmark), format_caption(benchmark.model.device, draw_count)
    variants = [("in float32", model, True)] if float32 else []
    variants += [(f"with `--model {name}`", name, False) for name in also or ()]
    for label, name, is_float32 in variants:
        rows.insert(
            2, Benchmark.from_directory(directory, name, draw_count, is_float32).compute_accuracy_row(label)
        )
    print_table(table, rows, caption, publish)
    if reliability:
        print_table(f"{table}-reliability", tabulate_reliability(benchmark), caption, publish)
        print("Quantiles of one-shot within-class similarity:", compute_similarity_quantiles(benchmark))


if __name__ == "__main__":
    typer.run(main)
