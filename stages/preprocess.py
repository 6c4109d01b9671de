"""Decode and resize every image, and store the splits."""

from pathlib import Path

import numpy as np

from pipeline.core.io import write_directory_atomically
from pipeline.data.config import CubParams, DataParams
from pipeline.data.images.batching import transform_in_threads
from pipeline.data.manifest import DatasetManifest
from pipeline.data.preprocessing import resolve_image_transform, write_splits
from pipeline.data.unlabeled import skip_unreadable_images
from pipeline.project.paths import (
    DOWNLOADS_DIRECTORY,
    PREPARED_DIRECTORY,
    UNLABELED_FILE,
    resolve_project_path,
)
from stages import read_manifest, read_params_section, run_stage


def main() -> None:
    manifest = read_manifest("images")
    dataset = DatasetManifest.from_json(manifest)
    params = read_params_section("data", DataParams).model_copy(update={"size": manifest["size"]})
    archive_paths = [DOWNLOADS_DIRECTORY / archive.name for archive in dataset.spec.archives]
    paths = archive_paths or [Path(resolve_project_path(params.source))]
    source = dataset.open_source(paths, read_params_section("cub", CubParams).crop_to_box)
    with write_directory_atomically(PREPARED_DIRECTORY) as output_directory:
        write_splits(source, dataset.spec, params, output_directory, processes=True)
        if "unlabeled" in manifest:
            directory = Path(resolve_project_path(params.unlabeled))
            images = ((name, str(directory / name)) for name in manifest["unlabeled"])
            batches = transform_in_threads(images, resolve_image_transform(params, dataset.spec.kind))
            pixels = np.concatenate([batch for _, batch in skip_unreadable_images(batches, "data.unlabeled")])
            np.save(output_directory / UNLABELED_FILE.relative_to(PREPARED_DIRECTORY), pixels)


if __name__ == "__main__":
    run_stage(main)
