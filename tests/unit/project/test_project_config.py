"""Validating params.yaml, and applying presets."""

import shutil

import pytest
from helpers import ROOT

from pipeline.core.config import read_yaml
from pipeline.core.errors import InputError
from pipeline.project.config import Params, apply_preset, flatten_sections, write_params

PRESETS = [path.stem for path in (ROOT / "presets").glob("*.yaml")]


def load_params(tmp_path, text):
    (tmp_path / "params.yaml").write_text(text)
    return Params.from_yaml(tmp_path / "params.yaml")


def test_params_yaml_has_every_key():
    assert (
        flatten_sections(read_yaml(ROOT / "params.yaml")).keys()
        == flatten_sections(Params().model_dump()).keys()
    )


def test_params_accept_scientific_notation_without_a_decimal_point(tmp_path):
    assert load_params(tmp_path, "train: {lr: 1e-05}").train.lr == 0.00001


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {episods: 3}", "train.episods: no such key; the keys are start_from, episodes, way"),
        (
            "model: {distance: manhattan}",
            "model.distance: 'manhattan' should be 'auto', 'euclidean' or 'cosine'",
        ),
        ("train: {way: 1}", "train.way: 1 should be greater than or equal to 2.*'auto'"),
        ("train: {shot: true}", "train.shot: True should be a valid integer"),
        ("evaluate: {shots: 5}", "evaluate.shots: 5 should be a valid list"),
        ("train:", "train: should hold the keys"),
        ("seed: 1\nseed: 2", "not valid YAML"),
    ],
)
def test_invalid_param_error_names_the_key_and_the_valid_values(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_params(tmp_path, text)


@pytest.mark.parametrize("name", PRESETS)
def test_apply_preset_resets_other_keys_and_preserves_comments_and_mode(tmp_path, name):
    path = shutil.copy(ROOT / "params.yaml", tmp_path / "params.yaml")
    apply_preset(tmp_path, "default")
    write_params(path, {"seed": 7, "model.options.power": 3})
    path.chmod(0o664)
    assert apply_preset(tmp_path, name)["seed"] == (7, 0)
    assert path.stat().st_mode & 0o777 == 0o664
    assert Params.from_yaml(path) == Params.from_yaml(ROOT / "presets" / f"{name}.yaml").model_copy(
        update={"cub": Params.from_yaml(path).cub}
    )
    assert path.read_text().count("#") == (ROOT / "params.yaml").read_text().count("#")


def test_apply_preset_preserves_the_keys_of_a_user_dataset(tmp_path):
    path = shutil.copy(ROOT / "params.yaml", tmp_path / "params.yaml")
    user_values = {"data.source": "/my/birds #1", "data.nested": True, "data.groups": "patient"}
    user_values |= {"cub.archive": "/my/cub.tgz", "zero_shot.datasets": ["own"]}
    write_params(path, user_values)
    apply_preset(tmp_path, "paper-matching")
    values = flatten_sections(read_yaml(path))
    assert values["model.method"] == "matching"
    assert {key: values[key] for key in user_values} == user_values


def test_apply_preset_rejects_an_unknown_name(tmp_path):
    shutil.copy(ROOT / "params.yaml", tmp_path)
    with pytest.raises(InputError, match="unknown preset 'fast'; the presets are default, best, demo"):
        apply_preset(tmp_path, "fast")
