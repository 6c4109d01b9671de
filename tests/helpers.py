"""Real projects, real processes, and small synthetic data sets."""

import csv
import io
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tarfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

import numpy as np
from PIL import Image, ImageDraw

from pipeline.data.config import CUB_URL, DataParams
from pipeline.data.hashes import FileHashCache
from pipeline.data.manifest import create_manifest
from pipeline.data.preprocessing import write_splits
from pipeline.data.split import Split
from pipeline.project.config import write_params
from pipeline.project.scaffold import create_project

ROOT = Path(__file__).parent.parent
TINY_PARAMS = {
    "train.episodes": 40,
    "train.way": 16,
    "train.validations": 2,
    "episodes.validation": 20,
    "evaluate.episodes": 30,
    "evaluate.ways": [5],
}
GIT_IDENTITY = {
    f"GIT_{role}_{key}": "test@localhost" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")
}


class Project:
    def __init__(self, directory, **env):
        self.directory, self.env = Path(directory), env

    @classmethod
    def create_tiny(cls, directory, changes=None, **env):
        create_project(directory, "demo", None, None)
        project = cls(directory, **env)
        project.set_params(TINY_PARAMS | (changes or {}))
        project.commit()
        return project

    def __truediv__(self, path):
        return self.directory / path

    def set_params(self, values):
        write_params(self / "params.yaml", values)

    def commit(self):
        self.run("git add --all")
        self.run("git commit --allow-empty -m step")

    def start(self, command, **options):
        env = {
            name: value for name, value in (os.environ | GIT_IDENTITY | self.env).items() if value is not None
        }
        return subprocess.Popen(
            shlex.split(command), cwd=self.directory, env=env, text=True, start_new_session=True, **options
        )

    def run(self, command, fails=False, stderr=subprocess.STDOUT):
        process = self.start(command, stdout=subprocess.PIPE, stderr=stderr, stdin=subprocess.DEVNULL)
        output = process.communicate(timeout=900)[0]
        assert bool(process.returncode) == fails, output
        assert "Traceback" not in output, output
        return output

    def run_and_list_stages(self, command="dvc repro"):
        """Run `command`, and return the stages that ran, except `inputs`, which always runs."""
        return re.findall(r"Running stage '(?!inputs)([a-z_]+)", self.run(command))

    def append(self, path, text):
        with (self / path).open("a") as file:
            file.write(text)

    def list_stale_stages(self):
        """Return the stages whose direct dependencies have changed, after running `inputs`."""
        self.run("dvc repro inputs")
        status = json.loads(self.run("dvc status --json", stderr=None))
        return {stage.partition("@")[0] for stage in status} - {"inputs"}

    def read_json(self, path):
        return json.loads((self / path).read_text())

    def create_mlflow_client(self):
        from mlflow import MlflowClient

        return MlflowClient(
            self.env.get("MLFLOW_TRACKING_URI", f"sqlite:///{quote(str(self / 'mlflow.db'))}")
        )

    def list_runs(self, with_param="model.method"):
        client = self.create_mlflow_client()
        runs = client.search_runs([client.get_experiment_by_name("fewshot-pipeline").experiment_id])
        return [run for run in runs if with_param in run.data.params]

    def get_logged_model_of(self, run):
        links = self.create_mlflow_client().get_run(run.info.run_id)
        [link] = [*links.outputs.model_outputs, *links.inputs.model_inputs]
        return self.create_mlflow_client().get_logged_model(link.model_id)

    def compare_runs(self, arguments=""):
        """Return the rows of `fewshot compare`."""
        return list(
            csv.DictReader(self.run(f"fewshot compare --format csv {arguments}", stderr=None).splitlines())
        )

    def get_head_commit(self):
        return self.run("git rev-parse HEAD").strip()

    @contextmanager
    def run_server(self, command, **options):
        """Run a server, whose command has {port} in it, and yield its address."""
        port = find_free_port()
        process = self.start(command.format(port=port), **options)
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def build_browser_command(directory):
    """Return the command for headless Chromium, or None if it is not installed. Only loopback resolves."""
    if not (chromium := shutil.which("chromium")):
        return None
    disabled_features = "gpu quic background-networking component-update sync"
    options = [f"--disable-{name}" for name in disabled_features.split()]
    options += ["--no-sandbox"] * (os.geteuid() == 0)
    options += [
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--user-data-dir={directory / 'browser'}",
    ]
    return [chromium, *options, "--headless", "--no-first-run", "--no-proxy-server"]


def render_in_browser(url, directory):
    """Return the DOM after the scripts have run, or None without Chromium."""
    if not (command := build_browser_command(directory)):
        return None
    options = ["--window-size=1600,900", "--virtual-time-budget=20000", "--dump-dom"]
    return subprocess.run([*command, *options, url], capture_output=True, text=True, timeout=300).stdout


def restore_sigint():
    """A `preexec_fn`. A test run in the background ignores SIGINT, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, timeout_seconds=300, interval_seconds=0.1):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(interval_seconds)


@contextmanager
def run_http_server(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def prepare_splits(source, directory, paths=None, **data):
    """Run the logic of the inputs and preprocess stages, and return the three splits."""
    params = DataParams(**{"split": "classes"} | data)
    manifest = create_manifest(Path(source), params, CUB_URL, FileHashCache())
    write_splits(manifest.open_source(paths or [Path(source)], True), manifest.spec, params, directory)
    return {name: Split.load(directory / name) for name in ("train", "val", "test")}


def create_photo(label, number, size=(40, 30)):
    """Each label has its own color pattern, and each image its own noise."""
    pattern = np.random.default_rng(label).uniform(0, 255, (3, 3, 3))
    noisy = pattern + np.random.default_rng([label, number]).normal(0, 12, pattern.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).resize(size)


def create_textured_photo(label, number):
    """As `create_photo`, with a unique texture, so that it is not a near-duplicate of another image."""
    texture = np.random.default_rng([label, number, 1]).uniform(0, 255, (12, 12)).astype(np.uint8)
    return Image.blend(
        create_photo(label, number), Image.fromarray(texture).resize((40, 30)).convert("RGB"), 0.25
    )


def create_drawing(label, number):
    image, corners = Image.new("L", (48, 48), 255), np.random.default_rng(label).uniform(4, 44, 12)
    ImageDraw.Draw(image).line(np.random.default_rng(number).normal(corners, 1).tolist(), fill=0, width=2)
    return image


def create_drawing_directory(directory, labels, images=1, first=0):
    return create_photo_directory(directory, labels, images, first, create_drawing)


def create_photo_directory(directory, labels, images=8, first=0, create_image=create_photo):
    for label in labels:
        (directory / f"class {label}").mkdir(parents=True)
        for number in range(first, first + images):
            create_image(label, number).save(directory / f"class {label}" / f"{label}_{number}.png")
    return directory


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def create_cub_archive(path, images=3, extra=None, salt=0):
    """200 classes in CUB's layout, the tables last. A class's attributes are its colors.
    The first image is grayscale, and every box runs past the frame."""
    members, rows = dict(extra or {}), []
    for label in range(1, 201):
        for number in range(images):
            image = create_photo(label, number + salt)
            rows.append((len(rows) + 1, label, f"{label:03}.Bird/{number}.jpg"))
            members[f"CUB_200_2011/images/{rows[-1][2]}"] = encode_image(
                image.convert("L" if len(rows) == 1 else "RGB"), "JPEG"
            )
    colors = (np.random.default_rng(label).uniform(0, 100, 27) for label in range(1, 201))
    tables = {
        "classes.txt": (f"{label} {label:03}.Bird" for label in range(1, 201)),
        "images.txt": (f"{image} {name}" for image, _, name in rows),
        "image_class_labels.txt": (f"{image} {label}" for image, label, _ in rows),
        "bounding_boxes.txt": (f"{image} 2.0 2.0 60.0 60.0" for image, _, _ in rows),
        "attributes/class_attribute_labels_continuous.txt": (" ".join(map(str, row)) for row in colors),
    }
    members |= {f"CUB_200_2011/{name}": "\n".join(lines).encode() for name, lines in tables.items()}
    with tarfile.open(path, "w:gz") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def create_timm_directory(directory, name="test_vit"):
    """A tiny timm model with random weights, saved as the model hub would hold it."""
    import timm

    timm.models._hub.save_for_hf(timm.create_model(name), str(directory), safe_serialization=True)
    return directory


def read_manual_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())
