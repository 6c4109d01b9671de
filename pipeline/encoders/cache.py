"""An on-disk embedding cache, shared by all commands and projects, for frozen encoders.

The least recently used entries are evicted. Recency is measured in processes, and ties are broken at random:
exact LRU would evict each entry of a dataset that slightly exceeds the cache just before it is read again.
"""

import hashlib
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

DATABASE_FILENAME = "embeddings.sqlite"
MAX_DATABASE_BYTES = 2_000_000_000
LOCK_TIMEOUT_SECONDS = 30
EVICTED_FRACTION = 0.05  # of the entries, at a time
PROCESS_START_NS = time.time_ns()

# Recency has its own table, so that updating it does not rewrite a vector.
CREATE_TABLES = """
    CREATE TABLE IF NOT EXISTS vectors (key BLOB UNIQUE, vector BLOB, checksum INTEGER);
    CREATE TABLE IF NOT EXISTS usage (key BLOB PRIMARY KEY, last_used INTEGER) WITHOUT ROWID;
"""
RECORD_USAGE = """
    INSERT INTO usage VALUES (?, ?)
    ON CONFLICT (key) DO UPDATE SET last_used = excluded.last_used WHERE last_used < excluded.last_used
"""
EVICT_VECTORS = """
    DELETE FROM vectors WHERE key IN (
        SELECT key FROM vectors LEFT JOIN usage USING (key) ORDER BY last_used, random()
        LIMIT 1 + (SELECT CAST(count(*) * ? AS INTEGER) FROM vectors)
    )
"""


def get_embedding_cache_directory() -> Path | None:
    """Return the cache directory, or None if FEWSHOT_CACHE disables the cache."""
    if (override := os.environ.get("FEWSHOT_CACHE")) is not None:
        return None if override in ("", "off") else Path(override).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser(), "fewshot-pipeline")


def get_or_compute_embeddings(
    cache_namespace: str, inputs: Sequence[bytes], compute_missing: Callable[[list[int]], Tensor]
) -> Tensor:
    """Read embeddings from the cache, and compute and store the missing ones.

    A cache that is disabled, read-only, full or corrupt only causes misses.

    Args:
        cache_namespace: Identifies everything that the embeddings depend on, other than `inputs`.
        inputs: The content of each image or prompt.
        compute_missing: Maps indices into `inputs` to float32 embeddings, [indices, embedding_dim].

    Returns:
        CPU embeddings, [inputs, embedding_dim].
    """
    keys = [hashlib.sha256(cache_namespace.encode() + content).digest() for content in inputs]
    vectors = _read_vectors(keys)
    if missing_indices := {key: index for index, key in enumerate(keys) if key not in vectors}:
        embeddings = compute_missing(list(missing_indices.values())).cpu().numpy()
        computed = dict(zip(missing_indices, map(bytes, embeddings), strict=True))
        _write_vectors(computed)
        vectors |= computed
    buffer = bytearray().join(vectors[key] for key in keys)
    return torch.frombuffer(buffer, dtype=torch.float32).view(len(keys), -1)


def _read_vectors(keys: list[bytes]) -> dict[bytes, bytes]:
    vectors = {}
    with _open_database() as database:
        if database:
            for key in keys:
                row = database.execute("SELECT vector, checksum FROM vectors WHERE key = ?", [key]).fetchone()
                if row and zlib.crc32(row[0]) == row[1]:
                    vectors[key] = row[0]
            # An entry that this process has read outlasts one that it has only written.
            database.executemany(RECORD_USAGE, [(key, PROCESS_START_NS + 1) for key in vectors])
    return vectors


def _write_vectors(vectors: dict[bytes, bytes]) -> None:
    with _open_database() as database:
        if database:
            rows = [(key, vector, zlib.crc32(vector)) for key, vector in vectors.items()]
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
            database.executemany(RECORD_USAGE, [(key, PROCESS_START_NS) for key in vectors])
            while _get_used_bytes(database) > MAX_DATABASE_BYTES:
                if not database.execute(EVICT_VECTORS, [EVICTED_FRACTION]).rowcount:
                    break
                database.execute("DELETE FROM usage WHERE key NOT IN (SELECT key FROM vectors)")


def _get_used_bytes(database: sqlite3.Connection) -> int:
    """The file does not shrink, but SQLite reuses its free pages."""
    page_count, free_page_count, page_size = (
        database.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (page_count - free_page_count) * page_size


@contextmanager
def _open_database() -> Iterator[sqlite3.Connection | None]:
    """Yield a connection in a transaction, or None if the cache is unavailable. SQLite does the locking."""
    database = None
    if directory := get_embedding_cache_directory():
        with _suppress_cache_errors(directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            connection = sqlite3.connect(directory / DATABASE_FILENAME, timeout=LOCK_TIMEOUT_SECONDS)
            connection.execute("PRAGMA synchronous = OFF")  # the checksums detect torn writes
            connection.executescript(CREATE_TABLES)
            database = connection
    if not (directory and database):
        yield None
        return
    with _suppress_cache_errors(directory), closing(database), database:
        yield database


@contextmanager
def _suppress_cache_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError, sqlite3.OperationalError:
        pass
    except sqlite3.DatabaseError:  # corrupt, so the next call starts a new database
        with suppress(OSError):
            (directory / DATABASE_FILENAME).unlink()
