"""Saving and loading models and classifiers.

File keys are spelled out here, so renaming a Python field cannot change a file. The exceptions are the keys
of config.json (pydantic fields) and model.safetensors (`nn.Module` attributes), which
tests/unit/model/test_serialization.py pins. A saved classifier is a model plus the two class files, and
holds no image.
"""

import hashlib
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.constants import CUSTOM_MODULE_NAME
from ..core.errors import InputError, summarize_error
from ..core.io import hash_values
from ..core.tensors import deserialize_tensors, filter_state_dict_by_prefix, hash_tensors, serialize_tensors
from ..encoders import ENCODERS
from ..methods import METHODS
from .anomaly import AnomalyHead
from .config import FORMAT_VERSION, ModelConfig
from .embeddings import LabeledEmbeddings
from .head import Head
from .migrations import has_checksums, migrate_classes, migrate_config
from .model import Model
from .pool import UnlabeledPool
from .precision import OperatingPoint
from .storage import (
    CLASS_FILES,
    CLASS_METADATA_FILE,
    CLASS_TENSORS_FILE,
    CONFIG_FILE,
    RESTORE_HINT,
    TRAINING_HASHES_FILE,
    WEIGHTS_FILE,
    ModelFiles,
    parse_config,
    read_model_files,
    write_model_files,
)
from .text_prior import TextPrior
from .training_hashes import TrainingHashes

_CONSTRUCTION_LOCK = threading.RLock()


class ModelAndHead(NamedTuple):
    """The content of a model directory. Only a saved classifier has a head."""

    model: Model
    head: Head | None = None


def save_model(model: Model, directory: str | os.PathLike[str], head: Head | None = None) -> None:
    """Save a model, or with `head` a classifier, atomically replacing any in `directory`.

    Raises:
        InputError: If the model wraps a caller's own module, `directory` holds other files, or another
            writer has changed `directory` since the model was loaded from it.
    """
    contents = _serialize_model(model) | (_serialize_head(head) if head else {})
    write_model_files(directory, model.config.model_dump(), contents, model.revision)


def load_model(directory: Path, device: torch.device) -> ModelAndHead:
    """Load a model or a saved classifier. All files come from the same save.

    Raises:
        InputError: If `directory` holds no model, a damaged one, or one that this code cannot build.
    """
    files = _read_files(directory)
    model = _deserialize_model(files, directory).to(device)
    is_classifier = any(name in files.contents for name in CLASS_FILES)
    return ModelAndHead(model, _deserialize_head(files, model, directory) if is_classifier else None)


def load_config(directory: Path) -> ModelConfig:
    """Load only config.json."""
    with _wrap_load_errors(f"a model from {directory}"):
        return _deserialize_config(parse_config((directory / CONFIG_FILE).read_bytes(), directory), directory)


def hash_classifier(model: Model, head: Head) -> str:
    """Return a SHA-256 of the config, the weights and the head, as they would be saved."""
    head_hashes = [hashlib.sha256(content).hexdigest() for content in _serialize_head(head).values()]
    return hash_values(model.config.model_dump(), hash_tensors(model.state_dict()), head_hashes)


@contextmanager
def isolate_construction() -> Iterator[None]:
    """Build networks one thread at a time, and restore the global RNG that their initializers advance."""
    with _CONSTRUCTION_LOCK, torch.random.fork_rng(devices=[]):
        yield


def _read_files(directory: Path) -> ModelFiles:
    if not (directory / CONFIG_FILE).exists():
        raise InputError(
            f"{directory} holds no model; name a directory that `fewshot fit` saved, or fetch a project's "
            "with `dvc checkout` or `dvc pull`"
        )
    with _wrap_load_errors(f"a model from {directory}"):
        return read_model_files(directory)


@contextmanager
def _wrap_load_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except InputError:  # a ValueError too, but it already names the cause
        raise
    except (OSError, ValueError, TypeError, LookupError, RuntimeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else summarize_error(error)
        raise InputError(f"cannot load {subject} ({cause}); {RESTORE_HINT}") from None


def _deserialize_config(values: dict[str, Any], directory: Path) -> ModelConfig:
    values = {key: value for key, value in values.items() if key != "checksums"}
    return ModelConfig.from_values(migrate_config(values), directory / CONFIG_FILE)


def _serialize_model(model: Model) -> dict[str, bytes]:
    if model.config.model.encoder == CUSTOM_MODULE_NAME:
        raise InputError(
            "a custom nn.Module cannot be rebuilt from a file; save its state_dict yourself, or add it to "
            "ENCODERS with pipeline.register_encoder and pass its name"
        )
    contents, hashes = {WEIGHTS_FILE: serialize_tensors(model.state_dict())}, model.training_hashes
    if len(hashes.pixel_hashes):
        contents[TRAINING_HASHES_FILE] = serialize_tensors(
            {
                "fingerprints": hashes.pixel_hashes,
                "training": hashes.training,
                "validation": hashes.validation,
            }
        )
    return contents


def _deserialize_model(files: ModelFiles, directory: Path) -> Model:
    with _wrap_load_errors(f"a model from {directory}"):
        config = _deserialize_config(files.config, directory)
        if component := _find_missing_component(config):
            raise InputError(
                f"{directory} uses {component}, which this code lacks; "
                "in the project that trained it, type `python -m pipeline` in place of `fewshot`; "
                "in Python, call pipeline.register_method or pipeline.register_encoder before loading it"
            )
        weights = deserialize_tensors(files.contents[WEIGHTS_FILE])
        with isolate_construction():
            model = Model(config)
        if config.model.frozen and not model.method.learns_comparison:  # it has no training classes to list
            model.config = model.config.model_copy(update={"unlisted": False})
        # A pretrained encoder is large, so it adopts the tensors instead of copying them.
        model.load_state_dict(weights, assign=bool(config.architecture))
        model.encoder.to(memory_format=torch.channels_last)
        model.set_embedding_cache(True)
        if TRAINING_HASHES_FILE in files.contents:
            tensors = deserialize_tensors(files.contents[TRAINING_HASHES_FILE])
            model.training_hashes = TrainingHashes(
                tensors["fingerprints"], tensors["training"], tensors["validation"]
            )
    model.revision = files.revision
    return model


def _find_missing_component(config: ModelConfig) -> str:
    """Describe an encoder, method or option that only another project's code defines."""
    params = config.model
    if not config.architecture and params.encoder not in ENCODERS:
        return f"the encoder {params.encoder!r}"
    if config.attributes or config.detects_anomalies:
        return ""
    if params.method not in METHODS:
        return f"the method {params.method!r}"
    unknown_options = params.options.keys() - METHODS[params.method].Options.model_fields.keys()
    return f"the option {min(unknown_options)!r}" if unknown_options else ""


def _serialize_head(head: Head) -> dict[str, bytes]:
    examples, text_prior, point = head.examples, head.text_prior, head.operating_point
    metadata = {
        "format": FORMAT_VERSION,
        "labels": examples.labels,
        "factor": head.logit_scale,
        "similarities": head.similarities,
        "group_sources": examples.group_sources,
        "groups_enabled": examples.groups_enabled,
        "unknown": head.false_rejection_rate,
        "target_precision": head.target_precision,
        "operating_point": point
        and {"threshold": point.threshold, "coverage": point.coverage, "precision": point.precision},
    }
    tensors = {
        "targets": examples.targets,
        "fingerprints": examples.pixel_hashes,
        "perceptual_hashes": examples.perceptual_hashes,
        "path_hashes": examples.path_hashes,
        "declared_groups": examples.declared_groups,
        "groups": examples.groups,
    }
    for view, state in enumerate(head.states):
        tensors |= {f"state.{view}.{index}": tensor for index, tensor in enumerate(state)}
    if text_prior:
        tensors |= {
            "naming.vectors": text_prior.text_embeddings,
            "naming.offsets": text_prior.offsets,
            "naming.sharpness": text_prior.inverse_temperature,
            "naming.say": text_prior.weight,
        }
    if head.unlabeled:  # an edit infers their pseudo-labels again
        tensors |= {
            "unlabeled.embeddings": head.unlabeled.images.embeddings,
            "unlabeled.fingerprints": head.unlabeled.images.pixel_hashes,
            "unlabeled.perceptual_hashes": head.unlabeled.images.perceptual_hashes,
        }
    # safetensors rejects tensors that share memory, as a state and the embeddings may. Those are the largest.
    tensors = {key: tensor.clone() for key, tensor in tensors.items()} | {"embeddings": examples.embeddings}
    return {
        CLASS_METADATA_FILE: (json.dumps(metadata, indent=1) + "\n").encode(),
        CLASS_TENSORS_FILE: serialize_tensors(tensors),
    }


def _deserialize_head(files: ModelFiles, model: Model, directory: Path) -> Head:
    with _wrap_load_errors(f"the classes in {directory}"):
        metadata = json.loads(bytes(files.contents[CLASS_METADATA_FILE]))
        if metadata["format"] != files.config["format"]:
            raise ValueError(f"{CLASS_METADATA_FILE} and {CONFIG_FILE} have different formats")
        tensors = deserialize_tensors(files.contents[CLASS_TENSORS_FILE])
        metadata, tensors = migrate_classes(metadata, tensors)
        tensors = {key: tensor.to(model.device) for key, tensor in tensors.items()}
        text_prior = _deserialize_text_prior(tensors)
        examples = LabeledEmbeddings(
            metadata["labels"],
            tensors["embeddings"],
            tensors["targets"],
            tensors["fingerprints"],
            text_prior.text_embeddings if text_prior else None,
            perceptual_hashes=tensors["perceptual_hashes"],
            declared_groups=tensors["declared_groups"],
            groups=tensors["groups"],
            group_sources=metadata["group_sources"],
            path_hashes=tensors.get("path_hashes"),  # type: ignore[arg-type]  # format 3 has none
            groups_enabled=metadata["groups_enabled"],
        )
        views = (
            filter_state_dict_by_prefix(f"state.{view}.", tensors) for view in range(len(model.config.views))
        )
        states = [tuple(view[str(index)] for index in range(len(view))) for view in views if view]
        if not has_checksums(files.config):
            _validate_shapes(metadata, tensors, model, states)
        point = metadata["operating_point"]
        return (AnomalyHead if model.config.detects_anomalies else Head)(
            model.scorer,
            examples,
            states,
            text_prior,
            logit_scale=metadata["factor"],
            similarities=metadata["similarities"],
            false_rejection_rate=metadata["unknown"],
            target_precision=metadata["target_precision"],
            operating_point=point
            and OperatingPoint(point["threshold"], point["coverage"], point["precision"]),
            unlabeled=_deserialize_pool(tensors, model),
        )


def _deserialize_pool(tensors: dict[str, Tensor], model: Model) -> UnlabeledPool | None:
    if not (pool := filter_state_dict_by_prefix("unlabeled.", tensors)):
        return None
    hashes = pool["fingerprints"]
    images = LabeledEmbeddings(
        [""],
        pool["embeddings"],
        torch.zeros_like(hashes),
        hashes,
        perceptual_hashes=pool["perceptual_hashes"],
    )
    return UnlabeledPool(model.scorer, images)


def _deserialize_text_prior(tensors: dict[str, Tensor]) -> TextPrior | None:
    if "naming.vectors" not in tensors:
        return None
    return TextPrior(
        tensors["naming.vectors"],
        tensors["naming.offsets"],
        tensors["naming.sharpness"],
        tensors["naming.say"],
    )


@torch.no_grad()
def _validate_shapes(
    metadata: dict[str, Any], tensors: dict[str, Tensor], model: Model, states: list[tuple[Tensor, ...]]
) -> None:
    """Detect files of different saves where they disagree in size. Format 3 has no checksums."""
    embeddings, classes = tensors["embeddings"], tensors["targets"].unique()
    class_count = len(tensors.get("naming.vectors", classes))  # only a text prior allows an empty class
    if len(metadata["labels"]) != class_count or len(metadata["similarities"]) > len(embeddings):
        raise ValueError(
            f"{CLASS_METADATA_FILE}, with {len(metadata['labels'])} labels, does not match "
            f"{CLASS_TENSORS_FILE}, with {class_count} classes and {len(embeddings)} examples"
        )
    if not model.config.attributes and embeddings.shape[1] != model.embedding_dim:
        raise ValueError(
            f"the embeddings have {embeddings.shape[1]} dimensions, and the model {model.embedding_dim}"
        )
    if len(classes):
        scores = model.scorer.compute_inductive_logits(states, embeddings.new_ones(1, 1, model.embedding_dim))
        if scores.shape[-1] != len(classes):
            raise ValueError(f"the head scores {scores.shape[-1]} classes, and {len(classes)} have examples")
