"""The model: an encoder with a few-shot method."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from ..core.device import get_module_device
from ..data.images.transform import apply_dihedral_transform
from ..data.split import Split
from ..encoders.factory import build_encoder, embed_pixels, infer_output_shape
from ..encoders.pretrained import OutputMode, find_pretrained_encoders
from ..encoders.text import embed_class_names
from ..methods import METHODS
from ..methods.attributes import AttributePrototypes
from ..methods.method import Method, Setup
from ..methods.nearest_patch import NearestPatch
from .config import ModelConfig
from .scorer import Scorer
from .storage import Revision
from .training_hashes import TrainingHashes


class Model(nn.Module):
    """An encoder and a method. The submodule names `encoder` and `method` are keys of model.safetensors.

    Attributes:
        config: Describes both, and the preprocessing.
        setup: What the method was built from.
        training_hashes: Hashes of the training and validation images.
        revision: The directory version that the model was loaded from. Shallow copies share it.
    """

    method: Method

    def __init__(self, config: ModelConfig, encoder: nn.Module | None = None) -> None:
        """Build the model in evaluation mode.

        Args:
            config: With resolved parameters.
            encoder: Replaces the one that `config` names. Its `requires_grad` flags are not modified.
        """
        super().__init__()
        if encoder is None:
            encoder = _create_configured_encoder(config)
        elif config.model.frozen:
            encoder = _copy_as_frozen(encoder)
        self.encoder = encoder.eval()
        self.config = config.model_copy(update={"architecture": getattr(self.encoder, "architecture", None)})
        feature_shape = infer_output_shape(self.encoder, config.preparation)
        group_count = getattr(self.encoder, "feature_group_count", 1)
        self.setup = Setup(config.model, feature_shape, config.shot, config.model.options, group_count)
        if (head := config.classifies_from).kind == "attributes":
            self.method = AttributePrototypes(
                self.setup, len(head.names), head.space, head.anchors, head.discount, head.name_width
            )
        else:
            self.method = _get_method_class(config)(self.setup)
        self.training_hashes = TrainingHashes()
        self.revision: Revision | None = None
        self.learning_curve: list[dict[str, float]] = []  # set by `pipeline.train`, and not saved
        self.set_embedding_cache(bool(config.model.frozen))
        self.eval()

    def set_embedding_cache(self, enabled: bool) -> None:
        """Enable or disable a pretrained encoder's cache. Built-in encoders are faster than reading it."""
        for submodule in find_pretrained_encoders(self.encoder):
            submodule.use_cache = enabled

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return get_module_device(self)

    @property
    def embedding_dim(self) -> int:
        """The embedding dimension D, summed over the views."""
        return self.setup.embedding_dim * len(self.config.views)

    def embed(self, pixels: np.ndarray) -> Tensor:
        """Embed uint8 images [N, H, W, C] as [N, D], concatenating the embeddings of their views."""
        views = (apply_dihedral_transform(pixels, view) for view in self.config.views)
        return torch.cat([embed_pixels(self.encoder, view, self.device) for view in views], dim=1)

    @property
    def uses_class_names(self) -> bool:
        """Whether the method supports a text prior, the encoder has a text tower, and names are enabled."""
        return bool(
            self.method.uses_feature_groups
            and "text" in (self.config.architecture or {})
            and self.config.model.names
        )

    def copy_with_config(self, config: ModelConfig) -> Self:
        """Return a shallow copy that shares the weights.

        Args:
            config: The copy's config, which must describe the same encoder and method.
        """
        model = copy.copy(self)
        # Copy the registries, so that assigning a submodule affects only one of the two models.
        vars(model).update(
            {key: value.copy() for key, value in vars(self).items() if isinstance(value, dict)}
        )
        model.config = config
        return model

    def copy_without_names(self) -> Self:
        """Return a shallow copy that does not use class names."""
        params = self.config.model.model_copy(update={"names": False})
        return self.copy_with_config(self.config.model_copy(update={"model": params}))

    def embed_names(self, labels: Sequence[str]) -> Tensor:
        """Return the normalized text embeddings of class names, one row for each."""
        return embed_class_names((self.config.architecture or {})["text"], labels, self.device)

    @property
    def scorer(self) -> Scorer:
        """The method with the current config, without the encoder."""
        return Scorer(self.method, self.config, self.setup.feature_group_count, self.training_hashes)

    def record_training_data(self, training: Split, validation: Split | None = None) -> None:
        """Add the image hashes and training class names to those that the leakage checks use."""
        self.training_hashes += TrainingHashes.from_splits(training, validation)
        names = list(dict.fromkeys(self.config.class_names + training.class_names))
        self.config = self.config.model_copy(update={"class_names": names})

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Save the model, atomically replacing any model or classifier in `directory`.

        Raises:
            InputError: If the directory holds other files, or another writer has changed it since this
                model was loaded from it.
        """
        from .serialization import save_model  # which imports this module

        save_model(self, directory)

    @staticmethod
    def load(directory: str | os.PathLike[str]) -> Model:
        """Load the model in `directory` into CPU memory.

        Raises:
            InputError: If the directory holds no model, or a damaged one.
        """
        from .serialization import load_model

        return load_model(Path(directory), torch.device("cpu")).model


def _get_method_class(config: ModelConfig) -> type[Method]:
    return NearestPatch if config.detects_anomalies else METHODS[config.model.method]


def _create_configured_encoder(config: ModelConfig) -> nn.Module:
    output: OutputMode = (
        "raw"
        if config.attributes
        else "feature_groups"
        if _get_method_class(config).uses_feature_groups
        else "pooled"
    )
    image_text_encoder_name = getattr(config.classifies_from, "reader", "")
    encoder = build_encoder(
        config.model.encoder,
        config.preparation,
        config.architecture,
        output,
        config.rounded,
        image_text_encoder_name,
    )
    for pretrained in find_pretrained_encoders(encoder):
        # A zero-shot head is fitted on features that are never quantized.
        pretrained.allow_int8 = config.rounded and config.allow_int8 and not config.attributes
    return encoder.requires_grad_(not config.model.frozen)


def _copy_as_frozen(module: nn.Module) -> nn.Module:
    """Return a copy whose parameters share `module`'s memory but require no gradient."""
    frozen_parameters = {
        id(parameter): nn.Parameter(parameter.detach(), requires_grad=False)
        for parameter in module.parameters()
    }
    return copy.deepcopy(module, memo=frozen_parameters)
