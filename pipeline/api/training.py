"""`pipeline.train`: the steps of the `train` stage, without DVC or MLflow."""

import os
from typing import Any

from torch import nn

from ..core.constants import CUSTOM_MODULE_NAME
from ..core.errors import InputError
from ..core.formatting import format_list
from ..core.io import expand_user_path, hash_values
from ..data.config import DataParams, EpisodeParams
from ..data.episodes import sample_validation_index
from ..data.hashes import FileHashCache
from ..data.labeled_images import NamedImage
from ..data.preprocessing import create_split, resolve_training_views
from ..data.sources.arrays import list_array_files, load_labeled_images, read_labeled_arrays
from ..model.config import ModelParams
from ..model.model import Model
from ..training.augmentation import Transform
from ..training.config import TrainParams
from ..training.trainer import Trainer
from .inputs import LabeledData, convert_support, validate_deterministic_dataset
from .keywords import create_image_transform, parse_keywords

type ImagesByLabel = dict[Any, list[NamedImage]]

CLASSES_PER_VALIDATION_CLASS = 6
MIN_VALIDATION_CLASSES = 2


def train(
    data: LabeledData,
    encoder: str | nn.Module = "auto",
    *,
    validation: LabeledData | None = None,
    transform: Transform | None = None,
    seed: int = 0,
    **params: object,
) -> Model:
    """Train a model on episodes.

    Args:
        data: The training classes, in any form that `Classifier` takes as `support`.
        encoder: An encoder's name, or a module that takes images [N, channels, size, size] in 0..1. A module
            is trained in place, and stays on the training device.
        validation: Other classes to validate on. By default, a sixth of the classes of `data` is held out.
            If `data` is .npz arrays that are split by class, their own splits are used.
        transform: Augments a training image each time it is sampled. It maps a float tensor
            [channels, size, size] in 0..1 to another. With it, `augment` defaults to False.
        seed: The seed of the initial weights and the training episodes.
        **params: Keys of the sections `data`, `model` and `train` of params.yaml.

    Returns:
        The model, with the weights that had the best validation accuracy. Its `learning_curve` is a list of
        dicts with `episode`, and any of `loss`, `loss/NAME` for each named term, and `val_accuracy`.

    Raises:
        InputError: If an argument is invalid, or `validation` shares a class with `data`.

    Example:
        >>> pipeline.train("known/", "conv4", kind="drawings", episodes=500).save("my-model")
    """
    if not isinstance(encoder, str | nn.Module):
        raise InputError(f"encoder must be a name or an nn.Module, not of type {type(encoder).__name__}")
    if not (transform is None or callable(transform)):
        raise InputError(f"transform must be a function of one image, not of type {type(transform).__name__}")
    module, name = (encoder, CUSTOM_MODULE_NAME) if isinstance(encoder, nn.Module) else (None, encoder)
    data_params, model_params, train_params = parse_keywords(
        train,
        {"augment": transform is None} | params | {"encoder": name},
        DataParams,
        ModelParams,
        TrainParams,
    )
    validate_deterministic_dataset(data)
    preprocessing = create_image_transform(data_params, name)
    classes, validation_classes = _read_classes(data, validation, data_params)
    if shared_labels := [str(label) for label in classes if label in validation_classes]:
        raise InputError(
            f"data and validation must have disjoint classes; both have:{format_list(shared_labels, 10)}"
        )
    views = resolve_training_views(data_params, default=False)
    training_split = create_split(classes, preprocessing, "the training data", views)
    validation_split = create_split(validation_classes, preprocessing, "the validation data")
    validation_index = sample_validation_index(validation_split, EpisodeParams())
    trainer = Trainer.from_class_split(
        model_params, train_params, seed, training_split, validation_split, validation_index, module
    )
    if transform is not None and trainer.model.config.model.frozen:
        raise InputError("a frozen encoder embeds each image once; omit transform, or pass frozen=False")
    trainer.model.learning_curve = trainer.run(transform=transform)
    return trainer.model


def _read_classes(
    data: LabeledData, validation: LabeledData | None, params: DataParams
) -> tuple[ImagesByLabel, ImagesByLabel]:
    """Return the training classes and the validation classes."""
    splits = _read_array_splits(data)
    classes = splits.get("train") or convert_support(data, params.nested).group_by_label()
    if validation is not None:
        return classes, convert_support(validation, params.nested).group_by_label()
    if "val" in splits:
        return classes, splits["val"]
    shuffled_labels = sorted(classes, key=lambda label: hash_values(params.split_seed, label))
    count = max(MIN_VALIDATION_CLASSES, len(classes) // CLASSES_PER_VALIDATION_CLASS)
    return classes, {label: classes.pop(label) for label in shuffled_labels[:count]}


def _read_array_splits(data: LabeledData) -> dict[str, ImagesByLabel]:
    """Return the "train" and any "val" classes of .npz arrays, and nothing for other data."""
    if not (isinstance(data, str | os.PathLike) and list_array_files(path := expand_user_path(data))):
        return {}
    dataset = read_labeled_arrays(path, FileHashCache())
    if not dataset.is_split_by_class:
        return {"train": load_labeled_images(path, dataset.get_examples_and_tests()[0]).group_by_label()}
    if not dataset.splits["train"]:
        raise InputError(f"{data} has val and test splits but no train split; add one")
    return {
        name: load_labeled_images(path, split).group_by_label()
        for name, split in dataset.splits.items()
        if name != "test"
    }
