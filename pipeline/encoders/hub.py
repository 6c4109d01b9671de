"""Fetching a pretrained model's files. A `source` is a directory, or `hf-hub:OWNER/NAME[@REVISION]`."""

import logging
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from ..core.constants import DINOV2_ENCODER, SIGLIP_ENCODER
from ..core.errors import InputError, summarize_error

logger = logging.getLogger(__name__)

HUB_PREFIX = "hf-hub:"
MIN_LOGGED_DOWNLOAD_BYTES = 20_000_000
RETRY_DELAYS_SECONDS = (0.5, 1.0, 2.0)  # the client's own backoff takes 23 seconds to report no network


class PinnedRevision(NamedTuple):
    """The hub commit of a default encoder, and the hash of its weights."""

    commit: str
    weights_filename: str
    weights_sha256: str


PINNED_REVISIONS = {
    SIGLIP_ENCODER.removeprefix(HUB_PREFIX): PinnedRevision(
        "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa",
        "open_clip_model.safetensors",
        "d0a51069d2fa6c95b371b3bffd2a2c765c1815004798ee99f075290dbca73041",
    ),
    f"timm/{DINOV2_ENCODER}": PinnedRevision(
        "4610ca143709d58a633b6397a74412c2c3842454",
        "model.safetensors",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
    ),
}


class HubUnreachableError(InputError):
    """The hub sent no HTTP response, as when there is no network or HF_HUB_OFFLINE is set."""


def fetch_file(source: str, filename: str) -> Path | None:
    """Find one of a model's files, and download it if it is not cached. A cached file needs no network.

    Returns:
        The local path, or None if the model has no such file.

    Raises:
        InputError: The hub did not say whether the file exists, even after retries.
    """
    if not source.startswith(HUB_PREFIX):
        return Path(source, filename) if Path(source, filename).exists() else None

    import huggingface_hub as hub

    repository, revision = _resolve_revision(source)
    if cached := hub.try_to_load_from_cache(repository, filename, revision=revision):
        return Path(cached) if isinstance(cached, str) else None  # the cache also records absent files
    size = _request_file_size(repository, filename, revision)
    if size is None:
        return None
    if size > MIN_LOGGED_DOWNLOAD_BYTES:
        logger.info(
            f"Downloading {filename} of {repository} ({size / 1e6:,.0f} MB), once, to "
            f"{hub.constants.HF_HUB_CACHE}."
        )
    try:
        return Path(hub.hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # the client has retried, and its errors have no common type
        cause = summarize_error(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise InputError(f"the download of {filename} from {repository} failed ({cause})") from error


def is_cached(source: str, filename: str) -> bool:
    """Return whether the local hub cache has this file of the hub repository `source`."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision = _resolve_revision(source)
    return isinstance(try_to_load_from_cache(repository, filename, revision=revision), str)


def pin_source(source: str) -> str:
    """Return `source` with the commit that `fetch_file` has read from. A directory is returned as it is."""
    return HUB_PREFIX + "@".join(_resolve_revision(source)) if source.startswith(HUB_PREFIX) else source


def _resolve_revision(source: str) -> tuple[str, str]:
    """Return the repository and its commit, with no request. A branch stays at its cached commit, so that
    all files come from one commit. It is returned by name only before its first download."""
    from huggingface_hub import constants

    repository, _, revision = source.removeprefix(HUB_PREFIX).partition("@")
    cache_directory = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    if not revision and (pinned := PINNED_REVISIONS.get(repository)):
        # An earlier commit in the cache may have the pinned weights: the cache names blobs by their SHA-256.
        links = sorted(cache_directory.glob(f"snapshots/*/{pinned.weights_filename}"))
        commits = [
            link.parent.name
            for link in links
            if link.is_symlink() and link.readlink().name == pinned.weights_sha256
        ]
        return repository, commits[0] if commits and pinned.commit not in commits else pinned.commit
    reference = cache_directory / "refs" / (revision or "main")
    return repository, reference.read_text() if reference.is_file() else revision or "main"


def _request_file_size(repository: str, filename: str, revision: str) -> int | None:
    """Return the size in bytes, or None if the repository has no such file. Retry transient errors."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    prefix = f"cannot fetch {filename} from {repository}"
    for delay in (*RETRY_DELAYS_SECONDS, None):
        try:
            url = hf_hub_url(repository, filename, revision=revision)
            return get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size or 0
        except errors.RemoteEntryNotFoundError:
            with suppress(errors.EntryNotFoundError):  # this call records the absence, for offline use
                hf_hub_download(repository, filename, revision=revision)
            return None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status == HTTPStatus.NOT_FOUND and "X-Error-Code" not in error.response.headers:
                return None  # from a mirror; the hub sends a code if the repository or revision is absent
            cause = f"{prefix}: the model hub returned HTTP {status} {error.response.reason_phrase}"
            if status < 500 and status not in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS):
                raise InputError(
                    f"{cause}; check the repository name and the revision {revision!r}, and set HF_TOKEN "
                    "if the repository is private or gated"
                ) from error
            failure = InputError(f"{cause}; try again later")
        except errors.OfflineModeIsEnabled as error:
            raise HubUnreachableError(f"{prefix}: it is not cached, and HF_HUB_OFFLINE is set") from error
        except errors.HFValidationError:
            raise
        except Exception as error:  # the HTTP library's transport errors
            failure = HubUnreachableError(
                f"{prefix}: no response from the model hub ({summarize_error(error)}); check the network"
            )
        if delay is not None:
            time.sleep(delay)
    raise failure
