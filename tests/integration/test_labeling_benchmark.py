import re
import shutil

import pytest
from classifier_helpers import create_pixel_model
from helpers import create_photo_directory, create_textured_photo

from benchmarks import labeling


@pytest.mark.slow
def test_labeling_benchmark_publishes_the_coverage_on_separable_classes(tmp_path, monkeypatch):
    create_photo_directory(tmp_path / "sets/colors", range(3), 58, create_image=create_textured_photo)
    create_pixel_model("ridge").save(tmp_path / "model")
    monkeypatch.setattr(labeling, "PAGE", shutil.copy(labeling.PAGE, tmp_path / "page.md"))
    labeling.main(tmp_path / "sets", str(tmp_path / "model"), draw_count=1, publish=True)
    page = (tmp_path / "page.md").read_text("utf-8")
    assert re.search(r"\| colors +(\| 100 +\| 100 \(\d+ to 100\) +\| 1 of 1 +){2}\| 4.0 +\| 0.0 ", page)
    assert "174 images of colors" in page
