"""Keys of params.yaml as the keyword arguments of `train` and `evaluate`."""

import inspect
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

from ..core.config import ConfigSection, resolve_auto
from ..core.constants import CUSTOM_MODULE_NAME, SIGLIP_ENCODER
from ..core.errors import InputError
from ..data.config import DataParams
from ..data.images.transform import ImageTransform
from ..data.preprocessing import resolve_image_transform
from ..encoders import ENCODERS
from ..encoders.loading import get_default_input_size

PROJECT_ONLY_KEYS = ("source", "split", "groups", "unlabeled", "also_on")


def parse_keywords(
    function: Callable[..., object], keywords: Mapping[str, object], *schemas: type[ConfigSection]
) -> list[Any]:
    """Validate the `**keywords` of `function`, and return an instance of each schema."""
    valid_keys = [key for schema in schemas for key in schema.model_fields if key not in PROJECT_ONLY_KEYS]
    if unknown_keys := [key for key in keywords if key not in valid_keys]:
        *named_parameters, _ = inspect.signature(function).parameters
        names = named_parameters + valid_keys
        matches = get_close_matches(unknown_keys[0], names, n=1)
        hint = f"did you mean {matches[0]!r}?" if matches else f"expected {', '.join(names)}"
        raise InputError(f"there is no parameter {unknown_keys[0]!r}; {hint}")
    return [
        schema.from_values(
            {key: keywords[key] for key in schema.model_fields if key in keywords}, "the parameters"
        )
        for schema in schemas
    ]


def create_image_transform(params: DataParams, encoder_name: str) -> ImageTransform:
    """Resolve the transform. `kind` defaults to "photos", and `size` to a pretrained encoder's."""
    is_pretrained = encoder_name not in (*ENCODERS, CUSTOM_MODULE_NAME)
    if is_pretrained and params.kind != "drawings" and params.size == "auto":
        size = get_default_input_size(resolve_auto(encoder_name, SIGLIP_ENCODER))
        params = params.model_copy(update={"size": size})
    return resolve_image_transform(params, "photos")
