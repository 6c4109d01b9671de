"""Atomic writes, directory locks and hashes."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

TEMPORARY_PREFIX = ".partial-"  # Git and DVC ignore it
IN_USE_TIMEOUT_SECONDS = 5.0


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, this accepts a file name that merely starts with a tilde."""
    return Path(os.path.expanduser(path))


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `target` only if the block succeeds.

    A file is replaced atomically. An existing directory is renamed, and deleted only after the new one
    is at `target`. A process killed between those two renames leaves both in a `.partial-*` directory.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_directory = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=target.parent))
    new_path, old_path = temporary_directory / target.name, temporary_directory / f"old-{target.name}"
    try:
        yield new_path
        if new_path.is_dir() and target.is_dir() and not target.is_symlink():
            retry_while_in_use(target.replace, old_path)
        retry_while_in_use(new_path.replace, target)
    finally:
        if os.path.lexists(old_path) and not os.path.lexists(target):
            old_path.replace(target)
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def write_directory_atomically(target: Path) -> Iterator[Path]:
    """As `write_atomically`, but yield an empty directory."""
    with write_atomically(target) as temporary_path:
        temporary_path.mkdir()
        yield temporary_path


def write_durably(path: Path, content: bytes) -> None:
    """Replace a file atomically, after flushing `content` to disk.

    The temporary name is fixed, so the caller must hold `lock_directory`.
    """
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}new-{path.name.removeprefix(TEMPORARY_PREFIX)}")
    temporary_path.unlink(missing_ok=True)
    with temporary_path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    retry_while_in_use(temporary_path.replace, path)


def retry_while_in_use[T](operation: Callable[..., T], *args: Any) -> T:
    """Retry on PermissionError, which Windows raises while another process has a file open."""
    deadline = time.monotonic() + IN_USE_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return operation(*args)
        time.sleep(0.02)
    return operation(*args)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock across threads and processes. It is released on exit, and leaves no file."""
    if sys.platform == "win32":  # cannot lock a directory; there, FileLock deletes its file on release
        from filelock import FileLock

        with FileLock(directory / f"{TEMPORARY_PREFIX}lock"):
            yield
    else:
        import fcntl

        with _open_directory(directory) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may still hold the descriptor


def sync_directory(directory: Path) -> None:
    """Flush renames to disk, where the platform and the file system support it."""
    with suppress(OSError), _open_directory(directory) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def read_json(path: Path) -> Any:
    """Parse a JSON file."""
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    """Write `value` as JSON, atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=1) + "\n", newline="\n")


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    """Return the hexadecimal digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def hash_values(*values: Any) -> str:
    """Return the SHA-256 of JSON-serializable values, independent of key order."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def hash_path(path: Path) -> str:
    """Return the SHA-256 of a file, or of a directory's files, excluding `__pycache__`."""
    if path.is_file():
        return hash_file(path)
    files = (f for f in path.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
    return hash_values({f.relative_to(path).as_posix(): hash_file(f) for f in files})


def hash_images(images: Iterable[Any]) -> list[int]:
    """Return a signed 64-bit hash of each array's bytes, for finding exact duplicates."""
    return [int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:8], signed=True) for image in images]
