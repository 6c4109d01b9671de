"""easyfsl's side of `benchmarks.speed`, with its own sampler, model and loop. Times are in seconds."""

import logging
import math
import sys
import time
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from easyfsl.methods import PrototypicalNetworks
from easyfsl.samplers import TaskSampler
from easyfsl.utils import evaluate
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler, TensorDataset
from torchvision import datasets, transforms

from benchmarks.workload import (
    DEVICE,
    N_QUERY,
    N_SHOT,
    N_WAY,
    TARGET_ACCURACY,
    TIMED_EPISODE_COUNT,
    WARMUP_EPISODE_COUNT,
    dispatch_timer,
    load_split,
    load_validation_set,
    time_call,
    time_command,
)
from pipeline.core.process import configure_malloc_thresholds
from pipeline.data.split import Split

logger = logging.getLogger("benchmarks")  # __name__ is "__main__"

# easyfsl 1.5 passes an argument that PyTorch's Sampler no longer takes.
Sampler.__init__ = lambda self, data_source=None: None  # type: ignore[method-assign, misc]

IMAGE_SIZE, BATCH_SIZE = 28, 128
MAX_TRAINING_EPISODES, VALIDATION_INTERVAL = 20_000, 100
TEST_SETTINGS = [(n_way, n_shot) for n_way in (5, 20) for n_shot in (1, 5)]
TEST_EPISODE_COUNT, TEST_QUERY_COUNT = 1000, 15
EXTRAPOLATION_EPISODE_COUNT = 10  # evaluating all test episodes from images would take 15 minutes


class InMemoryDataset(TensorDataset):
    """A split as tensors, with the method that easyfsl's sampler requires."""

    def __init__(self, split: Split) -> None:
        indices = np.arange(len(split))
        images = torch.from_numpy(split.load_pixels(indices)[..., 0].copy()).reshape(
            -1, 1, IMAGE_SIZE, IMAGE_SIZE
        )
        super().__init__(images / 255, torch.from_numpy(split.get_labels(indices)))

    def get_labels(self) -> list[int]:
        return self.tensors[1].tolist()


def _create_episode_loader(
    dataset: InMemoryDataset, n_way: int, n_shot: int, n_query: int, count: int
) -> DataLoader:
    sampler = TaskSampler(dataset, n_way, n_shot, n_query, count)
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)


def _create_snell_model() -> PrototypicalNetworks:
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(channels, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2))
        for channels in (1, 64, 64, 64)
    ]
    return PrototypicalNetworks(nn.Sequential(*blocks, nn.Flatten())).to(DEVICE)


def _iter_training_steps(model: PrototypicalNetworks) -> Iterator[float]:
    """Train with Snell's recipe, and yield the duration of each episode."""
    dataset = InMemoryDataset(load_split("train"))
    loader = _create_episode_loader(dataset, N_WAY, N_SHOT, N_QUERY, MAX_TRAINING_EPISODES)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2000, 0.5)
    start = time.perf_counter()
    for *tensors, _ in loader:
        support, support_labels, queries, query_labels = (tensor.to(DEVICE) for tensor in tensors)
        model.train().process_support_set(support, support_labels)
        optimizer.zero_grad()
        # easyfsl's logits are negative distances, and Snell's are negative squared distances.
        loss = nn.functional.cross_entropy(-model(queries).square(), query_labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        loss.item()  # as in easyfsl's tutorials; this also synchronizes with a GPU
        yield time.perf_counter() - start
        start = time.perf_counter()


@torch.no_grad()
def _embed_images(model: PrototypicalNetworks, images: Tensor) -> Tensor:
    return torch.cat([model.eval().backbone(batch.to(DEVICE)).cpu() for batch in images.split(BATCH_SIZE)])


def time_episode(tune_malloc: bool, episode_count: int = TIMED_EPISODE_COUNT) -> float:
    """Time one of Snell's episodes, optionally with this project's allocator settings."""
    if tune_malloc:
        configure_malloc_thresholds()
    durations = _iter_training_steps(_create_snell_model())
    return sum(islice(durations, WARMUP_EPISODE_COUNT, WARMUP_EPISODE_COUNT + episode_count)) / episode_count


def time_training_to_target() -> float:
    """Time training until TARGET_ACCURACY, excluding validation."""
    model, (split, [episodes]), seconds = _create_snell_model(), load_validation_set(), 0.0
    images = InMemoryDataset(split).tensors[0]
    for step, duration in enumerate(_iter_training_steps(model), start=1):
        seconds += duration
        if step % VALIDATION_INTERVAL == 0:
            embeddings = _embed_images(model, images)[episodes.items]  # [episodes, way, 1 + queries, dim]
            predictions = torch.cdist(embeddings[:, :, 1:].flatten(1, 2), embeddings[:, :, 0]).argmin(-1)
            targets = torch.arange(embeddings.shape[1])[:, None]
            if (predictions.view(*embeddings.shape[:2], -1) == targets).float().mean() >= TARGET_ACCURACY:
                logger.info(f"easyfsl reached the target accuracy with {step} episodes.")
                return seconds
    return math.inf


def time_evaluation(precomputed: bool) -> float:
    """Time the four test settings, from images (extrapolated) or from precomputed embeddings."""
    model, dataset, count = (
        _create_snell_model(),
        InMemoryDataset(load_split("test")),
        EXTRAPOLATION_EPISODE_COUNT,
    )
    if precomputed:
        dataset.tensors = _embed_images(model, dataset.tensors[0]), dataset.tensors[1]
        model, count = PrototypicalNetworks(), TEST_EPISODE_COUNT
    loaders = [
        _create_episode_loader(dataset, *setting, TEST_QUERY_COUNT, count) for setting in TEST_SETTINGS
    ]
    seconds = time_call(lambda: [evaluate(model, loader, DEVICE, use_tqdm=False) for loader in loaders])
    return seconds * TEST_EPISODE_COUNT / count


@torch.no_grad()
def time_prediction() -> float:
    """Time fitting on support/ and classifying queries/."""
    model = _create_snell_model().eval()
    transform = transforms.Compose(
        [
            transforms.Grayscale(),
            transforms.functional.invert,
            transforms.Resize(IMAGE_SIZE),
            transforms.ToTensor(),
        ]
    )

    def predict_classes() -> list[Tensor]:
        support, queries = (datasets.ImageFolder(name, transform) for name in ("support", "queries"))
        support_batch = next(iter(DataLoader(support, len(support))))
        model.process_support_set(*(tensor.to(DEVICE) for tensor in support_batch))
        batches = (images.to(DEVICE) for images, _ in DataLoader(queries, BATCH_SIZE))
        return [model(images).softmax(1).max(1).indices.cpu() for images in batches]

    return time_call(predict_classes)


def time_prediction_command() -> float:
    """As `time_prediction`, as a script that includes start-up."""
    return time_command(sys.executable, "-m", "benchmarks.easyfsl_baseline", "time_prediction", "[]")


if __name__ == "__main__":
    dispatch_timer(
        time_episode, time_training_to_target, time_evaluation, time_prediction, time_prediction_command
    )
