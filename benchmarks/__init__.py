"""Commands that produce the tables of docs/results.md."""

from pipeline.core.logging import configure_logging

configure_logging("benchmarks")
