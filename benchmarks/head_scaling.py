"""The cost of a head beyond the embedding: fitting, saving and one query, on synthetic embeddings.

Times are CPU seconds, summed over the threads. Set OMP_NUM_THREADS=1 to compare machines.
"""

import resource
import statistics
import sys
import tempfile
import time
from dataclasses import replace

import torch
import typer
from torch.nn import functional as F

from pipeline.data.images.transform import ImageTransform
from pipeline.methods.ridge import Ridge
from pipeline.model.config import ModelConfig, ModelParams, resolve_model_params
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.fitting import fit_head
from pipeline.model.head import Head
from pipeline.model.model import Model
from pipeline.model.near_duplicates import HASH_SHAPE
from pipeline.model.serialization import save_model

FEATURE_GROUP_COUNT, GROUP_DIM = 6, 768  # of the default encoder
EMBEDDING_DIM = FEATURE_GROUP_COUNT * GROUP_DIM
QUERY_COUNT, FALSE_REJECTION_RATE = 50, 0.05


def create_model() -> Model:
    """Return a model with the default's method, dimensions and text prior. It cannot embed images."""
    params = resolve_model_params(ModelParams(encoder="pixels"), "photos")
    model = Model(
        ModelConfig(model=params, preparation=ImageTransform(kind="photos", size=16, fit="stretch"))
    )
    model.setup = replace(model.setup, shape=(EMBEDDING_DIM,), feature_group_count=FEATURE_GROUP_COUNT)
    model.method = Ridge(model.setup)
    return model.copy_with_config(model.config.model_copy(update={"architecture": {"text": "synthetic"}}))


def sample_examples(class_count: int, example_count: int) -> LabeledEmbeddings:
    """Sample Gaussian classes whose covariance has a power-law spectrum, as real embeddings' does."""
    torch.manual_seed(0)
    std = (torch.randperm(EMBEDDING_DIM) + 1.0).rsqrt()
    centers, targets = (
        std * torch.randn(class_count, EMBEDDING_DIM),
        torch.arange(example_count) % class_count,
    )
    return LabeledEmbeddings(
        list(range(class_count)),
        torch.randn(example_count, EMBEDDING_DIM).mul_(std).add_(centers[targets]),
        targets,
        torch.randperm(example_count),
        F.normalize(centers[:, :GROUP_DIM]),
        torch.randint(-1, 2, (example_count, *HASH_SHAPE), dtype=torch.int8),
    )


def measure_query_seconds(head: Head, query: torch.Tensor, top_k: int) -> float:
    """Time the head's part of `Classifier.predict` with `unknown`, for one embedding [1, D]."""
    start = time.process_time()
    head.compute_thresholds(FALSE_REJECTION_RATE)
    head.compute_similarity(query, head.compute_probabilities(query).topk(top_k).indices)
    return time.process_time() - start


def benchmark_head(class_count: int = 5, example_count: int = 10_000, top_k: int = 1) -> None:
    """Print the cost of fitting, saving and querying. Classes are balanced if the counts divide evenly."""
    model, examples = create_model(), sample_examples(class_count, example_count)
    start = time.process_time()
    head = fit_head(model, examples)
    print(f"fit: {time.process_time() - start:.1f} s")

    with tempfile.TemporaryDirectory() as directory:
        start = time.process_time()
        save_model(model, directory, head)
        print(f"save: {time.process_time() - start:.1f} s")

    seconds = [measure_query_seconds(head, query, top_k) for query in examples.embeddings[:QUERY_COUNT, None]]
    print(f"one query: {1000 * statistics.median(seconds):.1f} ms (the first: {1000 * seconds[0]:.0f} ms)")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    print(f"peak RSS: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9:.1f} GB")


if __name__ == "__main__":
    typer.run(benchmark_head)
