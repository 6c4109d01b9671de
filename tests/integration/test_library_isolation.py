"""The library in a process of its own, outside a project."""

import pytest
from helpers import ROOT, Project, create_photo_directory, create_timm_directory

SCRIPT = """
import importlib, os, pkgutil, sys
sys.modules.update(dvc=None, mlflow=None)  # importing either now fails, however indirectly
import timm, torch

def get_process_state():
    settings = torch.get_num_threads(), torch.backends.fp32_precision, torch.is_grad_enabled()
    return dict(os.environ), settings, torch.get_rng_state().tolist()

torch.backends.fp32_precision = "tf32"
initial_state = get_process_state()

import pipeline
from pipeline.core.process import configure_malloc_thresholds

pipeline.Classifier("photos", "timm").save("classifier")
pipeline.Classifier.load("classifier").predict("photos")
assert get_process_state() == initial_state and not configure_malloc_thresholds.cache_info().misses
assert not {"sklearn", "pandas", "datasets"} & sys.modules.keys()

for name in "core data encoders methods model training evaluation prediction zero_shot api".split():
    package = importlib.import_module(f"pipeline.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)

model = pipeline.train("photos", "conv4", size=16, episodes=2, way=2, validations=1)
pipeline.evaluate("unseen", model, ways=2, shots=1, episodes=2)
model.save("model")
print(len(pipeline.Classifier("photos", "model").predict("photos")), "predictions")
"""


@pytest.mark.slow
def test_library_needs_no_dvc_mlflow_or_project_and_leaves_the_process_unchanged(tmp_path):
    create_photo_directory(tmp_path / "photos", range(6), images=2)
    create_photo_directory(tmp_path / "unseen", [10, 11], images=2)
    create_timm_directory(tmp_path / "timm")
    (tmp_path / "script.py").write_text(SCRIPT)
    initial_paths = set(tmp_path.iterdir())
    assert "12 predictions" in Project(tmp_path, PYTHONPATH=str(ROOT)).run("python script.py")
    assert {path.name for path in set(tmp_path.iterdir()) - initial_paths} == {"classifier", "model"}
