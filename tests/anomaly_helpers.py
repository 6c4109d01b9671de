"""A tiny `anomaly` model, and images of parts with and without a defect."""

import numpy as np
import pytest
import torch
from helpers import create_timm_directory
from PIL import Image

from pipeline.core.constants import ANOMALY_ENCODER, ENCODER_INPUT_SIZES
from pipeline.encoders import loading
from pipeline.model.loading import load_or_create_model

DEFECT_BOX = (72, 16, 96, 32)  # the patch in row 1 and column 3, of 4 x 4


def create_part(number, has_defect=False):
    texture = np.random.default_rng(number).uniform(150, 210, (16, 24)).astype(np.uint8)
    image = Image.fromarray(texture).resize((96, 64)).convert("RGB")
    if has_defect:
        image.paste((0, 0, 90), DEFECT_BOX)
    return image


def create_parts(numbers, has_defect=False):
    return [create_part(number, has_defect) for number in numbers]


def create_part_directory(directory, **numbers_by_label):
    for label, numbers in numbers_by_label.items():
        (directory / label).mkdir(parents=True)
        for number in numbers:
            create_part(number, label != "good").save(directory / label / f"{number}.png")
    return directory


def create_backbone(directory):
    torch.manual_seed(0)
    return str(create_timm_directory(directory))


@pytest.fixture(scope="module", autouse=True)
def use_tiny_backbone(tmp_path_factory):
    """Make the name `anomaly` load random weights, at 64 pixels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "ANOMALY_BACKBONE", create_backbone(tmp_path_factory.mktemp("backbone")))
        patch.setitem(ENCODER_INPUT_SIZES, ANOMALY_ENCODER, 64)
        yield


def create_anomaly_model():
    return load_or_create_model(ANOMALY_ENCODER, torch.device("cpu")).model
