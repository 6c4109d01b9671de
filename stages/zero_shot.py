"""Evaluate zero-shot and generalized zero-shot classification on each class split of a data set."""

import sys
from pathlib import Path
from typing import Any

import torch

from pipeline.core.config import flatten_dict
from pipeline.core.io import hash_file, hash_path, hash_values, write_directory_atomically, write_json
from pipeline.core.process import configure_malloc_thresholds
from pipeline.encoders.features import Features
from pipeline.project.paths import FEATURES_DIRECTORY, ZERO_SHOT_DIRECTORY
from pipeline.project.recording import record_evaluation
from pipeline.project.revisions import Snapshot
from pipeline.project.runs import read_zero_shot_run
from pipeline.reporting.tables import format_zero_shot_table
from pipeline.zero_shot.config import ZeroShotParams
from pipeline.zero_shot.evaluation import evaluate_generalized, fit_zero_shot_head
from pipeline.zero_shot.heads import ClassSubset, build_zero_shot_model
from stages import read_manifest, read_params_section, read_training_seed, run_stage
from stages.provenance import create_run_metadata, read_requested_params

DISPLAYED_PARAMS = ("encoder", "crop", "attributes", "names")  # listed beside the metrics in DVC's tables


def main() -> None:
    """Write the model and the metrics of the data set that the first argument names."""
    configure_malloc_thresholds()
    name, params, seed = sys.argv[1], read_params_section("zero_shot", ZeroShotParams), read_training_seed()
    features = Features.load(FEATURES_DIRECTORY / name)
    if attribute_table := params.get_attribute_table(name):
        features.attribute_names, features.attributes = read_manifest(f"{name}_attribute_table")
        features.provenance["attributes"] = Path(attribute_table).name
    # Selected first, so that a class without attributes is reported before any fitting.
    test_subsets = {
        split_name: ClassSubset.from_features(features, classes["test"])
        for split_name, classes in features.splits.items()
    }
    metrics, details = {}, {}
    for split_name, classes in features.splits.items():
        tuned, test_subset = (
            fit_zero_shot_head(features, classes, params.method, seed),
            test_subsets[split_name],
        )
        recalls = test_subset.compute_class_accuracies(tuned.head)
        values = {"accuracy": recalls.mean().item(), "val_accuracy": tuned.val_accuracy}
        details[split_name] = {
            "chosen": tuned.hyperparameters,
            "images": len(test_subset.labels),
            "per_class": dict(zip(classes["test"], recalls.round(decimals=4).tolist(), strict=True)),
        }
        if generalized := evaluate_generalized(features, classes, params.method, seed):
            generalized_metrics, details[split_name]["generalised"] = generalized
            values |= generalized_metrics
        metrics[split_name] = {key: round(value, 5) for key, value in values.items()}

    metadata = _build_metadata(name, features, params, seed) | {"metrics": metrics, "splits": details}
    with write_directory_atomically(ZERO_SHOT_DIRECTORY / name) as directory:
        build_zero_shot_model(features, tuned, params.method).save(directory / "model")  # of the last split
        write_json(
            directory / "run.json", metadata | {"weights": hash_file(directory / "model/model.safetensors")}
        )
    displayed = {key: features.provenance[key] for key in DISPLAYED_PARAMS if key in features.provenance}
    write_json(
        ZERO_SHOT_DIRECTORY / f"{name}.json", {key: values | displayed for key, values in metrics.items()}
    )
    print(format_zero_shot_table(metadata))
    record_evaluation(read_zero_shot_run(Snapshot(), name))


def _build_metadata(name: str, features: Features, params: ZeroShotParams, seed: int) -> dict[str, Any]:
    resolved_params = flatten_dict(
        {"seed": seed, "zero_shot": {"method": params.method, **features.provenance}}
    )
    inputs = {
        "features": hash_path(FEATURES_DIRECTORY / name),
        "attributes": read_manifest(f"{name}_attributes"),
    }
    return create_run_metadata(
        "zero_shot", f"zero-shot-{name}", resolved_params, torch.device("cpu"), **inputs
    ) | {
        "asked": read_requested_params(
            "seed", "zero_shot", "cub.crop_to_box", *(["data"] if name == "own" else [])
        ),
        "pixels": hash_values(read_manifest(name)["data"], features.provenance["crop"]),  # for any encoder
    }


if __name__ == "__main__":
    run_stage(main)
