"""`pipeline.evaluate` and `fewshot evaluate`: the steps of the `evaluate` stage, for any model and data."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from ..core.constants import CUSTOM_MODULE_NAME
from ..core.device import get_module_device
from ..core.errors import InputError, format_argument
from ..core.io import expand_user_path
from ..data.config import CubParams, DataParams
from ..data.hashes import FileHashCache
from ..data.images.transform import ImageTransform
from ..data.labeled_images import LabeledImage, LabeledImages
from ..data.layouts.reader import validate_split_by_image
from ..data.manifest import create_manifest
from ..data.preprocessing import create_split, create_test_split
from ..data.split import Split
from ..evaluation.config import EvaluateParams
from ..evaluation.cross_validation import evaluate_images
from ..evaluation.episodic import evaluate_external_split
from ..evaluation.results import EpisodicResult, Result
from ..methods import METHODS
from ..model.config import ModelConfig, ModelParams, resolve_model_params
from ..model.fitting import disable_names
from ..model.model import Model
from ..model.serialization import ModelAndHead, isolate_construction
from ..project.legacy import restore_training_metadata
from ..project.paths import CACHE_DIRECTORY, find_project_root, resolve_project_path
from ..reporting.text import convert_results_to_json
from .classifier import Classifier
from .inputs import (
    Groups,
    Images,
    LabeledData,
    are_groups_enabled,
    convert_fraction,
    convert_labeled_data,
    convert_support,
)
from .keywords import create_image_transform, parse_keywords
from .resolution import ModelSource, read_project_params, resolve_device, resolve_model, resolve_model_name
from .unlabeled import embed_unlabeled_images, list_unlabeled_images

logger = logging.getLogger(__name__)

type EvaluatedModel = ModelSource | Classifier | nn.Module

TRANSFORM_KEYS = {"kind", "size", "fit", "antialias"}
EPISODE_KEYS = {"ways", "shots", "query", "episodes"}
METHOD_KEYS = ("distance", "options")


class Evaluation(NamedTuple):
    """The results of one or more models on the same data."""

    results: list[tuple[str, Result]]  # each model's title and result
    images: list[LabeledImage]  # indexed by the rows of a `ClassResult`; empty for episodes


def evaluate(
    data: LabeledData,
    model: EvaluatedModel | list[EvaluatedModel] | None = None,
    *,
    test: LabeledData | None = None,
    unlabeled: Images | None = None,
    method: str | list[str] | None = None,
    per_episode: bool = False,
    unknown: float | None = None,
    names: bool = True,
    nested: bool = False,
    groups: Groups = "auto",
    device: str = "auto",
    **params: object,
) -> list[dict[str, Any]]:
    """Measure accuracy on all classes at once, or with `ways` or `shots` on N-way K-shot episodes.

    Args:
        data: Labeled images, in any form that `Classifier` takes as `support`.
        model: Anything that `Classifier` takes as `model`, a `Classifier`, an `nn.Module`, or a list of
            these to compare. A classifier of the same classes is scored on `data` without refitting.
        test: The test images. The default is the test split of `data`, or else cross-validation.
        unlabeled: Images for self-training; see `Classifier`. Duplicates of labeled images are left out.
        method: A method, or a list of methods, to use on each model's encoder in place of its own. Nothing is
            trained or calibrated.
        per_episode: Whether each result also has `episode_accuracies`, in the order of the episodes.
        unknown: The target false-alarm rate where `data` has one class, or the model is `anomaly` or a
            one-class classifier. All other classes are then anomalies, and the result has `detection`.
            The default is the classifier's rate, or 0.05.
        names: Whether to use the class names as a text prior. Episodes never do.
        nested: Whether each subdirectory of a class directory is a class.
        groups: Which images are held out together. See `Classifier`.
        device: "auto", "cpu", "cuda" or "mps". A `Classifier` stays on its own device.
        **params: `ways`, `shots`, `query`, `episodes` and `seed`, as in the section `evaluate` of
            params.yaml. For an `nn.Module`, also `kind`, `size`, `fit` and `antialias`. With `method`,
            also `distance` and `options`.

    Returns:
        One result for each model and setting, as `fewshot evaluate --json` prints them. Without episodes,
        `classes` has each class's recall and precision, and `coverage` the fraction of images that can be
        accepted at a target precision.

    Raises:
        InputError: If an argument is invalid, or the model was trained on the test classes or images.

    Example:
        >>> [result] = pipeline.evaluate("unseen/", "my-model", ways=5, shots=1)
        >>> print(result["accuracy"], result["ci95"])
    """
    models = model if isinstance(model, list) else [model]
    if per_episode and not EPISODE_KEYS & params.keys():
        raise InputError("per_episode requires episodes; also pass ways or shots")
    method_values = {key: params.pop(key) for key in METHOD_KEYS if key in params}
    if method_values and not method:
        raise InputError(f"{min(method_values)} applies only to another method; also pass method")
    methods = [
        ModelParams.from_values({"method": name, **method_values}, "the parameters")
        for name in (method if isinstance(method, list) else [] if method is None else [method])
    ]
    results, _ = evaluate_models(
        data, models, test, names, nested, groups, device, params, methods, unlabeled, unknown
    )
    return convert_results_to_json(results, per_episode)


def evaluate_models(
    data: LabeledData,
    models: Sequence[EvaluatedModel | None],
    test: LabeledData | None,
    names: bool,
    nested: bool,
    groups: Groups,
    device: str,
    params: Mapping[str, object],
    methods: Sequence[ModelParams] = (),
    unlabeled: Images | None = None,
    unknown: float | None = None,
) -> Evaluation:
    """As `evaluate`, but return typed results and the images that they refer to."""
    lists = {key: [params[key]] for key in ("ways", "shots") if isinstance(params.get(key), int)}
    data_params, evaluate_params = parse_keywords(evaluate, {**params, **lists}, DataParams, EvaluateParams)
    if TRANSFORM_KEYS & params.keys() and not all(map(_is_bare_module, models)):
        raise InputError("kind, size, fit and antialias apply only to an nn.Module; a model has its own")
    false_alarm_rate = convert_fraction("unknown", unknown) or 0
    loaded_models = _iter_loaded_models(models, methods, data_params, device)
    results: list[tuple[str, Result]] = []
    if episode_keys := sorted(EPISODE_KEYS & params.keys()):
        has_groups = not (isinstance(groups, str) and groups in ("auto", "none"))
        is_passed = {"test": test is not None, "groups": has_groups, "unlabeled": unlabeled is not None}
        is_passed["unknown"] = bool(unknown)
        if name := next(filter(is_passed.get, is_passed), None):
            raise InputError(
                f"{format_argument(name)} has no effect on episodes; omit "
                f"it, or omit {' and '.join(map(format_argument, episode_keys))}"
            )
        for title, loaded in loaded_models:
            results.append((title, _evaluate_episodes(loaded.model, data, nested, evaluate_params)))
        return Evaluation(_number_repeated_titles(results), [])
    examples, tests = _read_examples_and_tests(data, test, nested, groups)
    pool_images = None if unlabeled is None else list_unlabeled_images(unlabeled)
    for title, loaded in loaded_models:
        if len(examples.labels) != 1 and not loaded.model.config.detects_anomalies:
            validate_split_by_image(examples.group_by_label(), tests.group_by_label())
        try:
            loaded = loaded if names else disable_names(loaded)
            pool = None if pool_images is None else embed_unlabeled_images(loaded.model, pool_images)
            result = evaluate_images(
                loaded,
                examples,
                tests,
                evaluate_params.seed,
                are_groups_enabled(groups),
                pool,
                false_alarm_rate,
            )
        except InputError as error:
            raise InputError(f"{title}: {error}") if len(models) > 1 or methods else error from None
        if unknown and not result.detection:
            logger.warning(f"{title} has several classes, so {format_argument('unknown')} is not evaluated.")
        results.append((title, result))
    return Evaluation(_number_repeated_titles(results), examples.items + tests.items)


def _number_repeated_titles(results: list[tuple[str, Result]]) -> list[tuple[str, Result]]:
    """Append its position to each title that several models share, such as seeds of one configuration."""
    titles = [title for title, _ in results]
    return [
        (f"{title} ({number})" if titles.count(title) > 1 else title, result)
        for number, (title, result) in enumerate(results, 1)
    ]


def _evaluate_episodes(
    model: Model, data: LabeledData, nested: bool, params: EvaluateParams
) -> EpisodicResult:
    split = _create_episode_split(data, nested, model.config.preparation)
    argument_names = format_argument("ways"), format_argument("shots"), format_argument("query")
    return evaluate_external_split(model, split, params, argument_names)


def _create_episode_split(data: LabeledData, nested: bool, transform: ImageTransform) -> Split:
    """Preprocess the test classes of `data`, or all of its classes if it has no split by class."""
    if not isinstance(data, str | os.PathLike):
        return create_split(convert_support(data).group_by_label(), transform, "the data")
    cub = CubParams(**read_project_params().get("cub", {}))
    source, archive = expand_user_path(data), resolve_project_path(cub.archive)
    manifest = create_manifest(source, DataParams(nested=nested), archive, FileHashCache(), only_tests=True)
    paths = manifest.fetch_paths(str(source), archive, find_project_root() / CACHE_DIRECTORY / "downloads")
    return create_test_split(manifest, paths, cub.crop_to_box, transform)


def _read_examples_and_tests(
    data: LabeledData, test: LabeledData | None, nested: bool, groups: Groups
) -> tuple[LabeledImages, LabeledImages]:
    examples, tests = convert_labeled_data(data, nested, groups)
    if test is not None:
        if not isinstance(groups, str):
            raise InputError("with test, put the groups in a table column; a list describes only `data`")
        all_images, test_split = convert_labeled_data(test, nested, groups)
        tests = test_split if test_split.items else all_images
        if not tests.items:
            raise InputError("the test set has no labeled images")
    # Results name every class by its text, as JSON does.
    examples, tests = (
        images.match_labels(map(str, images.labels)) for images in (examples, replace(tests, labels=[]))
    )
    if set(tests.labels) <= set(examples.labels):  # other classes are valid as anomalies
        validate_split_by_image(examples.group_by_label(), tests.group_by_label())
    return examples, tests


def _is_bare_module(model: object) -> bool:
    return isinstance(model, nn.Module) and not isinstance(model, Model)


def _iter_loaded_models(
    models: Sequence[EvaluatedModel | None], methods: Sequence[ModelParams], params: DataParams, device: str
) -> Iterator[tuple[str, ModelAndHead]]:
    """Load one model at a time, and yield it, or else its encoder under each of `methods`."""
    for model in models:
        title, loaded = _load_model(model, params, device)
        if not methods:
            yield title, loaded
        for method in methods:
            yield f"{method.method} on {title}", ModelAndHead(_replace_method(loaded.model, method))


def _replace_method(model: Model, method: ModelParams) -> Model:
    """Return a model that shares the encoder's weights and training record, with an untrained method."""
    config = model.config
    if config.attributes:
        raise InputError("a zero-shot model takes no other method; omit method")
    encoder_values = config.model.model_dump(include={"encoder", "frozen", "all_views", "names"})
    params = resolve_model_params(method.model_copy(update=encoder_values), config.preparation.kind)
    if params == config.model:
        return model
    method_class = METHODS[params.method]
    config = config.model_copy(update={"model": params, "calibration": {}})
    with isolate_construction():
        if config.architecture and method_class.uses_feature_groups != model.method.uses_feature_groups:
            result = Model(config)  # the method determines which layers a pretrained encoder outputs
            result.encoder.load_state_dict(model.encoder.state_dict(), assign=True)
        else:
            result = Model(config, model.encoder)
    if result.method.learns_comparison:
        raise InputError(
            f"the method {params.method} has weights to train; use "
            f"pipeline.train(..., method={params.method!r}, start_from=MODEL_DIRECTORY)"
        )
    if not (config.architecture or params.frozen):
        result.method.start_from_scratch()
    result.training_hashes = model.training_hashes
    result.set_embedding_cache(True)
    return result.to(model.device)


def _load_model(model: EvaluatedModel | None, params: DataParams, device: str) -> tuple[str, ModelAndHead]:
    """Return the model's title in the results, and the model."""
    if isinstance(model, Classifier):
        return repr(model).strip("<>"), ModelAndHead(model.model, model.head)
    if isinstance(model, Model | ModelAndHead):
        loaded = resolve_model(model, device)
        return f"{loaded.model.config.model.method} with {loaded.model.config.model.encoder}", loaded
    if isinstance(model, nn.Module):
        return type(model).__name__, ModelAndHead(_wrap_module(model, params, device))
    name = resolve_model_name(model)
    loaded = resolve_model(name, device)
    restore_training_metadata(loaded.model)
    if loaded.head:  # its scorer holds the training hashes from before they were restored
        loaded.head.scorer = loaded.model.scorer
    return name if model is None else os.fspath(model), loaded


def _wrap_module(module: nn.Module, params: DataParams, device_name: str) -> Model:
    transform, device = create_image_transform(params, CUSTOM_MODULE_NAME), resolve_device(device_name)
    model_params = resolve_model_params(ModelParams(encoder=CUSTOM_MODULE_NAME, frozen=False), transform.kind)
    if get_module_device(module) != device:
        module = deepcopy(module)  # `to` would move the caller's module
    return Model(ModelConfig(model=model_params, preparation=transform), module).to(device)
