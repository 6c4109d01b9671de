"""`pipeline.evaluate` recognizes the training images of a model that the pipeline trained."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

import pipeline
from pipeline import Classifier, InputError
from pipeline.data.images.decoding import open_image
from pipeline.data.sources.generated import generate_characters
from pipeline.evaluation.leakage import _find_duplicated_classes
from pipeline.model.model import Model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def characters():
    """The demo's images, by split and then by class."""
    source = generate_characters()
    images, [class_split] = dict(source.iter_images()), source.splits.values()
    return {
        split_name: [[open_image(images[key]) for key in source.classes[name]] for name in names[:12]]
        for split_name, names in class_split.items()
    }


def transform_classes(classes, transform=lambda image: image):
    return {f"new {index}": list(map(transform, images)) for index, images in enumerate(classes)}


def downscale_to_jpeg(image):
    file = io.BytesIO()
    image.convert("RGB").resize((image.width * 3 // 4, image.height * 3 // 4)).save(file, "JPEG")
    return Image.open(file)


def save_in_format_2(model, directory, **config):
    model.save(directory)
    (directory / "seen.safetensors").unlink()
    values = json.loads((directory / "config.json").read_text())
    newer_keys = {"classifies_from", "rounded", "similarities", "started_trained", "class_names", "unlisted"}
    values = {key: value for key, value in values.items() if key not in newer_keys} | {"format": 2} | config
    (directory / "config.json").write_text(json.dumps(values))
    return directory


def test_format_2_model_of_a_built_in_data_set_recognizes_its_training_images(trained, characters, tmp_path):
    old = save_in_format_2(Model.load(trained / "results/model"), tmp_path / "old")
    [result] = pipeline.evaluate(transform_classes(characters["test"][:3]), old, ways=3, shots=1, episodes=5)
    assert result["accuracy"] > 1 / 3
    for setting in ({"ways": 3}, {}):
        with pytest.raises(InputError, match="was trained on these"):
            pipeline.evaluate(transform_classes(characters["train"][:3]), old, **setting)


def test_renamed_near_duplicates_are_refused_and_validation_classes_reported(trained, characters, capsys):
    copies = {name: transform_classes(classes[:4], downscale_to_jpeg) for name, classes in characters.items()}
    for setting in ({"ways": 3}, {}):
        with pytest.raises(InputError, match=r"(?s)(was trained on|training images).*new 0"):
            pipeline.evaluate(copies["train"], trained / "results/model", **setting)
    for split_name in ("test", "val"):
        pipeline.evaluate(copies[split_name], trained / "results/model", ways=3, shots=1, episodes=5)
        assert ("validation metrics" in capsys.readouterr().err) == (split_name == "val")


def test_thumbnails_of_training_classes_are_refused(trained, characters):
    training, test = (
        transform_classes(characters[name], lambda image: image.convert("L").resize((28, 28)))
        for name in ("train", "test")
    )
    with pytest.raises(InputError, match="matched by image content"):
        pipeline.evaluate(training, trained / "results/model", ways=3)
    assert pipeline.evaluate(test, trained / "results/model", ways=3, shots=1, episodes=5)


def test_class_that_matches_a_single_training_hash_is_not_a_duplicate():
    known = torch.from_numpy(np.random.default_rng(0).integers(256, size=(5000, 32), dtype=np.uint8))
    assert _find_duplicated_classes({"copies": known[-6:], "one shape": known[[7] * 6]}, known) == {"copies"}


def test_saved_classifier_is_not_scored_on_near_duplicates_of_its_examples(
    trained, characters, tmp_path, capsys
):
    classes = transform_classes(characters["test"][:4])
    Classifier({label: images[:2] for label, images in classes.items()}, trained / "results/model").save(
        tmp_path
    )
    tests = {label: [downscale_to_jpeg(images[0]), *images[2:8]] for label, images in classes.items()}
    saved, other = pipeline.evaluate(tests, [tmp_path, trained / "results/model"])
    assert (saved["images"], other["images"], other["difference"]["paired"]) == (24, 28, False)
    assert "share a group with one, and are not scored" in capsys.readouterr().err

    assert pipeline.evaluate({f"{label}b": images for label, images in tests.items()}, tmp_path)[0][
        "refitted"
    ]
    with pytest.raises(InputError, match="New_0 to new 0"):
        pipeline.evaluate(
            {label.replace("new 0", "New_0"): images for label, images in tests.items()}, tmp_path
        )
