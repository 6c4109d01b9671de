"""Few-shot image classification.

    from pipeline import Classifier

    classifier = Classifier("examples/", model="results/model")
    classifier.predict(["new.jpg"])

Modules import each other by relative name, so that a served model can load its own copy of this
package beside another one called `pipeline`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api.classifier import Classifier
    from .api.evaluation import evaluate
    from .api.registry import register_encoder, register_method
    from .api.suggestion import suggest
    from .api.training import train
    from .core.errors import InputError
    from .core.logging import set_progress_bars
    from .methods.method import Method
    from .prediction.output import Prediction

__version__ = "0.4.0.dev0"
__all__ = [
    "Classifier",
    "InputError",
    "Method",
    "Prediction",
    "evaluate",
    "register_encoder",
    "register_method",
    "set_progress_bars",
    "suggest",
    "train",
]
_MODULES_BY_NAME = {
    "Classifier": "api.classifier",
    "InputError": "core.errors",
    "Method": "methods.method",
    "Prediction": "prediction.output",
    "evaluate": "api.evaluation",
    "register_encoder": "api.registry",
    "register_method": "api.registry",
    "set_progress_bars": "core.logging",
    "suggest": "api.suggestion",
    "train": "api.training",
}


def __getattr__(name: str) -> object:
    # Import lazily: PyTorch takes seconds to import, and most commands do not need it.
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES_BY_NAME[name]}", __name__), name)
