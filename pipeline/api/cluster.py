"""Classifying image files on a Dask cluster, whose workers share the client's file system.

The scheduler and the workers import this module on their event loops, so it imports PyTorch lazily.
"""

import errno
import logging
import os
import socket
import tempfile
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distributed import Client, Future, KilledWorker, Worker, WorkerPlugin, get_worker

from ..core.errors import InputError
from ..core.formatting import format_count
from ..core.io import hash_values
from ..prediction.batch_inputs import QueryImage
from ..prediction.output import Prediction

if TYPE_CHECKING:
    from .classifier import Classifier

logger = logging.getLogger(__name__)

BATCHES_PER_TASK = 4  # amortizes the scheduling and the checks of each call to `predict`
TASKS_PER_THREAD = 3  # in flight; results are consumed in order, so the spare ones cover a slow task
EVENT_TOPIC = "fewshot"
ACCESS_ERRORS = (os.strerror(errno.ENOENT), os.strerror(errno.EACCES))


class _ClassifierPlugin(WorkerPlugin):
    """A saved classifier's files. The scheduler also sends a plugin to workers that join or restart later."""

    def __init__(self, classifier: Classifier, device: str) -> None:
        with tempfile.TemporaryDirectory() as directory:
            classifier.save(directory)
            self.files = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
        self.device = device
        self.classifier: Classifier | None = None

    def setup(self, worker: Worker) -> None:
        self.lock = threading.Lock()

    def get_or_load_classifier(self) -> Classifier:
        """Load in the first task's thread: loading in `setup` would block the worker's event loop."""
        with self.lock:
            if not self.classifier:
                from .classifier import Classifier

                with tempfile.TemporaryDirectory() as directory:
                    for name, content in self.files.items():
                        Path(directory, name).write_bytes(content)
                    self.classifier = Classifier.load(directory, self.device)
                self.files.clear()
                get_worker().log_event(EVENT_TOPIC, {"action": "load-classifier"})
            return self.classifier


def stream_on_cluster(
    client: Client,
    classifier: Classifier,
    images: Iterable[QueryImage],
    options: Mapping[str, Any],
    device: str,
    job_name: str,
) -> Generator[Prediction]:
    """As `classifier.stream(images, **options, errors="return")`. Close the generator before `client`.

    Args:
        device: The workers' device.
        job_name: Unique among this host's running jobs. Reusing a killed job's name frees its classifier.

    Raises:
        InputError: If the workers cannot read the files, or the cluster loses a task.
    """
    from ..encoders.extraction import get_batch_size

    task_size = BATCHES_PER_TASK * get_batch_size(
        classifier.model.config.preparation.shape, classifier.model.device
    )
    plugin_name, working_directory = f"fewshot-{hash_values(socket.gethostname(), job_name)}", os.getcwd()
    pending: deque[tuple[Sequence[QueryImage], Future]] = deque()
    logger.info(f"The cluster has {format_count(len(client.nthreads()), 'worker')}.")
    client.register_plugin(_ClassifierPlugin(classifier, device), plugin_name)
    try:
        for task in batched(images, task_size, strict=False):
            absolute = [os.path.join(working_directory, i) if isinstance(i, str) else i for i in task]
            pending.append((task, client.submit(_run_task, plugin_name, absolute, options, pure=False)))
            max_pending_count = TASKS_PER_THREAD * max(1, sum(client.nthreads().values()))
            while pending and (len(pending) >= max_pending_count or pending[0][1].done()):
                yield from _collect_predictions(*pending.popleft())
        while pending:
            yield from _collect_predictions(*pending.popleft())
    except (KilledWorker, CancelledError) as error:
        cause = (
            "several workers died on one task" if isinstance(error, KilledWorker) else "a task was canceled"
        )
        raise InputError(f"--cluster: {cause}; check the cluster's logs, and run again") from None
    finally:
        pending.clear()  # releasing a future cancels its task
        if client.status == "running":
            with suppress(OSError):  # a worker may have just died
                client.unregister_worker_plugin(plugin_name)


def _run_task(plugin_name: str, images: list[QueryImage], options: Mapping[str, Any]) -> list[Prediction]:
    plugin = get_worker().plugins[plugin_name]
    assert isinstance(plugin, _ClassifierPlugin)
    return plugin.get_or_load_classifier().predict(images, **options, errors="return")


def _collect_predictions(images: Sequence[QueryImage], future: Future) -> Iterator[Prediction]:
    for image, prediction in zip(images, future.result(), strict=True):
        if isinstance(image, str):
            if prediction.error in ACCESS_ERRORS and os.access(image, os.R_OK):
                raise InputError(
                    f"--cluster: a worker cannot read {prediction.path} ({prediction.error}); mount the "
                    "images at the same path on every worker"
                )
            prediction.path = image
        yield prediction
