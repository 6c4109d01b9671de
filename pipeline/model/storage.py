"""The files of a model directory, and the protocol that replaces them atomically.

config.json records a checksum of every file, so replacing it commits a save. Under a lock, a writer

1. writes each data file under a staged name that contains its checksum,
2. replaces config.json,
3. renames the staged files to their final names and deletes stale ones.

A reader takes no lock and accepts a file under either name, so it finds the complete old or new version
wherever a writer stops. The directory itself is never replaced, and no existing file is opened for writing.
"""

import json
import logging
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import InputError
from ..core.io import (
    TEMPORARY_PREFIX,
    expand_user_path,
    lock_directory,
    retry_while_in_use,
    sync_directory,
    write_durably,
)
from .migrations import has_checksums, validate_format

logger = logging.getLogger(__name__)

CONFIG_FILE, WEIGHTS_FILE, TRAINING_HASHES_FILE = "config.json", "model.safetensors", "seen.safetensors"
CLASS_METADATA_FILE, CLASS_TENSORS_FILE = "classes.json", "classes.safetensors"
CLASS_FILES = (CLASS_METADATA_FILE, CLASS_TENSORS_FILE)
DATA_FILES = (WEIGHTS_FILE, TRAINING_HASHES_FILE, *CLASS_FILES)
FILE_MANAGER_FILES = ("thumbs.db", "desktop.ini")
RESTORE_HINT = "copy the whole directory again, or restore a project's with `dvc checkout` or `dvc pull`"


@dataclass
class Revision:
    """One version of a model directory. config.json identifies it, since it holds the checksums."""

    directory: Path
    config_bytes: bytes


@dataclass
class ModelFiles:
    """The contents of one revision, in memory."""

    revision: Revision
    config: dict[str, Any]
    contents: dict[str, memoryview]  # by file name


def resolve_output_directory(path: Any) -> Path:
    """Resolve an output directory, which must be new or hold only a model and hidden files.

    Raises:
        InputError: If `path` is not a path, is a file, or contains other files.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the output directory must be a path, not of type {type(path).__name__}")
    directory = expand_user_path(path).resolve()
    if not directory.exists():
        return directory
    if not directory.is_dir():
        raise InputError(f"{path} is a file, which would be lost; choose a new or empty output directory")
    names = {
        name for name in os.listdir(directory) if name[0] != "." and name.lower() not in FILE_MANAGER_FILES
    }
    if b'"preparation"' in _read_config_bytes(directory):
        names -= {CONFIG_FILE, *DATA_FILES}
    if names:
        raise InputError(
            f"{path} contains {min(names)!r}, which is not part of a saved model, and files named like a "
            "model's would be lost; choose a new or empty output directory"
        )
    return directory


def has_head(directory: Path) -> bool:
    """Return whether `directory` holds a saved classifier, as opposed to only a model or no model."""
    if checksums := _read_checksums(directory):
        return CLASS_METADATA_FILE in checksums
    return any((directory / name).exists() for name in CLASS_FILES)


def write_model_files(
    path: str | os.PathLike[str], config: dict[str, Any], contents: Mapping[str, bytes], base: Revision | None
) -> None:
    """Replace the model in a directory atomically.

    Args:
        path: The output directory.
        config: The contents of config.json, without checksums.
        contents: The data files, by name.
        base: The revision that the model was loaded from. Saving to its directory advances it.

    Raises:
        InputError: If the directory holds other files, or another writer has replaced `base`.
    """
    directory = resolve_output_directory(path)
    checksums = {name: _compute_checksum(content) for name, content in contents.items()}
    checksums[CONFIG_FILE] = _compute_config_checksum(config | {"checksums": checksums})
    config_bytes = (json.dumps(config | {"checksums": checksums}, indent=1) + "\n").encode()
    if base and not _is_same_directory(base.directory, directory):
        base = None
    directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory):
        if base and _read_config_bytes(directory) not in (b"", base.config_bytes, config_bytes):
            raise InputError(
                f"{path} was changed by another writer after it was loaded, and saving would discard that "
                "change; run the command again (in Python, load it again), or save to another directory"
            )
        try:
            for name, content in contents.items():
                write_durably(directory / _get_staged_name(name, checksums[name]), content)
            sync_directory(directory)
            write_durably(directory / CONFIG_FILE, config_bytes)
            if base:
                base.config_bytes = config_bytes
            sync_directory(directory)
        finally:
            _finalize_files(directory)


def read_model_files(directory: Path) -> ModelFiles:
    """Read one consistent revision of a model directory, and verify its checksums.

    Raises:
        InputError: If the format is unsupported, or a file is missing or does not match its checksum.
        OSError: If a file cannot be read.
        ValueError: If config.json is not valid JSON.
    """
    while True:
        commit_id = _get_commit_id(directory)
        config_bytes = _read_config_bytes(directory)
        config = parse_config(config_bytes, directory)
        checksums = config["checksums"] if has_checksums(config) else {}
        contents = {
            name: content
            for name in DATA_FILES
            if (name in checksums or not checksums)
            and (content := _read_data_file(directory, name, checksums.get(name))) is not None
        }
        invalid_names = [name for name in DATA_FILES if name in checksums and name not in contents]
        if checksums and not invalid_names:
            break
        if _get_commit_id(directory) == commit_id:  # otherwise a writer interfered, so read the new revision
            break
    if invalid_names:
        subject = "the classes in" if invalid_names[0] in CLASS_FILES else "a model from"
        raise InputError(
            f"cannot load {subject} {directory}: {invalid_names[0]} is missing, damaged or from another save "
            f"(it does not match the checksum in {CONFIG_FILE}); {RESTORE_HINT}"
        )
    return ModelFiles(Revision(directory.resolve(), config_bytes), config, contents)


def parse_config(config_bytes: bytes, directory: Path) -> dict[str, Any]:
    """Parse the config.json of `directory`, and verify its format version and its own checksum."""
    config = json.loads(config_bytes)
    validate_format(config, directory)
    if has_checksums(config) and not _matches_own_checksum(config):
        raise InputError(
            f"cannot load a model from {directory}: {CONFIG_FILE} is damaged or was edited (it does not "
            f'match its checksum; only "class_names" may be changed); {RESTORE_HINT}'
        )
    return config


def _compute_checksum(content: bytes | memoryview) -> str:
    # CRC-32 detects accidental damage several times faster than SHA-256. It is not a signature.
    return f"{zlib.crc32(content):08x}"


def _compute_config_checksum(config: dict[str, Any]) -> str:
    """Exclude the checksum itself, and `class_names`, which the manual lets users edit."""
    excluded = {"class_names": None, "checksums": config["checksums"] | {CONFIG_FILE: None}}
    return _compute_checksum(json.dumps(config | excluded, sort_keys=True).encode())


def _matches_own_checksum(config: dict[str, Any]) -> bool:
    checksums = config.get("checksums")
    return isinstance(checksums, dict) and checksums.get(CONFIG_FILE) == _compute_config_checksum(config)


def _get_staged_name(name: str, checksum: str) -> str:
    return f"{TEMPORARY_PREFIX}{checksum}-{name}"


def _get_commit_id(directory: Path) -> tuple[int, int, int]:
    """Return a value that changes with each commit, even one that restores earlier contents."""
    status = retry_while_in_use((directory / CONFIG_FILE).stat)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_same_directory(first: Path, second: Path) -> bool:
    return first == second or (first.exists() and second.exists() and first.samefile(second))


def _read_config_bytes(directory: Path) -> bytes:
    path = directory / CONFIG_FILE
    return retry_while_in_use(path.read_bytes) if path.is_file() else b""


def _read_checksums(directory: Path) -> dict[str, str]:
    """Return the committed checksums: none for a missing, damaged or old config.json."""
    with suppress(ValueError):
        config = parse_config(_read_config_bytes(directory), directory)
        if has_checksums(config):
            return config["checksums"]
    return {}


def _read_data_file(directory: Path, name: str, checksum: str | None) -> memoryview | None:
    # The staged name is tried first, because a concurrent writer renames it to the final name.
    for candidate in (_get_staged_name(name, checksum), name) if checksum else (name,):
        with suppress(FileNotFoundError):
            with retry_while_in_use((directory / candidate).open, "rb") as file:
                content = np.fromfile(file, np.uint8).data  # writable, so tensors can use it without a copy
            if not checksum or _compute_checksum(content) == checksum:
                return content
    return None


def _finalize_files(directory: Path) -> None:
    """Give the committed revision's files their final names, and delete those of all other revisions."""
    checksums = _read_checksums(directory)
    final_names = {_get_staged_name(name, checksums[name]): name for name in DATA_FILES if name in checksums}
    for path in sorted(directory.iterdir()):
        is_temporary = path.name.startswith(TEMPORARY_PREFIX) and path.name.endswith(
            (CONFIG_FILE, *DATA_FILES)
        )
        is_stale = bool(checksums) and path.name in DATA_FILES and path.name not in checksums
        try:
            if path.name in final_names:
                retry_while_in_use(path.replace, directory / final_names[path.name])
            elif is_temporary or is_stale:
                retry_while_in_use(path.unlink)
        except PermissionError as error:  # the committed revision is loadable regardless
            logger.warning(f"cannot clean up {path} ({error.strerror}); keep it until the next save")
