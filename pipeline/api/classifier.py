"""Classifying new images from a few examples, from class names, or from class attributes."""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, Self

import numpy as np
from torch import Tensor

from ..core.errors import InputError, format_argument
from ..core.formatting import format_count
from ..core.io import expand_user_path
from ..data.drawings.photo_detection import warn_if_mostly_photographs
from ..data.images.batching import DecodeResult, collate_results
from ..data.labeled_images import Label, LabeledImages, sort_labels
from ..encoders.extraction import decode_query_batches
from ..model import editing
from ..model.embeddings import LabeledEmbeddings
from ..model.fitting import disable_names, fit_head
from ..model.head import Head
from ..model.serialization import ModelAndHead, save_model
from ..model.storage import resolve_output_directory
from ..prediction.output import FailedPrediction, Prediction, raise_after_successes
from .attributes import ClassAttributes, convert_class_attributes
from .inputs import (
    Groups,
    Images,
    LabeledData,
    StrPath,
    are_groups_enabled,
    convert_fraction,
    convert_label,
    convert_support,
    iter_named_images,
)
from .resolution import ModelSource, SupportKind, resolve_model
from .unlabeled import embed_unlabeled_images, list_unlabeled_images

type ErrorMode = Literal["raise", "return"]
type _DecodedBatch = list[tuple[str, DecodeResult]]

_UPDATE_LOCK = threading.Lock()  # global: a lock attribute would make a Classifier impossible to copy


class Classifier:
    """A few-shot classifier, which embeds its examples once and then classifies any number of queries.

    Args:
        support: The labeled examples: a directory, a label table, a DataFrame, a mapping from labels to
            images, a pair (images, labels), or a PyTorch or Hugging Face data set. An image is a path, a PIL
            image, a file's bytes, an array or a tensor.
        model: The directory of a model or a saved classifier, an MLflow URI, a pretrained encoder's name,
            or the result of `train`. The default is the project's model, and outside a project `photos`.
            `anomaly` detects defects from normal examples alone, and gives them the label "".
        classes: The names of classes without examples, which are classified zero-shot.
        attributes: For a zero-shot model, instead of `support`: an attribute table, or a mapping from
            labels to attribute values.
        unlabeled: Images without labels, in any form that `predict` takes, for self-training. They may
            include the examples. The embeddings of at most 2,048 are kept, in place of a saved classifier's.
        names: Whether to use the class names as a text prior, if the encoder has a text tower.
        nested: Whether each subdirectory of a class directory is a separate class.
        groups: Groups of correlated examples, which stay in one fold during calibration: "auto", "none",
            a table's column, or a list with each image's group.
        unknown: See `set_thresholds`.
        target_precision: See `set_thresholds`.
        device: "auto", "cpu", "cuda" or "mps".

    Attributes:
        model: The model that embeds the images.
        head: The fitted head, with the examples' embeddings.
        replaced_labels: The labels of a saved classifier that `support` or `classes` replaced.

    Raises:
        InputError: If an argument is invalid, or is not the kind of input that the model takes.

    Example:
        >>> Classifier({"kiwi": ["kiwi.jpg"], "lime": ["lime.jpg"]}).predict("new.jpg")
    """

    def __init__(
        self,
        support: LabeledData | None = None,
        model: ModelSource | None = None,
        *,
        classes: Sequence[str] | None = None,
        attributes: ClassAttributes | None = None,
        unlabeled: Images | None = None,
        names: bool = True,
        nested: bool = False,
        groups: Groups = "auto",
        unknown: float | None = None,
        target_precision: float | None = None,
        device: str = "auto",
    ) -> None:
        unknown = convert_fraction("unknown", unknown)
        target_precision = convert_fraction("target_precision", target_precision)
        if attributes is not None and any(value is not None for value in (support, classes, unlabeled)):
            raise InputError(
                f"pass either support images or class attributes: {format_argument('attributes')} excludes "
                f"{format_argument('support')}, {format_argument('classes')} and "
                f"{format_argument('unlabeled')}"
            )
        if isinstance(classes, str) or not isinstance(classes, Iterable | None):
            raise InputError('classes must be a list of names, such as ["banana", "kiwi"]')
        images = LabeledImages() if support is None else convert_support(support, nested, groups)
        name_only_labels = [] if classes is None else list(map(convert_label, classes))
        images = LabeledImages(images.items, images.labels + name_only_labels, images.group_sources)
        support_kind: SupportKind = "names" if support is None and images.labels else "examples"
        loaded = resolve_model(model, device, support_kind if attributes is None else "attributes")

        self.replaced_labels = (
            list(map(str, loaded.head.examples.labels)) if loaded.head and images.labels else []
        )
        if support is not None or classes is not None or attributes is not None:
            loaded = ModelAndHead(loaded.model)
        self.model, saved_head = loaded if names or attributes is not None else disable_names(loaded)
        head = saved_head or self._fit_head(images, attributes, are_groups_enabled(groups))
        if unlabeled is not None:
            head = self._refit_with_unlabeled(head, unlabeled)
        self.head = _fit_thresholds(head, loaded.head or head, unknown, target_precision)

    def __repr__(self) -> str:
        classes = format_count(len(self.labels), "class")
        examples = format_count(len(self.head.examples.targets), "example")
        return f"<Classifier of {classes} from {examples}>"

    @classmethod
    def load(cls, directory: StrPath, device: str = "auto") -> Self:
        """Load a saved classifier.

        Args:
            directory: The directory that `save` or `fewshot fit` wrote.
            device: "auto" or a PyTorch device name.

        Returns:
            The classifier, with its saved head.

        Example:
            >>> classifier = Classifier.load("fruit")
        """
        return cls(model=directory, device=device)

    def save(self, directory: StrPath) -> None:
        """Save the classifier. The directory contains no images, and loads without network access.

        Args:
            directory: The output directory.

        Example:
            >>> classifier.save("fruit")
        """
        save_model(self.model, resolve_output_directory(directory), self.head)

    @property
    def labels(self) -> list[Label]:
        """The class labels, in the column order of `predict_proba`."""
        return self.head.examples.labels

    @property
    def calibrated(self) -> bool:
        """Whether the probabilities were calibrated on the examples, which requires a few per class."""
        return self.head.calibrated

    @property
    def unknown(self) -> float:
        """The stored false-rejection rate of open-set rejection, or 0."""
        return self.head.false_rejection_rate

    @property
    def target_precision(self) -> float:
        """The stored target precision, or 0."""
        return self.head.target_precision

    def set_thresholds(self, *, unknown: float | None = None, target_precision: float | None = None) -> Self:
        """Set when a prediction gets the label "". This is saved, and refitted whenever the examples change.

        Args:
            unknown: Reject images of other classes, at this target false-rejection rate on in-distribution
                images. 0 turns that off, and None keeps the stored value.
            target_precision: Reject the least probable predictions, so that this fraction of the others is
                correct, at 95% confidence. 0 turns that off, and None keeps the stored value.

        Returns:
            This classifier.

        Raises:
            InputError: If the examples are too few for a target. The message says how many are needed.

        Example:
            >>> classifier.set_thresholds(unknown=0.05)
        """
        unknown = convert_fraction("unknown", unknown)
        target_precision = convert_fraction("target_precision", target_precision)
        with _UPDATE_LOCK:
            self.head = _fit_thresholds(self.head, self.head, unknown, target_precision)
        return self

    def add(
        self,
        support: LabeledData | Label,
        images: Images | None = None,
        *,
        nested: bool = False,
        groups: Groups = "auto",
    ) -> Self:
        """Add examples of existing or new classes, and refit the head. Only the new images are embedded.

        Args:
            support: Labeled examples in any form that the constructor takes, or the label of `images`.
            images: The images of one class.
            nested: Whether each subdirectory of a class directory is a separate class.
            groups: The groups of the new examples, as for the constructor.

        Returns:
            This classifier.

        Raises:
            InputError: If an image is invalid, or a stored threshold can no longer be supported. Here and in
                the other edits, the classifier is then unchanged.

        Example:
            >>> classifier.add("plum", ["plum1.jpg", "plum2.jpg"]).add("more_examples/")
        """
        if self.model.config.attributes:
            raise InputError("this model classifies from class attributes, so it takes no examples")
        labeled_data = support if images is None else {convert_label(support): images}
        new_images = convert_support(labeled_data, nested, groups).match_labels(self.labels)
        new_examples = LabeledEmbeddings.from_images(self.model, new_images)

        def append_examples(examples: LabeledEmbeddings) -> LabeledEmbeddings:
            labels = sort_labels(examples.labels + new_images.labels)
            return examples.relabel(labels).concatenate(new_examples.relabel(labels))

        return self._update_examples(append_examples, are_groups_enabled(groups))

    def relabel(self, example: Images, label: Label) -> Self:
        """Change the label of an example, and refit the head. A class that loses its last example is removed.

        Args:
            example: The image or, if its file is gone, its former name or path.
            label: A new or existing class.

        Returns:
            This classifier.

        Raises:
            InputError: If `example` does not identify exactly one of the examples.

        Example:
            >>> classifier.relabel("plum1.jpg", "kiwi")
        """

        def find_row(examples: LabeledEmbeddings) -> int:
            if isinstance(example, str | os.PathLike) and not expand_user_path(example).exists():
                return editing.find_row_by_path(examples, os.fspath(example))
            if len(images := list(iter_named_images(example))) != 1:
                raise InputError(f"example must be one image, not {len(images)}")
            return editing.find_row_by_pixels(examples, images[0], self.model.config.preparation)

        label = convert_label(label)
        return self._update_examples(lambda old: editing.relabel_example(old, find_row(old), label))

    def rename_class(self, label: Label, new_label: Label) -> Self:
        """Rename a class, and refit the head. The text prior follows the new name.

        Args:
            label: An existing class.
            new_label: If this class exists too, the two are merged.

        Returns:
            This classifier.

        Example:
            >>> classifier.rename_class("plum", "damson")
        """
        return self._update_examples(lambda old: editing.rename_class(old, label, convert_label(new_label)))

    def remove_class(self, label: Label) -> Self:
        """Remove a class with its examples, and refit the head.

        Args:
            label: An existing class, but not the only one.

        Returns:
            This classifier.

        Example:
            >>> classifier.remove_class("damson")
        """
        return self._update_examples(lambda old: editing.remove_class(old, label))

    def predict(
        self, queries: Images, top_k: int = 1, unknown: float | None = None, *, errors: ErrorMode = "raise"
    ) -> list[Prediction]:
        """Classify images.

        Args:
            queries: An image, a directory, a DataFrame, a data set, or an iterable of images and directories.
            top_k: The number of classes in each prediction's `top`.
            unknown: The target false-rejection rate of open-set rejection, in place of the stored one; 0
                turns it off. A rejected image gets the label "".
            errors: "raise" for an unreadable image, or "return" a prediction with the cause in its `error`.

        Returns:
            One prediction for each image, in input order.

        Raises:
            InputError: If an argument is invalid, if an image is unreadable and `errors` is "raise", or if
                the classifier has one class and open-set rejection is off.

        Example:
            >>> [prediction] = classifier.predict("new.jpg", top_k=2, unknown=0.05)
        """
        return list(self.stream(queries, top_k, unknown, errors=errors))

    def stream(
        self, queries: Images, top_k: int = 1, unknown: float | None = None, *, errors: ErrorMode = "raise"
    ) -> Iterator[Prediction]:
        """Classify images lazily, in constant memory.

        Args:
            queries: See `predict`.
            top_k: See `predict`.
            unknown: See `predict`.
            errors: See `predict`.

        Returns:
            An iterator of predictions. If any images are unreadable and `errors` is "raise", it raises
            `InputError` after it has yielded all the others.

        Example:
            >>> for prediction in classifier.stream("archive/"):
            ...     print(prediction.path, prediction.label)
        """
        if not isinstance(top_k, int | np.integer) or top_k < 1:
            raise InputError(f"top_k must be an integer of at least 1, not {top_k!r}")
        if errors not in ("raise", "return"):
            raise InputError(f'errors must be "raise" or "return", not {errors!r}')
        head, class_count = self.head, len(self.head.examples.labels)  # `add` may replace self.head
        rate = head.false_rejection_rate if unknown is None else convert_fraction("unknown", unknown)
        if class_count == 1 and not rate:
            raise InputError(
                "with one class, every image would get its label; add a class, or enable open-set rejection "
                f"with {format_argument('unknown', 0.05)}"
            )
        thresholds = head.compute_thresholds(rate).tolist() if rate else [-math.inf] * class_count
        batches = self._decode_queries(queries, errors)
        predictions = self._iter_predictions(head, batches, min(top_k, class_count), thresholds)
        return raise_after_successes(predictions) if errors == "raise" else predictions

    def predict_proba(self, queries: Images) -> np.ndarray:
        """Compute the probability of each class.

        Args:
            queries: See `predict`.

        Returns:
            A float32 array [images, classes], with columns in the order of `labels`.

        Example:
            >>> confidence = classifier.predict_proba("new/").max(axis=1)
        """
        head = self.head
        rows = [
            head.compute_probabilities(embeddings).cpu().numpy()
            for embeddings in self._iter_embeddings(queries)
        ]
        return np.concatenate([np.empty((0, len(head.examples.labels)), np.float32), *rows])

    def embed(self, queries: Images) -> np.ndarray:
        """Compute the embeddings that the head classifies.

        Args:
            queries: See `predict`.

        Returns:
            A float32 array [images, embedding_dim].

        Example:
            >>> embeddings = classifier.embed(["a.jpg", "b.jpg"])
        """
        rows = [embeddings.cpu().numpy() for embeddings in self._iter_embeddings(queries)]
        return np.concatenate([np.empty((0, self.model.embedding_dim), np.float32), *rows])

    def _update_examples(
        self, update: Callable[[LabeledEmbeddings], LabeledEmbeddings], groups_enabled: bool | None = None
    ) -> Self:
        """Refit the head and its thresholds on the updated examples."""
        if self.model.config.attributes:
            raise InputError("this model classifies from class attributes; edit the attribute table instead")
        with _UPDATE_LOCK:
            examples = update(self.head.examples)
            groups_enabled = examples.groups_enabled if groups_enabled is None else groups_enabled
            pool = self.head.unlabeled.images if self.head.unlabeled else None
            head = fit_head(self.model, examples, groups_enabled, pool, self.head)
            self.head = _fit_thresholds(head, self.head)
        return self

    def _refit_with_unlabeled(self, head: Head, unlabeled: Images) -> Head:
        if self.model.config.attributes or len(head.support_classes) < 2:
            raise InputError(
                f"{format_argument('unlabeled')} needs example images of at least 2 classes; add some, or "
                "omit it"
            )
        pool = embed_unlabeled_images(self.model, list_unlabeled_images(unlabeled))
        return fit_head(self.model, head.examples, head.examples.groups_enabled, pool)

    def _fit_head(
        self, images: LabeledImages, attributes: ClassAttributes | None, groups_enabled: bool
    ) -> Head:
        is_zero_shot = bool(self.model.config.attributes)
        if is_zero_shot != (attributes is not None):
            expected, name = (
                ("class attributes", "attributes") if is_zero_shot else ("support images", "support")
            )
            raise InputError(
                f"this model classifies from {expected}; pass {format_argument(name)}, or use another model"
            )
        if attributes is not None:
            return Head.fit(self.model.scorer, convert_class_attributes(self.model, attributes))
        if not images.labels:
            raise InputError(
                f"there are no classes; pass {format_argument('support')} or {format_argument('classes')}, "
                f"or set {format_argument('model')} to a saved classifier"
            )
        return fit_head(self.model, LabeledEmbeddings.from_images(self.model, images), groups_enabled)

    def _decode_queries(self, queries: Images, errors: ErrorMode = "raise") -> Iterator[_DecodedBatch]:
        images = iter_named_images(queries, defer_errors=errors == "return")
        transform = self.model.config.preparation
        if transform.kind == "drawings":
            images = warn_if_mostly_photographs(images)
        return decode_query_batches(images, transform, self.model.device)

    def _iter_embeddings(self, queries: Images) -> Iterator[Tensor]:
        return (self.model.embed(pixels) for _, pixels in collate_results(self._decode_queries(queries)))

    def _iter_predictions(
        self, head: Head, batches: Iterable[_DecodedBatch], top_k: int, thresholds: list[float]
    ) -> Iterator[Prediction]:
        """Yield one prediction for each image, readable or not."""
        for batch in batches:
            readable = [(path, result) for path, result in batch if not isinstance(result, Exception)]
            predictions = self._classify_batch(head, readable, top_k, thresholds)  # lazy, so it may be empty
            for path, result in batch:
                is_readable = not isinstance(result, Exception)
                yield next(predictions) if is_readable else FailedPrediction(path, str(result))

    def _classify_batch(
        self, head: Head, batch: list[tuple[str, np.ndarray]], top_k: int, thresholds: list[float]
    ) -> Iterator[Prediction]:
        paths, pixels = zip(*batch, strict=True)
        embeddings = head.embed_queries(self.model, np.stack(pixels))
        probabilities, top_indices = head.compute_probabilities(embeddings).topk(top_k)
        columns = (top_indices, probabilities, head.compute_similarity(embeddings, top_indices))
        for path, query, indices, values, similarities in zip(
            paths, embeddings, *map(Tensor.tolist, columns), strict=True
        ):
            top = [(head.examples.labels[i], value) for i, value in zip(indices, values, strict=True)]
            # The similarity to a class without examples is NaN, and so is never below the threshold.
            is_rejected = similarities[0] < thresholds[indices[0]] or values[0] < head.min_probability
            yield Prediction(path, top, similarities, not is_rejected, head.get_anomaly_map(query))


def _fit_thresholds(
    head: Head, previous: Head, unknown: float | None = None, target_precision: float | None = None
) -> Head:
    """Fit the thresholds of `head`. A target that is None comes from `previous`."""
    return head.fit_thresholds(
        previous.false_rejection_rate if unknown is None else unknown,
        previous.target_precision if target_precision is None else target_precision,
    )
