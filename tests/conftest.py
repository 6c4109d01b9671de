import os
import shutil
import sys
from pathlib import Path

import pytest

# Before PyTorch is imported, and for every process that the tests start: two test workers share two cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["HF_HUB_ETAG_TIMEOUT"] = "1500"  # seconds; long enough for a mirror
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "DVC_ROOT", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(name, None)

from helpers import Project  # noqa: E402

from pipeline.core.logging import configure_logging  # noqa: E402

configure_logging()  # as the commands do, so that capsys sees the messages


@pytest.fixture(scope="session", autouse=True)
def isolate_embedding_cache(tmp_path_factory):
    os.environ["FEWSHOT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not os.environ.get("FEWSHOT_MIRROR"):
        pytest.skip("FEWSHOT_MIRROR is not set")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A tiny demo project after `dvc repro`. Tests that modify it use `project`."""
    project = Project.create_tiny(tmp_path_factory.mktemp("trained") / "project")
    project.run("dvc repro")
    project.commit()
    return project


@pytest.fixture
def project(trained, tmp_path):
    return Project(shutil.copytree(trained.directory, tmp_path / "project", symlinks=True))
