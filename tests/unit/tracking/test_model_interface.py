from helpers import ROOT

from pipeline.tracking import models
from pipeline.tracking.models import ModelInterface

INTERFACE = ModelInterface(attribute_names=[], has_classes=True, is_pretrained=False)


def test_list_requirements_pins_the_dependencies_of_the_current_code():
    requirements = INTERFACE.list_requirements(ROOT / "pipeline")
    assert {"pillow_heif", "filelock"} < {line.partition("==")[0] for line in requirements if "==" in line}
    assert "pi_heif" not in str(requirements)


def test_list_requirements_uses_the_heic_package_of_old_code(tmp_path):
    (tmp_path / "formats.py").write_text("import pi_heif\n")
    requirements = INTERFACE.list_requirements(tmp_path)
    assert 'pi_heif; python_version < "3.15"' in requirements
    assert "pillow_heif" not in str(requirements)


def test_list_requirements_leaves_a_missing_package_unpinned(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "REQUIREMENTS", ["not_installed"])
    assert INTERFACE.list_requirements(tmp_path) == ["not_installed"]
