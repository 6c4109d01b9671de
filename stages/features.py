"""Extract a frozen encoder's features for a zero-shot dataset. All zero-shot methods share them."""

import sys

from pipeline.core import distributed
from pipeline.core.config import read_yaml
from pipeline.core.device import select_device
from pipeline.core.process import configure_malloc_thresholds
from pipeline.data.config import CubParams, DataParams
from pipeline.data.manifest import DatasetManifest
from pipeline.data.preprocessing import resolve_image_transform
from pipeline.data.sources.base import DataSource
from pipeline.encoders.features import extract_features
from pipeline.project.paths import (
    FEATURES_DIRECTORY,
    PARAMS_FILE,
    get_cache_directory,
    resolve_encoder_path,
    resolve_project_path,
)
from pipeline.zero_shot.config import ZeroShotParams
from stages import read_manifest, read_params_section, run_stage


def main() -> None:
    configure_malloc_thresholds()
    dataset_name, params = sys.argv[1], read_params_section("zero_shot", ZeroShotParams)
    manifest = read_manifest(dataset_name)
    dataset = DatasetManifest.from_json(manifest["data"])
    source = _open_source(dataset)
    data_params = DataParams(size=manifest["size"], fit="centre" if params.ten_crops else "auto")
    transform = resolve_image_transform(data_params, dataset.spec.kind)
    provenance = {"data": dataset.spec.title, "crop": source.crop or "whole frames"}
    encoder = resolve_encoder_path(params.encoder)
    name_encoder = resolve_encoder_path(params.names) if params.names else ""
    # Not in the stage's `params`: the device affects only rounding, which does not justify a rerun.
    device = select_device(read_yaml(PARAMS_FILE)["train"]["device"])
    with distributed.join_process_group(device):
        features = extract_features(
            source, encoder, transform, params.ten_crops, provenance, device, name_encoder
        )
        is_main_process = distributed.RANK == 0
    if is_main_process:
        features.save(FEATURES_DIRECTORY / dataset_name)


def _open_source(dataset: DatasetManifest) -> DataSource:
    """Fetch and open the dataset, with only its zero-shot class splits."""
    cub_params = read_params_section("cub", CubParams)
    paths = dataset.fetch_paths(
        resolve_project_path(read_params_section("data", DataParams).source),
        resolve_project_path(cub_params.archive),
        get_cache_directory("downloads"),
    )
    source = dataset.open_source(paths, cub_params.crop_to_box)
    source.splits = {name: source.splits[name] for name in dataset.spec.zero_shot_splits or source.splits}
    return source


if __name__ == "__main__":
    run_stage(main)
