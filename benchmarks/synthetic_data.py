"""Synthetic image data sets of any size, laid out as CLASS/image."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

DRAWINGS_PER_CLASS, DRAWING_SIZE, DRAWING_MARGIN, VERTEX_COUNT = 20, 105, 15, 6
PHOTO_CLASS_COUNT, PHONE_RESOLUTION = 6, (4000, 3000)


def write_drawings(directory: Path, class_count: int, attributes_path: Path) -> None:
    """Write noisy copies of one polyline per class, and a table with its vertices as the class attributes."""
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(partial(_write_drawing_class, directory), range(class_count), chunksize=50))
    header = ",".join(["label", *(f"coordinate_{index}" for index in range(2 * VERTEX_COUNT))])
    attributes_path.write_text("\n".join([header, *rows]))


def _write_drawing_class(directory: Path, label: int) -> str:
    rng = np.random.default_rng(label)
    coordinates = rng.integers(DRAWING_MARGIN, DRAWING_SIZE - DRAWING_MARGIN, 2 * VERTEX_COUNT)
    (directory / str(label)).mkdir(parents=True)
    for index in range(DRAWINGS_PER_CLASS):
        image = Image.new("1", (DRAWING_SIZE, DRAWING_SIZE), 1)
        ImageDraw.Draw(image).line(rng.normal(coordinates, 3).tolist(), fill=0, width=2)
        image.save(directory / f"{label}/{index}.png")
    return ",".join(map(str, [label, *coordinates]))


def write_photographs(
    directory: Path, count: int, resolution: tuple[int, int] = PHONE_RESOLUTION
) -> list[Path]:
    """Write distinct JPEGs of smooth colors, with enough noise to have a photograph's file size."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(_write_photograph, directory, resolution), range(count)))


def _write_photograph(directory: Path, resolution: tuple[int, int], index: int) -> Path:
    label, (width, height) = index % PHOTO_CLASS_COUNT, resolution
    colors = np.random.default_rng(label).integers(0, 200, (6, 8, 3), np.uint8)
    noise = np.random.default_rng(index).integers(0, 24, (height, width, 1), np.uint8)
    pixels = np.asarray(Image.fromarray(colors).resize(resolution, Image.Resampling.BILINEAR)) + noise
    path = directory / f"{label}/{index}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=85)
    return path
