"""MLflow's settings. They are environment variables, so they are set only for the duration of our calls."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
REQUEST_TIMEOUT_SECONDS, TRANSFER_TIMEOUT_SECONDS = "10", "900"
DISABLE_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true"}
DEFAULT_SETTINGS = DISABLE_TELEMETRY | {
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # MLflow's default retries an unreachable server for four minutes
    TIMEOUT_VARIABLE: REQUEST_TIMEOUT_SECONDS,
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_ENVIRONMENT_LOCK = threading.RLock()  # otherwise a thread could restore the overrides of another


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables, and restore them on exit.

    Args:
        variables: The values by name. None unsets a variable.
    """
    with _ENVIRONMENT_LOCK:
        previous = {name: os.environ.get(name) for name in variables}
        try:
            _update_environment(variables)
            yield
        finally:
            _update_environment(previous)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def apply_default_settings() -> Iterator[None]:
    """Apply those of `DEFAULT_SETTINGS` that the user has not set."""
    logger = logging.getLogger("mlflow")
    with _ENVIRONMENT_LOCK, override_environment(get_settings()):
        previous_level = logger.level
        logger.setLevel(os.environ["MLFLOW_LOGGING_LEVEL"].upper())  # MLflow reads it only on import
        try:
            yield
        finally:
            logger.setLevel(previous_level)


def get_settings() -> dict[str, str]:
    """Return `DEFAULT_SETTINGS`, overridden by the user's environment."""
    return {name: os.environ.get(name) or default for name, default in DEFAULT_SETTINGS.items()}


def extend_timeout() -> AbstractContextManager[None]:
    """Raise the HTTP timeout for a transfer: a server sends nothing until it has stored a whole file."""
    timeout = max(get_settings()[TIMEOUT_VARIABLE], TRANSFER_TIMEOUT_SECONDS, key=int)
    return override_environment({TIMEOUT_VARIABLE: timeout})
