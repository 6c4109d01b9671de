"""`fewshot predict --cluster` with a real Dask scheduler and two worker processes."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pandas
import pytest
from classifier_helpers import create_examples, create_photos, create_pixel_model
from helpers import Project, read_manual_blocks, wait_until

from pipeline import Classifier, InputError
from pipeline.cli.app import app

IMAGE_COUNT = 12_000  # 12 tasks, of which at most 6 are in flight
DASK_OPTIONS = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"


@contextmanager
def run_in_background(machine, command, **options):
    with machine.start(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def run_predict(arguments):
    app(["predict", "--model", "shop", *arguments.split()], standalone_mode=False)


@pytest.mark.slow
def test_cluster_job_survives_a_killed_client_and_worker(tmp_path, monkeypatch, capsys):
    from distributed import Client

    monkeypatch.chdir(tmp_path)
    Classifier(create_examples(), create_pixel_model()).save("shop")
    for name in ("archive", "cluster"):
        os.mkdir(name)
    for index, image in enumerate([*create_photos(0, 3, 20), *create_photos(1, 4, 20)]):
        image.save(f"{index}.png")
    for index in range(IMAGE_COUNT - 1):
        os.link(f"{index % 7}.png", f"archive/{index:05}.png")
    (tmp_path / "archive/00500-empty.png").touch()
    run_predict("archive --output local.csv")

    output, machine = tmp_path / "on-cluster.csv", Project(tmp_path / "cluster")
    with ExitStack() as stack:
        url = stack.enter_context(machine.run_server(f"dask scheduler --port {{port}} {DASK_OPTIONS}"))
        address = url.replace("http", "tcp")
        command = f"dask worker {address} --nthreads 1 --local-directory . --no-nanny {DASK_OPTIONS}"
        workers = [stack.enter_context(run_in_background(machine, f"{command} --name {i}")) for i in range(2)]
        client = stack.enter_context(Client(address, set_as_default=False))
        client.wait_for_workers(2, timeout=300)

        [commands] = read_manual_blocks("docs/batches.md", "sh")
        command = commands.splitlines()[-1].replace("tcp://10.0.0.1:8786", address)
        with run_in_background(Project(tmp_path), command) as job:  # killed on exit
            wait_until(lambda: job.poll() is not None or count_lines(output) > 1, interval_seconds=0.01)
        killed_row_count = count_lines(output) - 1
        assert 0 < killed_row_count < IMAGE_COUNT

        wait_until(
            lambda: not any(client.run(lambda dask_worker: dask_worker.state.executing_count).values())
        )
        earlier_load_count = len(client.get_events("fewshot"))
        with run_in_background(Project(tmp_path), command, stderr=subprocess.PIPE) as job:
            wait_until(
                lambda: job.poll() is not None or len(client.get_events("fewshot")) == earlier_load_count + 2,
                interval_seconds=0.01,
            )
            workers[0].send_signal(signal.SIGKILL)
            assert count_lines(output) <= IMAGE_COUNT
            messages = job.communicate(timeout=300)[1]
        assert job.returncode == 0 and f"after {killed_row_count:,} row" in messages, messages
        assert len(client.get_events("fewshot")) == earlier_load_count + 2  # one load on each worker
        [plugin_names] = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
        assert not any(name.startswith("fewshot") for name in plugin_names)

        capsys.readouterr()
        run_predict(f"0.png --cluster {address}")
        assert capsys.readouterr().out.startswith("path,label,probability\n0.png,cat,")
        if sys.platform == "linux":  # this path depends on the process, as if the worker lacked a mount
            with pytest.raises(InputError, match="a worker cannot read"):
                run_predict(f"/proc/self/cwd/0.png --cluster {address}")

    expected = pandas.read_csv("local.csv")
    assert (len(expected), expected.error.count(), expected.label.nunique()) == (IMAGE_COUNT, 1, 2)
    pandas.testing.assert_frame_equal(pandas.read_csv(output), expected, atol=1e-4)
