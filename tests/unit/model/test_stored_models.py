"""Models saved by earlier releases must load completely and reproduce their probabilities.

Each line of tests/stored_models.jsonl holds a model's config and tensor shapes, and the probabilities that
its release computed with the weights that are generated here. Never edit a line; add new ones.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from safetensors.numpy import save_file

from pipeline import Classifier

STORED_MODELS_PATH = Path(__file__).parents[2] / "stored_models.jsonl"
STORED_MODELS = [json.loads(line) for line in STORED_MODELS_PATH.read_text().splitlines()]


def predict_with_generated_weights(config, shapes, directory):
    rng = np.random.RandomState(0)  # the legacy generator, whose stream never changes
    weights = {
        name: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        if len(shape) > 1 and "anchors" not in name
        else rng.uniform(0.5, 1, shape) * (0.1 if name.endswith(("mean", "bias")) else 1)
        for name, shape in sorted(shapes.items())
    }
    save_file(
        {name: np.array(values, np.float32) for name, values in weights.items()},
        directory / "model.safetensors",
    )
    (directory / "config.json").write_text(json.dumps(config))
    images = [Image.new("RGB", (70, 50), "white") for _ in range(6)]
    for image in images:
        ImageDraw.Draw(image).line(rng.randint(5, 45, 8).tolist(), tuple(rng.randint(0, 90, 3)), width=3)
    if config["attributes"]:
        classifier = Classifier(model=directory, attributes={"a": [1, 0.2], "b": [0.3, 0.9], "c": [0.6, 0.6]})
    else:
        classifier = Classifier({"a": images[:2], "b": images[2:3], "c": images[3:4]}, directory)
    return [
        dict(prediction.top)[label] for prediction in classifier.predict(images[4:], 3) for label in "abc"
    ]


@pytest.mark.parametrize("stored", STORED_MODELS, ids=lambda stored: stored["name"])
def test_stored_model_reproduces_its_probabilities(stored, tmp_path):
    actual = predict_with_generated_weights(stored["config"], stored["shapes"], tmp_path)
    assert actual == pytest.approx(stored["probabilities"], abs=1e-3)
