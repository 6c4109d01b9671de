"""Sharing an encoder between threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import create_photo, create_timm_directory

from pipeline import Classifier
from pipeline.core.device import disable_tf32
from pipeline.core.tensors import hash_serialized_tensors
from pipeline.encoders import precision
from pipeline.model.loading import load_or_create_model


@pytest.fixture(autouse=True)
def float32_hardware(monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", "off")
    monkeypatch.setattr(precision, "get_fastest_precision", lambda device: "float32")


def test_concurrent_predictions_match_serial_results_during_save(tmp_path):
    examples = {label: [create_photo(label, 0)] for label in range(2)}
    serial = Classifier(examples, create_timm_directory(tmp_path / "encoder"), device="cpu")
    serial.save(tmp_path / "serial")
    queries = [create_photo(label, 1) for label in range(2)]
    expected = {method: getattr(serial, method)(queries) for method in ("embed", "predict_proba")}
    shared = Classifier.load(tmp_path / "serial", "cpu")

    def check_method(method):
        for _ in range(8):
            np.testing.assert_array_equal(getattr(shared, method)(queries), expected[method])

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(check_method, method) for method in [*expected] * 2]
        while True:
            shared.save(tmp_path / "shared")
            if all(future.done() for future in futures):
                break
        for future in futures:
            future.result()
    np.testing.assert_array_equal(
        Classifier.load(tmp_path / "shared", "cpu").embed(queries), expected["embed"]
    )


@pytest.mark.parametrize("use_onednn", [False, True])
def test_embedding_and_saving_modify_no_parameter(tmp_path, monkeypatch, use_onednn):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512" if use_onednn else "AVX2")
    model = load_or_create_model(str(create_timm_directory(tmp_path / "encoder")), torch.device("cpu")).model
    pixels = model.config.preparation(create_photo(0, 0))[None].copy()
    expected = [(weight.data_ptr(), weight.dtype) for weight in model.parameters()]
    for operation in (lambda: model.embed(pixels), lambda: model.save(tmp_path / "model")):
        operation()
        assert [(weight.data_ptr(), weight.dtype) for weight in model.parameters()] == expected

    embedding, stored_hash = model.embed(pixels), hash_serialized_tensors(model.state_dict())
    model.float()  # as the ONNX export does
    assert model.embed(pixels).equal(embedding)
    assert hash_serialized_tensors(model.state_dict()) == stored_hash


def test_disable_tf32_holds_until_the_last_overlapping_block_exits():
    convolutions = torch.backends.cudnn.conv
    initial_precision = convolutions.fp32_precision
    first, second = (disable_tf32(torch.device("cuda")) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert convolutions.fp32_precision == "ieee"
    assert convolutions.fp32_precision == initial_precision != "ieee"
