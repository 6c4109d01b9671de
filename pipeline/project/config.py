"""Validating and editing params.yaml, and applying presets. Each package defines its own section's schema."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from ..core.config import ConfigSection, Seed, read_yaml
from ..core.errors import InputError
from ..core.io import write_atomically
from ..data.config import CubParams, DataParams, EpisodeParams
from ..evaluation.config import EvaluateParams
from ..model.config import ModelParams, PredictParams
from ..training.config import TrainParams
from ..zero_shot.config import ZeroShotParams
from .paths import PARAMS_FILE
from .release import TEMPLATE_DIRECTORY, is_project_outdated, read_project_version

type ParamChanges = dict[str, tuple[Any, Any]]  # the old and new value, by dotted key

# A preset preserves the keys that refer to the user's files: always, if `data.source` is not built in,
# and if the value is a directory, respectively.
USER_PATH_KEYS = ("cub.archive", "train.start_from", "evaluate.also_on")
USER_DATASET_KEYS = (
    *("data.source", "data.nested", "data.kind", "data.groups", "data.split", "data.split_seed"),
    *(
        "data.unlabeled",
        "zero_shot.datasets",
        "zero_shot.attributes",
        "predict.unknown",
        "predict.target_precision",
    ),
)
ENCODER_KEYS = ("model.encoder", "zero_shot.encoder", "zero_shot.names")


class Params(ConfigSection):
    """The schema of params.yaml."""

    seed: Seed = 0
    data: DataParams = DataParams()
    episodes: EpisodeParams = EpisodeParams()
    model: ModelParams = ModelParams()
    train: TrainParams = TrainParams()
    evaluate: EvaluateParams = EvaluateParams()
    predict: PredictParams = PredictParams()
    cub: CubParams = CubParams()
    zero_shot: ZeroShotParams = ZeroShotParams()


def flatten_sections(values: dict[str, Any]) -> dict[str, Any]:
    """Flatten one level into dotted keys. `model.options` stays one value, because its keys vary."""
    sections = {name: section for name, section in values.items() if isinstance(section, dict)}
    top_level = {key: value for key, value in values.items() if key not in sections}
    return top_level | {
        f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()
    }


@contextmanager
def edit_yaml(path: Path) -> Iterator[CommentedMap]:
    """Yield a file's document, then write it back atomically, preserving its comments and file mode."""
    yaml = YAML()
    yaml.width, yaml.default_flow_style = 1000, None
    document = read_yaml(path, yaml) or CommentedMap()
    yield document
    with write_atomically(path.resolve()) as temporary_path:
        yaml.dump(document, temporary_path)
        shutil.copymode(path, temporary_path)


def write_params(path: Path, values: dict[str, Any]) -> ParamChanges:
    """Set dotted keys in a YAML file, and return those that changed."""
    changes = {}
    with edit_yaml(path) as document:
        for key, value in values.items():
            *section_names, name = key.split(".")
            section = document
            for section_name in section_names:
                section = section.setdefault(section_name, {})
            if section.get(name) != value:
                changes[key] = section.get(name), value
                section[name] = value
    return changes


def load_preset(project_root: Path, name: str | None) -> dict[str, Any]:
    """Return the defaults overridden by a preset, by dotted key. A project's presets take precedence."""
    if name in (None, "default"):
        return flatten_sections(Params().model_dump())
    paths = {
        path.stem: path for root in (TEMPLATE_DIRECTORY, project_root) for path in root.glob("presets/*.yaml")
    }
    if name not in paths:
        raise InputError(f"unknown preset {name!r}; the presets are default, {', '.join(sorted(paths))}")
    return flatten_sections(Params.from_yaml(paths[name]).model_dump())


def apply_preset(project_root: Path, name: str) -> ParamChanges:
    """Write a preset to params.yaml, preserving the keys that refer to the user's files.

    Raises:
        InputError: If the preset is unknown, or the directory is not a project of the installed release.
    """
    path = project_root / PARAMS_FILE
    if not path.exists():
        raise InputError(
            f"{project_root} has no {PARAMS_FILE}; run this in a project, or create one with "
            "`fewshot init DIR`"
        )
    if is_project_outdated(project_root):  # its copy of the code would reject the newer keys
        raise InputError(
            f"the installed presets do not apply to the code of {read_project_version(project_root)}; "
            "run `fewshot upgrade` first"
        )
    values = load_preset(project_root, name)
    return write_params(path, values | _select_user_values(flatten_sections(read_yaml(path) or {})))


def _select_user_values(values: dict[str, Any]) -> dict[str, Any]:
    built_in_sources = {
        *(Params.from_yaml(path).data.source for path in TEMPLATE_DIRECTORY.glob("presets/*.yaml")),
        *(f"sources/{path.name}" for path in TEMPLATE_DIRECTORY.glob("sources/*.yaml")),
    }
    keys = [*USER_PATH_KEYS, *(key for key in ENCODER_KEYS if Path(str(values.get(key))).is_dir())]
    if values.get("data.source") not in built_in_sources:
        keys += USER_DATASET_KEYS
    return {key: values[key] for key in keys if key in values}
