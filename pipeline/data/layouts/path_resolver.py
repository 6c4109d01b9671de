"""Resolving a table's cells to local files, even if the table was written on another machine."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import unquote

from .filesystem import (
    IMAGE_EXTENSIONS,
    NON_IMAGE_EXTENSIONS,
    get_extension,
    is_container_name,
    iter_files,
    list_visible_entries,
    normalize_unicode,
    search_split_name,
)

# Label Studio stores an uploaded cat.jpg as /data/upload/3/5f0c9a1e-cat.jpg.
UPLOAD_DIRECTORY = re.compile(r"^.*/upload/\d+/")
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")

type KeyFunction = Callable[[str], str]  # maps a file name to its key in an index


class PathResolver:
    """Looks up a cell as a path, and otherwise by file name in lazily built indexes.

    Args:
        root: The directory that contains the candidate files.
        list_files: Returns the candidate files. It is called once, when a cell is not an existing path.
            The default is `iter_candidate_files(root)`.
    """

    def __init__(self, root: str, list_files: Callable[[], Iterable[str]] | None = None) -> None:
        self.root = root
        self._list_files = list_files or functools.partial(iter_candidate_files, root)
        self._indexes: dict[tuple[KeyFunction, int], dict[str, list[str]]] = {}

    def resolve(self, cell: str, base_directory: str, label: str = "", split_name: str = "") -> list[str]:
        """Return the files that match `cell` best: none if it is missing, several if it is ambiguous.

        Args:
            cell: A path, a URL, or a file name with or without its extension.
            base_directory: The directory that a relative path starts from.
            label: Breaks ties in favor of a file whose parent directory has this name.
            split_name: Breaks ties in favor of a file in this split's directory; by default, train.
        """
        cell = cell.replace("\\", "/").removeprefix("./")
        is_absolute = cell[:1] == "/" or cell[1:3] == ":/"  # several times faster than os.path.isabs
        path = (cell if is_absolute else f"{base_directory}/{cell}").replace("/", os.sep)
        if os.path.isfile(path):
            return [path]
        matches = self._find_by_name(cell, label)
        if not matches and (url_path := _extract_url_path(cell)) != cell:
            matches = self._find_by_name(url_path, label)
        if len(matches) > 1:
            # Competition data sets reuse file names between train/ and test/.
            splits = [search_split_name(os.path.dirname(match).removeprefix(self.root)) for match in matches]
            expected_split = split_name or "train"
            if all(splits) and splits.count(expected_split) == 1:
                return [matches[splits.index(expected_split)]]
        return matches

    def _find_by_name(self, cell: str, label: str) -> list[str]:
        *parents, name = (UPLOAD_DIRECTORY.sub("", cell) if "/upload/" in cell else cell).split("/")
        # Each key function costs an index of all files, so the more likely one is tried first.
        has_extension = get_extension(name) in IMAGE_EXTENSIONS
        for get_key in (_keep_name, _strip_extension) if has_extension else (_strip_extension, _keep_name):
            if matches := self._find_by_key(get_key, name, parents, label):
                return matches
        for variant in (name, UPLOAD_PREFIX.sub("", name)):
            for get_key in (_keep_name, _sanitize_name):
                if matches := self._find_by_key(get_key, get_key(variant), parents, label):
                    return matches
        return []

    def _find_by_key(self, get_key: KeyFunction, key: str, parents: list[str], label: str) -> list[str]:
        """Look up `key`, and disambiguate by the cell's parent directories, innermost first."""
        matches = self._get_index(get_key, 0).get(key, [])
        if not matches or (len(matches) == 1 and not parents):
            return matches
        for depth, parent in enumerate(reversed(parents or [label]), 1):
            key = f"{parent.lower()}/{key}"
            if closer_matches := self._get_index(get_key, depth).get(key):
                matches = closer_matches
            elif parents and depth == 1 and parent.lower() in self._directory_names:
                return []  # a missing cat/1.jpg must not resolve to dog/1.jpg
            if not closer_matches or len(matches) == 1:
                break
        return matches

    def _get_index(self, get_key: KeyFunction, depth: int) -> dict[str, list[str]]:
        """Index the files by their last `depth` parent directories and the key of their name."""
        if (get_key, depth) not in self._indexes:
            index = self._indexes[get_key, depth] = defaultdict(list)
            for path in self._paths:
                _, *parents, name = normalize_unicode(path).rsplit(os.sep, depth + 1)
                index[f"{'/'.join(parents).lower()}/{get_key(name)}" if depth else get_key(name)].append(path)
        return self._indexes[get_key, depth]

    @functools.cached_property
    def _paths(self) -> list[str]:
        return list(self._list_files())

    @functools.cached_property
    def _directory_names(self) -> set[str]:
        directories = {path.rpartition(os.sep)[0] for path in self._paths} - {self.root}
        return {normalize_unicode(os.path.basename(directory)).lower() for directory in directories}


def iter_candidate_files(directory: str) -> Iterator[str]:
    """Yield the possible images under `directory`, or if there are none, under a sibling such as images/."""
    has_candidates = False
    for path in _iter_possible_images(directory):
        has_candidates = True
        yield path
    if not has_candidates:
        for entry in list_visible_entries(os.path.dirname(directory)):
            if entry.is_dir() and is_container_name(entry.name):
                yield from _iter_possible_images(entry.path)


def _iter_possible_images(directory: str) -> Iterator[str]:
    return (path for path in iter_files(directory) if get_extension(path) not in NON_IMAGE_EXTENSIONS)


def _keep_name(name: str) -> str:
    return name


def _strip_extension(name: str) -> str:
    return name[: name.rfind(".")] if get_extension(name) in IMAGE_EXTENSIONS else name


def _sanitize_name(name: str) -> str:
    """Rename as an upload does, and fold the case, which Windows and macOS ignore."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_")).casefold()


def _extract_url_path(url: str) -> str:
    """Label Studio serves local files as /data/local-files/?d=PATH, so that query takes precedence."""
    path, _, query = url.partition("?")
    return normalize_unicode(unquote(query[2:] if query.startswith("d=") else path)).replace("\\", "/")
