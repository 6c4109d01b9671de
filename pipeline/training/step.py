"""One training step, for every method and device.

The host samples an episode's indices and augmentation parameters, and copies them into static buffers. The
rest reads only those buffers and never synchronizes with the host, so that it can be a CUDA graph.
"""

import math
import re
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from ..core import distributed
from ..core.errors import InputError
from ..data.episodes import sample_grouped_episode
from ..data.images.transform import apply_dihedral_transform
from ..data.split import Split
from ..methods.method import Loss, mark_balanced
from ..model.model import Model
from ..model.scoring import SplitEmbeddings, split_support_and_queries
from . import augmentation
from .config import ResolvedTrainParams
from .cuda_graph import GraphedStep
from .memory import estimate_episode_bytes, get_available_bytes
from .optimizers import compute_lr_factor

MAX_IMAGE_MEMORY_FRACTION = 0.25  # fraction of the GPU memory that an episode leaves free
UPLOAD_CHUNK_SIZE = 4096  # images
LOSS_TERM_PATTERN = re.compile(r"[\w-]{1,100}", re.ASCII)  # MLflow restricts the names of metrics


class TrainingStep:
    """Trains `model` on one episode per call. Create it after loading any checkpoint."""

    def __init__(
        self,
        model: Model,
        split: Split,
        optimizers: list[Optimizer],
        params: ResolvedTrainParams,
        seed: int,
        transform: augmentation.Transform | None = None,
    ) -> None:
        self.model, self.optimizers, self.params, self.seed = model, optimizers, params, seed
        self.episode_loss = EpisodeLoss(model, split, params, transform)
        self.buffers: dict[str, Tensor] = {}
        self.device = model.device
        loss_module = distributed.wrap_data_parallel(self.episode_loss)
        self.update: Callable[[], Tensor] = partial(
            update_weights, loss_module, self.buffers, optimizers, params.clip
        )
        if self.device.type == "cuda":
            self.update = GraphedStep(self.update, model, optimizers, self.device)

    def __call__(self, step: int) -> Tensor:
        """Train on the episode with the zero-based index `step`, and return its losses on the device."""
        # Each step has its own seed, so a checkpoint needs no generator state.
        rng = np.random.default_rng([self.seed, step, distributed.RANK])
        torch.manual_seed(rng.integers(2**63))
        for name, values in self.episode_loss.sample_inputs(rng).items():
            self._fill_buffer(name, torch.as_tensor(values))
        lr_factor = compute_lr_factor(step, self.params)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"].fill_(group["peak_lr"] * lr_factor)
        return self.update()

    def _fill_buffer(self, name: str, values: Tensor) -> None:
        if values.is_floating_point():
            values = values.float()
        if name not in self.buffers:
            self.buffers[name] = values.new_empty(values.shape, device=self.device)
        is_upload = values.is_cpu and self.device.type == "cuda"
        # PyTorch does not reuse pinned memory until the asynchronous copy from it has finished.
        self.buffers[name].copy_(values.pin_memory() if is_upload else values, non_blocking=is_upload)


def update_weights(
    loss_module: nn.Module, buffers: dict[str, Tensor], optimizers: list[Optimizer], max_norm: float
) -> Tensor:
    """Run the forward pass, the backward pass and the optimizers, and return the detached losses."""
    for optimizer in optimizers:
        optimizer.zero_grad()
    losses = loss_module(buffers)
    (losses[0] if losses.ndim else losses).backward()
    if max_norm:
        nn.utils.clip_grad_norm_(loss_module.parameters(), max_norm)
    for optimizer in optimizers:
        optimizer.step()
    return losses.detach()


class EpisodeLoss(nn.Module):
    """Maps an episode's inputs to its loss. A module, so that DistributedDataParallel can wrap it."""

    def __init__(
        self,
        model: Model,
        split: Split,
        params: ResolvedTrainParams,
        transform: augmentation.Transform | None,
    ) -> None:
        super().__init__()
        self.model, self.split, self.params, self.transform = model, split, params, transform
        self.term_names: list[str] | None = None  # of the method's named loss terms, from the first step
        self.images_per_class = params.shot + params.query
        self.frozen_embeddings: SplitEmbeddings | None = None
        self.device_images: DeviceImages | None = None
        if model.config.model.frozen:
            self.frozen_embeddings = SplitEmbeddings(model, split).compute_sharded(np.arange(len(split)))
        elif transform is None and should_upload_images(model, split, params):
            self.device_images = DeviceImages(split, model.device)

    def sample_inputs(self, rng: np.random.Generator) -> dict[str, np.ndarray | Tensor]:
        """Sample the argument of `forward`. Every episode has the same keys and shapes."""
        params, split = self.params, self.split
        image_count = params.way * self.images_per_class
        inputs: dict[str, np.ndarray | Tensor] = {}
        if self.model.method.all_classes is None:
            items = sample_grouped_episode(split, rng, params.way, self.images_per_class, params.related)
        else:  # non-episodic training: a class-balanced minibatch of the same size as an episode
            labels = inputs["labels"] = rng.integers(len(split.label_sizes), size=image_count)
            items = split.label_offsets[labels] + rng.integers(split.label_sizes[labels])

        if self.frozen_embeddings is not None:
            return inputs | {"embeddings": self.frozen_embeddings[items.ravel()]}
        if self.device_images is not None:
            inputs["items"] = items.ravel()
        else:
            pixels = split.load_pixels(items.ravel())
            inputs["pixels"] = (
                augmentation.apply_transform(self.transform, pixels) if self.transform else pixels
            )
        if params.spliced:
            class_count = int(params.spliced * params.way)
            inputs["splice_masks"] = augmentation.sample_splice_masks(rng, class_count, split.transform.size)
        if params.augment and split.transform.kind == "drawings":
            inputs["meshes"] = augmentation.sample_drawing_warps(rng, image_count)
        elif params.augment:
            inputs["meshes"] = augmentation.sample_photo_warps(rng, image_count)
            inputs["color_factors"] = augmentation.sample_color_factors(rng, image_count)
        return inputs

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        """Map the result of `sample_inputs`, on the device, to a scalar loss, or to [loss, *named terms]."""
        params, method = self.params, self.model.method
        embeddings = self._embed_inputs(inputs)
        if method.all_classes is not None:
            with self._enable_autocast():
                logits = method.all_classes.train()(embeddings)
            return F.cross_entropy(logits, inputs["labels"])

        # The encoder dominates the cost, so reuse its output: each cyclic shift has another support set.
        embeddings = embeddings.unflatten(0, (params.way, -1))
        shifts = range(self.images_per_class if params.take_turns else 1)
        episodes = torch.stack([embeddings.roll(-shift, dims=1) for shift in shifts])
        support, labels, queries, targets = split_support_and_queries(episodes, params.shot)
        loss = method.train().loss(support, mark_balanced(labels, params.shot), queries, targets)
        self._record_term_names(loss)
        if isinstance(loss, Tensor):
            return loss
        values = torch.stack(list(loss.values()))
        return torch.cat([values.sum(0, keepdim=True), values.detach()])

    def _record_term_names(self, loss: Loss) -> None:
        """Validate the names and shapes, which a CUDA graph and the learning curve assume to be constant."""
        method_name = type(self.model.method).__name__
        if not isinstance(loss, Tensor) and not (isinstance(loss, dict) and loss):
            raise InputError(f"{method_name}.loss returned no terms; return a tensor, or a dict of tensors")
        terms = loss if isinstance(loss, dict) else {}
        for name, term in terms.items():
            if not (LOSS_TERM_PATTERN.fullmatch(str(name)) and isinstance(term, Tensor) and not term.ndim):
                raise InputError(
                    f"{method_name}.loss returned the invalid term {name!r}; each term must be a scalar "
                    "tensor, named with letters, digits, _ and -"
                )
        if self.term_names not in (None, list(terms)):
            raise InputError(
                f"{method_name}.loss returned the terms {self.term_names}, and then {list(terms)}; "
                "return the same terms at every step"
            )
        self.term_names = list(terms)

    def _embed_inputs(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return [images, D]."""
        if "embeddings" in inputs:
            return inputs["embeddings"][:, : self.model.setup.embedding_dim]  # the first view only
        pixels = inputs["pixels"] if self.device_images is None else self.device_images[inputs["items"]]
        images = pixels.permute(0, 3, 1, 2) / 255
        if "splice_masks" in inputs:
            images = augmentation.splice_classes(images, self.params.way, inputs["splice_masks"])
        if "meshes" in inputs:
            images = augmentation.warp_images(images, inputs["meshes"])
        if "color_factors" in inputs:
            images = augmentation.jitter_colors(images, inputs["color_factors"])
        with self._enable_autocast():
            feature_maps = self.model.encoder.train()(images)
        return feature_maps.float().reshape(len(images), -1)

    def _enable_autocast(self) -> torch.autocast:
        device_type, is_enabled = self.model.device.type, self.params.precision == "bfloat16"
        # CUDA graphs do not support autocast's cache of converted weights.
        return torch.autocast(device_type, torch.bfloat16, is_enabled, cache_enabled=device_type != "cuda")


def should_upload_images(model: Model, split: Split, params: ResolvedTrainParams) -> bool:
    """Return whether the device has its own memory, and `split` fits in it beside an episode."""
    if model.device.type != "cuda":
        return False
    free_bytes = get_available_bytes(model.device) - estimate_episode_bytes(model, params)
    return len(split.images) * math.prod(split.transform.shape) < MAX_IMAGE_MEMORY_FRACTION * free_bytes


class DeviceImages:
    """A split's stored images in device memory. Indexing is `Split.load_pixels` on the device."""

    def __init__(self, split: Split, device: torch.device) -> None:
        image_count, size = len(split.images), split.transform.size
        self.pixels = torch.empty(image_count, *split.transform.shape, dtype=torch.uint8, device=device)
        for start in range(0, image_count, UPLOAD_CHUNK_SIZE):
            indices = np.arange(start, min(start + UPLOAD_CHUNK_SIZE, image_count))
            self.pixels[start : start + len(indices)] = torch.as_tensor(split.images[indices])
        # Each view is a permutation of the pixel positions: [views, size, size].
        positions = np.arange(size * size).reshape(1, size, size, 1)
        permutations = np.concatenate([apply_dihedral_transform(positions, view) for view in split.views])
        self.permutations = torch.as_tensor(permutations[..., 0], device=device)

    def __getitem__(self, items: Tensor) -> Tensor:
        view_indices, image_indices = items // len(self.pixels), items % len(self.pixels)
        return self.pixels.flatten(1, 2)[image_indices[:, None, None], self.permutations[view_indices]]
