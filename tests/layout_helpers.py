"""Helpers for the tests of data set layouts. The reader decodes nothing, so any text can be an image."""

import os

from pipeline.data.layouts.reader import read_labeled_files

LABELS_CSV = "filename,label\n1.jpg,a\n2.jpg,b"
UNSPLIT_DATASET = "train: a=1.jpg b=2.jpg"  # as `read_as_text` formats it


def create_files(directory, paths, contents=None):
    """Create a directory tree, and return `directory`.

    Args:
        directory: The root of the tree.
        paths: Space-separated relative paths, in which `+` is a space and a trailing `/` is a directory.
            Each file contains its own path, so no two are duplicates.
        contents: The text of further files, by relative path.
    """
    for name, text in ({path.replace("+", " "): path for path in paths.split()} | (contents or {})).items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir()
        else:
            path.write_bytes(text.encode())
    return directory


def read_as_text(path, **options):
    """Read a data set, and format it as "train: a=1.jpg,2.jpg b=3.jpg | test: a=4.jpg"."""
    return " | ".join(
        f"{split_name}: "
        + " ".join(f"{label}={','.join(map(os.path.basename, paths))}" for label, paths in split.items())
        for split_name, split in read_labeled_files(path, **options).splits.items()
    )
