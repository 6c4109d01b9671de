"""The embeddings of a labeling session, which a background thread computes."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import summarize_error
from ..core.io import hash_images
from ..data.drawings.photo_detection import warn_if_mostly_photographs
from ..data.images.batching import transform_in_threads
from ..data.labeled_images import NamedImage
from ..encoders.extraction import get_batch_size
from ..model.embeddings import LabeledEmbeddings
from ..model.model import Model
from ..model.near_duplicates import compute_perceptual_hashes

logger = logging.getLogger(__name__)

CPU_BATCH_SIZE = 6  # small, since progress is reported and Ctrl-C is checked between batches


class EmbeddedImage(NamedTuple):
    """One row of `LabeledEmbeddings`, without a label."""

    embedding: Tensor
    pixel_hash: int
    perceptual_hash: Tensor


class ImagePool:
    """Embedded images by name. Entries are only added, so threads may look them up at any time.

    Args:
        model: Embeds the images.
        directory: The names are paths relative to it.

    Attributes:
        images: The images that are embedded so far.
        errors: Why each unreadable image cannot be used.
        duplicates: The images that have the same pixels as an earlier one.
        is_embedding: Whether the thread of `embed_in_background` is running.
        failure: The exception that ended that thread, as text.
    """

    def __init__(self, model: Model, directory: Path) -> None:
        self.model, self.directory = model, directory
        self.images: dict[str, EmbeddedImage] = {}
        self.errors: dict[str, str] = {}
        self.duplicates: set[str] = set()
        self.is_embedding, self.failure = False, ""
        self._names_by_hash: dict[int, str] = {}
        self._stop_event = threading.Event()

    def add_image(self, name: str, image: EmbeddedImage) -> None:
        """Add an image that is already embedded."""
        if self._names_by_hash.setdefault(image.pixel_hash, name) != name:
            self.duplicates.add(name)
        self.images[name] = image

    def is_processed(self, name: str) -> bool:
        """Return whether an image is embedded, or known to be unreadable."""
        return name in self.images or name in self.errors

    def embed_images(self, names: Iterable[str]) -> None:
        """Embed those of `names` that are not processed yet, in order."""
        transform, device = self.model.config.preparation, self.model.device
        images: Iterable[NamedImage] = (
            (name, os.path.join(self.directory, name)) for name in names if not self.is_processed(name)
        )
        if transform.kind == "drawings":
            images = warn_if_mostly_photographs(images)
        is_cpu = device.type == "cpu"
        batch_size = CPU_BATCH_SIZE if is_cpu else get_batch_size(transform.shape, device)
        for batch in transform_in_threads(images, transform, batch_size, prefetch=not is_cpu):
            if self._stop_event.is_set():
                return
            self.errors |= {name: str(result) for name, result in batch if isinstance(result, Exception)}
            if decoded := {name: result for name, result in batch if isinstance(result, np.ndarray)}:
                pixels = np.stack(list(decoded.values()))
                columns = self.model.embed(pixels), hash_images(pixels), compute_perceptual_hashes(pixels)
                for name, values in zip(decoded, zip(*columns, strict=True), strict=True):
                    self.add_image(name, EmbeddedImage(*values))

    @contextmanager
    def embed_in_background(self, names: Sequence[str]) -> Iterator[None]:
        """Run `embed_images` in a thread, until it finishes or the block exits."""

        def run_thread() -> None:
            try:
                self.embed_images(names)
            except Exception as error:  # such as running out of memory; labeling can go on
                self.failure = f"embedding stopped: {summarize_error(error) or type(error).__name__}"
                logger.warning(self.failure)
            self.is_embedding = False

        self.is_embedding = True
        (thread := threading.Thread(target=run_thread, daemon=True)).start()
        try:
            yield
        finally:
            self._stop_event.set()
            thread.join()

    def gather_images(self, names: Sequence[str]) -> LabeledEmbeddings:
        """Stack embedded images, as one class with an empty label."""
        images = [self.images[name] for name in names]
        hashes = torch.tensor(
            [image.pixel_hash for image in images], dtype=torch.long, device=self.model.device
        )
        if not images:
            return LabeledEmbeddings(
                [""], hashes.new_empty(0, self.model.embedding_dim).float(), hashes, hashes
            )
        return LabeledEmbeddings(
            [""],
            torch.stack([image.embedding for image in images]),
            torch.zeros_like(hashes),
            hashes,
            perceptual_hashes=torch.stack([image.perceptual_hash for image in images]).to(hashes.device),
        )
