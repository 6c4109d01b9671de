"""Protecting a user's files from deletion by DVC, and from being committed to Git."""

import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from ..core.errors import InputError
from ..zero_shot.config import ZeroShotDataset
from .git import Git
from .paths import find_project_root
from .stage_dependencies import list_pipeline_outputs


class OutputGuard:
    """Rejects inputs that overlap a stage's outputs, which DVC deletes before the stage runs.

    Paths are compared as prefixes: absolute, and with a trailing separator.
    """

    def __init__(self) -> None:
        self._project_root = find_project_root()  # has the data, even for a queued experiment
        self._outputs_by_prefix = {
            prefix: output
            for output in list_pipeline_outputs(get_args(ZeroShotDataset))
            for prefix in _get_prefixes(self._project_root / output)
        }

    def validate_path(self, key: str, path: str) -> None:
        """Raise an `InputError` naming the parameter `key` if `path` is inside an output or contains one."""
        pairs = itertools.product(_get_prefixes(path), self._outputs_by_prefix.items())
        for prefix, (output_prefix, output) in pairs:
            if _is_inside(prefix, output_prefix):
                qualifier = "" if prefix.startswith(output_prefix) else " (on a case-insensitive disk)"
                raise InputError(
                    f"{key}: {path} is inside {output}{qualifier}, which DVC deletes before its stage runs. "
                    "Nothing has been deleted; move your files, for example to data/mine"
                )
            if _is_inside(output_prefix, prefix):
                raise InputError(
                    f"{key}: {path} contains the stage output {output}; "
                    "move your files to a separate directory, such as data/mine"
                )

    def protect_path(self, key: str, path: str, files: Sequence[str] = ()) -> None:
        """Validate `path` and `files`, and exclude them from Git.

        Args:
            key: The parameter, for error messages.
            path: Its value.
            files: The files read through `path`. Symbolic links and label tables can point outside it.
        """
        paths = [path, *self._find_external_paths(path, files)]
        for input_path in paths:
            self.validate_path(key, input_path)
        self._exclude_from_git({prefix for input_path in paths for prefix in _get_prefixes(input_path)})

    def _find_external_paths(self, path: str, files: Sequence[str]) -> list[str]:
        """Return the directories of the `files` outside `path`, or the files if an output is there too."""
        prefixes = tuple(_get_prefixes(path))
        parents = {os.path.dirname(file) for file in files if os.path.join(file, "") not in prefixes}
        external = {parent for parent in parents if not _get_real_prefix(parent).startswith(prefixes)}
        shared = {
            parent
            for parent in external
            if any(_is_inside(output, _get_real_prefix(parent)) for output in self._outputs_by_prefix)
        }
        individual_files = [file for file in files if os.path.dirname(file) in shared] if shared else []
        return [*sorted(external - shared), *individual_files]

    def _exclude_from_git(self, prefixes: set[str]) -> None:
        """Append to .git/info/exclude, which needs no change to a tracked file or a user's directory."""
        root_prefix = _get_real_prefix(self._project_root)
        depth = root_prefix.count(os.path.sep)
        relative_paths = sorted(
            "/".join(prefix.split(os.path.sep)[depth:-1])
            for prefix in prefixes
            if _is_inside(prefix, root_prefix)
        )
        if not relative_paths:
            return
        result = Git(self._project_root).run_unchecked(
            "rev-parse", "--git-path", "info/exclude", "--show-prefix"
        )
        if result.returncode:  # DVC also works without a Git repository
            return
        exclude_name, repository_prefix = result.stdout.split("\n")[:2]
        patterns = [_create_ignore_pattern(repository_prefix + path) for path in relative_paths]
        exclude_path = self._project_root / exclude_name
        exclude_path.parent.mkdir(exist_ok=True)
        with exclude_path.open("a+", encoding="utf-8", errors="surrogateescape") as file:
            file.seek(0)
            existing_patterns = set(file.read().split("\n"))
            if new_patterns := [pattern for pattern in patterns if pattern not in existing_patterns]:
                file.write("\n".join(["", "# Input data referenced by params.yaml", *new_patterns, ""]))


def _create_ignore_pattern(path: str) -> str:
    """Escape glob characters. A line break cannot be escaped, so it becomes a wildcard."""
    return "/" + re.sub(r"[\n\r]", "?", re.sub(r"([\\*?\[ ])", r"\\\1", path))


def _is_inside(path: str, directory: str) -> bool:
    """Compare as macOS and Windows do, on every system: a clone of the project may be on such a disk."""
    path, directory = (unicodedata.normalize("NFC", text).casefold() for text in (path, directory))
    return path.startswith(directory)


def _get_real_prefix(path: str | Path) -> str:
    return os.path.join(os.path.realpath(path), "")


def _get_prefixes(path: str | Path) -> set[str]:
    """Return the prefix of `path` with and without its symbolic links resolved."""
    return {os.path.join(os.path.abspath(path), ""), _get_real_prefix(path)}
