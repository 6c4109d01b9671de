"""`Classifier` as a scikit-learn estimator."""

import copy
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from .api.arrays import is_missing
from .api.classifier import Classifier
from .api.inputs import Images, list_samples
from .api.resolution import ModelSource, load_named_model, resolve_device, resolve_model_name
from .core.errors import InputError
from .model.model import Model

__all__ = ["FewShotClassifier"]

MAX_CACHED_MODELS = 2


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of images. Its clones share one encoder, which `fit` does not modify.

    Args:
        model: As for `Classifier`. Of a saved classifier, only the encoder is used.
        names: Whether to use the class names as a text prior, if the encoder has a text tower.
        device: "auto", "cpu", "cuda" or "mps".

    Attributes:
        classes_: The sorted labels, in the column order of `predict_proba`.
        classifier_: The fitted `Classifier`.

    Example:
        >>> cross_val_score(FewShotClassifier("photos"), paths, labels, cv=GroupKFold(3), groups=patients)
    """

    __metadata_request__fit = {"groups": True}

    def __init__(self, model: ModelSource | None = None, *, names: bool = True, device: str = "auto") -> None:
        self.model = model
        self.names = names
        self.device = device

    def __sklearn_clone__(self) -> Self:
        """Share `model`, since the default would deep-copy its weights for each fold."""
        without_model = copy.copy(self).set_params(model=None)
        return BaseEstimator.__sklearn_clone__(without_model).set_params(model=self.model)

    def fit(self, X: Images, y: ArrayLike, groups: Iterable[object] | None = None) -> Self:
        """Embed the examples, then fit and calibrate a head.

        Args:
            X: A list, array or Series of paths, PIL images or arrays, or a table with a column of them.
            y: The label of each image, of any sortable type.
            groups: The group of each image. Calibration holds out a group's images together.

        Returns:
            This estimator.

        Raises:
            InputError: If an image is unreadable, a label is missing, or the lengths differ.

        Example:
            >>> estimator = FewShotClassifier().fit(["kiwi.jpg", "lime.jpg"], ["kiwi", "lime"])
        """
        if not isinstance(self.names, bool | np.bool):
            raise InputError(f"names must be True or False, not {self.names!r}")
        targets = column_or_1d(y, warn=True)
        if any(map(is_missing, targets.tolist())):
            raise InputError("y has missing labels; remove those samples")
        classes, class_indices = np.unique(targets, return_inverse=True)
        # A Classifier takes only integers and nonempty strings. Indices have the same sort order.
        is_supported = all(isinstance(label, str | int) and label != "" for label in classes.tolist())
        classifier = Classifier(
            (list_samples(X), targets if is_supported else class_indices),
            self._resolve_model(),
            names=self.names,
            groups="auto" if groups is None else groups,
            device=self.device,
        )
        if classifier.model.config.detects_anomalies:
            raise InputError("the model `anomaly` has no class probabilities; use pipeline.Classifier")
        self.classifier_, self.classes_ = classifier, classes
        return self

    def predict_proba(self, X: Images) -> np.ndarray:
        """Compute the probability of each class.

        Args:
            X: See `fit`.

        Returns:
            An array [images, classes], with columns in the order of `classes_`.

        Example:
            >>> confidence = estimator.predict_proba(["new.jpg"]).max(axis=1)
        """
        check_is_fitted(self)
        return self.classifier_.predict_proba(list_samples(X))

    def predict(self, X: Images) -> np.ndarray:
        """Classify images.

        Args:
            X: See `fit`.

        Returns:
            The most probable label of each image, with the dtype of `classes_`.

        Example:
            >>> [label] = estimator.predict(["new.jpg"])
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _resolve_model(self) -> ModelSource:
        if not isinstance(self.model, str | os.PathLike | None):
            return self.model
        name = resolve_model_name(self.model)
        files = sorted(Path(name).absolute().glob("*.*"))  # none for a pretrained encoder's name
        version = tuple((path, path.stat().st_mtime_ns) for path in files if path.is_file())
        return _load_cached_model(name, resolve_device(self.device), version)


@functools.lru_cache(MAX_CACHED_MODELS)
def _load_cached_model(name: str, device: torch.device, version: tuple[tuple[Path, int], ...]) -> Model:
    """`version` is only part of the cache key, so that an overwritten directory is loaded again."""
    return load_named_model(name, device).model
