"""Comparing the values of params.yaml with their defaults."""

from pkgutil import resolve_name
from typing import Any

from ..core.config import flatten_dict

DEFAULT_SEED = 0
# Imported on demand, unlike `Params`: a stage may import only the schemas that are in its deps.
SCHEMA_BY_SECTION = {
    "data": "pipeline.data.config:DataParams",
    "episodes": "pipeline.data.config:EpisodeParams",
    "model": "pipeline.model.config:ModelParams",
    "train": "pipeline.training.config:TrainParams",
    "evaluate": "pipeline.evaluation.config:EvaluateParams",
    "predict": "pipeline.model.config:PredictParams",
    "cub": "pipeline.data.config:CubParams",
    "zero_shot": "pipeline.zero_shot.config:ZeroShotParams",
}


def select_changed_params(requested_params: dict[str, Any], excluded_keys: tuple[str, ...]) -> dict[str, Any]:
    """Return the values that differ from the defaults, by dotted key, except those of `excluded_keys`."""
    sections = requested_params.keys() & SCHEMA_BY_SECTION.keys()
    defaults = flatten_dict({name: resolve_name(SCHEMA_BY_SECTION[name])().model_dump() for name in sections})
    defaults["seed"] = DEFAULT_SEED
    return {
        key: value
        for key, value in flatten_dict(requested_params).items()
        if key not in excluded_keys and value != defaults.get(key)
    }
