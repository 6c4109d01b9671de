"""The model side of a labeling session: from a snapshot of the decisions to heads and suggestions."""

import functools
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from ..core.errors import InputError
from ..data.unlabeled import MAX_UNLABELED_COUNT
from ..methods.method import rank_within_class
from ..model.embeddings import LabeledEmbeddings
from ..model.fitting import fit_head
from ..model.head import Head
from ..model.model import Model
from ..model.serialization import ModelAndHead
from ..model.text_prior import compute_effective_shot
from ..prediction.sample_selection import select_samples
from .assessment import Assessment, assess_head
from .image_pool import ImagePool
from .label_file import LabelFile, Row

logger = logging.getLogger(__name__)

MAX_RESERVED_COUNT = 30  # the images that are next in the random sample are not suggested
MAX_RESERVED_FRACTION = 0.25
MAX_CANDIDATES = 1000  # a larger pool is sampled anew for each batch, which bounds the latency
MAX_PREVIEW_EXAMPLES = 600  # likewise; the latest of each class are kept, so a small class stays whole

type Predictions = dict[str, tuple[str, float]]  # the label and its probability, by image name


@dataclass
class Snapshot:
    """The decisions at one moment, so that fitting holds no lock. It has only embedded images."""

    classes: list[str]
    examples: dict[str, Row]
    sample: set[str]  # the examples that are a uniform random sample
    undecided: list[str] = field(compare=False)  # in random order


class Learner:
    """Fits heads to the rows of `file`, with the embeddings of `pool`."""

    def __init__(self, pool: ImagePool, file: LabelFile, seed: int) -> None:
        self.model, self.pool, self.file = pool.model, pool, file
        self._rng, self._calibration_factor = np.random.default_rng(seed), 1.0
        self._get_name_embeddings = functools.lru_cache(1)(self._embed_names)
        self._text_tower_lock = threading.Lock()  # each thread would load a copy

    def select_images(self, snapshot: Snapshot, count: int) -> list[str]:
        """Select independently of the random sample: neither its labels nor its next images take part.

        The selection would otherwise avoid the sample's neighbors, which biases the held-out accuracy low.
        """
        reserved_count = min(MAX_RESERVED_COUNT, int(MAX_RESERVED_FRACTION * len(snapshot.undecided)))
        if not count or not (candidates := snapshot.undecided[reserved_count:]):
            return []
        if len(candidates) > MAX_CANDIDATES:
            candidates = [candidates[row] for row in self._rng.choice(len(candidates), MAX_CANDIDATES, False)]
        examples = {name: row for name, row in snapshot.examples.items() if name not in snapshot.sample}
        head = self._fit_preview_head(replace(snapshot, examples=examples))
        rows = select_samples(self.model.scorer, self.pool.gather_images(candidates), count, head)
        return [candidates[row] for row in rows]

    def predict_labels(self, snapshot: Snapshot, names: Sequence[str]) -> Predictions:
        """Predict the images, unless there are fewer than two classes to choose from."""
        if not names or not (head := self._fit_preview_head(snapshot)) or len(head.examples.labels) < 2:
            return {}
        top = head.compute_probabilities(self.pool.gather_images(names).embeddings).max(1)
        labels = [head.examples.labels[index] for index in top.indices.tolist()]
        return dict(zip(names, zip(labels, top.values.tolist(), strict=True), strict=True))

    def assess_labels(self, snapshot: Snapshot) -> Assessment:
        """Cross-validate, and keep the calibration for later predictions."""
        # Two labels for one image are an error only when saving.
        names = {self.pool.images[name].pixel_hash: name for name in snapshot.examples}.values()
        rows = {name: snapshot.examples[name] for name in names}
        if len({row.label for row in rows.values()}) < 2:
            return Assessment()
        _, head = self._fit_calibrated_head(replace(snapshot, examples=rows))
        own_scale = head.scorer.get_logit_scale(compute_effective_shot(head.examples.class_sizes))
        self._calibration_factor = head.logit_scale / own_scale
        return assess_head(head, snapshot.sample, self._calibration_factor)

    def fit_classifier(self, snapshot: Snapshot) -> ModelAndHead:
        """Fit the classifier to save, with self-training on the undecided images."""
        if not snapshot.examples:
            raise InputError("there are no labeled images yet; label some first")
        unlabeled = self.pool.gather_images(snapshot.undecided[:MAX_UNLABELED_COUNT])
        return ModelAndHead(*self._fit_calibrated_head(snapshot, unlabeled))

    def _fit_calibrated_head(
        self, snapshot: Snapshot, unlabeled: LabeledEmbeddings | None = None
    ) -> tuple[Model, Head]:
        groups, group_sources = self.file.find_declared_groups(snapshot.examples)
        examples = self._gather_examples(snapshot).attach_metadata(
            list(snapshot.examples), groups, group_sources
        )
        # If the class names could not be embedded, `fit_head` must not try again.
        has_failed = self.model.uses_class_names and examples.name_embeddings is None
        model = self.model.copy_without_names() if has_failed else self.model
        return model, fit_head(model, examples, self.file.groups != "none", unlabeled)

    def _fit_preview_head(self, snapshot: Snapshot) -> Head | None:
        """Fit once, and reuse the last calibration."""
        if not (examples := self._gather_examples(snapshot)).labels:
            return None
        if len(examples) > MAX_PREVIEW_EXAMPLES:
            ages = rank_within_class(examples.targets.flip(0)).flip(0)
            examples = examples[ages.argsort(stable=True)[: max(MAX_PREVIEW_EXAMPLES, len(examples.labels))]]
        head = Head.fit_uncalibrated(self.model.scorer, examples)
        head.logit_scale *= self._calibration_factor
        return head

    def _gather_examples(self, snapshot: Snapshot) -> LabeledEmbeddings:
        """A class without examples is included only if the model can use its name."""
        names, labels = list(snapshot.examples), [row.label for row in snapshot.examples.values()]
        with self._text_tower_lock:
            name_embeddings = self._get_name_embeddings(tuple(sorted(snapshot.classes)))
        classes = sorted(set(labels) if name_embeddings is None else snapshot.classes)
        indices, images = (
            {label: index for index, label in enumerate(classes)},
            self.pool.gather_images(names),
        )
        targets = images.targets.new_tensor([indices[label] for label in labels])
        return replace(images, labels=classes, targets=targets, name_embeddings=name_embeddings)

    def _embed_names(self, classes: tuple[str, ...]) -> Tensor | None:
        if not (self.model.uses_class_names and classes):
            return None
        try:
            name_embeddings = self.model.embed_names(classes)
        except InputError as error:
            logger.warning(f"the class names are not used: {error}")
            return None
        return name_embeddings if len(name_embeddings.unique(dim=0)) == len(classes) else None
