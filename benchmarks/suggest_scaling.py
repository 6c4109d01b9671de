"""The time and memory of `suggest` on a stream of synthetic embeddings, as wide as the default model's."""

import resource
import time
from collections.abc import Iterator
from typing import Annotated

import torch
import typer

from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.loading import load_or_create_model
from pipeline.model.near_duplicates import HASH_SHAPE
from pipeline.prediction.sample_selection import select_samples, shortlist_candidates

BATCH_SIZE = 250
CLASS_COUNT = 20  # the last is rare
RARE_CLASS_SIZE = 20


def iter_batches(image_count: int, dimension: int) -> Iterator[LabeledEmbeddings]:
    """Yield Gaussian clusters. The rare class is in the first batch, so it must survive every reduction."""
    torch.manual_seed(0)
    means = torch.randn(CLASS_COUNT, dimension)
    for start in range(0, image_count, BATCH_SIZE):
        targets = torch.randint(CLASS_COUNT - 1, [BATCH_SIZE])
        if not start:
            targets[:RARE_CLASS_SIZE] = CLASS_COUNT - 1
        yield LabeledEmbeddings(
            list(range(CLASS_COUNT)),
            torch.randn(BATCH_SIZE, dimension).add_(means[targets]),
            targets,
            torch.randint(1 << 60, [BATCH_SIZE]),
            perceptual_hashes=torch.randint(-1, 2, (BATCH_SIZE, *HASH_SHAPE), dtype=torch.int8),
        )


def main(image_count: Annotated[int, typer.Option("--images", min=1)] = 100_000) -> None:
    """Print the time to generate the stream and select 50 images, and the peak memory (on Linux)."""
    model = load_or_create_model("photos", torch.device("cpu")).model
    scorer, dimension, start_time = model.scorer, model.embedding_dim, time.process_time()
    del model
    pool = shortlist_candidates(scorer, iter_batches(image_count, dimension))
    class_count = len(pool.targets[select_samples(scorer, pool, 50)].unique())
    print(
        f"{image_count:,} x {dimension:,}: {time.process_time() - start_time:.0f} CPU seconds, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB at the peak, "
        f"{class_count} of {CLASS_COUNT} classes found"
    )


if __name__ == "__main__":
    typer.run(main)
