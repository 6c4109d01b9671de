"""Connecting to a Dask cluster. Dask is an optional dependency."""

from typing import TYPE_CHECKING

from .errors import InputError, summarize_error

if TYPE_CHECKING:
    from distributed import Client


def connect_to_cluster(address: str) -> Client:
    """Return a client of the scheduler at `address`. Closing it cancels the tasks that have not started."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError('--cluster needs Dask: pip install "fewshot-pipeline[cluster]"') from None
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--cluster: no Dask scheduler at {address}: {summarize_error(error)}") from None
