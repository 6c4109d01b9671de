"""Seeded inputs of the files in tests/fixtures. The expected outputs depend on them, so never change them.

NumPy's legacy `RandomState` is used because its stream is the same in every NumPy version.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from safetensors.numpy import save_file

RELEASE_DIRECTORY = Path(__file__).parent / "fixtures/0.3.0"
CLASS_ATTRIBUTES = {"apple": [1, 0.2, 0.1], "kiwi": [0.3, 0.9, 0.2], "plum": [0.2, 0.1, 0.8]}


def generate_photo(class_index, image_index):
    colors = np.random.RandomState(class_index).uniform(0, 255, (4, 4, 3))
    noise = np.random.RandomState([class_index, image_index]).normal(0, 25, colors.shape)
    return Image.fromarray((colors + noise).clip(0, 255).astype(np.uint8).repeat(8, 0).repeat(8, 1))


def generate_drawing(class_index, image_index):
    vertices = np.random.RandomState(class_index).uniform(4, 44, 12)
    image = Image.new("L", (48, 48), 255)
    jittered = np.random.RandomState([class_index, image_index]).normal(vertices, 1)
    ImageDraw.Draw(image).line(jittered.round().tolist(), fill=0, width=2)
    return image


def generate_images(kind, class_index, count, start=0):
    generate_image = generate_drawing if kind == "drawings" else generate_photo
    return [generate_image(class_index, index) for index in range(start, start + count)]


def generate_support(kind):
    return {label: generate_images(kind, index, 6 - index) for index, label in enumerate(CLASS_ATTRIBUTES)}


def generate_queries(kind):
    """Return one new image of each support class, then three out-of-distribution images."""
    return [generate_images(kind, index, 1, start=50)[0] for index in (0, 1, 2, 20, 21, 22)]


def write_seeded_weights(shapes, path):
    random = np.random.RandomState(0)
    weights = {
        name: random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        if len(shape) > 1
        else random.uniform(0.5, 1, shape) * (0.1 if name.endswith(("mean", "bias")) else 1)
        for name, shape in sorted(shapes.items())
    }
    save_file({name: np.array(weight, np.float32) for name, weight in weights.items()}, path)


def copy_fixture(name, output_directory):
    """Copy a fixture, and replace each `NAME.shapes.json` in it with a seeded `NAME.safetensors`."""
    shutil.copytree(RELEASE_DIRECTORY / name, output_directory)
    for path in output_directory.glob("*.shapes.json"):
        weights_path = path.with_name(path.name.replace(".shapes.json", ".safetensors"))
        write_seeded_weights(json.loads(path.read_bytes()), weights_path)
        path.unlink()
    return output_directory


def compute_outputs(classifier):
    """Return the classifier's outputs for the fixed queries, through the public API only."""
    queries = generate_queries(classifier.model.config.preparation.kind)
    outputs = {"labels": classifier.labels, "probabilities": classifier.predict_proba(queries).tolist()}
    if len(classifier.labels) > 1:
        outputs["predicted_labels"] = [prediction.label for prediction in classifier.predict(queries)]
    if not classifier.model.config.attributes:
        predictions = classifier.predict(queries, unknown=0.05)
        outputs["similarities"] = [prediction.similarity for prediction in predictions]
        outputs["labels_with_rejection"] = [prediction.label for prediction in predictions]
    return outputs
