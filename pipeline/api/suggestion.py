"""`pipeline.suggest` and `fewshot suggest`: which images to label next."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from ..core.errors import InputError
from ..core.formatting import format_count
from ..model.fitting import disable_names
from ..model.serialization import ModelAndHead
from ..prediction.output import Prediction
from ..prediction.sample_selection import MAX_SUGGESTION_COUNT, select_samples, shortlist_candidates
from .classifier import Classifier
from .inputs import Groups, Images, LabeledData, iter_named_images
from .resolution import ModelSource, resolve_model
from .unlabeled import iter_pool_batches

logger = logging.getLogger(__name__)


def suggest(
    images: Images,
    count: int = 20,
    *,
    support: LabeledData | None = None,
    classes: Sequence[str] | None = None,
    model: ModelSource | Classifier | None = None,
    names: bool = True,
    nested: bool = False,
    groups: Groups = "auto",
    device: str = "auto",
) -> list[Prediction]:
    """Select the images whose labels would help most. Memory does not grow with the number of images.

    Args:
        images: In any form that `Classifier.predict` takes. They may include the examples. Unreadable ones
            are skipped with a warning.
        count: The number of images to select, at most 1,000.
        support: The examples that are labeled so far. See `Classifier` for this and the other arguments.
        classes: The names of classes without examples.
        model: A `Classifier`, saved or not, supplies the examples unless `support` or `classes` is given.
        names: Whether to use the class names as a text prior.
        nested: Whether each subdirectory of a class directory is a separate class.
        groups: Groups of correlated examples.
        device: "auto", "cpu", "cuda" or "mps".

    Returns:
        The current prediction for each selected image, the most useful first. No threshold applies. With
        fewer than 2 classes, the label is "" and the probability is NaN. There are fewer than `count` if
        only examples and near-duplicates remain.

    Raises:
        InputError: If an argument is invalid, or no image is readable.

    Example:
        >>> paths = [prediction.path for prediction in pipeline.suggest("photos/", 10, support="examples/")]
    """
    if not isinstance(count, int | np.integer) or not 1 <= count <= MAX_SUGGESTION_COUNT:
        raise InputError(f"count must be an integer from 1 to {MAX_SUGGESTION_COUNT:,}, not {count!r}")
    source = ModelAndHead(model.model, model.head) if isinstance(model, Classifier) else model
    if support is None and classes is None:
        loaded = resolve_model(source, device)
        if loaded.model.config.attributes:
            raise InputError("this model classifies from class attributes; name one that takes examples")
        encoder, head = loaded if names else disable_names(loaded)
    else:
        classifier = Classifier(
            support, source, classes=classes, names=names, nested=nested, groups=groups, device=device
        )
        encoder, head = classifier.model, classifier.head
    batches = iter_pool_batches(encoder, iter_named_images(images), "the input")
    pool = shortlist_candidates(encoder.scorer, batches, head)
    rows = select_samples(encoder.scorer, pool, count, head)
    if len(rows) < count:
        logger.warning(
            f"Only {format_count(len(rows), 'image')} selected: the rest are examples or near-duplicates."
        )
    paths = pool.paths[rows].tolist()
    if not (rows and head and len(labels := head.examples.labels) > 1):
        return [Prediction(path, [("", math.nan)]) for path in paths]
    probabilities, classes_by_row = head.compute_probabilities(pool.embeddings[rows]).max(1)
    columns = zip(paths, classes_by_row.tolist(), probabilities.tolist(), strict=True)
    return [Prediction(path, [(labels[index], probability)]) for path, index, probability in columns]
