"""Typed sections of YAML and JSON files, with errors that name the invalid key."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ruamel.yaml import YAML, YAMLError

from .errors import InputError
from .formatting import format_list

Auto = Literal["auto"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
PositiveFloat = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonEmptyString = Annotated[str, Field(min_length=1)]


def resolve_auto[T](value: T | Auto, default: T) -> T:
    """Return `default` if `value` is "auto", and otherwise `value`."""
    return default if value == "auto" else value


def read_yaml(path: Path, loader: YAML | None = None) -> Any:
    """Parse YAML 1.2, as DVC does: `1e-05` is a number, and `no` is a string.

    Raises:
        InputError: If the file is malformed.
    """
    try:
        return (loader or YAML(typ="safe")).load(path)
    except YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None


class ConfigSection(BaseModel):
    """An immutable, strictly typed section that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @classmethod
    def from_yaml(cls, path: Path) -> Self:
        """Read and validate a YAML file."""
        return cls.from_values(read_yaml(path), path)

    @classmethod
    def from_values(cls, values: Any, source: object) -> Self:
        """Validate parsed values.

        Args:
            values: A mapping from keys to values.
            source: Where the values are from, for the error message.

        Raises:
            InputError: With one line for each invalid key.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"in {source}:{format_list(cls._describe_errors(error))}") from None

    @classmethod
    def _describe_errors(cls, error: ValidationError) -> list[str]:
        """Merge the errors of each key: pydantic reports one for each member of a union."""
        messages_by_key = defaultdict(list)
        for detail in error.errors():
            section, keys = cls, []
            for key in map(str, detail["loc"]):
                keys.append(key)
                field = section.model_fields.get(key)
                if not (field and isinstance(field.default, ConfigSection)):
                    break
                section = type(field.default)
            valid_keys = ", ".join(section.model_fields)
            if detail["type"] == "extra_forbidden":
                message = (
                    f"no such key; {f'the keys are {valid_keys}' if valid_keys else 'there are none to set'}"
                )
            elif detail["type"] == "model_type":
                message = f"should hold the keys {valid_keys}"
            else:
                message = detail["msg"].replace("Input should", f"{detail['input']!r} should")
            messages_by_key[".".join(keys) or "the file"].append(message)
        return [f"{key}: {', or '.join(messages)}" for key, messages in messages_by_key.items()]


def flatten_dict(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert {"a": {"b": 1}} to {"a.b": 1}, the form that `dvc exp run -S` takes."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        flat |= flatten_dict(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat
