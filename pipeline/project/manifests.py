"""Building the manifests of the `inputs` stage: content hashes of the files that params.yaml refers to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.config import Auto, flatten_dict, resolve_auto
from ..core.constants import ENCODER_ALIASES, ENCODER_INPUT_SIZES, SIGLIP_ENCODER
from ..core.errors import InputError
from ..core.io import hash_values, read_json, write_json
from ..data.hashes import FileHashCache
from ..data.layouts.attribute_tables import read_attributes
from ..data.layouts.filesystem import iter_files
from ..data.layouts.scan_result import iter_image_files
from ..data.manifest import DatasetManifest, create_manifest
from ..data.unlabeled import sample_unlabeled_images
from .config import ENCODER_KEYS, Params
from .output_guard import OutputGuard
from .paths import get_cache_directory, resolve_project_path

PATH_KEYS = (
    "data.source",
    "data.unlabeled",
    "cub.archive",
    "zero_shot.attributes",
    "train.start_from",
    *ENCODER_KEYS,
)
SOURCES_WITH_ATTRIBUTES = ("sources/cub.yaml", "sources/generated.yaml")


class ManifestBuilder:
    """Scans and hashes a project's inputs, and passes every file that it reads to an `OutputGuard`."""

    def __init__(self, params: Params) -> None:
        self._params = params
        self._guard = OutputGuard()
        self._datasets: dict[tuple[str, str, bool], DatasetManifest] = {}

    def build_manifests(self) -> dict[str, Any]:
        """Return the manifests by file stem. They are separate so that a change reruns few stages."""
        self._protect_configured_paths()
        params = self._params
        dataset = self._scan_dataset(params.data.source, params.data.split)
        kind = resolve_auto(params.data.kind, dataset.spec.kind)
        image_size = self._resolve_image_size(params.data.size, kind, params.model.encoder)
        manifests: dict[str, Any] = {
            "archives": replace(dataset, images=None).to_json(),
            "images": dataset.to_json() | {"size": image_size} | self._hash_unlabeled_images(dataset),
            "encoder": self._hash_encoder("model.encoder", params.model.encoder)
            | self._hash_initial_weights(params.train.start_from),
            "also_on": [
                self._scan_dataset(source, "classes", only_tests=True).to_json()
                for source in params.evaluate.also_on
            ],
        }
        for name in params.zero_shot.datasets:
            manifests[name] = self._build_features_manifest(name)
            manifests[f"{name}_attributes"] = self._hash_attribute_table(name)
            # Parsed here, so that `zero_shot` does not depend on the CSV parser.
            table = params.zero_shot.get_attribute_table(name)
            manifests[f"{name}_attribute_table"] = (
                read_attributes(Path(resolve_project_path(table))) if table else None
            )
        return manifests

    def _protect_configured_paths(self) -> None:
        """Protect every path before a scan can fail, including the paths that no stage uses."""
        values = flatten_dict(self._params.model_dump())
        entries = [(key, values[key]) for key in PATH_KEYS]
        entries += [("evaluate.also_on", source) for source in self._params.evaluate.also_on]
        for key, value in entries:
            if not value or not os.path.exists(path := resolve_project_path(value)):
                continue
            if path.endswith(".yaml"):  # a dataset specification belongs in Git
                self._guard.validate_path(key, path)
            else:
                self._guard.protect_path(key, path)

    def _scan_dataset(self, source: str, split: str, only_tests: bool = False) -> DatasetManifest:
        cache_key = (source, split, only_tests)
        if cache_key not in self._datasets:
            path, archive = Path(resolve_project_path(source)), resolve_project_path(self._params.cub.archive)
            # The only local file that a YAML specification can refer to is the CUB archive.
            key, root = ("cub.archive", archive) if path.suffix == ".yaml" else ("data.source", str(path))
            data_params = self._params.data.model_copy(update={"split": split})
            with self._open_hash_cache(key, root) as hash_cache:
                self._datasets[cache_key] = create_manifest(
                    path, data_params, archive, hash_cache, only_tests
                )
        return self._datasets[cache_key]

    def _hash_unlabeled_images(self, dataset: DatasetManifest) -> dict[str, dict[str, str]]:
        """Return the hash of each sampled file by its relative path, or nothing without `data.unlabeled`."""
        if not (name := self._params.data.unlabeled):
            return {}
        if not dataset.images or dataset.images.tests is None:
            raise InputError(
                'data.unlabeled has no effect on episodes; set it to "", or split your own images with '
                "`data.split: images`"
            )
        directory = os.path.abspath(resolve_project_path(name))
        paths = sample_unlabeled_images(iter_image_files(directory)) if os.path.isdir(directory) else []
        if not paths:
            raise InputError(f"data.unlabeled: {name} is not a directory with images")
        with self._open_hash_cache("data.unlabeled", directory) as hash_cache:
            return {
                "unlabeled": {
                    Path(path).relative_to(directory).as_posix(): hash_cache(path) for path in paths
                }
            }

    def _resolve_image_size(self, size: int | Auto, kind: str, encoder: str) -> int | Auto:
        """Resolve `auto` for photos to the encoder's input size.

        Doing it here means that switching to an encoder of the same size does not rerun `preprocess`.
        """
        if size != "auto" or kind != "photos":
            return size
        name = ENCODER_ALIASES.get(encoder, resolve_auto(encoder, SIGLIP_ENCODER))
        if name in ENCODER_INPUT_SIZES:
            return ENCODER_INPUT_SIZES[name]
        cache_path = (
            get_cache_directory("sizes") / hash_values(name, self._hash_encoder("encoder", name))[:16]
        )
        if not cache_path.exists():  # cached because importing PyTorch takes seconds
            from ..encoders import ENCODERS
            from ..encoders.loading import get_default_input_size

            write_json(
                cache_path, "auto" if name in ENCODERS else get_default_input_size(resolve_project_path(name))
            )
        return read_json(cache_path)

    def _build_features_manifest(self, name: str) -> dict[str, Any]:
        params, dataset = self._params.zero_shot, self._scan_zero_shot_dataset(name)
        return {
            "data": dataset.to_json(),
            "size": self._resolve_image_size(params.size, dataset.spec.kind, params.names or params.encoder),
            "encoder": self._hash_encoder("zero_shot.encoder", params.encoder),
            "names": params.names and self._hash_encoder("zero_shot.names", params.names),
        }

    def _scan_zero_shot_dataset(self, name: str) -> DatasetManifest:
        if name != "own":
            return self._scan_dataset(f"sources/{name}.yaml", "classes")
        dataset = self._scan_dataset(self._params.data.source, "classes")
        if dataset.spec.reader == "omniglot":
            raise InputError(
                "zero_shot.datasets: Omniglot has no attributes; set data.source to your images, or remove "
                "`own`"
            )
        # With `data.kind` in the manifest, `features` need not depend on the `data` section.
        kind = resolve_auto(self._params.data.kind, dataset.spec.kind)
        return replace(dataset, spec=dataset.spec.model_copy(update={"kind": kind}))

    def _hash_encoder(self, key: str, name: str) -> dict[str, str]:
        """Return the hash of each file of a local encoder, or nothing if `name` is not a directory."""
        directory = os.path.abspath(resolve_project_path(name))
        if name in ENCODER_ALIASES or not os.path.isdir(directory):
            return {}
        with self._open_hash_cache(key, directory) as hash_cache:
            return {
                Path(path).relative_to(directory).as_posix(): hash_cache(path)
                for path in iter_files(directory)
            }

    def _hash_initial_weights(self, start_from: str | bool) -> dict[str, list[str]]:
        if not isinstance(start_from, str):
            return {}
        if not os.path.exists(path := os.path.abspath(resolve_project_path(start_from))):
            raise InputError(
                f"train.start_from: {start_from} does not exist; give a model directory or a safetensors file"
            )
        with self._open_hash_cache("train.start_from", path) as hash_cache:
            files = iter_files(path) if os.path.isdir(path) else [path]
            return {"start_from": [hash_cache(file) for file in files]}

    def _hash_attribute_table(self, name: str) -> str:
        """Return the hash of the user's table, or "" if the dataset `name` has built-in attributes."""
        params = self._params.zero_shot
        if table := params.get_attribute_table(name):
            if not os.path.isfile(path := os.path.abspath(resolve_project_path(table))):
                raise InputError(f"zero_shot.attributes: {table} is not a file; give the path of a CSV table")
            with self._open_hash_cache("zero_shot.attributes", path) as hash_cache:
                return hash_cache(path)
        is_user_dataset = name == "own" and self._scan_zero_shot_dataset(name).images
        known_specs = (*SOURCES_WITH_ATTRIBUTES, self._params.data.source)
        if is_user_dataset or (params.attributes.endswith(".yaml") and params.attributes not in known_specs):
            raise InputError(
                f"zero_shot.attributes: {params.attributes} has no attributes for the dataset `{name}`; "
                "give a CSV table with one row per class"
            )
        return ""

    @contextmanager
    def _open_hash_cache(self, key: str, path: str) -> Iterator[FileHashCache]:
        """Yield the persistent hash cache for `path`, then protect the files that were hashed."""
        cache_path = get_cache_directory("hashes") / f"{hash_values(os.path.abspath(path))[:16]}.json"
        stored_entries = read_json(cache_path) if cache_path.exists() else {}
        hash_cache = FileHashCache(stored_entries)
        try:
            yield hash_cache
        finally:
            if hash_cache.cacheable_entries != stored_entries:
                write_json(cache_path, hash_cache.cacheable_entries)
        if hash_cache.requested_paths:
            self._guard.protect_path(key, path, hash_cache.requested_paths)
