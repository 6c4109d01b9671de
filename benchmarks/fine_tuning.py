"""Three ways to fine-tune the default encoder on 16 examples per class, compared with the frozen encoder.

Only the last four blocks are ever trained, so the activations of the first eight are computed once.
"""

import copy
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.tables import DrawsOption, PublishOption, format_percent, print_table
from benchmarks.user_classes import EmbeddedDataset, score_predictions
from pipeline.core.device import convert_pixels_to_batch, describe_device, get_fastest_precision
from pipeline.core.process import configure_malloc_thresholds
from pipeline.data.layouts.reader import read_labeled_files
from pipeline.encoders.siglip import TEXTURE_BLOCK_INDICES
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.loading import load_or_create_model
from pipeline.model.model import Model
from pipeline.model.scoring import split_support_and_queries

N_SHOT, FROZEN_BLOCK_COUNT, INFERENCE_BATCH_SIZE = 16, 8, 8
STEP_COUNT, WARMUP_STEP_COUNT = 30, 4
EPISODE_IMAGES_PER_CLASS, EPISODE_SHOT = 4, 2
FROZEN, BLOCKS = "none (frozen)", "last 2 blocks"
NORMS, LORA = "layer norms of the last 4 blocks", "LoRA on the last 4 blocks"
LEARNING_RATES = {BLOCKS: 3e-5, NORMS: 2e-3, LORA: 1e-3}
STRATEGIES = (FROZEN, *LEARNING_RATES)
CPU = torch.device("cpu")
PRECISION = get_fastest_precision(CPU)
autocast = partial(torch.autocast, "cpu", torch.bfloat16, enabled=PRECISION == "bfloat16")
type Tower = Any  # a SiglipImageTower, whose submodules PyTorch types too loosely to index


class LoraLinear(nn.Module):
    """A linear layer with a trainable low-rank update (Hu et al. 2022)."""

    def __init__(self, layer: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layer(tokens) + self.up(self.down(tokens))


def create_trainable_copy(frozen_tower: Tower, strategy: str) -> Tower:
    """Copy the tower, and unfreeze or add the parameters that `strategy` trains."""
    tower = copy.deepcopy(frozen_tower)
    if strategy == BLOCKS:
        tower.blocks[-2:].float().requires_grad_(True)
    for block in tower.blocks[FROZEN_BLOCK_COUNT:]:
        if strategy == NORMS:
            nn.ModuleList([block.norm1, block.norm2]).requires_grad_(True)
        elif strategy == LORA:
            block.attn["qkv"], block.mlp.fc1 = LoraLinear(block.attn["qkv"]), LoraLinear(block.mlp.fc1)
    return tower


@autocast()
def _run_blocks(tower: Tower, indices: range, tokens: Tensor) -> tuple[Tensor, Tensor]:
    textures = []
    for index in indices:
        tokens = tower.blocks[index](tokens)
        if index in TEXTURE_BLOCK_INDICES:
            textures.append(tower.compute_texture_features(tokens))
    return tokens, torch.cat(textures, 1)


@autocast()
def run_frozen_blocks(tower: Tower, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens and texture features after the frozen blocks."""
    return _run_blocks(tower, range(FROZEN_BLOCK_COUNT), tower.embed_patches(2 * images - 1))


def run_trainable_blocks(tower: Tower, tokens: Tensor, early_textures: Tensor) -> Tensor:
    """Compute embeddings from the output of `run_frozen_blocks`."""
    tokens, late_textures = _run_blocks(tower, range(FROZEN_BLOCK_COUNT, len(tower.blocks)), tokens)
    with autocast():
        pooled = tower.attn_pool(tower.norm(tokens))
    feature_groups = torch.cat([pooled, early_textures, late_textures], 1).unflatten(
        1, (-1, tower.hidden_dim)
    )
    return F.rms_norm(feature_groups, [tower.hidden_dim]).flatten(1)


def fine_tune_tower(
    tower: Tower, lr: float, model: Model, activations: list[Tensor], class_indices: list[Tensor]
) -> None:
    """Train on episodes. `activations` come from `run_frozen_blocks`, each [2 views, images, ...]."""
    optimizer = torch.optim.Adam([weight for weight in tower.parameters() if weight.requires_grad], lr)
    size = EPISODE_IMAGES_PER_CLASS
    for step in range(STEP_COUNT):
        optimizer.param_groups[0]["lr"] = lr * min((step + 1) / WARMUP_STEP_COUNT, 1 - step / STEP_COUNT)
        indices = torch.cat([members[torch.randperm(len(members))[:size]] for members in class_indices])
        views = torch.randint(2, indices.shape)
        embeddings = run_trainable_blocks(tower, *(tensor[views, indices] for tensor in activations))
        embeddings = embeddings.view(len(class_indices), size, -1)
        episodes = torch.stack([embeddings.roll(shift, 1) for shift in range(size)])
        optimizer.zero_grad()
        loss = model.method.loss(*split_support_and_queries(episodes, EPISODE_SHOT))
        assert isinstance(loss, torch.Tensor)
        loss.backward()
        optimizer.step()


def measure_accuracies(directory: Path, model: Model, draw_count: int) -> np.ndarray:
    """Return the mean balanced accuracy of each of STRATEGIES, without class names."""
    frozen_tower: Tower = model.encoder.network
    paths = read_labeled_files(directory).merge_splits()
    labels = sorted(paths)
    pixels = np.stack([model.config.preparation(path) for label in labels for path in paths[label]])
    targets = torch.repeat_interleave(torch.tensor([len(paths[label]) for label in labels]))
    outputs = [
        run_frozen_blocks(
            frozen_tower, torch.stack([image, image.flip(1, 2)])
        )  # upright, and rotated by 180°
        for image in convert_pixels_to_batch(pixels, "cpu")
    ]
    activations = [torch.stack(tensors, dim=1) for tensors in zip(*outputs, strict=True)]
    # Image indices take the place of embeddings, to sample the same tasks as benchmarks.user_classes.
    indices = torch.arange(len(targets))
    examples = LabeledEmbeddings(labels, indices, targets, indices)
    dataset, accuracies = EmbeddedDataset(directory.name, examples, np.ones(len(indices), bool)), []
    for support, queries in dataset.sample_tasks([N_SHOT], draw_count):
        class_indices = list(support.embeddings.split(support.class_sizes.tolist()))
        for strategy in STRATEGIES:
            torch.manual_seed(0)
            tower = create_trainable_copy(frozen_tower, strategy)
            if strategy != FROZEN:
                fine_tune_tower(tower, LEARNING_RATES[strategy], model, activations, class_indices)
            with torch.no_grad():
                batches = zip(*(tensor[0].split(INFERENCE_BATCH_SIZE) for tensor in activations), strict=True)
                embeddings = torch.cat([run_trainable_blocks(tower, *batch) for batch in batches])[None]
            states = model.scorer.fit(embeddings[:, support.embeddings], support.targets)
            logits = model.scorer.compute_inductive_logits(states, embeddings[:, queries.embeddings])
            accuracies.append(score_predictions(logits[0].argmax(1), queries.targets))
    return np.reshape(accuracies, (draw_count, -1)).mean(0)


def main(
    datasets: Annotated[list[Path], typer.Argument(help="Directories laid out as CLASS/image.")],
    draw_count: DrawsOption = 3,
    publish: PublishOption = False,
) -> None:
    """Print the balanced accuracy of the frozen and the fine-tuned default encoder, on the CPU."""
    configure_malloc_thresholds()
    model = load_or_create_model("photos", CPU).model
    if PRECISION == "float32":
        model.float()
    columns = [measure_accuracies(directory, model, draw_count) for directory in datasets]
    rows = [["trained parameters", *(directory.name for directory in datasets)]]
    rows += [[name, *map(format_percent, values)] for name, *values in zip(STRATEGIES, *columns, strict=True)]
    print_table("fine-tuning", rows, f"{describe_device(CPU)}, {PRECISION}; {draw_count} draws", publish)


if __name__ == "__main__":
    typer.run(main)
