"""`python -m pipeline` runs the `fewshot` command with the current project's copy of the code."""

from .cli import main

main()
