"""Robustness of a drawings model to paper, ink and lighting, with clean support images and no retraining."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from PIL import Image
from torch import Tensor

from benchmarks.drawing_styles import STYLES, Style
from benchmarks.tables import ROOT, PublishOption, Row, format_percent, print_table
from pipeline.core.device import describe_device
from pipeline.core.errors import InputError
from pipeline.data.drawings.photo_detection import count_photographs, validate_drawing_examples
from pipeline.data.images.batching import try_transform
from pipeline.data.images.decoding import ImageInput, open_image
from pipeline.data.sources.omniglot import read_omniglot
from pipeline.data.spec import DatasetSpec
from pipeline.model.model import Model

N_WAY, EPISODE_COUNT = 20, 1000
MAX_QUERY_COUNT = 10  # a character's other 10 drawings are the support candidates
BLANK_PAGE_COUNT, BLANK_PAGE_SIZE = 100, (105, 105)
# One style of each kind. The tests cover the others.
REPORTED_STYLES = (
    *("clean", "gray ink (74) on white", "faint pencil, coarse grain"),
    *("phone: ruled paper", "32 pixels, on gray", "thick strokes, clean"),
)
IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".bmp")


@torch.no_grad()
def measure_accuracy(model: Model, candidates: Tensor, queries: list[list[bytes]]) -> tuple[float, int]:
    """Return the one-shot accuracy, and the number of queries that preprocessing rejects. Those are errors.

    Args:
        model: A drawings model.
        candidates: The embeddings that supports are sampled from, [characters, drawings, embedding_dim].
        queries: The encoded images of each character.
    """
    transform, scorer = model.config.preparation, model.scorer
    results = [try_transform(transform, file) for files in queries for file in files]
    is_valid = torch.tensor([isinstance(result, np.ndarray) for result in results]).view(len(queries), -1)
    placeholder = np.zeros(transform.shape, np.uint8)
    pixels = np.stack([result if isinstance(result, np.ndarray) else placeholder for result in results])
    embeddings = model.embed(pixels).unflatten(0, is_valid.shape)
    rng, labels, is_correct = np.random.default_rng(0), torch.arange(N_WAY), []
    for _ in range(EPISODE_COUNT):
        classes = rng.choice(len(queries), N_WAY, replace=False).tolist()
        support = candidates[classes, rng.integers(candidates.shape[1], size=N_WAY).tolist()]
        logits = scorer.compute_inductive_logits(
            scorer.fit(support[None], labels), embeddings[classes].flatten(0, 1)[None]
        )
        is_correct.append((logits.argmax(-1).view(N_WAY, -1) == labels[:, None]) & is_valid[classes])
    return torch.stack(is_correct).float().mean().item(), int((~is_valid).sum())


def count_accepted_blank_pages(model: Model, style: Style) -> int:
    """Count the blank pages in which preprocessing wrongly finds a drawing."""
    rng, page = np.random.default_rng(0), Image.new("L", BLANK_PAGE_SIZE, 255)
    results = (try_transform(model.config.preparation, style(page, rng)) for _ in range(BLANK_PAGE_COUNT))
    return sum(isinstance(result, np.ndarray) for result in results)


def describe_support_validation(images: Sequence[ImageInput]) -> str:
    """Return whether photograph detection accepts or rejects these images as a support set."""
    try:
        validate_drawing_examples(images)
    except InputError:
        return "rejected"
    return "accepted"


def tabulate_styles(model: Model, characters: list[list[Image.Image]], n_query: int) -> list[Row]:
    """Render the first `n_query` drawings of each character in each reported style, and classify them."""
    pixels = np.stack(
        [model.config.preparation(image) for images in characters for image in images[MAX_QUERY_COUNT:]]
    )
    candidates = model.embed(pixels).unflatten(0, (len(characters), -1))
    header = ["query style", f"{N_WAY}-way 1-shot, %", f"queries rejected, of {n_query * len(characters):,}"]
    rows = [[*header, f"blank pages accepted, of {BLANK_PAGE_COUNT}", "as a support set"]]
    for name in REPORTED_STYLES:
        style, rng = STYLES[name], np.random.default_rng(0)
        queries = [[style(image, rng) for image in images[:n_query]] for images in characters]
        accuracy, rejected_count = measure_accuracy(model, candidates, queries)
        blank_count = count_accepted_blank_pages(model, style)
        decision = describe_support_validation([files[0] for files in queries])
        rows.append([name, format_percent(accuracy), str(rejected_count), str(blank_count), decision])
    return rows


def tabulate_photo_detection(directories: list[Path]) -> list[Row]:
    """Run photograph detection on each directory's images."""
    rows = [["data set", "images", "detected as photographs, %", "as a support set"]]
    for directory in directories:
        paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in IMAGE_EXTENSIONS)
        photograph_count, readable_count = count_photographs(paths)
        rate = format_percent(photograph_count / max(1, readable_count))
        rows.append([directory.name, f"{len(paths):,}", rate, describe_support_validation(paths)])
    return rows


def main(
    model_directory: Annotated[Path, typer.Argument(help="A drawings model.")],
    archive_directory: Annotated[Path, typer.Argument(help="The directory with Omniglot's two archives.")],
    split: Annotated[str, typer.Option(help="val or test.")] = "test",
    queries: Annotated[int, typer.Option(help="Queries per character.", min=1, max=MAX_QUERY_COUNT)] = 5,
    photos: Annotated[
        list[Path] | None, typer.Option(help="A directory to run photograph detection on.")
    ] = None,
    publish: PublishOption = False,
) -> None:
    """Print the accuracy on Omniglot characters that are rendered in other styles than black on white."""
    spec = DatasetSpec.from_yaml(ROOT / "sources/omniglot.yaml")
    source = read_omniglot([archive_directory / archive.name for archive in spec.archives], spec)
    files, model = dict(source.iter_images()), Model.load(model_directory)
    class_names = source.splits[spec.few_shot_split][split]
    characters = [[open_image(files[image]) for image in source.classes[name]] for name in class_names]
    print_table("styles", tabulate_styles(model, characters, queries), describe_device(model.device), publish)
    if photos:
        print_table(
            "photo-detection", tabulate_photo_detection(photos), describe_device(model.device), publish
        )


if __name__ == "__main__":
    typer.run(main)
