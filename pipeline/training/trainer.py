"""Setting up a training run: the initial model, the resolved parameters and the validator."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..core.config import Auto, resolve_auto
from ..core.constants import CUSTOM_MODULE_NAME, CurvePoint
from ..core.device import get_fastest_precision, select_device
from ..core.errors import InputError, summarize_error
from ..core.tensors import filter_state_dict_by_prefix
from ..data.episodes import Episodes, EpisodeShape, RequestedEpisodeShape, resolve_episode_shape
from ..data.split import Split
from ..encoders import ENCODERS, EPISODES
from ..encoders.pretrained import PretrainedEncoder
from ..model.config import ModelConfig, ModelParams, resolve_model_params
from ..model.embeddings import LabeledEmbeddings
from ..model.groups import assign_groups, sample_holdout
from ..model.model import Model
from ..model.open_set import DEFAULT_SIMILARITY_QUANTILES
from .augmentation import Transform
from .config import DEFAULT_WEIGHT_DECAYS, ResolvedTrainParams, TrainParams
from .loop import train_model
from .memory import validate_episode_memory
from .validation import EpisodeValidator, ImageValidator, Validator

logger = logging.getLogger(__name__)

VALIDATION_FRACTION = 0.25  # fraction of each class's groups, in a split by image
LR_MULTIPLIERS = {"adam": 1, "muon": 30, "sgd": 100}  # each default learning rate, relative to Adam's
METHOD_DEFAULT_KEYS = ("episodes", "way", "query", "optimizer", "lr", "weight_decay", "schedule")


@dataclass(frozen=True)
class TrainingDefaults:
    """What `auto` resolves to in one training regime. `Method.training_defaults` overrides these fields."""

    episodes: int
    way: int
    optimizer: str
    adam_lr: float
    max_epochs: int  # in a split by image, where a model soon overfits the few images
    query: int = 3
    schedule: str = "linear"
    lr: float | Auto = "auto"
    weight_decay: float | Auto = "auto"


FROM_SCRATCH_DEFAULTS = TrainingDefaults(4000, way=32, optimizer="muon", adam_lr=1e-3, max_epochs=200)
FROZEN_DEFAULTS = TrainingDefaults(2000, way=32, optimizer="adam", adam_lr=1e-3, max_epochs=200)
FINE_TUNING_DEFAULTS = TrainingDefaults(200, way=8, optimizer="adam", adam_lr=1e-5, max_epochs=10)


@dataclass
class Trainer:
    """One training run. Create it with `from_class_split` or `from_image_split`, and then call `run`."""

    model: Model
    split: Split  # the classes that episodes are sampled from
    validator: Validator | None
    params: ResolvedTrainParams
    seed: int

    @classmethod
    def from_class_split(
        cls,
        model_params: ModelParams,
        params: TrainParams,
        seed: int,
        train_split: Split,
        validation_split: Split,
        validation_episodes: list[Episodes],
        encoder: nn.Module | None = None,
    ) -> Self:
        """Train on the classes of `train_split`, and validate on episodes of the other split's classes.

        `encoder`, if given, replaces the one that `model_params` names.
        """
        model = _create_initial_model(model_params, params, seed, train_split, encoder)
        if params.include_validation:
            train_split = train_split.concatenate(validation_split)
        resolved_params = resolve_train_params(params, model, train_split)
        model.to(select_device(resolved_params.device))
        validator = None
        if not params.include_validation:
            validator = EpisodeValidator(model, validation_split, validation_episodes)
        return cls(model, train_split, validator, resolved_params, seed)

    @classmethod
    def from_image_split(
        cls,
        model_params: ModelParams,
        params: TrainParams,
        seed: int,
        split: Split,
        encoder: nn.Module | None = None,
    ) -> Self:
        """Train on all classes of `split`, and validate on held-out groups of each class's images.

        Raises:
            InputError: If fewer than 2 classes have enough images for an episode and for validation.
        """
        model = _create_initial_model(model_params, params, seed, split, encoder)
        model.to(select_device(params.device))
        if not _needs_training(params, model):
            return cls(model, split, None, resolve_train_params(params, model, split), seed)
        is_held_out = np.zeros(len(split.images), bool)
        if not params.include_validation:
            examples = LabeledEmbeddings.from_split(model, split, sharded=True)
            groups = assign_groups(model, examples, split.groups_enabled)[0]
            is_held_out = sample_holdout(groups, VALIDATION_FRACTION)
        train_split = split.select_images(~is_held_out, params.shot + 1)
        if len(train_split.class_names) < 2 or not (is_held_out.any() or params.include_validation):
            raise InputError(
                f"training requires 2 classes of {params.shot + 2} independent examples, in each fold too; "
                "add images, or use a frozen pretrained encoder, such as model.encoder: photos"
            )
        validator = ImageValidator(model, split, is_held_out) if is_held_out.any() else None
        return cls(model, train_split, validator, resolve_train_params(params, model, train_split), seed)

    def run(
        self,
        checkpoint_path: Path | None = None,
        on_point: Callable[[CurvePoint], None] = lambda point: None,
        transform: Transform | None = None,
    ) -> list[CurvePoint]:
        """Train `self.model` in place and return the learning curve. See `train_model`."""
        curve = train_model(
            self.model,
            self.split,
            self.validator,
            self.params,
            self.seed,
            checkpoint_path,
            on_point,
            transform,
        )
        self.model.set_embedding_cache(True)  # the weights are final, so embeddings may be cached
        return curve


def resolve_train_params(params: TrainParams, model: Model, split: Split) -> ResolvedTrainParams:
    """Replace each `auto` by the value for this model, training split and machine.

    Raises:
        InputError: If `split` cannot supply the episodes, an episode would not fit in memory, or
            a parameter does not apply to the model.
    """
    is_frozen = model.config.model.frozen
    if params.spliced and (is_frozen or model.method.training_classifier(1) is not None):
        raise InputError(
            "train.spliced requires episodic training of the encoder, which this model does not use; use 0"
        )
    if params.pretrain_steps and is_frozen:
        raise InputError("train.pretrain_steps trains the encoder; use 0, or set model.frozen to false")
    defaults = _get_training_defaults(model)
    episode_count, n_way, n_query = _resolve_episodes(params, model, split, defaults)
    device = select_device(params.device)
    allows_bfloat16 = model.config.rounded or not is_frozen
    values: dict[str, Any] = params.model_dump() | {
        "episodes": episode_count,
        "way": n_way,
        "query": n_query,
        "augment": params.augment and not is_frozen,  # a frozen encoder embeds each image once
        **_resolve_optimizer_params(params, defaults),
        "device": device.type,
        "precision": resolve_auto(
            params.precision, get_fastest_precision(device) if allows_bfloat16 else "float32"
        ),
    }
    resolved_params = ResolvedTrainParams.model_construct(**values)
    if episode_count or params.pretrain_steps:
        validate_episode_memory(model, resolved_params, device)
    return resolved_params


def _get_training_defaults(model: Model) -> TrainingDefaults:
    """Return the defaults of the model's regime, overridden by those that its method declares."""
    if model.config.model.frozen:
        defaults = FROZEN_DEFAULTS
    elif model.config.architecture is not None:
        defaults = FINE_TUNING_DEFAULTS
    else:
        episode_count = EPISODES.get(model.config.model.encoder, FROM_SCRATCH_DEFAULTS.episodes)
        defaults = replace(FROM_SCRATCH_DEFAULTS, episodes=episode_count)
    declared, source = (
        dict(model.method.training_defaults),
        f"{type(model.method).__name__}.training_defaults",
    )
    if unknown_keys := [key for key in declared if key not in METHOD_DEFAULT_KEYS]:
        raise InputError(
            f"{source} cannot set {unknown_keys[0]!r}; its keys are {', '.join(METHOD_DEFAULT_KEYS)}"
        )
    overrides = TrainParams.from_values(declared, source).model_dump(exclude_defaults=True)
    return replace(defaults, **overrides)


def _resolve_optimizer_params(params: TrainParams, defaults: TrainingDefaults) -> dict[str, Any]:
    optimizer = resolve_auto(params.optimizer, defaults.optimizer)
    if optimizer != defaults.optimizer:  # a method's values are tuned for its own optimizer
        if defaults.lr != "auto" and params.lr == "auto":
            logger.info(
                f"The method's lr of {defaults.lr:g} is for {defaults.optimizer}, so {optimizer} uses its "
                "own default. train.lr overrides that."
            )
        defaults = replace(defaults, lr="auto", weight_decay="auto")
    default_lr = resolve_auto(defaults.lr, defaults.adam_lr * LR_MULTIPLIERS[optimizer])
    default_weight_decay = resolve_auto(defaults.weight_decay, DEFAULT_WEIGHT_DECAYS[optimizer])
    schedule = resolve_auto(params.schedule, "step" if params.halve_every else defaults.schedule)
    if (schedule == "step") != bool(params.halve_every):
        raise InputError(
            f"train.schedule is {schedule} and train.halve_every is {params.halve_every}; halve_every must "
            "be positive for the schedule step, and 0 for any other"
        )
    return {
        "optimizer": optimizer,
        "lr": resolve_auto(params.lr, default_lr),
        "pretrain_lr": resolve_auto(params.pretrain_lr, default_lr),
        "weight_decay": resolve_auto(params.weight_decay, default_weight_decay),
        "schedule": schedule,
    }


def _needs_training(params: TrainParams, model: Model) -> bool:
    # If only a temperature is trainable, calibration fits it without any episodes.
    has_weights_to_train = not model.config.model.frozen or model.method.learns_comparison
    return bool(resolve_auto(params.episodes, has_weights_to_train) or params.pretrain_steps)


def _resolve_episodes(
    params: TrainParams, model: Model, split: Split, defaults: TrainingDefaults
) -> tuple[int, int, int]:
    """Return the number of episodes, of classes per episode, and of queries per class."""
    if not _needs_training(params, model):
        return 0, resolve_auto(params.way, defaults.way), resolve_auto(params.query, defaults.query)
    requested_shape = RequestedEpisodeShape(
        "auto" if params.way == "auto" else [params.way], [params.shot], params.query
    )
    default_shape = EpisodeShape([defaults.way], [1], defaults.query)
    parameter_names = ("train.way", "train.shot", "train.query")
    [n_way], _, n_query = resolve_episode_shape(
        split, "training", requested_shape, default_shape, parameter_names
    )
    episode_count = defaults.episodes
    if split.is_split_by_image:
        images_per_episode = n_way * (params.shot + n_query)
        episode_count = min(episode_count, math.ceil(defaults.max_epochs * len(split) / images_per_episode))
    return resolve_auto(params.episodes, episode_count), n_way, n_query


def create_model(
    params: ModelParams,
    split: Split,
    n_shot: int,
    seed: int,
    precision: str = "auto",
    encoder: nn.Module | None = None,
) -> Model:
    """Create a model that is ready to train, with a random or pretrained encoder.

    Args:
        params: The `model` section, which may contain `auto`.
        split: The training split, which determines the preprocessing.
        n_shot: The number of support images per class in training.
        seed: For the initial weights.
        precision: "float32" keeps a frozen pretrained encoder from being rounded to bfloat16.
        encoder: A custom module, in place of the encoder that `params` names.
    """
    torch.manual_seed(seed)
    if encoder is not None:
        params = params.model_copy(
            update={"encoder": CUSTOM_MODULE_NAME, "frozen": resolve_auto(params.frozen, False)}
        )
    params = resolve_model_params(params, split.transform.kind)
    is_pretrained = params.encoder not in (*ENCODERS, CUSTOM_MODULE_NAME)
    config = ModelConfig(
        model=params,
        rounded=params.frozen is True and is_pretrained and precision != "float32",
        similarities=DEFAULT_SIMILARITY_QUANTILES.get(params.encoder, []),
        preparation=split.transform,
        shot=n_shot,
        views=split.views if params.all_views else [0],
        trained_on=split.title,
        training_classes=split.training_classes_hash,
    )
    model = Model(config, encoder)
    if model.config.architecture is None and not params.frozen:
        model.method.start_from_scratch()
    return model


def _create_initial_model(
    model_params: ModelParams, params: TrainParams, seed: int, split: Split, encoder: nn.Module | None
) -> Model:
    """Create the model, and load the weights that `train.start_from` names, if any."""
    start_path = Path(params.start_from) if params.start_from else None
    if start_path and start_path.is_dir() and model_params.encoder == "auto" and encoder is None:
        encoder_name = ModelConfig.from_directory(start_path).model.encoder
        model_params = model_params.model_copy(update={"encoder": encoder_name})
    model = create_model(model_params, split, params.shot, seed, params.precision, encoder)
    if start_path:
        _warm_start_model(model, start_path)
    return model


def _warm_start_model(model: Model, path: Path) -> None:
    """Load a safetensors file's encoder; or a saved model's encoder, training record and matching method."""
    source = Model.load(path) if path.is_dir() else None
    try:
        _load_encoder_weights(model.encoder, source.state_dict() if source else load_file(path))
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"train.start_from: {path} does not fit the encoder {model.config.model.encoder} "
            f"({summarize_error(error)}); "
            "use the model.encoder, data.kind and data.size that it was trained with"
        ) from None
    config_update: dict[str, Any] = {"started_trained": True}
    if source:
        if (
            source.config.lacks_training_class_names
            and source.config.training_classes != model.config.training_classes
        ):
            raise InputError(
                f"train.start_from: {path} does not record which classes of {source.config.trained_on} "
                "it was trained on; if your test classes are not among them, use "
                f"{path / 'model.safetensors'}"
            )
        source_params, params = source.config.model, model.config.model
        if (source_params.method, source_params.distance) == (params.method, params.distance):
            with suppress(RuntimeError):  # other options may change the method's parameters
                model.method.load_state_dict(source.method.state_dict())
        model.training_hashes, config_update["class_names"] = (
            source.training_hashes,
            source.config.class_names,
        )
    model.config = model.config.model_copy(update=config_update)


def _load_encoder_weights(encoder: nn.Module, state_dict: dict[str, Tensor]) -> None:
    """Accept the keys of a whole model, or of the bare network. Ignore extra ones, such as a classifier's."""
    encoder_state_dict = filter_state_dict_by_prefix("encoder.", state_dict)
    network = (
        encoder.network if isinstance(encoder, PretrainedEncoder) and not encoder_state_dict else encoder
    )
    provided = encoder_state_dict or state_dict
    for name, expected in network.state_dict().items():
        if name not in provided or provided[name].shape != expected.shape:
            raise ValueError(f"it has no tensor {name} of shape {list(expected.shape)}")
    network.load_state_dict(provided, strict=False)
