"""Models and examples for tests of the public API. The raw-pixel encoder needs no training."""

import torch
from helpers import create_textured_photo

from pipeline.core.device import select_device
from pipeline.data.images.transform import ImageTransform
from pipeline.model.config import ModelConfig, ModelParams, resolve_model_params
from pipeline.model.model import Model


def create_pixel_model(method="auto", kind="photos", encoder="pixels", size=16, **config):
    torch.manual_seed(0)
    params = resolve_model_params(ModelParams(method=method, encoder=encoder), kind)
    transform = ImageTransform(kind=kind, size=size, fit="stretch" if kind == "photos" else "ink")
    return Model(ModelConfig(model=params, preparation=transform, **config)).to(select_device())


def create_photos(label, count, first=0):
    return [create_textured_photo(label, number) for number in range(first, first + count)]


def create_examples(count=4):
    return {"cat": create_photos(0, count), "dog": create_photos(1, count)}
