"""The keys of stored files, their integrity checks, and a loaded model's independence from them."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fixture_inputs import RELEASE_DIRECTORY, copy_fixture, generate_images, generate_queries
from safetensors.torch import load_file
from torch import nn

import pipeline
from pipeline import Classifier, InputError
from pipeline.core.config import flatten_dict
from pipeline.core.tensors import SAFETENSORS_DTYPES, deserialize_tensors, serialize_tensors
from pipeline.data.images.transform import ImageTransform
from pipeline.model.config import ModelConfig, ModelParams, ResolvedModelParams, resolve_model_params
from pipeline.model.loading import load_or_create_model
from pipeline.model.model import Model

CPU = torch.device("cpu")
QUERIES = generate_queries("photos")
FILE_NAMES = ("config.json", "model.safetensors", "seen.safetensors", "classes.json", "classes.safetensors")
# Changing any of these keys needs a new format version and a migration.
CONFIG_KEYS = {
    "": "format model preparation classifies_from shot views architecture rounded allow_int8 calibration "
    "similarities trained_on started_trained class_names training_classes unlisted checksums",
    "model": "method distance temperature encoder frozen all_views names fce margin options",
    "preparation": "kind size fit antialias convert_to_srgb contrast_background",
    "classifies_from": "kind names space anchors discount reader name_width",
}


def resave_fixture(name, output_directory):
    Classifier.load(RELEASE_DIRECTORY / name).save(output_directory)
    return output_directory


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def read_keys(path):
    return set(flatten_dict(json.loads(path.read_bytes())) if path.suffix == ".json" else load_file(path))


def test_config_has_exactly_the_pinned_keys(tmp_path):
    config = json.loads((resave_fixture("zero-shot", tmp_path) / "config.json").read_bytes())
    for section, expected in CONFIG_KEYS.items():
        assert set(config[section] if section else config) == set(expected.split())
    assert set(ImageTransform.model_fields) == {"close_up", *CONFIG_KEYS["preparation"].split()}


@pytest.mark.parametrize("key", ["method", "encoder", "frozen"])
def test_resolved_model_params_reject_auto(key):
    values = resolve_model_params(ModelParams(), "drawings").model_dump() | {key: "auto"}
    with pytest.raises(InputError, match=key):
        ResolvedModelParams.from_values(values, "config.json")


@pytest.mark.parametrize("name", ["class-names", "equivariant", "ridge", "baseline", "anil", "zero-shot"])
def test_resaved_files_keep_the_keys_of_format_3(name, tmp_path):
    original = copy_fixture(name, tmp_path / "original")
    Classifier.load(original).save(tmp_path / "resaved")
    assert sorted(os.listdir(tmp_path / "resaved")) == sorted(os.listdir(original))
    for path in original.iterdir():
        assert read_keys(tmp_path / "resaved" / path.name) >= read_keys(path)
    assert read_keys(tmp_path / "resaved/model.safetensors") == read_keys(original / "model.safetensors")


def test_deserialize_tensors_reads_what_safetensors_writes_and_refuses_truncation():
    tensors = {name: torch.arange(6).view(2, 3).to(dtype) for name, dtype in SAFETENSORS_DTYPES.items()}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 32, dtype=torch.uint8)}
    content = memoryview(bytearray(serialize_tensors(tensors)))
    torch.testing.assert_close(deserialize_tensors(content), tensors, atol=0, rtol=0)
    for length in range(len(content)):
        with pytest.raises(ValueError):
            deserialize_tensors(content[:length])


def test_saving_is_byte_reproducible(tmp_path):
    first = resave_fixture("ridge", tmp_path / "first")
    Classifier.load(first).save(tmp_path / "second")
    for name in FILE_NAMES:
        assert (first / name).read_bytes() == (tmp_path / "second" / name).read_bytes()


@pytest.mark.parametrize("damage", ["overwritten", "deleted", "from another save"])
@pytest.mark.parametrize("name", FILE_NAMES)
def test_damaged_or_mixed_files_are_refused(name, damage, tmp_path):
    path = resave_fixture("ridge", tmp_path / "shop") / name
    content = path.read_bytes()
    if damage == "overwritten":
        path.write_bytes(content[: len(content) * 9 // 10].ljust(len(content), b"\1"))
    elif damage == "deleted":
        path.unlink()
    else:
        other = Classifier.load(RELEASE_DIRECTORY / "anil")
        other.model.training_hashes.pixel_hashes += 1
        other.save(tmp_path / "other")
        shutil.copy(tmp_path / "other" / name, path)
    with pytest.raises(InputError, match=r"cannot load|holds no model"):
        Classifier.load(tmp_path / "shop")


def test_config_edits_are_refused_except_for_class_names(tmp_path):
    for directory in (copy_fixture("ridge", tmp_path / "old"), resave_fixture("ridge", tmp_path / "new")):
        edit_json(directory / "config.json", class_names=["first", "second"])
        assert ModelConfig.from_directory(directory).class_names == ["first", "second"]
        assert Model.load(directory).config.class_names == ["first", "second"]
    edit_json(directory / "config.json", calibration={"1": 2.0})
    with pytest.raises(InputError, match=r"config\.json is damaged or was edited"):
        Model.load(directory)


@pytest.mark.parametrize(
    ("source", "names", "cause"),
    [
        ("one-class", ["classes.json"], "with 1 labels, does not match"),
        ("one-class", ["classes.safetensors"], "with 3 labels, does not match"),
        ("equivariant", ["classes.json", "classes.safetensors"], "dimensions"),
        ("anil", ["classes.json", "classes.safetensors"], "cannot load the classes"),
    ],
)
def test_mixed_format_3_files_are_refused_where_shapes_differ(source, names, cause, tmp_path):
    directory = copy_fixture("ridge", tmp_path / "shop")
    for name in names:
        shutil.copy(RELEASE_DIRECTORY / source / name, directory)
    with pytest.raises(InputError, match=cause):
        Classifier.load(directory)


def test_format_3_config_does_not_disable_the_checksums_of_newer_files(tmp_path):
    shutil.copy(RELEASE_DIRECTORY / "ridge/config.json", resave_fixture("ridge", tmp_path))
    with pytest.raises(InputError, match="different formats"):
        Classifier.load(tmp_path)


def test_loaded_classifier_is_unaffected_by_overwritten_files(tmp_path):
    directory = copy_fixture("class-names", tmp_path / "shop")
    classifier = Classifier.load(directory)
    classifier.model.set_embedding_cache(False)
    expected = classifier.predict(QUERIES, unknown=0.05)
    for path in directory.iterdir():
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert classifier.predict(QUERIES, unknown=0.05) == expected


def test_loading_writes_nothing(tmp_path):
    directory = resave_fixture("ridge", tmp_path / "shop")
    os.utime(directory, ns=(0, 0))  # permissions alone would not stop root
    Classifier.load(directory)
    assert directory.stat().st_mtime_ns == 0


def test_saving_keeps_the_directory_and_its_hidden_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (".DS_Store", "._config.json", "Thumbs.db"):
        (tmp_path / name).touch()
    for _ in range(2):
        resave_fixture("ridge", ".")
    assert set(os.listdir()) == {".DS_Store", "._config.json", "Thumbs.db", *FILE_NAMES}


def test_saving_refuses_another_library_s_model(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18"}')
    (tmp_path / "model.safetensors").write_text("weights")
    with pytest.raises(InputError, match="not part of a saved model"):
        resave_fixture("ridge", tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "weights"


def test_saving_does_not_modify_the_weights(tmp_path):
    model = Model.load(RELEASE_DIRECTORY / "class-names").float()
    before = [(weight.data_ptr(), weight.dtype) for weight in model.parameters()]
    model.save(tmp_path)
    assert [(weight.data_ptr(), weight.dtype) for weight in model.parameters()] == before


def test_concurrent_loads_agree_and_leave_the_global_rng_unchanged():
    rng_state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as executor:
        classifiers = list(executor.map(Classifier.load, [RELEASE_DIRECTORY / "class-names"] * 8))
    assert torch.equal(torch.get_rng_state(), rng_state)
    for classifier in classifiers:
        torch.testing.assert_close(classifier.model.state_dict(), classifiers[0].model.state_dict())


def test_without_names_shares_weights_and_leaves_the_original_unchanged():
    model = Model.load(RELEASE_DIRECTORY / "class-names")
    copied = model.copy_without_names()
    assert model.uses_class_names and not copied.uses_class_names and copied.encoder is model.encoder
    copied.encoder = nn.Identity()
    assert copied.encoder is not model.encoder


@pytest.mark.parametrize("frozen", [False, True])
def test_train_and_evaluate_keep_the_requires_grad_flags_of_a_module(frozen):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Flatten(), nn.Linear(768, 8).requires_grad_(False), nn.Linear(8, 8))
    before = [weight.clone() for weight in module.parameters()]
    images = {f"class {index}": generate_images("photos", index, 4) for index in range(6)}
    options = {"kind": "photos", "size": 16}
    pipeline.evaluate(images, module, ways=2, shots=1, episodes=2, **options)
    pipeline.train(images, module, frozen=frozen, episodes=3, way=3, query=1, device="cpu", **options)
    assert [weight.requires_grad for weight in module.parameters()] == [False, False, True, True]
    assert torch.equal(module[1].weight, before[0]) and torch.equal(module[2].weight, before[2]) == frozen


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("shpo", "directory 'shpo' does not exist; did you mean 'shop'"),
        ("./shops/", "does not exist; did you mean 'shop'"),
        ("models/other", "directory 'models/other' does not exist; check the path$"),
        ("no_such_net", "does not exist; also cannot load the encoder"),
        ("shop/model.safetensors", "is a file"),
    ],
)
def test_missing_model_directory_is_named(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_fixture("ridge", tmp_path / "shop")
    with pytest.raises(InputError, match=message):
        load_or_create_model(name, CPU)
