"""Resumable, checksum-verified downloads, from an archive's URL or from FEWSHOT_MIRROR."""

import hashlib
import os
import shutil
import time
import zipfile
import zlib
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import requests
import urllib3
from filelock import FileLock

from ..core.config import ConfigSection
from ..core.errors import InputError
from ..core.io import hash_file, hash_values
from ..core.logging import create_progress_bar

MAX_ATTEMPTS = 3  # the failure count is reset when an attempt downloads new bytes
RETRY_BACKOFF_SECONDS = 0.5  # multiplied by the failure count
CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS = 3, 30
DOWNLOAD_CHUNK_SIZE = 1 << 18
REQUEST_HEADERS = {"User-Agent": "fewshot-pipeline", "Accept-Encoding": "identity"}
NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)


class Archive(ConfigSection):
    """A downloadable file and its expected hashes."""

    url: str
    checksum: str | None = None  # "md5:..." or "sha256:..." of the official file
    png_sha256: str | None = None  # hash of the PNG members only, to accept a mirror's repacked zip file

    @property
    def name(self) -> str:
        """The file name in the URL."""
        return Path(urlsplit(self.url).path).name or "archive"

    def matches_checksum(self, path: Path) -> bool:
        """Return whether the file has one of the expected hashes. Without a checksum, any file passes."""
        if self.checksum is None:
            return True
        algorithm, expected = self.checksum.split(":")
        if hash_file(path, algorithm) == expected:
            return True
        return self.png_sha256 is not None and _hash_png_members(path) == self.png_sha256


def is_url(location: str) -> bool:
    """Return whether `location` is an HTTP(S) URL, as opposed to a path."""
    return location.startswith(("http://", "https://"))


def fetch_archive(archive: Archive, cache_directory: Path) -> Path:
    """Return the archive's path in `cache_directory`, downloading it unless a valid copy is there.

    Raises:
        InputError: If the download fails, or has the wrong checksum.
    """
    target = cache_directory / hash_values(archive.url)[:12] / archive.name
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if target.exists() and archive.matches_checksum(target):
            return target
        # Without a checksum, a mirror's file of the same name could be a different archive.
        mirror = os.environ.get("FEWSHOT_MIRROR") if archive.checksum else None
        location = f"{mirror.rstrip('/')}/{archive.name}" if mirror else archive.url
        hint = (
            f"Its URL is {archive.url}. Set FEWSHOT_MIRROR to a directory or URL that contains "
            f"a copy (it is {'set to ' + mirror if mirror else 'not in use'})."
        )
        partial_path = target.with_name(f"{target.name}.part")
        try:
            if is_url(location):
                _download_with_retries(location, partial_path, has_checksum=archive.checksum is not None)
            else:
                shutil.copyfile(Path(location).expanduser(), partial_path)
        except (*NETWORK_ERRORS, FileNotFoundError) as error:
            response = getattr(error, "response", None)
            cause = type(error).__name__ if response is None else f"HTTP {response.status_code}"
            raise InputError(f"cannot fetch {archive.name} from {location} ({cause}). {hint}") from None
        if not archive.matches_checksum(partial_path):
            partial_path.unlink()
            raise InputError(f"{location} does not match the checksum of {archive.name}. {hint}")
        return partial_path.replace(target)


def _download_with_retries(url: str, partial_path: Path, has_checksum: bool) -> None:
    partial_path.touch()
    failure_count = max_size = 0
    while True:
        try:
            return _resume_download(url, partial_path, has_checksum)
        except NETWORK_ERRORS:
            size = partial_path.stat().st_size
            failure_count = 1 if size > max_size else failure_count + 1
            max_size = max(max_size, size)
            if failure_count == MAX_ATTEMPTS:
                raise
            time.sleep(failure_count * RETRY_BACKOFF_SECONDS)


def _resume_download(url: str, partial_path: Path, has_checksum: bool) -> None:
    """Request the bytes missing from `partial_path`, which an earlier process may have left."""
    validator_path = partial_path.with_suffix(".edition")  # the last response's ETag or Last-Modified
    validator = validator_path.read_text() if validator_path.exists() else ""
    # Without a validator or a checksum, a change of the remote file would go undetected.
    offset = partial_path.stat().st_size if validator or has_checksum else 0
    range_headers = {"Range": f"bytes={offset}-", "If-Range": validator or None} if offset else {}
    timeout = (CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
    with requests.get(url, headers=REQUEST_HEADERS | range_headers, stream=True, timeout=timeout) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            partial_path.write_bytes(b"")  # not a prefix of the remote file, so the retry starts over
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            offset = 0
        total_size = offset + int(response.headers.get("content-length", 0))
        with (
            partial_path.open("ab" if offset else "wb") as file,
            create_progress_bar(
                None, partial_path.stem, total_size, initial=offset, unit="B", unit_scale=True
            ) as progress_bar,
        ):
            validator_path.write_text(
                response.headers.get("etag") or response.headers.get("last-modified", "")
            )
            # Some servers send a .tgz with `Content-Encoding: gzip`, which requests would decompress.
            for chunk in response.raw.stream(DOWNLOAD_CHUNK_SIZE, decode_content=False):
                progress_bar.update(file.write(chunk))


def _hash_png_members(path: Path) -> str | None:
    """Return the SHA-256 of a zip file's PNG names and contents, or None if the file is corrupt."""
    digest = hashlib.sha256()
    try:
        with zipfile.ZipFile(path) as archive:
            for name in sorted(member for member in archive.namelist() if member.endswith(".png")):
                digest.update(name.encode() + b"\0" + archive.read(name))
    except zipfile.BadZipFile, zlib.error:
        return None
    return digest.hexdigest()
