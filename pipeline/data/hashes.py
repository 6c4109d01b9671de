"""A cache of content hashes, so that an unchanged file is read only once."""

import os
import stat
import time
from pathlib import Path

from ..core.io import hash_file

# A newer file could change again without changing its timestamps, so its hash is not cached.
MIN_FILE_AGE_NANOSECONDS = 2_000_000_000


class FileHashCache:
    """A callable that hashes files, with a cache keyed by path, size, inode, mtime and ctime.

    The key includes ctime because copying tools can restore a file's mtime, but not its ctime.

    Args:
        initial_entries: The `cacheable_entries` of an earlier run.
    """

    def __init__(self, initial_entries: dict[str, str] | None = None) -> None:
        self._initial_entries = initial_entries or {}
        self.cacheable_entries: dict[str, str] = {}  # to save for the next run
        self.requested_paths: list[str] = []  # every requested path, and the targets of symbolic links
        self._max_ctime_ns = time.time_ns() - MIN_FILE_AGE_NANOSECONDS

    def __call__(self, path: str) -> str:
        """Return the SHA-256 of the file at the absolute `path`.

        An empty or non-regular file gives "", and is reported later, when it is decoded.
        """
        self.requested_paths.append(path)
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode) and os.path.exists(path):
            self.requested_paths.append(os.path.realpath(path))
            status = os.stat(path)
        if not (stat.S_ISREG(status.st_mode) and status.st_size):
            return ""
        key = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} {path}"
        digest = self._initial_entries.get(key) or hash_file(Path(path))
        if status.st_ctime_ns < self._max_ctime_ns:
            self.cacheable_entries[key] = digest
        return digest
