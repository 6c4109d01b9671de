"""Arrays, tensors, pairs and PyTorch data sets as inputs."""

import numpy as np
import pytest
import torch
from classifier_helpers import create_photos, create_pixel_model
from helpers import (
    create_drawing,
    create_photo,
    create_photo_directory,
)

from pipeline import Classifier, InputError

QUERIES = [*create_photos(0, 1, 20), *create_photos(2, 1, 20), *create_photos(9, 1)]


@pytest.fixture(scope="module")
def classifier():
    return Classifier({0: [create_photo(0, 0)], 1: [create_photo(1, 0)]}, create_pixel_model())


def test_arrays_tensors_and_datasets_match_pil_images(classifier, tmp_path):
    from torchvision import datasets, transforms

    arrays = np.stack(QUERIES)
    tensors = torch.from_numpy(arrays).permute(0, 3, 1, 2)
    expected = classifier.predict_proba(QUERIES)
    for queries in (arrays, list(arrays), arrays / 255, tensors, tensors / 255):
        assert (classifier.predict_proba(queries) == expected).all()
    assert classifier.embed(tensors[0]).shape == classifier.embed(arrays[0, ..., 0]).shape == (1, 768)

    directory = create_photo_directory(tmp_path, [0, 2], 2)
    dataset = datasets.ImageFolder(directory, transforms.ToTensor())
    from_directory = Classifier(directory, create_pixel_model())
    assert Classifier(dataset, create_pixel_model()).predict(dataset) == from_directory.predict(
        image for image, _ in dataset
    )
    assert Classifier((arrays, np.array([7, 8, 9])), create_pixel_model()).predict(arrays[1])[0].label == 8


@pytest.mark.parametrize("side", [28, 48])
def test_flattened_images_are_refused_as_ambiguous(classifier, side):
    rows = np.stack(
        [np.asarray(create_drawing(label, 0).resize((side, side))).ravel() for label in range(10)]
    )
    with pytest.raises(InputError, match="10 flattened images"):
        classifier.predict(rows)
    with pytest.raises(InputError, match="reshape a flattened one"):
        Classifier((rows, np.arange(10)), classifier.model)
    assert len(classifier.predict([rows])) == 1


def test_gray_image_with_a_square_width_is_one_image(classifier):
    assert len(classifier.predict(np.asarray(create_photo(0, 0, (256, 200)).convert("L")))) == 1


def test_binary_integers_are_black_and_white(classifier):
    binary = np.asarray(create_drawing(0, 0)) > 127
    assert (classifier.embed(binary.astype(int)) == classifier.embed(binary.astype(np.uint8) * 255)).all()


def test_tensor_of_three_gray_images_is_refused_but_a_color_image_is_read(classifier):
    planes = torch.tensor(np.stack([create_drawing(label, 0) for label in range(3)]))
    with pytest.raises(InputError, match="one color image or 3 gray ones"):
        classifier.predict(planes)
    assert len(classifier.predict(list(planes))) == 3
    tinted = planes[0] * torch.tensor([1, 0.5, 0.2])[:, None, None] / 255
    noise = torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert len(classifier.predict(tinted)) == len(classifier.predict(noise)) == 1


def test_pair_of_paths_and_labels_keeps_the_file_names(classifier, tmp_path):
    paths = [tmp_path / f"image 0{index}.png" for index in range(6)]
    for index, path in enumerate(paths):
        create_photo(index, 0).save(path)
    paths[5].write_text("damaged")
    with pytest.raises(InputError, match=r"image 05\.png"):
        Classifier((paths, [0, 1] * 3), classifier.model)
