"""The script that MLflow runs to load a logged model. Old revisions are searched for this file name.

The input is a table. A row with a `label` belongs to the support set, and has a base64 `image` or, for a
zero-shot model, `attributes`. A row without a label is a query. A saved classifier needs no support set.
The output has `top_k` rows for each query.
"""

import base64
import importlib.util
import inspect
import sys
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

import mlflow
import pandas

PARAMETER_NAMES = ("top_k", "unknown")


class FewShotModel(mlflow.pyfunc.PythonModel):  # type: ignore[name-defined]
    def load_context(self, context: Any) -> None:
        # A unique module name: the host process may have another package called `pipeline`.
        name = f"fewshot_{uuid.uuid4().hex}"
        spec: Any = importlib.util.spec_from_file_location(
            name, Path(context.artifacts["library"], "__init__.py")
        )
        sys.modules[name] = self.library = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.library)
        device = importlib.import_module(f"{name}.core.device").select_device()
        self.loaded = importlib.import_module(f"{name}.model.loading").load_or_create_model(
            context.artifacts["model"], device
        )
        self.loaded.model.set_embedding_cache(False)  # a server must not retain request data
        self.is_zero_shot = bool(self.loaded.model.config.attributes)

    def predict(self, context: Any, model_input: pandas.DataFrame, params: Any = None) -> pandas.DataFrame:
        try:
            self._validate_request()
            return self._classify(model_input.to_dict("records"), **(params or {}))
        except self.library.InputError as error:
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from None

    def _validate_request(self) -> None:
        """Reject unknown names, which would otherwise be ignored and silently change the output."""
        data, params = _get_original_request()
        column_names = ("image", "label", *["attributes"] * self.is_zero_shot)
        checks = [("column", _get_column_names(data), column_names), ("parameter", params, PARAMETER_NAMES)]
        for kind, provided, expected in checks:
            if unknown_names := sorted(repr(name) for name in provided or () if name not in expected):
                raise self.library.InputError(
                    f"unknown {kind} {', '.join(unknown_names)}; the {kind}s are {', '.join(expected)}"
                )

    def _classify(
        self, rows: list[dict[str, Any]], top_k: int = 1, unknown: float | None = None
    ) -> pandas.DataFrame:
        support, attributes, queries = defaultdict(list), {}, []
        for row_index, row in enumerate(rows):
            if not (label := _normalize_label(row.get("label"))):
                queries.append(self._decode_image(row, row_index))
            elif self.is_zero_shot:
                attributes[label] = row.get("attributes")
            else:
                support[label].append(self._decode_image(row, row_index))
        classifier = self.library.Classifier(support or None, self.loaded, attributes=attributes or None)
        output_rows = [
            (query_index, str(label), probability, similarity)
            for query_index, prediction in enumerate(classifier.predict(queries, top_k, unknown))
            for (label, probability), similarity in zip(prediction.top, prediction.similarities, strict=True)
        ]
        table = pandas.DataFrame(output_rows, columns=["query", "label", "probability", "similarity"])
        rate = classifier.unknown if unknown is None else unknown
        return table.drop(columns=["query"] * (top_k == 1) + ["similarity"] * (not rate))

    def _decode_image(self, row: dict[str, Any], row_index: int) -> bytes:
        try:
            text = row["image"].decode("ascii") if isinstance(row["image"], bytes) else row["image"]
            return base64.b64decode(text.rpartition("base64,")[2])  # strip the prefix of a data: URL
        except KeyError, AttributeError, ValueError:
            message = f"row {row_index}: `image` must be an image file in base64"
            raise self.library.InputError(message) from None


def _get_original_request() -> tuple[Any, Any]:
    """Return the `data` and `params` of the enclosing call to `PyFuncModel.predict`.

    MLflow drops the columns and parameters that the signature lacks before it calls the model, and has no
    hook or strict mode. The call stack is the only place that still has them.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code.co_qualname != "PyFuncModel.predict":
        frame = frame.f_back
    return (frame.f_locals["data"], frame.f_locals["params"]) if frame else (None, None)


def _get_column_names(data: Any) -> set[Any]:
    """`data` is a DataFrame, a dict of columns, or a list of rows."""
    if isinstance(data, pandas.DataFrame | dict):
        return set(data)
    return set() if data is None or pandas.api.types.is_scalar(data) else set(pandas.DataFrame(data))


def _normalize_label(label: object) -> str:
    """Return the label as a string, empty if missing. pandas casts 7 to 7.0 in a column with NaNs."""
    if label is None or label is pandas.NA or label != label:
        return ""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


mlflow.models.set_model(FewShotModel())
