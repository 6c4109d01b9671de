"""Omniglot, read from its zip archives without extracting them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

from ..labeled_images import NamedImage
from ..spec import DatasetSpec
from .base import DataSource, partition_classes


def read_omniglot(archives: list[Path], spec: DatasetSpec) -> DataSource:
    """Read the archives into memory.

    A class is named `alphabet/character`, or `runs/run/class` in Lake's one-shot classification runs.
    """
    classes: dict[str, list[str]] = defaultdict(list)
    png_contents: dict[str, bytes] = {}
    for path in archives:
        with ZipFile(path) as archive:
            members = sorted(archive.namelist())
            images = {name: archive.read(name) for name in members if name.endswith(".png")}
            png_contents |= images
            if label_files := [name for name in members if name.endswith("class_labels.txt")]:
                for name in label_files:
                    classes |= _parse_run_labels(archive.read(name).decode())
            else:
                for name in images:
                    classes["/".join(name.split("/")[1:3])].append(name)

    held_out = spec.splits[spec.few_shot_split]  # lists classes, or entire alphabets
    assignments = {str(name): split_name for split_name, names in held_out.items() for name in names}
    class_split = partition_classes(
        sorted(classes), lambda name: assignments.get(name) or assignments.get(name.split("/")[0], "train")
    )

    def iter_images() -> Iterator[NamedImage]:
        yield from png_contents.items()

    splits = {spec.few_shot_split: class_split}
    return DataSource(dict(classes), iter_images, splits, has_fixed_episodes="runs" in assignments)


def _parse_run_labels(text: str) -> dict[str, list[str]]:
    """Return [support image, query image] for each class in one run's class_labels.txt."""
    pairs = (line.split() for line in text.splitlines() if line.strip())
    return {
        f"runs/{Path(support).parts[0]}/{Path(support).stem}": [support, query] for query, support in pairs
    }
