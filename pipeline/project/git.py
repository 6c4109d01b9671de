"""A wrapper around the `git` command."""

import logging
import os
import shutil
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path

from ..core.errors import InputError

logger = logging.getLogger(__name__)


class Git:
    """Runs Git commands in `directory`. Keyword arguments are additional environment variables."""

    def __init__(self, directory: Path, **environment: str) -> None:
        if not shutil.which("git"):
            raise InputError("a project needs Git, which is not on the PATH; install it and try again")
        self.directory = directory
        self.environment = os.environ | environment

    def run_unchecked(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run a command, and return its result regardless of the exit code."""
        return subprocess.run(
            ["git", "-C", self.directory, *arguments],
            stdin=subprocess.DEVNULL,
            env=self.environment,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
        )

    def __call__(self, *arguments: str) -> str:
        """Run a command and return its stripped output, or raise `InputError` if it fails."""
        return self._get_output(arguments[0], self.run_unchecked(*arguments)).strip()

    def _get_output(self, command: str, result: subprocess.CompletedProcess[str]) -> str:
        if result.returncode:
            cause = (result.stderr or result.stdout).strip()
            raise InputError(f"`git {command}` failed in {self.directory}: {cause}")
        return result.stdout

    @cached_property
    def prefix(self) -> str:
        """The directory's path in its repository, with a trailing slash; empty at the top level."""
        return self.run_unchecked("rev-parse", "--show-prefix").stdout.removesuffix("\n")

    def list_paths(self, command: str, *arguments: str) -> list[str]:
        """Run a command that lists paths, and return them unquoted."""
        return self._get_output(command, self.run_unchecked(command, "-z", *arguments)).split("\0")[:-1]

    def run_uninterrupted(self, *arguments: str) -> str:
        """Run a command to completion, even if this process is interrupted or killed.

        Returns:
            Its standard output and standard error.
        """
        with tempfile.TemporaryFile() as log:  # a pipe would close with this process, and terminate Git
            process = subprocess.Popen(
                ["git", "-C", self.directory, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.environment,
                start_new_session=True,
            )
            try:
                process.wait()
            finally:
                process.wait()  # after Ctrl-C
            log.seek(0)
            return log.read().decode(errors="replace").strip()

    def ensure_identity(self) -> None:
        """Configure a default author if there is none: commits, including DVC experiments, require one."""
        for key, default in {"user.name": "fewshot", "user.email": "fewshot@localhost"}.items():
            if not self.run_unchecked("config", key).stdout.strip():
                self("config", key, default)
                logger.info(
                    f"Git has no {key}, so this project uses {default}; `git config {key}` changes it."
                )
