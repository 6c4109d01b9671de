"""Validate params.yaml, and write manifests of the files that it refers to. This stage always runs.

Later stages depend on the manifests instead of on a user's paths: DVC would commit those to Git, and would
not detect a change to a file that a symbolic link or a label table points to.
"""

from pipeline.core.errors import use_argument_style
from pipeline.core.io import write_json
from pipeline.core.process import exit_on_error
from pipeline.project.config import Params
from pipeline.project.manifests import ManifestBuilder
from pipeline.project.paths import INPUTS_DIRECTORY, PARAMS_FILE
from pipeline.project.stage_dependencies import copy_untracked_code


def main() -> None:
    copy_untracked_code()
    manifests = ManifestBuilder(Params.from_yaml(PARAMS_FILE)).build_manifests()
    for name, manifest in manifests.items():
        write_json(INPUTS_DIRECTORY / f"{name}.json", manifest)
    for path in INPUTS_DIRECTORY.glob("*.json"):
        if path.stem not in manifests:
            path.unlink()


if __name__ == "__main__":
    with exit_on_error(), use_argument_style("stage"):
        main()
