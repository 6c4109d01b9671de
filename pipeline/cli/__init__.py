"""The `fewshot` command. Each subcommand imports its dependencies when it runs, so --help is fast."""

from .app import main

__all__ = ["main"]
