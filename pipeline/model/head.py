"""A classification head fitted to a user's classes: from embeddings to calibrated probabilities."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError
from ..methods.method import State
from .embeddings import LabeledEmbeddings
from .groups import list_fold_masks
from .model import Model
from .open_set import NearestExampleIndex, compute_rejection_thresholds, estimate_distance_decay
from .pool import CONFIDENT_FRACTIONS, UnlabeledPool, propagate_labels, select_pseudo_labels
from .precision import OperatingPoint, fit_operating_point
from .scorer import Scorer
from .scoring import fit_temperature
from .text_prior import TextPrior, compute_effective_shot

CALIBRATION_FOLD_COUNT = 5
MIN_HELD_OUT_COUNT = 4
SUFFICIENT_HELD_OUT_COUNT = 500  # the remaining folds are skipped
PRIOR_PSEUDO_COUNT = 8  # the model's own logit scale weighs as much as this many held-out groups
SMOOTHING_DIVISOR = 3  # weakens Platt's label smoothing, since that prior already regularizes the scale
PAIR_CHUNK_SIZE = 1 << 24  # query-support pairs, times the dimension if the method learns its comparison


@dataclass
class Head:
    """A model's method, fitted to labeled embeddings.

    Attributes:
        scorer: The method of the model that embedded the examples. A head has no encoder.
        examples: The support set.
        states: The method's fitted state for each view; empty if there are no examples.
        text_prior: None if the class names are not used.
        logit_scale: The inverse softmax temperature.
        similarities: Of each held-out example to its predicted class, in ascending order.
        false_rejection_rate: The stored rate of open-set rejection; 0 if it is off.
        target_precision: The stored target of selective classification; 0 if it is off.
        operating_point: The probability threshold that reaches `target_precision`.
        unlabeled: The images whose pseudo-labels `states` was also fitted to. All else uses only `examples`.
    """

    scorer: Scorer
    examples: LabeledEmbeddings
    states: list[State]
    text_prior: TextPrior | None
    logit_scale: float
    similarities: list[float] = field(default_factory=list)
    false_rejection_rate: float = 0.0
    target_precision: float = 0.0
    operating_point: OperatingPoint | None = None
    unlabeled: UnlabeledPool | None = None
    _thresholds_by_rate: dict[float, Tensor] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    @torch.no_grad()
    def fit_uncalibrated(
        cls, scorer: Scorer, examples: LabeledEmbeddings, unlabeled: UnlabeledPool | None = None
    ) -> Self:
        """Fit a head with the model's own logit scale, which skips the cross-validation of `fit`."""
        support, targets, sizes = examples.embeddings, examples.targets, examples.class_sizes
        text_prior = (
            None
            if examples.name_embeddings is None
            else TextPrior.fit(examples.name_embeddings, support, targets)
        )
        if not len(support):
            return cls(scorer, examples, [], text_prior, 1.0, unlabeled=unlabeled)
        states = scorer.fit(support[None], targets.unique(return_inverse=True)[1])
        logit_scale = scorer.get_logit_scale(compute_effective_shot(sizes))
        head = cls(scorer, examples, states, text_prior, logit_scale, unlabeled=unlabeled)
        if unlabeled and len(head.support_classes) > 1:
            head._self_train(unlabeled)
        return head

    @classmethod
    def fit(cls, scorer: Scorer, examples: LabeledEmbeddings, unlabeled: UnlabeledPool | None = None) -> Self:
        """Fit a head, and calibrate it by cross-validation over `examples.groups`."""
        if not scorer.config.model.fce:  # its LSTM reads the support in the caller's order, by design
            examples = examples[examples.compute_canonical_order()]
        head = cls.fit_uncalibrated(scorer, examples, unlabeled)
        head._fit_calibration()
        return head

    def _self_train(self, unlabeled: UnlabeledPool) -> None:
        """Refit `states` to the examples and a growing fraction of the pseudo-labeled images."""
        examples, pool = self.examples, unlabeled.images.embeddings
        transitions, supervised = unlabeled.compute_transitions(examples), self.compute_probabilities(pool)
        for round_index, fraction in enumerate(CONFIDENT_FRACTIONS):
            probabilities = self.compute_probabilities(pool) if round_index else supervised
            scores = propagate_labels(transitions, probabilities, examples.targets)
            rows, classes = select_pseudo_labels(scores, supervised.argmax(1), examples.class_sizes, fraction)
            if not len(rows):
                continue
            labels = torch.searchsorted(self.support_classes, torch.cat([examples.targets, classes]))
            self.states = self.scorer.fit(torch.cat([examples.embeddings, pool[rows]])[None], labels)

    def _fit_calibration(self) -> None:
        """Set `similarities` and `logit_scale` from out-of-fold predictions."""
        examples = self.examples
        fold_rows, fold_logits, similarities = [], [], []
        for fold_head, rows in self._iter_folds():
            queries = examples.embeddings[rows]
            logits = fold_head.compute_logits(queries)
            fold_rows.append(rows)
            fold_logits.append(logits)
            similarities += fold_head.compute_top_class_similarity(queries, logits).tolist()
            if len(similarities) >= SUFFICIENT_HELD_OUT_COUNT:
                break
        self.similarities = sorted(similarities)
        if not self.calibrated:
            return
        held_out = examples[torch.cat(fold_rows)]
        group_count = int(held_out.group_counts.sum())
        targets = torch.searchsorted(self.support_classes, held_out.targets)
        fitted_scale = fit_temperature(torch.cat(fold_logits), targets, SMOOTHING_DIVISOR * group_count)
        # A weighted geometric mean shrinks the fitted scale toward the model's own.
        weight = group_count / (group_count + PRIOR_PSEUDO_COUNT)
        self.logit_scale *= (fitted_scale / self.logit_scale) ** weight

    def _iter_folds(self) -> Iterator[tuple[Self, Tensor]]:
        """Yield each fold's uncalibrated head, and the rows that neither it nor the model has seen.

        Each fold infers its own pseudo-labels, so that they carry no held-out label.
        """
        can_hold_out = ~self.examples.mark_training_images(self.scorer.training_hashes)
        for mask in list_fold_masks(self.examples, CALIBRATION_FOLD_COUNT):
            if len(rows := (mask & can_hold_out).nonzero()[:, 0]):
                yield self.fit_uncalibrated(self.scorer, self.examples[~mask], self.unlabeled), rows

    def fit_thresholds(self, false_rejection_rate: float, target_precision: float) -> Self:
        """Return a copy that stores these targets, with their thresholds. 0 turns either off.

        Raises:
            InputError: If the examples are too few to support a target.
        """
        head = replace(self, false_rejection_rate=false_rejection_rate, target_precision=target_precision)
        if false_rejection_rate not in (0, self.false_rejection_rate):
            head.compute_thresholds(false_rejection_rate)  # fail now, not at the first prediction
        if target_precision != self.target_precision:
            head.operating_point = self._fit_operating_point(target_precision) if target_precision else None
        return head

    def _fit_operating_point(self, target_precision: float) -> OperatingPoint:
        if len(self.examples.labels) == 1:
            raise InputError("a target precision needs 2 classes, since one class always has probability 1")
        return fit_operating_point(*self._held_out_predictions, target_precision)

    @cached_property
    def _held_out_predictions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The confidence, correctness and group of each held-out example, shared by all targets."""
        examples = self.examples
        confidences, correct = np.full(len(examples), np.nan), np.zeros(len(examples), bool)
        for fold_head, rows in self._iter_folds():
            fold_head.logit_scale = self.logit_scale
            top = fold_head.compute_probabilities(examples.embeddings[rows]).max(1)
            confidences[rows.tolist()] = top.values.tolist()
            correct[rows.tolist()] = (top.indices == examples.targets[rows]).tolist()
        is_held_out = np.isfinite(confidences)
        return confidences[is_held_out], correct[is_held_out], examples.groups.cpu().numpy()[is_held_out]

    @property
    def min_probability(self) -> float:
        """The probability below which a prediction gets no label."""
        return self.operating_point.threshold if self.operating_point else 0.0

    @property
    def has_held_out_similarities(self) -> bool:
        """Whether enough examples were held out to estimate rejection thresholds from them."""
        return len(self.similarities) >= MIN_HELD_OUT_COUNT

    @property
    def calibrated(self) -> bool:
        """Whether `logit_scale` was fitted on held-out examples."""
        return self.has_held_out_similarities and len(self.support_classes) > 1

    @cached_property
    def support_classes(self) -> Tensor:
        """The ascending indices of the classes that have examples."""
        return self.examples.targets.unique()

    def embed_queries(self, model: Model, pixels: np.ndarray) -> Tensor:
        """Map uint8 images [Q, H, W, C] to the `queries` that the methods below take."""
        return model.embed(pixels)

    def get_anomaly_map(self, query: Tensor) -> np.ndarray | None:
        """Return a query's patch distances [rows, columns], if the head matches patches."""
        return None

    @torch.no_grad()
    def compute_logits(self, queries: Tensor) -> Tensor:
        """Return the unscaled logits [Q, len(support_classes)] of query embeddings [Q, D]."""
        support_size = len(self.examples) + (len(self.unlabeled.images) if self.unlabeled else 0)
        dimension = self.examples.embeddings.shape[1]
        cost_per_query = support_size * (dimension if self.scorer.method.learns_comparison else 1)
        chunks = queries.split(max(1, PAIR_CHUNK_SIZE // cost_per_query))
        return torch.cat([self._compute_chunk_logits(chunk) for chunk in chunks])

    def _compute_chunk_logits(self, queries: Tensor) -> Tensor:
        logits = self.scorer.compute_inductive_logits(self.states, queries[None])[0]
        if not self.text_prior:
            return logits
        return logits + self.text_prior.compute_logits(queries)[:, self.support_classes]

    @torch.no_grad()
    def compute_probabilities(self, queries: Tensor, at_once: bool = False) -> Tensor:
        """Return the probabilities [Q, classes] of all classes, including those without examples.

        Args:
            queries: [Q, D] embeddings.
            at_once: Whether to skip chunking, which would fix the batch size of an exported graph.
        """
        if self.text_prior and not self.states:
            return self.text_prior.compute_zero_shot_probabilities(queries)
        logits = self._compute_chunk_logits(queries) if at_once else self.compute_logits(queries)
        few_shot = (self.logit_scale * logits).softmax(-1)
        if not self.text_prior or len(self.support_classes) == len(self.examples.labels):
            return few_shot
        # A class without examples keeps its zero-shot probability. The method divides the remaining mass.
        zero_shot = self.text_prior.compute_zero_shot_probabilities(queries)
        support_mass = zero_shot[:, self.support_classes].sum(1, keepdim=True)
        return zero_shot.scatter(1, self.support_classes.expand_as(few_shot), support_mass * few_shot)

    def compute_thresholds(self, false_rejection_rate: float) -> Tensor:
        """Return, for each class, the similarity below which a query is rejected as unknown.

        Args:
            false_rejection_rate: The target fraction of in-distribution images to reject.

        Raises:
            InputError: If there are too few example images to estimate the thresholds.
        """
        if false_rejection_rate not in self._thresholds_by_rate:
            self._thresholds_by_rate[false_rejection_rate] = self._estimate_thresholds(false_rejection_rate)
        return self._thresholds_by_rate[false_rejection_rate].clone()

    def _estimate_thresholds(self, false_rejection_rate: float) -> Tensor:
        if not self._has_example_images:
            raise InputError(
                "unknown images are detected by their similarity to the example images, and there are none; "
                "add some"
            )
        sizes = self.examples.group_counts
        if self.has_held_out_similarities:
            similarities, reference_sizes = self.similarities, sizes[sizes > 1]
        else:
            similarities, reference_sizes = self.scorer.config.similarities, sizes.new_ones(1)
        if not similarities:
            raise InputError(
                f"detecting unknown images takes {MIN_HELD_OUT_COUNT} examples whose class has another "
                "group, to estimate the threshold; add independent examples, not near-duplicates"
            )
        return compute_rejection_thresholds(
            similarities, false_rejection_rate, reference_sizes, sizes, self._distance_decay
        )

    def compute_similarity(self, queries: Tensor, classes: Tensor) -> Tensor:
        """Return each query's similarity to each of its `classes` [Q, K]; NaN for a class without images."""
        if not self._has_example_images:
            return queries.new_full(classes.shape, math.nan)
        return self._example_index.compute_similarity(queries, classes)

    def compute_top_class_similarity(self, queries: Tensor, logits: Tensor) -> Tensor:
        """Return each query's similarity [Q] to the class with the highest of its `logits`."""
        return self.compute_similarity(queries, self.support_classes[logits.argmax(1, keepdim=True)])[:, 0]

    @property
    def _has_example_images(self) -> bool:
        return bool(self.states) and not self.scorer.config.attributes

    @cached_property
    def _example_index(self) -> NearestExampleIndex:
        return NearestExampleIndex(self.examples, self.scorer.feature_group_count)

    @cached_property
    def _distance_decay(self) -> float:
        return estimate_distance_decay(self.examples, self.scorer.feature_group_count)
