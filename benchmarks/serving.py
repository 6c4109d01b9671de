"""Throughput and latency of `fewshot serve` and `mlflow models serve`, and the overhead of a request."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
import urllib3
from torch import Tensor

from benchmarks.synthetic_data import PHOTO_CLASS_COUNT, write_photographs
from benchmarks.tables import ROOT, PublishOption, Row, get_inference_precision, print_table
from pipeline import Classifier
from pipeline.core.device import describe_device
from pipeline.core.process import configure_malloc_thresholds
from pipeline.web.prediction_app import create_prediction_app
from pipeline.web.server import create_server, format_url, open_listener

PAGE = ROOT / "docs/serving.md"
HOST, RESOLUTION, CLIENT_COUNTS = "127.0.0.1", (500, 375), (1, 8)
EXAMPLE_COUNT, WARM_UP_COUNT = 2 * PHOTO_CLASS_COUNT, 3
STARTUP_RETRIES = urllib3.Retry(600, backoff_factor=1, backoff_max=0.5)


def write_mlflow_package(classifier_directory: Path, output_directory: Path) -> None:
    """Package a saved classifier with its code, as a project logs it."""
    import mlflow

    from pipeline.tracking.models import ModelInterface

    with tempfile.TemporaryDirectory() as directory:
        sources = {"model": classifier_directory, "library": ROOT / "pipeline"}
        mlflow.pyfunc.save_model(
            str(output_directory),
            python_model=shutil.copy(ROOT / "pipeline/tracking/serving.py", directory),
            artifacts={name: shutil.copytree(path, f"{directory}/{name}") for name, path in sources.items()},
            signature=ModelInterface.from_directory(classifier_directory).create_signature(),
            pip_requirements=[],
        )


@contextmanager
def run_server(arguments: list[str], directory: Path) -> Iterator[str]:
    """Run `python -m ARGUMENTS --port PORT`, and yield its URL once it is healthy."""
    with open_listener(HOST, 0) as probe:
        url, port = format_url(probe), probe.getsockname()[1]
    command = [sys.executable, "-m", *arguments, f"--port={port}"]
    with subprocess.Popen(
        command, cwd=directory, stdout=subprocess.DEVNULL, start_new_session=True
    ) as server:
        try:
            urllib3.request("GET", f"{url}/health", retries=STARTUP_RETRIES, timeout=120)
            yield url
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def send_requests(url: str, bodies: list[bytes], content_type: str, client_count: int) -> np.ndarray:
    """Return each request's latency in seconds. A client sends its next request when it has an answer."""
    connections = urllib3.PoolManager(maxsize=client_count, headers={"Content-Type": content_type})

    def time_request(body: bytes) -> float:
        start = time.perf_counter()
        response = connections.request("POST", url, body=body)
        if response.status != 200 or len(response.json()["predictions"]) != 1:
            raise SystemExit(f"{url} answered {response.status}: {response.data!r}")
        return time.perf_counter() - start

    with connections, ThreadPoolExecutor(client_count) as clients:
        return np.array(list(clients.map(time_request, bodies)))


def measure_load(name: str, url: str, bodies: list[bytes], content_type: str) -> Iterator[Row]:
    """Yield a row for each of `CLIENT_COUNTS`."""
    send_requests(url, bodies[:WARM_UP_COUNT], content_type, 1)
    for client_count in CLIENT_COUNTS:
        start = time.perf_counter()
        latencies = send_requests(url, bodies, content_type, client_count)
        throughput, quantiles = (
            len(bodies) / (time.perf_counter() - start),
            np.quantile(latencies, [0.5, 0.95]),
        )
        yield [name, str(client_count), f"{throughput:.1f}", *(f"{1000 * value:.0f}" for value in quantiles)]


def measure_overhead(classifier: Classifier, images: list[bytes]) -> list[Row]:
    """Time the embedding inside each request: subtracting separate runs would measure only its variance."""
    embed, embedding_seconds = classifier.model.embed, []

    def time_embedding(pixels: np.ndarray) -> Tensor:
        start, embeddings = time.perf_counter(), embed(pixels).cpu()
        embedding_seconds.append(time.perf_counter() - start)
        return embeddings.to(classifier.model.device)

    server, listener = create_server(create_prediction_app(classifier)), open_listener(HOST, 0)
    classifier.model.embed = time_embedding  # type: ignore[method-assign]
    (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
    latencies = send_requests(f"{format_url(listener)}/predict", images, "image/jpeg", 1)
    server.should_exit = True
    thread.join()
    decoding_seconds = []
    for image in images:
        start = time.perf_counter()
        classifier.model.config.preparation(image)
        decoding_seconds.append(time.perf_counter() - start)
    parts = {
        "the encoder": embedding_seconds,
        "decoding and resizing": decoding_seconds,
        "everything else: HTTP, the head, JSON, the client": latencies - embedding_seconds - decoding_seconds,
    }
    rows = ([name, f"{1000 * np.median(seconds):.1f}"] for name, seconds in parts.items())
    return [["part of a request", "median, ms"], *rows]


def main(
    model: Annotated[str, typer.Option(help="An encoder's name or a model directory.")] = "photos",
    request_count: Annotated[int, typer.Option("--requests", min=1, help="For each row.")] = 40,
    publish: PublishOption = False,
) -> None:
    """Print the throughput and latency of both servers, then the parts of a request to `fewshot serve`."""
    configure_malloc_thresholds()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_photographs(directory / "examples", EXAMPLE_COUNT, RESOLUTION)
        images = [
            path.read_bytes() for path in write_photographs(directory / "new", request_count, RESOLUTION)
        ]
        (classifier := Classifier(directory / "examples", model, names=False)).save(directory / "classifier")
        write_mlflow_package(directory / "classifier", directory / "package")
        records = ({"dataframe_records": [{"image": base64.b64encode(image).decode()}]} for image in images)

        rows = [["server", "clients", "images a second", "median latency, ms", "95th percentile, ms"]]
        with run_server(["pipeline", "serve", "classifier"], directory) as url:
            rows += measure_load("`fewshot serve`", f"{url}/predict", images, "image/jpeg")
        with run_server(
            ["mlflow", "models", "serve", "-m", "package", "--env-manager=local"], directory
        ) as url:
            bodies = [json.dumps(record).encode() for record in records]
            rows += measure_load("`mlflow models serve`", f"{url}/invocations", bodies, "application/json")
    device = classifier.model.device
    caption = (
        f"{describe_device(device)}, {get_inference_precision(device)}; the clients share the machine; "
        f"{request_count} JPEG files of {RESOLUTION[0]} x {RESOLUTION[1]}"
    )
    print_table("serving", rows, caption, publish, PAGE)
    print_table("serving-overhead", measure_overhead(classifier, images), caption, publish, PAGE)


if __name__ == "__main__":
    typer.run(main)
