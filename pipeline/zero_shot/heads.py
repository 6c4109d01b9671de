"""What all zero-shot heads share: their input data, their construction, and their export as a model."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.formatting import format_list
from ..data.images.transform import ImageTransform
from ..encoders.features import Features
from ..methods.attributes import AttributePrototypes, SeenClassDiscount
from ..methods.method import Setup
from ..model.config import ModelConfig, ModelParams, ResolvedModelParams, ZeroShotHeadConfig
from ..model.model import Model

FEATURE_CHUNK_SIZE = 4096

type Hyperparameters = dict[str, float]  # the keys are stored in run.json


@dataclass
class ClassSubset:
    """The data of some classes. Fitting receives only such subsets, so test classes cannot leak into it."""

    features: Tensor  # [images, views, D], ordered by class
    labels: Tensor  # [images], indices into this subset's classes
    attributes: Tensor  # [classes, A]
    name_embeddings: Tensor  # [classes, W]; W is 0 without a text encoder

    @classmethod
    def from_features(cls, data: Features, class_names: list[str], image_mask: Tensor | None = None) -> Self:
        """Select classes from a data set.

        Args:
            data: The features of the whole data set.
            class_names: The classes, in label order.
            image_mask: [images of `data`], true for those that may be selected. By default, all.

        Raises:
            InputError: If a class has no attributes.
        """
        if missing := [name for name in class_names if name not in data.attributes]:
            raise InputError(
                "zero_shot.attributes must name a table with a row for each class; "
                f"add:{format_list(missing)}"
            )
        class_to_index = {name: index for index, name in enumerate(data.classes)}
        class_indices = [class_to_index[name] for name in class_names]
        subset_labels = torch.full((len(data.classes),), -1)
        subset_labels[class_indices] = torch.arange(len(class_indices))
        labels = subset_labels[data.labels]
        rows = (labels >= 0 if image_mask is None else (labels >= 0) & image_mask).nonzero()[:, 0]
        rows = rows[labels[rows].argsort(stable=True)]
        return cls(
            features=data.values[rows],
            labels=labels[rows],
            attributes=torch.tensor(np.array([data.attributes[name] for name in class_names], np.float32)),
            name_embeddings=data.name_embeddings[class_indices],
        )

    @property
    def class_vectors(self) -> Tensor:
        """[classes, A + W], which a head takes as its support set."""
        return torch.cat([self.attributes, self.name_embeddings], dim=1)

    @torch.no_grad()
    def compute_logits(self, head: AttributePrototypes, queries: Tensor) -> Tensor:
        """Return the logits [N, classes] of `queries` [N, D] among these classes."""
        return head(self.class_vectors[None], torch.arange(len(self.attributes)), queries[None])[0]

    def compute_class_accuracies(self, head: AttributePrototypes) -> Tensor:
        """Return each class's accuracy [classes], on the first view of its images."""
        correct = torch.empty(len(self.labels), dtype=torch.bool)
        for start in range(0, len(correct), FEATURE_CHUNK_SIZE):
            chunk = slice(start, start + FEATURE_CHUNK_SIZE)
            predictions = self.compute_logits(head, self.features[chunk, 0]).argmax(1)
            correct[chunk] = predictions == self.labels[chunk]
        return torch.bincount(self.labels, correct.double()) / torch.bincount(self.labels)


class TuningResult(NamedTuple):
    """The hyperparameters that are best on validation, and two heads that were fitted with them."""

    validation_head: AttributePrototypes  # on the training classes
    final_head: AttributePrototypes  # on the training and validation classes
    hyperparameters: Hyperparameters


@dataclass
class FittedHead:
    """A final head, with what was measured and selected on the validation classes."""

    head: AttributePrototypes
    logit_scale: float  # from temperature scaling
    val_accuracy: float
    hyperparameters: Hyperparameters


def create_head(
    seen: ClassSubset, distance: str, output_dim: int, anchor_count: int = 0
) -> AttributePrototypes:
    """Create an unfitted head for the dimensions of `seen`.

    Args:
        seen: The classes that it will be fitted on.
        distance: The name of the distance between queries and prototypes.
        output_dim: The dimension of the space in which they are compared.
        anchor_count: The number of classes in the attribute kernel, or 0 for a linear map of the attributes.
    """
    params = ModelParams.model_validate({"distance": distance, "temperature": False})
    setup = Setup(params, (seen.features.shape[-1],), 1)
    attribute_count, name_dim = seen.attributes.shape[1], seen.name_embeddings.shape[1]
    return AttributePrototypes(setup, attribute_count, output_dim, anchor_count, bool(anchor_count), name_dim)


def build_zero_shot_model(data: Features, fitted: FittedHead, method: str) -> Model:
    """Combine the encoder that produced `data` and a fitted head into a model that can be saved."""
    params = {
        "method": method,
        "distance": fitted.head.distance.name,
        "temperature": False,
        "encoder": data.provenance["encoder"],
        "frozen": True,
    }
    config = ModelConfig(
        model=ResolvedModelParams.model_validate(params),
        preparation=ImageTransform(**data.preparation),
        architecture=data.architecture,
        rounded="names" in data.provenance,
        calibration={"1": fitted.logit_scale},
        trained_on=data.provenance["data"],
        classifies_from=ZeroShotHeadConfig(
            names=data.attribute_names,
            space=fitted.head.class_map.out_features,
            anchors=len(getattr(fitted.head.describe, "anchors", ())),
            discount=isinstance(fitted.head.discount, SeenClassDiscount),
            reader=data.provenance.get("names", ""),
            name_width=data.name_embeddings.shape[1],
        ),
    )
    model = Model(config)
    model.encoder.load_state_dict(data.encoder_weights)
    model.method = fitted.head
    return model
