"""Packaging, uploading and downloading models in MLflow's pyfunc format."""

import base64
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import mlflow
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelInput, LoggedModelOutput, LoggedModelStatus, Run
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType, Array, DataType
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.mlflow_tags import MLFLOW_RUN_NOTE
from PIL import Image, ImageDraw

from ..core.errors import InputError
from ..core.io import read_json
from .environment import apply_default_settings, extend_timeout
from .names import RunConfiguration
from .records import RunRecord, TrainingRecord
from .store import TrackingStore

if TYPE_CHECKING:
    import pandas

MODEL_ARTIFACT_PATH = "model"
REQUIREMENTS = (
    *("torch", "numpy", "pillow", "safetensors", "pydantic", "ruamel.yaml", "tqdm", "scipy"),
    *("pillow_heif", "filelock", "tifffile", "imagecodecs", "torchcodec"),
)
PRETRAINED_REQUIREMENTS = ("timm", "torchvision", "huggingface_hub", "open_clip_torch", "tokenizers")
# Code up to release 0.3.0 imports this for HEIC files only. It has no build for later versions of Python.
LEGACY_HEIC_REQUIREMENT = 'pi_heif; python_version < "3.15"'
EXAMPLE_POLYLINES = {"L": [4, 3, 4, 12, 11, 12], "V": [3, 3, 8, 12, 13, 3]}
USAGE_TEMPLATE = """Classifies the images in `new/` into {classes}. In the project directory:
```sh
fewshot predict --model {uri} {option}new/
```
Or in Python:
```python
import base64
from pathlib import Path

import mlflow
import pandas

def encode_image(path):
    return base64.b64encode(path.read_bytes()).decode()

rows = [{{"image": encode_image(path)}} for path in sorted(Path("new").glob("[!.]*"))]
{support}model = mlflow.pyfunc.load_model("{uri}")
print(model.predict(pandas.DataFrame(rows), params={{"top_k": 1}}))
```
Rows with a `label` are the support set of that call. Every other row is a query, for which the model returns
a `label` and a `probability`. `mlflow models serve -m {uri}` takes the rows as `dataframe_records`."""
IMAGE_SUPPORT_CODE = """for path in sorted(Path("examples").glob("*/[!.]*")):
    rows.append({"label": path.parent.name, "image": encode_image(path)})
"""
ATTRIBUTE_SUPPORT_CODE = """rows = [row | {"attributes": []} for row in rows]
# The columns must be in the order of the model's config.json.
for label, values in pandas.read_csv("table.csv", index_col=0).iterrows():
    rows.append({"label": label, "attributes": values.astype(float).tolist()})
"""


@dataclass
class ModelInterface:
    """The inputs, outputs and dependencies of serving.py for one model."""

    attribute_names: list[str]  # empty unless the model is zero-shot
    has_classes: bool
    is_pretrained: bool
    false_rejection_rate: float = 0.0  # the stored rate, which is the default of the parameter `unknown`

    @classmethod
    def from_directory(cls, model_directory: Path) -> Self:
        config = read_json(model_directory / "config.json")
        # Formats 1 and 2 have the first key, and later formats the second.
        names = config.get("attributes") or config.get("classifies_from", {}).get("names", [])
        classes = read_json(path) if (path := model_directory / "classes.json").exists() else {}
        return cls(names, bool(classes), bool(config["architecture"]), classes.get("unknown", 0.0))

    def create_signature(self) -> ModelSignature:
        # A label may be a string or a number, and MLflow would drop a number from a string column.
        inputs: list[Any] = [ColSpec("string", "image", False), ColSpec(AnyType(), "label", False)]
        if self.attribute_names:
            inputs.append(ColSpec(Array(DataType.double), "attributes", False))
        outputs: list[Any] = [ColSpec("string", "label"), ColSpec("double", "probability")]
        outputs += [ColSpec("long", "query", False), ColSpec("double", "similarity", False)]
        params = [ParamSpec("top_k", "long", 1), ParamSpec("unknown", "double", self.false_rejection_rate)]
        return ModelSignature(Schema(inputs), Schema(outputs), ParamSchema(params))

    def create_input_example(self) -> pandas.DataFrame:
        import pandas

        if self.has_classes:
            return pandas.DataFrame({"image": [_encode_example_image("L")]})
        columns: dict[str, object] = {"label": ["L", "V", ""], "image": [*map(_encode_example_image, "LVL")]}
        if attribute_count := len(self.attribute_names):
            columns["attributes"] = [[0.0] * attribute_count, [1.0] * attribute_count, []]
        return pandas.DataFrame(columns)

    def list_requirements(self, library_directory: Path) -> list[str]:
        """List the pinned pip requirements of the code in `library_directory`, possibly an old release."""
        names = [*REQUIREMENTS, *(PRETRAINED_REQUIREMENTS if self.is_pretrained else ())]
        if any(b"import pi_heif" in path.read_bytes() for path in library_directory.rglob("formats.py")):
            names.remove("pillow_heif")
            return [*map(_pin_requirement, names), LEGACY_HEIC_REQUIREMENT]
        return [*map(_pin_requirement, names)]

    def format_usage(self, uri: str) -> str:
        """Format the model's description in MLflow, as Markdown."""
        if self.has_classes:
            classes, option, support = "the classes that it was fitted on", "", ""
        elif self.attribute_names:
            classes = "the classes in `table.csv`, which has a row of attributes for each"
            option, support = "--attributes table.csv ", ATTRIBUTE_SUPPORT_CODE
        else:
            classes = "the classes in `examples/`, which has a subdirectory of images for each"
            option, support = "--support examples/ ", IMAGE_SUPPORT_CODE
        return USAGE_TEMPLATE.format(classes=classes, uri=uri, option=option, support=support)


def _pin_requirement(name: str) -> str:
    try:
        return f"{name}=={version(name).partition('+')[0]}"
    except PackageNotFoundError:  # an older environment may lack a package that is imported lazily
        return name


def _encode_example_image(letter: str) -> str:
    image, buffer = Image.new("1", (16, 16), 1), io.BytesIO()
    ImageDraw.Draw(image).line(EXAMPLE_POLYLINES[letter], 0)
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def link_logged_model(
    client: MlflowClient, run: Run, model_runs: list[Run], training: TrainingRecord
) -> LoggedModel | None:
    """Find or create the logged model of a run.

    Args:
        client: The client of the run's store.
        run: The run to link to the model.
        model_runs: The runs of the same weights, whose logged model is shared if they have one.
        training: The source of a new model's name, tags and params.

    Returns:
        The model, or None if the server does not support logged models (MLflow 2, Azure ML).
    """
    run_id = run.info.run_id
    if model := _find_logged_model(client, [client.get_run(run_id)]):  # search results omit model inputs
        return model
    if model := _find_logged_model(client, model_runs):
        client.log_inputs(run_id, models=[LoggedModelInput(model.model_id)])
        return model
    configuration = RunConfiguration.from_values(training.params, training.changed_params)
    name, tags = configuration.format_model_name(), training.get_provenance().to_tags()
    try:
        model = client.create_logged_model(run.info.experiment_id, name, run_id, tags, configuration.params)
    except mlflow.MlflowException:  # error codes vary by server; an outage fails the next call
        return None
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step=0)])
    return model


def _find_logged_model(client: MlflowClient, runs: list[Run]) -> LoggedModel | None:
    """Return a model that is linked to one of `runs`, preferably a completely uploaded one."""
    models = []
    for run in runs:
        outputs = run.outputs.model_outputs if run.outputs else []
        inputs = run.inputs.model_inputs if run.inputs else []
        for model_id in [link.model_id for link in outputs] + [link.model_id for link in inputs]:
            try:
                models.append(client.get_logged_model(model_id))
            except mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # deleted by the user
                    raise
    return max(models, key=_is_ready, default=None)


def _is_ready(model: LoggedModel) -> bool:
    return model.status == LoggedModelStatus.READY


def upload_logged_model(client: MlflowClient, model: LoggedModel, record: RunRecord) -> None:
    """Upload the model's files with a copy of its code, unless that is already done."""
    if _is_ready(model):
        return
    metadata = Model(
        model.artifact_location, model.source_run_id, model_uuid=model.model_id, model_id=model.model_id
    )
    with _build_package(record, metadata) as (package_directory, interface), extend_timeout():
        client.log_model_artifacts(model.model_id, package_directory)
        _add_package_to_source_run(client, model, package_directory)
    client.set_logged_model_tags(model.model_id, {MLFLOW_RUN_NOTE: interface.format_usage(model.model_uri)})
    client.finalize_logged_model(model.model_id, "READY")


def _add_package_to_source_run(client: MlflowClient, model: LoggedModel, package_directory: str) -> None:
    """Keep `runs:/ID/model` valid: MLflow resolves it to a logged model only if that is named "model"."""
    run = client.get_run(str(model.source_run_id))
    uris = (model.artifact_location, f"{run.info.artifact_uri}/{MODEL_ARTIFACT_PATH}")
    if all(uri.startswith("file:") for uri in uris):
        source, destination = map(local_file_uri_to_path, uris)
        with suppress(OSError):  # hard links take no space, but not every file system has them
            shutil.copytree(source, destination, copy_function=os.link)
            return
    client.log_artifacts(run.info.run_id, package_directory, MODEL_ARTIFACT_PATH)


def upload_model_to_run(client: MlflowClient, run: Run, record: RunRecord) -> None:
    """Upload the model as an artifact of the run, which is where MLflow 2 resolves `runs:/ID/model`."""
    run_id = run.info.run_id
    metadata = Model(MODEL_ARTIFACT_PATH, run_id)
    with _build_package(record, metadata) as (package_directory, _), extend_timeout():
        client.log_artifacts(run_id, package_directory, MODEL_ARTIFACT_PATH)


@contextmanager
def _build_package(record: RunRecord, metadata: Model) -> Iterator[tuple[str, ModelInterface]]:
    """Yield a temporary directory in MLflow's pyfunc format, and the model's interface."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        record.copy_model(directory)
        interface = ModelInterface.from_directory(directory / "model")
        script = next((directory / "library").rglob("serving.py"))  # its location depends on the release
        mlflow.pyfunc.save_model(
            str(directory / "package"),
            mlflow_model=metadata,
            python_model=shutil.copy(script, str(directory)),
            artifacts={name: str(directory / name) for name in ("model", "library")},
            signature=interface.create_signature(),
            input_example=interface.create_input_example(),
            pip_requirements=interface.list_requirements(directory / "library"),
        )
        for bytecode_directory in list((directory / "package").rglob("__pycache__")):
            shutil.rmtree(bytecode_directory)
        yield str(directory / "package"), interface


def download_model(store: TrackingStore, uri: str, output_directory: Path) -> Path:
    """Download a logged model.

    Args:
        store: The store that resolves `uri`.
        uri: A `runs:/`, `models:/` or `file:/` URI.
        output_directory: An existing directory for the package.

    Returns:
        The model directory inside the package.

    Raises:
        InputError: If the store is unreachable, or has no model at `uri`.
    """
    try:
        with apply_default_settings():
            if uri.startswith("file:/"):
                return _download_package(uri, output_directory)
            with store.connect_read_only() as client:
                return _download_package(_resolve_model_uri(client, uri), output_directory)
    except InputError:
        raise
    except Exception as error:  # MLflow propagates the errors of SQLAlchemy, Alembic and requests
        fix = store.suggest_fix() if store.is_damaged() else "Check the model URI and MLFLOW_TRACKING_URI"
        cause = store.format_error(error)
        raise InputError(f"cannot fetch {uri} from {store.redacted_uri} ({cause}). {fix}") from None


def _resolve_model_uri(client: MlflowClient, uri: str) -> str:
    """MLflow resolves `runs:/ID/model` only for the run that logged the model, not for later evaluations."""
    match uri.rstrip("/").split("/"):
        case ["runs:", run_id, "model"] if model := _find_logged_model(client, [client.get_run(run_id)]):
            return model.model_uri
    client.search_experiments(max_results=1)  # check connectivity before the timeout is extended
    return uri


def _download_package(uri: str, output_directory: Path) -> Path:
    with extend_timeout():
        package_directory = mlflow.artifacts.download_artifacts(uri, dst_path=str(output_directory))
    model_directory = Path(package_directory, "artifacts", "model")
    if not model_directory.is_dir():
        raise InputError(f"{uri} holds no model; if its upload was interrupted, `fewshot record` resumes it")
    return model_directory
