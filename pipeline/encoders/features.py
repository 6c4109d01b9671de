"""Extracting a frozen encoder's features for a whole dataset. Zero-shot heads are fitted on them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..core import distributed
from ..core.errors import InputError
from ..core.io import read_json, write_directory_atomically, write_json
from ..core.tensors import hash_serialized_tensors, serialize_tensors
from ..data.images.transform import ImageTransform
from ..data.split import ClassSplit
from . import ENCODERS
from .extraction import decode_batches, fill_embeddings, is_in_shard
from .factory import build_encoder, embed_pixels, infer_output_shape
from .pretrained import find_pretrained_encoders
from .text import embed_class_names

if TYPE_CHECKING:  # the `zero_shot` stage imports this module, and must not depend on the readers
    from ..data.sources.base import DataSource

WEIGHTS_FILENAME = "encoder.safetensors"
TENSORS_FILENAME = "features.safetensors"
METADATA_FILENAME = "features.json"


@dataclass
class Features:
    """The output of the `features` stage."""

    values: Tensor  # [images, crops, D]; evaluation uses crop 0
    labels: Tensor  # [images], indices into `classes`
    name_embeddings: Tensor  # [classes, W], in the space of the last W features; W is 0 without class names
    encoder_weights: dict[str, Tensor]
    classes: list[str]
    splits: dict[str, ClassSplit]
    attribute_names: list[str]
    attributes: dict[str, list[float]]  # by class; empty if the source provides none
    preparation: dict[str, Any]
    architecture: dict[str, Any] | None
    provenance: dict[str, Any]  # provenance, reported with each result: dataset, crop, encoder and its hash

    def save(self, directory: Path) -> None:
        """Replace `directory` atomically."""
        tensors = {"values": self.values, "labels": self.labels, "name_vectors": self.name_embeddings}
        metadata = {
            "classes": self.classes,
            "splits": self.splits,
            "attribute_names": self.attribute_names,
            "attributes": self.attributes,
            "preparation": self.preparation,
            "architecture": self.architecture,
            "about": self.provenance,
        }
        with write_directory_atomically(directory) as temporary_directory:
            (temporary_directory / WEIGHTS_FILENAME).write_bytes(serialize_tensors(self.encoder_weights))
            (temporary_directory / TENSORS_FILENAME).write_bytes(serialize_tensors(tensors))
            write_json(temporary_directory / METADATA_FILENAME, metadata)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read a directory that `save` wrote."""
        metadata, tensors = read_json(directory / METADATA_FILENAME), load_file(directory / TENSORS_FILENAME)
        return cls(
            values=tensors["values"],
            labels=tensors["labels"],
            name_embeddings=tensors["name_vectors"],
            encoder_weights=load_file(directory / WEIGHTS_FILENAME),
            classes=metadata["classes"],
            splits=metadata["splits"],
            attribute_names=metadata["attribute_names"],
            attributes=metadata["attributes"],
            preparation=metadata["preparation"],
            architecture=metadata["architecture"],
            provenance=metadata["about"],
        )


def extract_features(
    source: DataSource,
    encoder_name: str,
    transform: ImageTransform,
    use_ten_crops: bool,
    provenance: dict[str, Any],
    device: torch.device,
    name_encoder: str = "",
) -> Features:
    """Embed every image of `source`. Under torchrun, each process embeds one shard.

    Args:
        encoder_name: A pretrained model, or "pixels".
        use_ten_crops: Whether to embed the center and corner crops and their mirror images.
        provenance: The first entries of `Features.provenance`.
        name_encoder: A model with a text tower, to embed the class names and, again, the images.

    Raises:
        InputError: An encoder is untrained or cannot be loaded.
    """
    if encoder_name in ENCODERS and encoder_name != "pixels":
        raise InputError(
            f"zero_shot.encoder: {encoder_name} is untrained; use a timm model, a model directory, "
            "googlenet or pixels"
        )
    # In float32, two encoders would take most of an hour on a CPU.
    encoder = build_encoder(
        encoder_name,
        transform,
        output_mode="raw",
        round_weights=bool(name_encoder),
        name_encoder=name_encoder,
    )
    for pretrained in find_pretrained_encoders(encoder):
        pretrained.requires_grad_(False).use_cache = True
    architecture, classes = getattr(encoder, "architecture", None), list(source.classes)
    name_embeddings = torch.empty(len(classes), 0)
    if name_encoder and architecture:
        name_embeddings = embed_class_names(architecture["text"], classes, device).cpu()
        provenance = provenance | {"names": name_encoder}
    values = _embed_source(encoder, source, transform, use_ten_crops, device)
    weights = dict(encoder.cpu().state_dict())
    provenance = provenance | {
        "encoder": encoder_name,
        "encoder_sha256": hash_serialized_tensors(weights),
        "size": transform.size,
        "ten_crops": use_ten_crops,
    }
    return Features(
        values=values,
        labels=torch.tensor([label for label, images in enumerate(source.classes.values()) for _ in images]),
        name_embeddings=name_embeddings,
        encoder_weights=weights,
        classes=classes,
        splits=source.splits,
        attribute_names=source.attribute_names,
        attributes=source.attributes,
        preparation=transform.model_dump(),
        architecture=architecture,
        provenance=provenance,
    )


def _embed_source(
    encoder: nn.Module,
    source: DataSource,
    transform: ImageTransform,
    use_ten_crops: bool,
    device: torch.device,
) -> Tensor:
    """Return CPU features [images, crops, D], in the order of `source.classes`."""
    image_ids = (image_id for class_images in source.classes.values() for image_id in class_images)
    rows = {image_id: row for row, image_id in enumerate(image_ids)}
    feature_shape = 10 if use_ten_crops else 1, math.prod(infer_output_shape(encoder, transform))
    values = torch.zeros(len(rows), *feature_shape)
    encoder.to(device)
    shard = ((image_id, image) for image_id, image in source.iter_images() if is_in_shard(rows[image_id]))
    crop_images = transform.extract_ten_crops if use_ten_crops else transform
    batches = decode_batches(shard, crop_images, (feature_shape[0], *transform.shape), device)
    fill_embeddings(
        values,
        (([rows[image_id] for image_id in batch_ids], pixels) for batch_ids, pixels in batches),
        lambda pixels: embed_pixels(encoder, pixels.reshape(-1, *transform.shape), device),
        len(rows) // distributed.WORLD_SIZE,
    )
    distributed.all_reduce_sum(values)
    return values
