"""The check that a training episode fits in memory."""

import numpy as np
import pytest
import torch

from pipeline.core.errors import InputError
from pipeline.core.tensors import hash_serialized_tensors
from pipeline.data.images.transform import ImageTransform
from pipeline.data.split import Split
from pipeline.model.config import ModelParams
from pipeline.training.config import TrainParams
from pipeline.training.trainer import create_model, resolve_train_params


def create_synthetic_split(size, class_count, images_per_class):
    images = np.broadcast_to(np.uint8(0), (class_count * images_per_class, size, size, 1))
    transform = ImageTransform(kind="drawings", size=size, fit="ink")
    return Split(
        images,
        [str(index) for index in range(class_count)],
        [images_per_class] * class_count,
        [0],
        transform,
        "",
    )


@pytest.mark.parametrize(
    ("size", "model_options"),
    [(1024, {}), (64, {"method": "relation", "encoder": "conv4_maps"})],
    ids=["images", "pairs"],
)
def test_memory_check_rejects_oversized_episode(size, model_options):
    split = create_synthetic_split(size, 2000, 21)
    model = create_model(ModelParams(**model_options), split, 1, 0)
    with pytest.raises(InputError, match=rf"2000 classes with 21 images each, at {size} pixels.*data.size"):
        resolve_train_params(TrainParams(way=2000, query=20), model, split)


def test_memory_check_preserves_weights_and_rng_state():
    split = create_synthetic_split(32, 40, 4)
    model = create_model(ModelParams(method="relation", encoder="conv4_maps"), split, 1, 0)
    weights_hash, random_state = hash_serialized_tensors(model.state_dict()), torch.get_rng_state()
    resolve_train_params(TrainParams(), model, split)
    assert weights_hash == hash_serialized_tensors(model.state_dict())
    assert torch.equal(random_state, torch.get_rng_state())
