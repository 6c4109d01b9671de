"""Unlabeled images, in any form that `Classifier.predict` takes, as embeddings."""

from collections.abc import Iterable, Iterator

from ..core.errors import format_argument
from ..core.logging import track_progress
from ..data.drawings.photo_detection import warn_if_mostly_photographs
from ..data.labeled_images import NamedImage
from ..data.unlabeled import sample_unlabeled_images, skip_unreadable_images
from ..encoders.extraction import decode_query_batches
from ..model.embeddings import LabeledEmbeddings
from ..model.model import Model
from .inputs import Images, iter_named_images


def list_unlabeled_images(images: Images) -> list[NamedImage]:
    """Return the sample of `images` that a head is fitted with."""
    return sample_unlabeled_images(iter_named_images(images))


def embed_unlabeled_images(model: Model, images: list[NamedImage]) -> LabeledEmbeddings:
    """Embed the readable images."""
    first, *others = iter_pool_batches(model, images, format_argument("unlabeled"))
    return first.concatenate(*others)


def iter_pool_batches(
    model: Model, images: Iterable[NamedImage], argument_name: str
) -> Iterator[LabeledEmbeddings]:
    """Embed the readable images, a batch at a time."""
    images, transform = track_progress(images, "embedding"), model.config.preparation
    if transform.kind == "drawings":
        images = warn_if_mostly_photographs(images)
    batches = decode_query_batches(images, transform, model.device)
    for paths, pixels in skip_unreadable_images(batches, argument_name):
        yield LabeledEmbeddings.from_unlabeled_pixels(model, pixels, paths)
