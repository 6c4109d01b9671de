import pytest
from classifier_helpers import create_pixel_model

from pipeline import InputError
from pipeline.cli.web import label, serve


def test_label_refuses_a_directory_without_images_and_writes_nothing(tmp_path):
    with pytest.raises(InputError, match="IMAGES contains no images"):
        label([tmp_path], tmp_path / "labels.csv", port=0)
    assert list(tmp_path.iterdir()) == []


def test_serve_refuses_a_model_without_classes(tmp_path):
    create_pixel_model().save(tmp_path)
    with pytest.raises(InputError, match="has no classes"):
        serve(str(tmp_path), port=0)


@pytest.mark.parametrize("origin", ["shop.example", "https://shop.example/page"])
def test_serve_refuses_an_origin_that_no_browser_would_send(origin):
    with pytest.raises(InputError, match="--allow-origin must be a scheme and a host"):
        serve("shop", allow_origin=[origin])
