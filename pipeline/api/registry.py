"""Adding methods and encoders from a notebook or another package, for the life of the process."""

import re
from collections.abc import Callable, Container
from functools import partial
from typing import overload

from torch import nn

from ..core.constants import ENCODER_ALIASES, ENCODER_INPUT_SIZES
from ..core.errors import InputError
from ..encoders import ENCODERS
from ..methods import METHODS
from ..methods.method import Method

type EncoderFactory = Callable[[int, int], nn.Module]

NAME_PATTERN = re.compile(r"[A-Za-z][\w-]*", re.ASCII)
RESERVED_METHOD_NAMES = frozenset({"auto", *METHODS})
RESERVED_ENCODER_NAMES = frozenset({"auto", *ENCODERS, *ENCODER_ALIASES, *ENCODER_INPUT_SIZES})


@overload
def register_method[M: Method](name: str) -> Callable[[type[M]], type[M]]: ...
@overload
def register_method[M: Method](name: str, method_class: type[M]) -> type[M]: ...
def register_method(name: str, method_class: type[Method] | None = None) -> object:
    """Make a few-shot method available by name. Registering a name again replaces its class.

    Args:
        name: The value of `method` that selects it. A saved model stores this name, and not the code.
        method_class: A subclass of `Method`. If omitted, the result is a class decorator.

    Returns:
        `method_class`, or the decorator.

    Raises:
        InputError: If the name is invalid or built in, or the class is not a valid method.

    Example:
        >>> @pipeline.register_method("manhattan")
        ... class Manhattan(pipeline.Method): ...
    """
    _validate_name(name, "method", RESERVED_METHOD_NAMES)
    if method_class is None:
        return partial(register_method, name)
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise InputError(
            f"the method {name!r} must be a subclass of pipeline.Method, not {method_class!r:.60}"
        )
    if required_keys := [
        key for key, field in method_class.Options.model_fields.items() if field.is_required()
    ]:
        raise InputError(f"{method_class.__name__}.Options.{required_keys[0]} has no default; give it one")
    METHODS[name] = method_class
    return method_class


@overload
def register_encoder[F: EncoderFactory](name: str) -> Callable[[F], F]: ...
@overload
def register_encoder[F: EncoderFactory](name: str, factory: F) -> F: ...
def register_encoder(name: str, factory: EncoderFactory | None = None) -> object:
    """Make an encoder available by name, so that models with it can be saved and loaded.

    Args:
        name: The value of `encoder` that selects it. Registering a name again replaces its factory.
        factory: Called as `factory(channels, size)`. Returns a new module that maps images
            [N, channels, size, size] in 0..1 to [N, D] or [N, C, height, width]. If omitted, the result is a
            decorator.

    Returns:
        `factory`, or the decorator.

    Raises:
        InputError: If the name is invalid, built in or a timm model's, or `factory` is not a factory.

    Example:
        >>> pipeline.register_encoder("flat", lambda channels, size: nn.Flatten())
    """
    import timm

    _validate_name(name, "encoder", RESERVED_ENCODER_NAMES | set(timm.list_models()))
    if factory is None:
        return partial(register_encoder, name)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(
            f"the encoder {name!r} must be a function or class that takes (channels, size) and returns a new "
            f"nn.Module, not an instance of {type(factory).__name__}"
        )
    ENCODERS[name] = factory
    return factory


def _validate_name(name: object, kind: str, reserved_names: Container[str]) -> None:
    if not (isinstance(name, str) and NAME_PATTERN.fullmatch(name)):
        raise InputError(
            f"register_{kind} takes a name of letters, digits, _ and -, as in "
            f"register_{kind}('my_{kind}'), not {name!r:.60}"
        )
    if name in reserved_names:
        raise InputError(f"the {kind} name {name!r} is built in and cannot be replaced; choose another name")
