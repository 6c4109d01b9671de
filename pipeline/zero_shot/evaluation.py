"""The conventional and generalized zero-shot protocols (Xian et al. 2018), on frozen features.

Hyperparameters are tuned on the validation classes. The head is then refitted on the training and
validation classes, and only that head is tested.

In the generalized protocol, a query may be of a seen or an unseen class. The head predicts the best unseen
class, and a nearest-class-mean classifier the best seen one. Calibrated stacking (Chao et al. 2016) decides
between them by subtracting a bias from the seen score. The two scores have different units, so the unseen
score also gets a scale.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.statistics import sample_evenly
from ..data.split import ClassSplit
from ..encoders.features import Features
from ..methods.attributes import AttributePrototypes
from ..methods.method import class_means
from ..model.scoring import fit_temperature
from .heads import FEATURE_CHUNK_SIZE, ClassSubset, FittedHead, TuningResult
from .kernel_ridge import tune_kernel_ridge
from .prototypical import tune_prototypical

HEAD_TUNERS = {"ridge": tune_kernel_ridge, "prototypical": tune_prototypical}
NAME_WEIGHT_GRID = (0.0, *(2.0**power for power in range(-1, 9)))
UNSEEN_SCALE_GRID = np.geomspace(1 / 8, 8, 25).tolist()
MAX_VALIDATION_CLASSES = 500  # validation is quadratic in the number of classes
HOLDOUT_FRACTION = 0.2
HOLDOUT_SEED = 0  # independent of the training seed, so that all runs are tested on the same images


def fit_zero_shot_head(data: Features, split: ClassSplit, method: str, seed: int) -> FittedHead:
    """Tune, refit and calibrate a head, without reading the test classes.

    Args:
        data: The features and attributes of the data set.
        split: The class names of "train" and "val".
        method: A key of `HEAD_TUNERS`.
        seed: For a head that is trained on episodes.
    """
    train = ClassSubset.from_features(data, split["train"])
    val = ClassSubset.from_features(data, _select_validation_classes(split))
    trainval = ClassSubset.from_features(data, split["train"] + split["val"])
    validation_head, final_head, hyperparameters = _tune_head(method, train, val, trainval, seed)
    val_logits = val.compute_logits(validation_head, val.features[:, 0])
    logit_scale = fit_temperature(val_logits, val.labels, len(val.labels))
    val_accuracy = val.compute_class_accuracies(validation_head).mean().item()
    return FittedHead(final_head, logit_scale, val_accuracy, hyperparameters)


def _select_validation_classes(split: ClassSplit) -> list[str]:
    return [split["val"][index] for index in sample_evenly(len(split["val"]), MAX_VALIDATION_CLASSES)]


def _tune_head(
    method: str, train: ClassSubset, val: ClassSubset, trainval: ClassSubset, seed: int
) -> TuningResult:
    """Tune a head on the attributes alone, and then the weight of the class names' embeddings, if any."""
    result = HEAD_TUNERS[method](train, val, trainval, seed)
    if not val.name_embeddings.numel():
        return result

    def compute_accuracy(name_weight: float) -> float:
        result.validation_head.name_weight = torch.tensor(name_weight)
        return val.compute_class_accuracies(result.validation_head).mean().item()

    best_weight = max(NAME_WEIGHT_GRID, key=compute_accuracy)
    result.validation_head.name_weight = result.final_head.name_weight = torch.tensor(best_weight)
    return result._replace(hyperparameters=result.hyperparameters | {"name_weight": best_weight})


def evaluate_generalized(
    data: Features, split: ClassSplit, method: str, seed: int
) -> tuple[dict[str, float], dict[str, Any]] | None:
    """Evaluate on the test classes together with held-out images of the seen classes.

    The arguments are those of `fit_zero_shot_head`.

    Returns:
        The metrics and the details for run.json, or None if no training class has images to hold out.
    """
    is_test_query = sample_stratified_holdout(data.labels, torch.ones_like(data.labels, dtype=torch.bool))
    # Validation mirrors the test: its classes are the unseen ones, and a second holdout is the seen queries.
    is_val_query = sample_stratified_holdout(data.labels, ~is_test_query)
    val_seen_queries = ClassSubset.from_features(data, split["train"], is_val_query)
    if not len(val_seen_queries.labels):
        return None
    seen_classes = split["train"] + split["val"]
    train = ClassSubset.from_features(data, split["train"], ~is_test_query & ~is_val_query)
    val = ClassSubset.from_features(data, _select_validation_classes(split), ~is_test_query)
    trainval = ClassSubset.from_features(data, seen_classes, ~is_test_query)
    validation_head, final_head, hyperparameters = _tune_head(method, train, val, trainval, seed)
    val_scores = _score_queries(validation_head, train, val_seen_queries, val)
    unseen_scale, seen_class_bias = val_scores.tune_stacking()

    test_seen_queries = ClassSubset.from_features(data, seen_classes, is_test_query)
    test_scores = _score_queries(
        final_head, trainval, test_seen_queries, ClassSubset.from_features(data, split["test"])
    )
    metrics = test_scores.compute_metrics(unseen_scale, seen_class_bias)
    metrics["val_harmonic_mean"] = val_scores.compute_metrics(unseen_scale, seen_class_bias)["harmonic_mean"]
    return metrics, {
        "chosen": hyperparameters | {"scale": unseen_scale, "handicap": seen_class_bias},
        "classes": len(seen_classes) + len(split["test"]),
        "held_out_images": len(test_seen_queries.labels),
    }


def sample_stratified_holdout(labels: Tensor, is_eligible: Tensor) -> Tensor:
    """Return a mask [N] of `HOLDOUT_FRACTION` of each class's eligible images, from `labels` [N]."""
    shuffled = torch.from_numpy(np.random.default_rng(HOLDOUT_SEED).permutation(len(labels)))
    shuffled = shuffled[is_eligible[shuffled]]
    class_sizes = torch.bincount(labels[shuffled]).tolist()
    is_held_out = torch.zeros_like(is_eligible)
    for indices in shuffled[labels[shuffled].argsort(stable=True)].split(class_sizes):
        is_held_out[indices[: round(len(indices) * HOLDOUT_FRACTION)]] = True
    return is_held_out


@dataclass
class GeneralizedScores:
    """Each query's best seen and best unseen class, before one is selected. All tensors are [queries]."""

    seen_scores: Tensor
    unseen_scores: Tensor
    seen_contributions: Tensor  # to the seen accuracy, if the query is predicted as its best seen class
    unseen_contributions: Tensor  # to the unseen accuracy, if it is predicted as its best unseen class

    def compute_metrics(self, unseen_scale: float, seen_class_bias: float) -> dict[str, float]:
        """Return the balanced accuracies on seen and unseen classes, and their harmonic mean."""
        is_predicted_seen = self.seen_scores - unseen_scale * self.unseen_scores > seen_class_bias
        seen_accuracy = self.seen_contributions[is_predicted_seen].sum()
        unseen_accuracy = self.unseen_contributions[~is_predicted_seen].sum()
        return {
            "seen": seen_accuracy.item(),
            "unseen": unseen_accuracy.item(),
            "harmonic_mean": _compute_harmonic_mean(seen_accuracy, unseen_accuracy).item(),
        }

    def tune_stacking(self) -> tuple[float, float]:
        """Return the `unseen_scale` and `seen_class_bias` with the highest harmonic mean."""
        candidates = [(scale, self._tune_seen_class_bias(scale)) for scale in UNSEEN_SCALE_GRID]
        return max(candidates, key=lambda candidate: self.compute_metrics(*candidate)["harmonic_mean"])

    def _tune_seen_class_bias(self, unseen_scale: float) -> float:
        """Search the thresholds between all consecutive margins of the seen score over the unseen one."""
        margins, order = (self.seen_scores - unseen_scale * self.unseen_scores).sort()
        seen_accuracies = self.seen_contributions.sum() - self.seen_contributions[order].cumsum(0)
        unseen_accuracies = self.unseen_contributions[order].cumsum(0)
        best_index = _compute_harmonic_mean(seen_accuracies, unseen_accuracies)[:-1].argmax()
        return margins[best_index : best_index + 2].mean().item()


@torch.no_grad()
def _score_queries(
    head: AttributePrototypes, seen: ClassSubset, seen_queries: ClassSubset, unseen: ClassSubset
) -> GeneralizedScores:
    """Score the images of `seen_queries` and then of `unseen`. The class means are those of `seen`."""
    seen_means = F.normalize(head.project_queries(class_means(seen.features.mean(1)[None], seen.labels)[0]))
    maxima = []
    for queries in torch.cat([seen_queries.features[:, 0], unseen.features[:, 0]]).split(FEATURE_CHUNK_SIZE):
        seen_similarities = F.normalize(head.project_queries(queries)) @ seen_means.T
        maxima.append((*seen_similarities.max(1), *unseen.compute_logits(head, queries).max(1)))
    seen_scores, seen_predictions, unseen_scores, unseen_predictions = map(
        torch.cat, zip(*maxima, strict=True)
    )
    seen_count, unseen_count = len(seen_queries.labels), len(unseen.labels)
    return GeneralizedScores(
        seen_scores,
        unseen_scores,
        F.pad(_compute_contributions(seen_predictions[:seen_count], seen_queries.labels), (0, unseen_count)),
        F.pad(_compute_contributions(unseen_predictions[seen_count:], unseen.labels), (seen_count, 0)),
    )


def _compute_contributions(predictions: Tensor, labels: Tensor) -> Tensor:
    """Weight the correct predictions so that they sum to the balanced accuracy of the classes present."""
    class_sizes = torch.bincount(labels)
    return (predictions == labels).double() / (class_sizes[labels] * class_sizes.count_nonzero())


def _compute_harmonic_mean(first: Tensor, second: Tensor) -> Tensor:
    return (2 * first * second / (first + second)).nan_to_num()
