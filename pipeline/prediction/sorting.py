"""Copying queries into a review directory, with a subdirectory for each label, and confirming them."""

import itertools
import json
import logging
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..core.errors import InputError
from ..core.io import TEMPORARY_PREFIX, hash_file, write_atomically
from ..data.layouts.filesystem import (
    REVIEW_MANIFEST,
    UNLABELED_NAMES,
    list_visible_entries,
    normalize_unicode,
    scan_directory,
)
from ..data.layouts.review import MANIFEST_FORMAT, ReviewManifest, encode_label, read_manifest, truncate_name
from .output import Prediction

logger = logging.getLogger(__name__)

REJECTED_DIRECTORY = "unlabelled"  # the data set reader leaves it out
LOCK_FILE = ".fewshot-review.lock"


class Sorter:
    """Writes a review directory. No file is ever overwritten or deleted.

    On a rerun, a copy that is still where an earlier run put it follows the new prediction. A copy that the
    user has moved, renamed, edited or confirmed stays.

    Args:
        output_directory: A directory without images, or an earlier review directory.
        queries: The files and directories to be classified.
        examples: The directory or label table of the examples, if any.

    Raises:
        InputError: The output directory overlaps the queries or the examples, or holds other images.
    """

    def __init__(self, output_directory: Path, queries: Sequence[Path], examples: Path | None = None) -> None:
        self.directory = output_directory
        for query in queries:
            _validate_disjoint(output_directory, query, "queries")
        if examples:
            _validate_disjoint(output_directory, examples, "examples")
        if output_directory.is_dir():
            _scan_review_directory(output_directory)  # fail before the model is loaded
        elif os.path.lexists(output_directory):
            raise InputError(f"--sort-into: {output_directory} is not a directory; name a new directory")

    def sort(self, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        """Copy each prediction's image and yield the prediction. At the end, log a summary.

        Raises:
            InputError: Another run is writing to the output directory.
        """
        self.directory.mkdir(parents=True, exist_ok=True)
        with _lock_directory(self.directory):
            writer, outcomes = _ReviewWriter(self.directory), Counter[str]()
            for prediction in predictions:
                outcomes[writer.store_prediction(prediction)] += 1
                yield prediction
        if outcomes:
            logger.info(
                f"{self.directory}: {', '.join(f'{count:,} {text}' for text, count in outcomes.items())}. "
                "A copy becomes an example once you move it to its right label, or `fewshot confirm` it."
            )


def confirm_predictions(paths: Sequence[Path]) -> int:
    """Record that the copies at or under `paths` have the right label, and return how many were unreviewed.

    Raises:
        InputError: A path is not in a review directory, or another run is writing to it.
    """
    paths_by_directory = defaultdict(set)
    for path in map(Path.resolve, paths):
        paths_by_directory[_find_review_directory(path)].add(path)
    count = 0
    for directory, selected in paths_by_directory.items():
        with _lock_directory(directory):
            manifest, images = _scan_review_directory(directory)
            confirmed = [
                relative_path
                for image, relative_path in manifest.find_unreviewed(str(directory), images).items()
                if selected.intersection([Path(image), *Path(image).parents])
                and relative_path.partition("/")[0].lower() not in UNLABELED_NAMES
            ]
            _ensure_manifest_exists(directory, manifest)
            _append_record(directory, confirmed=confirmed)
            count += len(confirmed)
    return count


class _ReviewWriter:
    """The state of one run, which holds the lock. Paths are relative, with forward slashes."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.manifest, images = _scan_review_directory(directory)
        self.paths_by_hash: dict[str, list[str]] = defaultdict(list)
        for image in filter(Path.is_file, map(Path, images)):
            self.paths_by_hash[hash_file(image)].append(image.relative_to(directory).as_posix())
        self.unrecorded_names = {
            normalize_unicode(os.path.basename(path))
            for digest, paths in self.paths_by_hash.items()
            for path in paths
            if digest not in self.manifest.copy_paths
        }
        self.stored_hashes: set[str] = set()
        # Keyed in lower case, so that the directory also works on a case-insensitive file system.
        names = [
            *self.manifest.labels,
            *(normalize_unicode(entry.name) for entry in list_visible_entries(directory)),
        ]
        self.taken_names = {name.casefold() for name in names}
        self.directory_names = {
            self.manifest.decode_label(name): name
            for name in names
            if name.lower() not in UNLABELED_NAMES and (directory / name).is_dir()
        }
        _ensure_manifest_exists(directory, self.manifest)

    def store_prediction(self, prediction: Prediction) -> str:
        """Copy the image or move its earlier copy, and return the outcome for the summary."""
        source = Path(prediction.path)
        digest = hash_file(source)
        if digest in self.stored_hashes:
            return "skipped as exact duplicates"
        self.stored_hashes.add(digest)
        current_paths = self.paths_by_hash.get(digest, [])
        recorded_paths = self.manifest.copy_paths.get(digest, [])
        was_edited = not current_paths and any(
            os.path.basename(path) in self.unrecorded_names for path in recorded_paths
        )
        if was_edited or any(normalize_unicode(path) not in recorded_paths for path in current_paths):
            return "left in place as your corrections"
        if self.manifest.confirmed_paths.intersection(map(normalize_unicode, current_paths)):
            return "left in place as confirmed"
        directory_name = self._get_directory_name(str(prediction.label))
        # With the probability first, a file manager lists the least certain images first.
        stem = f"{directory_name}/{prediction.probability:.3f}_{truncate_name(source.stem)}"
        candidates = (f"{stem}{f'_{n}' if n > 1 else ''}{source.suffix[:12]}" for n in itertools.count(1))
        target = next(
            path
            for path in map(normalize_unicode, candidates)
            if path in current_paths or not os.path.lexists(self.directory / path)
        )
        if not current_paths:
            self._copy_image(source, target, digest)
            return "copied"
        if target not in current_paths:
            self._move_copy(current_paths[0], target, digest)
        return (
            "already sorted" if current_paths[0].startswith(f"{directory_name}/") else "moved to a new label"
        )

    def _get_directory_name(self, label: str) -> str:
        if not label:
            return REJECTED_DIRECTORY
        if label not in self.directory_names:
            name = encode_label(label)
            if name.casefold() in self.taken_names and self.manifest.labels.get(name) != label:
                name = encode_label(label, with_hash=True)
            _append_record(self.directory, directory=name, label=label)
            self.taken_names.add(name.casefold())
            self.directory_names[label] = name
        return self.directory_names[label]

    def _copy_image(self, source: Path, target: str, digest: str) -> None:
        temporary_path = self.directory / f"{TEMPORARY_PREFIX}copy"  # the next run reuses a killed run's
        shutil.copyfile(source, temporary_path)
        _append_record(self.directory, sha256=digest, paths=[target])
        (self.directory / target).parent.mkdir(exist_ok=True)
        temporary_path.rename(self.directory / target)

    def _move_copy(self, current_path: str, target: str, digest: str) -> None:
        _append_record(self.directory, sha256=digest, paths=[target, normalize_unicode(current_path)])
        (self.directory / target).parent.mkdir(exist_ok=True)
        (self.directory / current_path).rename(self.directory / target)
        _append_record(self.directory, sha256=digest, paths=[target])


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    try:
        lock = FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another run is writing to {directory}; wait for it to finish") from None
    with lock:
        yield


def _ensure_manifest_exists(directory: Path, manifest: ReviewManifest) -> None:
    if not (directory / REVIEW_MANIFEST).exists():
        with write_atomically(directory / REVIEW_MANIFEST) as temporary_path:
            temporary_path.write_text(json.dumps({"format": MANIFEST_FORMAT, "nested": manifest.nested}))


def _append_record(review_directory: Path, **record: Any) -> None:
    # The newline comes first, so that a truncated record cannot corrupt the next one.
    with (review_directory / REVIEW_MANIFEST).open("a", encoding="ascii") as file:
        file.write(f"\n{json.dumps(record)}")


def _find_review_directory(path: Path) -> Path:
    for directory in (path, *path.parents):
        if (directory / REVIEW_MANIFEST).is_file():
            return directory
    tree = scan_directory(str(path)) if path.is_dir() else None
    if tree and not tree.direct_images and read_manifest(tree.path, tree.images):
        return path
    raise InputError(
        f"{path} is not in a directory that --sort-into wrote; if release 0.3.0 wrote it, name the whole "
        "directory"
    )


def _validate_disjoint(output_directory: Path, input_path: Path, role: str) -> None:
    if _is_within(output_directory, input_path):
        raise InputError(
            f"--sort-into: {output_directory} lies in the {role}, {input_path}, and the copies would be read "
            f"as {role}; name a directory outside them"
        )
    if _is_within(input_path, output_directory):
        raise InputError(
            f"--sort-into: {output_directory} contains the {role}, {input_path}; name a separate directory, "
            "such as review/"
        )


def _is_within(path: Path, ancestor: Path) -> bool:
    """Compare by file identity, which also holds through links and on case-insensitive file systems."""
    path = path.resolve()
    return ancestor.is_dir() and any(
        each.exists() and each.samefile(ancestor) for each in [path, *path.parents]
    )


def _scan_review_directory(directory: Path) -> tuple[ReviewManifest, list[str]]:
    """Return the manifest and the images. Other images may be examples, which predictions must not join."""
    images = scan_directory(str(directory)).images
    manifest = read_manifest(str(directory), images)
    if images and not manifest:
        raise InputError(
            f"--sort-into: {directory} has images that no earlier run put there, such as {images[0]}, and "
            "predictions must not mix with them; name a new directory"
        )
    return manifest or ReviewManifest(), images
