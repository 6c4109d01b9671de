"""The `model` and `predict` sections of params.yaml, and a saved model's config.json.

The pydantic field names are the keys of those files. Importing this module does not import PyTorch.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from ..core.config import Auto, ConfigSection, NonEmptyString, PositiveFloat, resolve_auto
from ..core.constants import ANOMALY_ENCODER, ANOMALY_METHOD, ENCODER_ALIASES, SIGLIP_ENCODER
from ..core.errors import InputError
from ..data.images.transform import ImageTransform

FORMAT_VERSION = 4


class ModelParams(ConfigSection):
    """The `model` section of params.yaml, which documents each key."""

    method: NonEmptyString = "auto"
    distance: Literal["auto", "euclidean", "cosine"] = "auto"
    temperature: bool = True
    encoder: NonEmptyString = "auto"
    frozen: bool | Auto = "auto"
    all_views: bool = False
    names: bool = True
    fce: bool = False
    margin: PositiveFloat = 1.0
    options: dict[str, Any] = {}  # validated against the method's `Options`


class ResolvedModelParams(ModelParams):
    """The result of `resolve_model_params`. `distance` is "auto" only for a method that has none."""

    method: NonEmptyString
    encoder: NonEmptyString
    frozen: bool

    @field_validator("method", "encoder")
    @classmethod
    def _reject_auto(cls, name: str) -> str:
        if name == "auto":
            raise ValueError('must be a name, not "auto"')
        return name


class PredictParams(ConfigSection):
    """The `predict` section of params.yaml: the thresholds that a classifier stores. 0 turns either off."""

    unknown: Annotated[float, Field(ge=0, lt=1)] = 0.0
    target_precision: Annotated[float, Field(ge=0, lt=1)] = 0.0


class FewShotHeadConfig(ConfigSection):
    """Marks a model whose classes are defined by example images."""

    kind: Literal["examples"] = "examples"


class ZeroShotHeadConfig(ConfigSection):
    """The inputs and dimensions of a model whose classes are defined by attribute vectors."""

    kind: Literal["attributes"] = "attributes"
    names: list[str]  # of the attributes
    space: int  # this and the next two are arguments of `AttributePrototypes`
    anchors: int
    discount: bool
    reader: str = ""  # the image-text encoder that embeds the class names, if they are used
    name_width: int = 0  # its embedding dimension


class ModelConfig(ConfigSection):
    """Everything but the weights that is needed to rebuild a model and preprocess its images."""

    format: int = FORMAT_VERSION
    model: ResolvedModelParams
    preparation: ImageTransform
    classifies_from: Annotated[FewShotHeadConfig | ZeroShotHeadConfig, Field(discriminator="kind")] = (
        FewShotHeadConfig()
    )
    shot: int = 1  # of the training episodes
    views: list[int] = [0]  # the dihedral transforms that each image is scored under
    architecture: dict[str, Any] | None = None  # of a pretrained encoder
    rounded: bool = False  # whether that encoder's weight matrices are rounded to bfloat16
    allow_int8: bool = True  # whether a rounded few-shot encoder runs in int8 on a CPU where that is faster
    calibration: dict[str, float] = {}  # the logit scale for each shot; empty if uncalibrated
    similarities: list[float] = []  # quantiles of the similarity between two images of one class
    trained_on: str = ""  # the dataset's title
    started_trained: bool = False  # whether training started from another model's weights
    class_names: list[str] = []  # of the training classes
    training_classes: str = ""  # see `Split.training_classes_hash`
    unlisted: bool = False  # whether it was trained by a release that stored no `class_names`

    @staticmethod
    def from_directory(directory: Path) -> ModelConfig:
        """Load the config of the model in `directory`, without its weights."""
        from .serialization import load_config  # which imports this module

        return load_config(directory)

    @property
    def attributes(self) -> list[str]:
        """The attribute names of a zero-shot model; empty for any other."""
        return self.classifies_from.names if self.classifies_from.kind == "attributes" else []

    @property
    def detects_anomalies(self) -> bool:
        """Whether this is the model `anomaly`, which matches patches with those of one class."""
        return self.model.encoder == ANOMALY_ENCODER

    @property
    def lacks_training_class_names(self) -> bool:
        """Whether the model was trained on classes that `class_names` does not list."""
        return self.unlisted and not self.class_names

    def validate_training_class_names(self) -> None:
        """Raise InputError if the training classes are unknown, so that leakage cannot be ruled out."""
        if self.lacks_training_class_names:
            raise InputError(
                f"the model was trained on {self.trained_on} by release 0.2.0 or earlier, which kept no list "
                "of the training classes, so they may overlap the test classes; train it again, or add "
                'their names to its config.json, as "class_names": ["first", "second"]'
            )


def resolve_model_params(params: ModelParams, kind: str) -> ResolvedModelParams:
    """Replace each "auto" with its default, expand encoder aliases, and fill in the method's options.

    Args:
        params: As the user gave them.
        kind: "drawings" or "photos".

    Returns:
        The resolved parameters. `distance` stays "auto" for a method that has no distance function.

    Raises:
        InputError: If the method is unknown, or a parameter does not apply to it.
    """
    from ..encoders import ENCODERS  # these import PyTorch
    from ..methods import METHODS

    if params.encoder == ANOMALY_ENCODER:
        return _resolve_anomaly_params(params)
    # Ridge has no distance function, so setting one selects the nearest class mean.
    default_method = "ridge" if kind == "photos" and params.distance == "auto" else "prototypical"
    method = resolve_auto(params.method, default_method)
    if method not in METHODS:
        raise InputError(f"model.method: {method!r} is not one of {', '.join(METHODS)}")
    default_distance = METHODS[method].default_distance
    if default_distance is None and params.distance != "auto":
        raise InputError(
            f"model.distance: {method} learns its own comparison, so it takes no distance; use auto"
        )
    if params.fce and method != "matching":
        raise InputError(
            "model.fce: full context embeddings belong to matching; use false, or model.method: matching"
        )
    encoder = resolve_auto(params.encoder, "equivariant" if kind == "drawings" else SIGLIP_ENCODER)
    encoder = ENCODER_ALIASES.get(encoder, encoder)
    resolved = {
        "method": method,
        "distance": resolve_auto(params.distance, default_distance or "auto"),
        "encoder": encoder,
        "options": _resolve_method_options(method, params.options),
        "frozen": resolve_auto(params.frozen, encoder == "pixels" or encoder not in ENCODERS),
    }
    return ResolvedModelParams.model_validate(params.model_dump() | resolved)


def _resolve_anomaly_params(params: ModelParams) -> ResolvedModelParams:
    values = params.model_dump()
    fixed = {
        "method": ANOMALY_METHOD,
        "distance": "cosine",
        "frozen": True,
        "all_views": False,
        "options": {},
    }
    for key, value in fixed.items():
        if values[key] not in ("auto", value):
            raise InputError(f"model.{key} has no effect on the encoder anomaly; use its default")
    return ResolvedModelParams.model_validate(values | fixed)


def _resolve_method_options(method: str, options: dict[str, Any]) -> dict[str, Any]:
    """Validate `options` and add the defaults.

    Other methods' options are accepted at their defaults, so that one sweep can cover several methods.
    """
    from ..methods import METHODS

    schema = METHODS[method].Options
    all_defaults = [item for other in METHODS.values() for item in other.Options().model_dump().items()]
    provided = {
        key: value
        for key, value in options.items()
        if value is not None and (key in schema.model_fields or (key, value) not in all_defaults)
    }
    if inapplicable_keys := provided.keys() & (dict(all_defaults).keys() - schema.model_fields.keys()):
        key = min(inapplicable_keys)
        raise InputError(
            f"model.options.{key} would have no effect on the method {method}; "
            f"unset it with `-S model.options.{key}=null`"
        )
    return schema.from_values(provided, f"model.options, for the method {method}").model_dump()
