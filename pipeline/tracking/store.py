"""Locating, creating and connecting to the MLflow tracking store."""

import os
import re
import shlex
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, unquote_plus

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.store.db.db_types import DATABASE_ENGINES
from sqlalchemy import URL, NullPool, create_engine, make_url

from ..core.errors import InputError, summarize_error
from .environment import override_environment

SQLITE_PREFIX = "sqlite:///"
SQLITE_TIMEOUT_SECONDS = 30
ARTIFACTS_DIRECTORY_NAME = "mlartifacts"
ARTIFACT_COLUMN_BY_TABLE = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}
# A connection pool keeps the file open, and Windows can neither rename nor delete an open file.
DISABLE_POOLING = {"MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool"}

MASK = "***"
# Greedy up to the last "@", since users paste passwords with an unescaped "@" or "/".
USERINFO_PASSWORD = re.compile(r"://[^:/]*:(.+)@", re.DOTALL)
QUERY_PASSWORD = re.compile(r"(?:password|passwd|pwd)=([^&;]+)", re.IGNORECASE)


@dataclass(frozen=True)
class TrackingStore:
    """The store at `MLFLOW_TRACKING_URI`, by default the project's mlflow.db."""

    project_directory: Path  # the base of a relative SQLite path
    lock_file: Path

    @property
    def _configured_uri(self) -> str:
        return os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE_PREFIX}mlflow.db"

    @property
    def _is_sql_store(self) -> bool:
        return self._configured_uri.partition(":")[0].partition("+")[0] in DATABASE_ENGINES

    @property
    def sqlite_file(self) -> Path | None:
        """The database file, or None for any other kind of store."""
        if not self._configured_uri.startswith(SQLITE_PREFIX):
            return None
        return self.project_directory / str(make_url(self._configured_uri).database)

    @property
    def uri(self) -> str:
        return self._build_sqlite_uri(self.sqlite_file) if self.sqlite_file else self._configured_uri

    @property
    def redacted_uri(self) -> str:
        """The URI without its password, for messages."""
        return redact_password(self.uri, self._configured_uri)

    @property
    def artifact_location(self) -> str | None:
        """The artifact location for a new experiment, or None for a server, which has its own.

        MLflow's default is in the working directory, which is temporary in a queued experiment.
        """
        if self.sqlite_file:
            return _get_artifact_location(self.sqlite_file)
        return (self.project_directory / ARTIFACTS_DIRECTORY_NAME).as_uri() if self._is_sql_store else None

    def lock(self) -> FileLock:
        """Return the reentrant lock that serializes the writes of the project's processes."""
        self.lock_file.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self.lock_file, is_singleton=True)

    def connect(self) -> MlflowClient:
        """Return a client for writing, and create the database if necessary."""
        database = self.sqlite_file
        if not database:
            self._check_connection()
        with self.lock():  # the first client creates the tables, which crashes if two do it concurrently
            if database and not (database.exists() and database.stat().st_size):
                self._create_database(database)
            client = MlflowClient(self.uri)
            if database:
                _relocate_artifacts(database, _get_artifact_location(database))
        return client

    @contextmanager
    def connect_read_only(self) -> Iterator[MlflowClient]:
        """Yield a client that writes nothing into the project: SQLite is read from a temporary copy."""
        if not (database := self.sqlite_file):
            self._check_connection()
            with _override_tracking_uri(self.uri):
                yield MlflowClient()
            return
        if not database.exists():
            raise InputError(
                f"there is no {database}; run this in the project, or set MLFLOW_TRACKING_URI to its store"
            )
        with tempfile.TemporaryDirectory() as directory:
            copy = Path(directory, "mlflow.db")
            with _open_sqlite_read_only(database) as source, closing(sqlite3.connect(copy)) as destination:
                source.backup(destination)
            with override_environment(DISABLE_POOLING), _override_tracking_uri(self._build_sqlite_uri(copy)):
                client = MlflowClient()
                _relocate_artifacts(copy, _get_artifact_location(database))
                yield client

    def is_damaged(self) -> bool:
        """Check for a corrupt or incomplete SQLite file. MLflow inserts the default experiment last."""
        if not self.sqlite_file:
            return False
        try:
            with _open_sqlite_read_only(self.sqlite_file) as connection:
                is_intact = connection.execute("PRAGMA quick_check").fetchone() == ("ok",)
                return not (is_intact and connection.execute("SELECT 1 FROM experiments").fetchone())
        except sqlite3.DatabaseError as error:
            return error.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")

    def format_error(self, error: Exception) -> str:
        """Return the first line of a library's error, without the tracking URI's password."""
        redacted_message = redact_password(str(error), self._configured_uri)  # before it is truncated
        return summarize_error(Exception(redacted_message))

    def suggest_fix(self) -> str:
        """Return troubleshooting advice after a failed operation."""
        if not (database := self.sqlite_file):
            return "Check MLFLOW_TRACKING_URI and the server"
        if self.is_damaged():
            command = shlex.join(["mv", str(database), f"{database}.damaged"])
            return f"The store is damaged. Rename it with `{command}`"
        return f"Check that {database} and its directory are writable, and that the disk is not full"

    def _build_sqlite_uri(self, database: Path) -> str:
        """Percent-encode the path, and keep the query of the configured URI."""
        return str(URL.create("sqlite", database=str(database), query=make_url(self._configured_uri).query))

    def _check_connection(self) -> None:
        """Fail fast on an unreachable database, which MLflow would retry for 100 seconds."""
        if self._is_sql_store:
            create_engine(self.uri, poolclass=NullPool).connect().close()

    def _create_database(self, database: Path) -> None:
        """Create the file atomically: MLflow cannot resume an interrupted schema migration."""
        temporary_path = Path(f"{database}.partial")
        for stale_path in (temporary_path, Path(f"{temporary_path}-journal"), Path(f"{database}-journal")):
            stale_path.unlink(missing_ok=True)
        with override_environment(DISABLE_POOLING):
            MlflowClient(self._build_sqlite_uri(temporary_path))
        temporary_path.replace(database)


@contextmanager
def _override_tracking_uri(uri: str) -> Iterator[None]:
    """Set the global tracking URI, the only one against which MLflow resolves models:/ URIs."""
    with override_environment({"MLFLOW_TRACKING_URI": None}):  # set_tracking_uri writes this variable too
        previous_uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
        mlflow.set_tracking_uri(uri)
        try:
            yield
        finally:
            mlflow.set_tracking_uri(previous_uri)  # type: ignore[arg-type]


def _get_artifact_location(database: Path) -> str:
    return database.with_name(ARTIFACTS_DIRECTORY_NAME).as_uri()


def _relocate_artifacts(database: Path, location: str) -> None:
    """Rewrite the absolute artifact URIs, which become stale when the project directory moves."""
    query = "SELECT artifact_location AS uri FROM experiments WHERE uri LIKE ? AND uri != ?"
    with closing(sqlite3.connect(database, timeout=SQLITE_TIMEOUT_SECONDS)) as connection, connection:
        rows = connection.execute(query, (f"file:%/{ARTIFACTS_DIRECTORY_NAME}", location)).fetchall()
        for (stale_location,) in rows:
            for table, column in ARTIFACT_COLUMN_BY_TABLE.items():
                update = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
                connection.execute(update, (stale_location, location))


def _open_sqlite_read_only(database: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", timeout=SQLITE_TIMEOUT_SECONDS, uri=True))


def redact_password(text: str, uri: str) -> str:
    """Mask the password of `uri` wherever `text` contains it.

    Args:
        text: A message, which may quote a library's error.
        uri: A URI with a password in its user information or its query, or with none.

    Returns:
        The message, with `MASK` in place of the password, raw or percent-decoded. A parser that splits the
        password at a URI delimiter reports the fragments as a host or port, so those are masked too.
    """
    passwords = USERINFO_PASSWORD.findall(uri) + QUERY_PASSWORD.findall(unquote(uri))
    passwords += QUERY_PASSWORD.findall(uri)
    secrets = {
        form for password in passwords for form in (password, unquote(password), unquote_plus(password))
    }
    secrets |= {fragment for password in passwords for fragment in re.split(r"[@/:?#]", password) if fragment}
    for secret in sorted(secrets, key=len, reverse=True):
        # A short password must not match inside other words. It may follow a percent-encoded delimiter.
        pattern = rf"(?:(?<![a-z0-9])|(?<=%3[ad])){re.escape(secret)}(?![a-z0-9])"
        text = re.sub(pattern, MASK, text, flags=re.IGNORECASE)
    return text
