"""Device selection and process groups, with a simulated GPU."""

import importlib
import subprocess
import sys

import pytest
import torch
from helpers import create_photo, create_timm_directory

import pipeline
from pipeline import Classifier
from pipeline.api.resolution import resolve_device
from pipeline.core import device, distributed
from pipeline.core.errors import InputError
from pipeline.data.images.transform import ImageTransform
from pipeline.encoders.factory import infer_output_shape
from pipeline.model import loading


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(device, "_probe_gpu", lambda gpu: "")


def test_select_device_reports_and_skips_gpu_without_kernels(monkeypatch, capsys):
    def raise_kernel_error(*args, **options):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nmore")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    assert device.select_device().type == "cpu"
    assert "no kernel image" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"train.device: .*no kernel image.*use cpu"):
        device.select_device("cuda")


@pytest.mark.parametrize(
    ("name", "expected"), [("auto", [torch.device("cuda:3"), "cpu:gloo,cuda:nccl"]), ("cpu", ["gloo"])]
)
def test_process_group_uses_local_rank_gpu_and_cpu_backend(gpu, monkeypatch, name, expected):
    calls = []
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for variable, value in (launcher | {"RANK": "7", "WORLD_SIZE": "8", "LOCAL_RANK": "3"}).items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(
        distributed.distributed, "init_process_group", lambda name, timeout: calls.append(name)
    )
    monkeypatch.setattr(distributed.distributed, "destroy_process_group", lambda: None)
    with distributed.join_process_group(device.select_device(name)):
        assert calls == expected
        assert (distributed.RANK, distributed.WORLD_SIZE) == (7, 8)
    assert (distributed.RANK, distributed.WORLD_SIZE) == (0, 1)


def test_process_group_ignores_rank_variables_without_launcher(gpu, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.setenv(variable, "3")
    with distributed.join_process_group(selected := device.select_device()):
        assert (selected.index, distributed.RANK, distributed.WORLD_SIZE) == (0, 0, 1)


def test_library_calls_ignore_the_launcher_environment(monkeypatch):
    launcher = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for variable, value in launcher.items():
        monkeypatch.setenv(variable, value)
    importlib.reload(distributed)
    images = {f"class {label}": [create_photo(label, number) for number in range(4)] for label in range(12)}
    assert pipeline.train(images, encoder="conv4", size=16, episodes=2, device="cpu").config.class_names


def test_auto_device_follows_project_train_device(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert resolve_device("auto").type == "cuda"
    (tmp_path / "pipeline/methods").mkdir(parents=True)
    (tmp_path / "dvc.yaml").touch()
    (tmp_path / "stages").mkdir()
    (tmp_path / "stages/train.py").touch()
    (tmp_path / "params.yaml").write_text("train: {device: cpu}")
    assert (resolve_device("auto").type, resolve_device("cuda").type) == ("cpu", "cuda")


def test_infer_output_shape_runs_on_module_device():
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).to("meta")
    input_devices = []
    module.register_forward_pre_hook(lambda _, images: input_devices.append(images[0].device.type))
    assert infer_output_shape(module, ImageTransform(kind="photos", size=16, fit="stretch")) == (4, 14, 14)
    assert input_devices == ["meta"]


def test_ensure_on_device_moves_a_copy_of_the_model(tmp_path, monkeypatch):
    examples = {label: [create_photo(label, 0)] for label in range(2)}
    model = Classifier(examples, create_timm_directory(tmp_path / "encoder"), device="cpu").model
    assert Classifier(examples, model).model is Classifier(examples, model, device="cpu").model is model
    monkeypatch.setattr(loading, "select_device", lambda name, key: torch.device("meta"))
    assert (loading.ensure_on_device(model, "cuda").device.type, model.device.type) == ("meta", "cpu")


def test_process_exits_silently_after_importing_triton():
    pytest.importorskip("triton")
    program = "from pipeline.core.process import *; reduce_garbage_collection(); import triton"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
