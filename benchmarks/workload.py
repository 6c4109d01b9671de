"""The work that `pipeline_timing` and `easyfsl_baseline` both time, and how their functions are run.

Each timer runs in a fresh process, whose working directory holds the prepared data.
"""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from pipeline.core.device import select_device
from pipeline.data.config import EpisodeParams
from pipeline.data.episodes import Episodes, sample_validation_index
from pipeline.data.split import Split

logger = logging.getLogger(__name__)

DEVICE = select_device()
N_WAY, N_SHOT, N_QUERY = 60, 1, 5  # the training episodes of Snell et al. (2017)
WARMUP_EPISODE_COUNT, TIMED_EPISODE_COUNT = 10, 50
TARGET_ACCURACY = 0.945  # 20-way 1-shot, on the validation classes


def load_split(split_name: str, preprocessing: str = "snell") -> Split:
    """Load a split that was prepared with "snell" or "default" preprocessing."""
    return Split.load(Path(preprocessing, split_name))


def load_validation_set(preprocessing: str = "snell") -> tuple[Split, list[Episodes]]:
    """Return the validation split, and its 20-way 1-shot episodes."""
    split = load_split("val", preprocessing)
    return split, sample_validation_index(split, EpisodeParams())[:1]


def time_call(function: Callable[[], object]) -> float:
    """Return the wall-clock seconds of one call."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_command(*command: str | Path) -> float:
    """Return the wall-clock seconds of a subprocess, including its start-up."""
    return time_call(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


@cache
def run_timer(directory: Path, module: str, function: str, *arguments: str | int) -> float:
    """Return `benchmarks.<module>.<function>(*arguments)`, computed in a new process in `directory`."""
    command = [sys.executable, "-m", f"benchmarks.{module}", function, json.dumps(arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parent.parent)}
    result = float(subprocess.check_output(command, cwd=directory, env=environment))
    logger.info(f"{module}.{function}{list(arguments)}: {result:.4g}")
    return result


def dispatch_timer(*timers: Callable[..., float]) -> None:
    """The subprocess's side of `run_timer`: call the function named in `sys.argv`, and print its result."""
    function_name, arguments = sys.argv[1:]
    [timer] = (timer for timer in timers if timer.__name__ == function_name)
    print(timer(*json.loads(arguments)))
