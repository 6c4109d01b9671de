"""A user's labeled images as embeddings, with their paths and groups."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePath
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..core import distributed
from ..core.io import hash_images, hash_values
from ..data.drawings.photo_detection import validate_drawing_examples
from ..data.labeled_images import PROBABILITY_PREFIX, LabeledImages
from ..data.split import Split
from ..encoders.extraction import (
    decode_batches,
    fill_embeddings,
    get_batch_size,
    is_in_shard,
    iter_split_batches,
)
from .model import Model
from .near_duplicates import HASH_SHAPE, compute_perceptual_hashes
from .training_hashes import TrainingHashes

ROW_TENSORS = (
    *("embeddings", "targets", "declared_groups", "groups"),
    *("pixel_hashes", "perceptual_hashes", "path_hashes"),
)
ROW_ARRAYS = ("paths", "pixel_loaders")
PATH_SUFFIX_COUNT = 3  # as in CLASS/OBJECT/image


def hash_path_suffixes(path: str) -> list[int]:
    """Hash the file name with 0, 1 and 2 parent directories. A saved classifier keeps only these hashes."""
    parts = list(PurePath(unicodedata.normalize("NFC", path)).parts)
    if parts and (prefix := PROBABILITY_PREFIX.match(parts[-1])):  # a reviewed copy keeps its original name
        parts[-1] = parts[-1][prefix.end() :]
    return [_hash_name("/".join(parts[-count:])) for count in range(1, PATH_SUFFIX_COUNT + 1)]


def _hash_name(name: str) -> int:
    return int(hash_values(name)[:15], 16)


@dataclass(repr=False)
class LabeledEmbeddings:
    """N embedded images. By default each is a group of its own, and has no hash and no path."""

    labels: list[Any]  # of every class, including any that is known only by name
    embeddings: Tensor  # [N, D]; for a zero-shot model, a row of attributes for each class
    targets: Tensor  # [N], indices into `labels`
    pixel_hashes: Tensor  # [N], exact hashes of the preprocessed pixels
    name_embeddings: Tensor | None = None  # [classes, text dimension], text embeddings of the labels
    perceptual_hashes: Tensor = None  # type: ignore[assignment]  # [N, *HASH_SHAPE]
    declared_groups: Tensor = None  # type: ignore[assignment]  # [N], IDs that are stable across calls
    groups: Tensor = None  # type: ignore[assignment]  # [N], the same after `assign_groups` has merged them
    paths: np.ndarray = None  # type: ignore[assignment]  # [N]; empty strings in a saved classifier
    group_sources: list[str] = field(default_factory=list)
    path_hashes: Tensor = None  # type: ignore[assignment]  # [N, PATH_SUFFIX_COUNT]; see `hash_path_suffixes`
    groups_enabled: bool = True  # as last passed to `fit_head`, so that an edit groups the same way
    # [N] functions that return the preprocessed pixels. Only the model `anomaly` has them, to match patches.
    pixel_loaders: np.ndarray = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.perceptual_hashes is None:
            self.perceptual_hashes = self.targets.new_zeros(
                (len(self.targets), *HASH_SHAPE), dtype=torch.int8
            )
        if self.path_hashes is None:
            self.path_hashes = self.targets.new_zeros((len(self.targets), PATH_SUFFIX_COUNT))
        if self.declared_groups is None:
            self.declared_groups = self.pixel_hashes
        if self.groups is None:
            self.groups = self.declared_groups
        if self.paths is None:
            self.paths = np.full(len(self.targets), "", object)
        if self.pixel_loaders is None:
            self.pixel_loaders = np.full(len(self.targets), None)

    @classmethod
    def from_images(cls, model: Model, images: LabeledImages) -> Self:
        """Preprocess and embed `images`."""
        paths, image_inputs, labels, groups = list(zip(*images.items, strict=True)) or [()] * 4
        transform = model.config.preparation
        if transform.kind == "drawings":
            validate_drawing_examples(image_inputs)
        indices = {label: index for index, label in enumerate(images.labels)}
        keyed_images = zip(paths, image_inputs, strict=True)
        batches = decode_batches(keyed_images, transform, transform.shape, model.device)
        targets = [indices[label] for label in labels]
        examples = cls._embed_and_hash(model, images.labels, targets, (pixels for _, pixels in batches))
        if model.config.detects_anomalies:
            examples.pixel_loaders[:] = [partial(transform, image) for image in image_inputs]
        return examples.attach_metadata(paths, groups, images.group_sources)

    @classmethod
    def from_split(cls, model: Model, split: Split, sharded: bool = False) -> Self:
        """Embed preprocessed images. If `sharded`, every process under torchrun must call this."""
        rows = np.arange(len(split.images))
        batches = (pixels for _, pixels in iter_split_batches(split, rows, model.device))
        targets, empty_strings = split.get_labels(rows).tolist(), [""] * len(rows)
        examples = cls._embed_and_hash(model, split.class_names, targets, batches, sharded)
        if model.config.detects_anomalies:
            examples.pixel_loaders[:] = [partial(np.array, image) for image in np.asarray(split.images)]
        return examples.attach_metadata(
            split.paths or empty_strings, split.image_groups or empty_strings, split.group_sources
        )

    @classmethod
    def from_unlabeled_pixels(cls, model: Model, pixels: np.ndarray, paths: Sequence[str] = ()) -> Self:
        """Embed preprocessed images [N, H, W, C], as one class with an empty label."""
        size = get_batch_size(pixels.shape[1:], model.device)
        batches = (np.array(pixels[start : start + size]) for start in range(0, len(pixels), size))
        pool = cls._embed_and_hash(model, [""], [0] * len(pixels), batches)
        return replace(pool, paths=np.array(paths, object)) if paths else pool

    @classmethod
    def _embed_and_hash(
        cls,
        model: Model,
        labels: list[Any],
        targets: list[int],
        batches: Iterable[np.ndarray],
        sharded: bool = False,
    ) -> Self:
        count, device = len(targets), model.device
        embeddings = torch.zeros(count, model.embedding_dim, device=device)
        perceptual_hashes = torch.empty((count, *HASH_SHAPE), dtype=torch.int8, device=device)
        pixel_hashes: list[int] = []

        def hash_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for pixels in batches:
                rows = np.arange(len(pixels)) + len(pixel_hashes)
                perceptual_hashes[rows.tolist()] = compute_perceptual_hashes(pixels).to(device)
                pixel_hashes.extend(hash_images(pixels))
                if not sharded:
                    yield rows, pixels
                elif (mask := is_in_shard(rows)).any():
                    yield rows[mask], pixels[mask]

        fill_embeddings(embeddings, hash_batches(), model.embed, count)
        if sharded:
            distributed.all_reduce_sum(embeddings)
        target_tensor = torch.tensor(targets, dtype=torch.long, device=device)
        hash_tensor = target_tensor.new_tensor(pixel_hashes)
        return cls(labels, embeddings, target_tensor, hash_tensor, perceptual_hashes=perceptual_hashes)

    def attach_metadata(
        self, paths: Sequence[str], group_names: Sequence[str], group_sources: list[str]
    ) -> Self:
        ids = {name: _hash_name(name) for name in set(group_names) - {""}}
        defaults = zip(group_names, self.pixel_hashes.tolist(), strict=True)
        groups = self.targets.new_tensor([ids.get(name, fingerprint) for name, fingerprint in defaults])
        return replace(
            self,
            paths=np.array(paths, object),
            path_hashes=groups.new_tensor(list(map(hash_path_suffixes, paths))).view(-1, PATH_SUFFIX_COUNT),
            declared_groups=groups,
            groups=groups,
            group_sources=group_sources,
        )

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Tensor | np.ndarray | slice) -> Self:
        tensors: dict[str, Any] = {name: getattr(self, name)[rows] for name in ROW_TENSORS}
        array_rows = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        return replace(self, **tensors, **{name: getattr(self, name)[array_rows] for name in ROW_ARRAYS})

    def relabel(self, labels: list[Any]) -> Self:
        """Index the targets into `labels`, which must include the present labels."""
        if labels == self.labels:
            return self
        indices = {label: index for index, label in enumerate(labels)}
        targets = self.targets.new_tensor([indices[label] for label in self.labels])[self.targets]
        return replace(self, labels=labels, targets=targets, name_embeddings=None)

    def concatenate(self, *others: LabeledEmbeddings) -> Self:
        """Append the rows of `others`, which must have the same labels."""
        parts: list[LabeledEmbeddings] = [self, *others]
        tensors: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts]) for name in ROW_TENSORS
        }
        sources = list(dict.fromkeys(source for part in parts for source in part.group_sources))
        tensors |= {name: np.concatenate([getattr(part, name) for part in parts]) for name in ROW_ARRAYS}
        return replace(self, group_sources=sources, **tensors)

    @property
    def class_sizes(self) -> Tensor:
        """The number of examples in each class."""
        return torch.bincount(self.targets, minlength=len(self.labels))

    @property
    def group_counts(self) -> Tensor:
        """The number of groups in each class."""
        return torch.bincount(self.targets[self.select_one_per_group()], minlength=len(self.labels))

    def select_one_per_group(self) -> Tensor:
        """Return the first row of each group in each class, in order."""
        keys = torch.stack([self.targets, self.groups], dim=1).cpu().numpy()
        return self.targets.new_tensor(np.sort(np.unique(keys, axis=0, return_index=True)[1]))

    def compute_canonical_order(self) -> Tensor:
        """Return the rows sorted by class and content, so that the input order affects no result."""
        by_content = self.pixel_hashes.argsort(stable=True)
        return by_content[self.targets[by_content].argsort(stable=True)]

    def mark_training_images(self, hashes: TrainingHashes) -> Tensor:
        """Return a mask [N] of the images that a model was trained on, which cannot be held out."""
        return torch.isin(self.pixel_hashes, hashes.pixel_hashes.to(self.pixel_hashes.device))
