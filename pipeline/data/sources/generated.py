"""Synthetic handwriting-like characters: a dataset that needs no download.

A character is a set of cubic Bézier strokes from a shared library, and its attribute vector indicates which.
Each drawing perturbs the strokes and applies a random linear transform, to simulate different writers.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from ..labeled_images import NamedImage
from .base import DataSource

STROKE_COUNT, STROKES_PER_CHARACTER, IMAGES_PER_CLASS, IMAGE_SIZE = 24, 3, 20, 64
CLASS_COUNTS = {"train": 100, "val": 20, "test": 30}
# Standard deviations of the Gaussian noise, for control points in -1..1.
CONTROL_POINT_STD, STROKE_OFFSET_STD, LINEAR_TRANSFORM_STD = 0.1, 0.07, 0.12
STROKE_SCALE = 0.42  # the fraction of the image size that one unit spans

_t = np.linspace(0, 1, 12)[:, None]
BEZIER_BASIS = np.hstack([(1 - _t) ** 3, 3 * _t * (1 - _t) ** 2, 3 * _t**2 * (1 - _t), _t**3])


def generate_characters() -> DataSource:
    """Generate the dataset. Its seeds are fixed, so every call gives the same images."""
    rng = np.random.default_rng(0)
    control_points = rng.uniform(-1, 1, (STROKE_COUNT, 4, 2))
    combinations: dict[tuple[int, ...], None] = {}  # an ordered set, so that the characters are distinct
    while len(combinations) < sum(CLASS_COUNTS.values()):
        combinations[tuple(sorted(rng.choice(STROKE_COUNT, STROKES_PER_CHARACTER, replace=False)))] = None
    strokes_by_class = {f"generated_{index:03}": list(strokes) for index, strokes in enumerate(combinations)}
    classes = {name: [f"{name}/{index:02}" for index in range(IMAGES_PER_CLASS)] for name in strokes_by_class}

    def iter_images() -> Iterator[NamedImage]:
        noise_rng = np.random.default_rng(1)
        for class_name, image_names in classes.items():
            for image_name in image_names:
                yield image_name, _render_character(control_points[strokes_by_class[class_name]], noise_rng)

    class_names = iter(classes)
    class_split = {
        split_name: [next(class_names) for _ in range(count)] for split_name, count in CLASS_COUNTS.items()
    }
    attributes = {
        name: [float(index in strokes) for index in range(STROKE_COUNT)]
        for name, strokes in strokes_by_class.items()
    }
    attribute_names = [f"stroke_{index}" for index in range(STROKE_COUNT)]
    return DataSource(classes, iter_images, {"generated": class_split}, attributes, attribute_names)


def _render_character(control_points: np.ndarray, rng: np.random.Generator) -> Image.Image:
    """Draw one noisy instance of the character whose `control_points` are [strokes, 4, 2]."""
    points = control_points + rng.normal(0, CONTROL_POINT_STD, control_points.shape)
    points = points + rng.normal(0, STROKE_OFFSET_STD, (len(points), 1, 2))
    points = points @ (np.eye(2) + rng.normal(0, LINEAR_TRANSFORM_STD, (2, 2)))
    image = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE), 255)
    canvas = ImageDraw.Draw(image)
    for curve in (BEZIER_BASIS @ points * STROKE_SCALE + 0.5) * IMAGE_SIZE:
        canvas.line(curve.ravel().tolist(), fill=0, width=2)
    return image
