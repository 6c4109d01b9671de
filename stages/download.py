"""Fetch the archives of `data.source`. A user's images are not copied."""

from pipeline.core.io import write_directory_atomically
from pipeline.data.config import CubParams
from pipeline.data.manifest import DatasetManifest
from pipeline.data.spec import copy_dataset_archives
from pipeline.project.paths import DOWNLOADS_DIRECTORY, get_cache_directory, resolve_project_path
from stages import read_manifest, read_params_section, run_stage


def main() -> None:
    spec = DatasetManifest.from_json(read_manifest("archives")).spec
    with write_directory_atomically(DOWNLOADS_DIRECTORY) as output_directory:
        copy_dataset_archives(
            spec,
            resolve_project_path(read_params_section("cub", CubParams).archive),
            get_cache_directory("downloads"),
            output_directory,
        )
        (output_directory / ".keep").touch()  # a DVC remote cannot store an empty directory


if __name__ == "__main__":
    run_stage(main)
