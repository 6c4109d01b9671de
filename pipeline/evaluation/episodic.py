"""Evaluating a model on N-way K-shot episodes of novel classes."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ..core.io import hash_values
from ..core.statistics import compute_ci_half_width
from ..data.episodes import Episodes, Setting
from ..data.split import Split
from ..model.model import Model
from ..model.scoring import EpisodePredictions, SplitEmbeddings, predict_episodes
from .config import EvaluateParams
from .index import SHAPE_PARAMETER_NAMES, sample_test_episodes
from .leakage import validate_unseen_classes
from .open_set import compute_episodic_open_set_auroc, evaluate_verification
from .results import ConfusedPair, EpisodeErrors, EpisodicResult, ExampleEpisode, Metrics, Samples

# With fewer test classes, the variance between classes dominates, and more episodes do not reduce it.
# `Metrics.ci95` then includes that variance.
FEW_CLASSES_THRESHOLD = 30
MAX_CONFUSED_PAIRS = 8


def evaluate_episodes(
    model: Model, split: Split, index: list[Episodes], pixel_hash: str, validation_split: Split | None = None
) -> EpisodicResult:
    """Evaluate a model on the given episodes.

    Args:
        model: The model to evaluate.
        split: The test classes.
        index: The episodes of each setting. A transductive method is evaluated inductively under the
            setting's name, and also as `<name>_transductive` and `<name>_transductive_imbalanced`.
        pixel_hash: A hash of the split's images. A paired comparison of two runs requires equal pixel
            hashes and equal episodes.
        validation_split: Selects the threshold of pair verification, which is skipped without it.
    """
    embeddings = SplitEmbeddings(model, split)
    settings = [(episodes, predict_episodes(embeddings, episodes)) for episodes in index]
    hardest_episodes, hardest_predictions = min(settings, key=lambda setting: setting[1].correct.mean())
    if model.method.is_transductive:
        variants = [replace(episodes, transductive=True) for episodes in index]
        variants += [episodes.resample_imbalanced_queries() for episodes in variants]
        settings += [(episodes, predict_episodes(embeddings, episodes)) for episodes in variants]

    metrics, samples = {}, {}
    for episodes, predictions in settings:
        metrics[episodes.name], samples[episodes.name] = _score_setting(
            embeddings, episodes, predictions, pixel_hash
        )
    verification: dict[str, float] = {}
    if validation_split:
        verification = evaluate_verification(embeddings, SplitEmbeddings(model, validation_split))
    errors = EpisodeErrors(
        episode=_describe_example_episode(embeddings, *settings[0]),
        hardest_setting=hardest_episodes.name,
        confusions=_list_confused_pairs(split, hardest_episodes, hardest_predictions),
    )
    return EpisodicResult(metrics=metrics, samples=samples, verification=verification, errors=errors)


def evaluate_external_split(
    model: Model,
    split: Split,
    params: EvaluateParams,
    parameter_names: tuple[str, ...] = SHAPE_PARAMETER_NAMES,
) -> EpisodicResult:
    """Sample episodes from a data set other than the model's own, and return `evaluate_episodes`' result.

    See `sample_test_episodes` for the arguments.

    Raises:
        InputError: If the model was trained on classes of `split`, or the episodes do not fit it.
    """
    validate_unseen_classes(model, split)
    pixel_hash = hash_values(split.compute_pixel_hashes())
    return evaluate_episodes(model, split, sample_test_episodes(split, params, parameter_names), pixel_hash)


def add_external_results(
    result: EpisodicResult, model: Model, splits: Iterable[tuple[str, Split]], params: EvaluateParams
) -> None:
    """Evaluate each (path, split), and add its settings to `result`, as in `flowers/5way_1shot`."""
    name_counts: Counter[str] = Counter()
    for path, split in splits:
        # MLflow restricts the characters of metric names.
        name = re.sub(r"[^\w-]+", "-", Path(path).resolve().stem, flags=re.ASCII).strip("-") or "set"
        name_counts[name] += 1
        prefix = name if name_counts[name] == 1 else f"{name}-{name_counts[name]}"
        external_result = evaluate_external_split(model, split, params)
        for setting in filter(None, map(Setting.parse, external_result.metrics)):
            prefixed_name = replace(setting, dataset=prefix).name
            result.metrics[prefixed_name] = external_result.metrics[setting.name]
            result.samples[prefixed_name] = external_result.samples[setting.name]


def _score_setting(
    embeddings: SplitEmbeddings, episodes: Episodes, predictions: EpisodePredictions, pixel_hash: str
) -> tuple[Metrics, Samples]:
    split, accuracies = embeddings.split, predictions.accuracies
    metrics = Metrics(**predictions.compute_metrics())
    metrics.ci95_episodes = metrics.ci95
    samples = Samples(
        selection_hash=episodes.compute_hash(split),
        pixel_hash=pixel_hash,
        accuracies=accuracies.round(6).tolist(),
    )
    if len(split.class_names) < FEW_CLASSES_THRESHOLD:
        samples.class_recalls = _compute_class_recalls(split, episodes, predictions)
        if len(accuracies) > 1:
            metrics.ci95 = round(
                min(1.0, compute_ci_half_width(accuracies, np.array(samples.class_recalls))), 5
            )
    if not episodes.transductive:
        metrics.unknown_auroc = round(compute_episodic_open_set_auroc(embeddings, episodes), 5)
    return metrics, samples


def _compute_class_recalls(split: Split, episodes: Episodes, predictions: EpisodePredictions) -> list[float]:
    """Return the recall of each class that has queries. A class is pooled with its rotations."""
    base_classes = split.get_labels(episodes.items[:, :, 0]) % len(split.class_names)
    query_classes = np.take_along_axis(base_classes, np.atleast_2d(episodes.targets), axis=1).ravel()
    correct_counts = np.bincount(query_classes, predictions.correct.ravel())
    query_counts = np.bincount(query_classes)
    has_queries = query_counts > 0
    return (correct_counts[has_queries] / query_counts[has_queries]).round(6).tolist()


def _describe_example_episode(
    embeddings: SplitEmbeddings, episodes: Episodes, predictions: EpisodePredictions
) -> ExampleEpisode:
    """Return the first episode with an error, with a 2-D PCA projection of its embeddings."""
    episode_index = int(predictions.correct.all(1).argmin())
    items = episodes.items[episode_index]
    points = embeddings[items.ravel()].cpu()
    centered = points - points.mean(0)
    projected = centered @ torch.linalg.svd(centered, full_matrices=False).Vh[:2].T
    return ExampleEpisode(
        setting=episodes.name,
        shot=episodes.shot,
        items=items.tolist(),
        predicted=predictions.predicted[episode_index].reshape(len(items), -1).tolist(),
        points=projected.double().round(decimals=3).view(*items.shape, 2).tolist(),
    )


def _list_confused_pairs(
    split: Split, episodes: Episodes, predictions: EpisodePredictions
) -> list[ConfusedPair]:
    """Return the unordered class pairs with the most errors, each in its most confused rotation only."""
    classes = split.get_labels(episodes.items[:, :, 0])
    true_classes = classes[:, episodes.targets]
    predicted_classes = np.take_along_axis(classes, predictions.predicted.astype(int), axis=1)
    errors = np.stack([true_classes, predicted_classes], -1)[~predictions.correct]
    pairs, error_counts = np.unique(np.sort(errors), axis=0, return_counts=True)
    confusions: dict[frozenset[int], ConfusedPair] = {}
    for index in np.argsort(-error_counts, kind="stable"):
        confusion = ConfusedPair(classes=pairs[index].tolist(), error_count=int(error_counts[index]))
        confusions.setdefault(frozenset(pairs[index] % len(split.class_names)), confusion)
        if len(confusions) == MAX_CONFUSED_PAIRS:
            break
    return list(confusions.values())
