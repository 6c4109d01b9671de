"""Reconstructing the metadata that the outputs of releases up to 0.2.0 lack.

Reading a run must not import PyTorch, so the imports of the other packages are local.
"""

from typing import TYPE_CHECKING, Any

from .paths import CACHE_DIRECTORY, find_project_root
from .revisions import Snapshot

if TYPE_CHECKING:
    from ..model.model import Model

FEW_SHOT_STAGES = ("download", "preprocess", "episodes", "train")


def read_locked_params(snapshot: Snapshot, evaluation_stage: str) -> dict[str, Any]:
    """Read a run's values of params.yaml from dvc.lock, for a run.json that does not have them."""
    dataset_name = evaluation_stage.partition("@")[2]
    stages = (f"features@{dataset_name}", evaluation_stage) if dataset_name else FEW_SHOT_STAGES
    params: dict[str, Any] = {}
    for stage in stages:
        values = snapshot.locked_stages.get(stage, {}).get("params", {}).get("params.yaml", {})
        for dotted_key, value in values.items():
            section, _, key = dotted_key.partition(".")
            update = {key: value} if key else value
            params[section] = params.get(section, {}) | update if isinstance(update, dict) else update
    return params


def contains_metrics(html: bytes, metrics: dict[str, Any]) -> bool:
    """Check whether a report shows `metrics`, for a report whose metadata names only the model."""
    from ..reporting.tables import format_estimate

    return all(format_estimate(row["accuracy"], row["ci95"]).encode() in html for row in metrics.values())


def restore_training_metadata(model: Model) -> None:
    """Add the class names and image hashes to a model that stores only a hash of its training classes.

    This is possible only for the built-in data sets, which can be loaded again.
    """
    from ..data.manifest import DatasetManifest
    from ..data.preprocessing import create_split_from_source
    from ..data.sources.base import hash_training_classes
    from ..data.spec import DatasetSpec
    from .release import TEMPLATE_DIRECTORY

    config = model.config
    if not config.lacks_training_class_names:
        return
    for spec in map(DatasetSpec.from_yaml, sorted(TEMPLATE_DIRECTORY.glob("sources/*.yaml"))):
        if spec.title != config.trained_on or spec.reader == "cub":  # CUB is too large to download for this
            continue
        manifest = DatasetManifest(spec)
        paths = manifest.fetch_paths("", "", find_project_root() / CACHE_DIRECTORY / "downloads")
        source = manifest.open_source(paths, crop_to_box=False)
        class_split = source.get_class_split(spec)
        if hash_training_classes(class_split) == config.training_classes:
            train, val = (
                create_split_from_source(source, class_split[split_name], config.preparation, "")
                for split_name in ("train", "val")
            )
            # A model without calibration was trained on the validation classes too.
            model.record_training_data(*((train, val) if config.calibration else (train.concatenate(val),)))
