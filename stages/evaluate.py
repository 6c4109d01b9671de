"""Evaluate the model: on the stored test episodes or, for a split by image, on all classes at once."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pipeline.core.config import read_yaml
from pipeline.core.device import select_device
from pipeline.core.io import hash_file, hash_values, read_json, write_directory_atomically, write_json
from pipeline.core.process import configure_malloc_thresholds
from pipeline.data.config import CubParams
from pipeline.data.episodes import load_episode_index
from pipeline.data.manifest import DatasetManifest
from pipeline.data.preprocessing import create_test_split
from pipeline.data.split import Split
from pipeline.evaluation.config import EvaluateParams
from pipeline.evaluation.cross_validation import evaluate_image_split
from pipeline.evaluation.episodic import add_external_results, evaluate_episodes
from pipeline.evaluation.leakage import validate_same_training_data, validate_unseen_classes
from pipeline.evaluation.results import EpisodicResult, Result
from pipeline.model.config import ModelParams
from pipeline.model.model import Model
from pipeline.project.paths import (
    EVALUATE_DIRECTORY,
    MODEL_DIRECTORY,
    PARAMS_FILE,
    PREPARED_DIRECTORY,
    TEST_EPISODES_FILE,
    TRAIN_DIRECTORY,
    get_cache_directory,
    resolve_encoder_path,
    resolve_project_path,
)
from pipeline.project.recording import record_evaluation
from pipeline.project.revisions import Snapshot
from pipeline.project.runs import read_few_shot_run
from pipeline.reporting.text import format_stage_result
from pipeline.training.config import TrainParams
from pipeline.training.trainer import Trainer
from stages import load_unlabeled_pixels, read_manifest, read_params_section, run_stage
from stages.provenance import collect_provenance, read_requested_params


def main() -> None:
    """Write results/evaluate/*.json, print the metrics, and record them in MLflow."""
    configure_malloc_thresholds()
    test_split, metadata = Split.load(PREPARED_DIRECTORY / "test"), read_json(TRAIN_DIRECTORY / "run.json")
    model = Model.load(MODEL_DIRECTORY).to(select_device(read_yaml(PARAMS_FILE)["train"]["device"]))
    params = read_params_section("evaluate", EvaluateParams)
    validate_same_training_data(model, test_split)
    result: Result
    if test_split.is_split_by_image:
        train_split = Split.load(PREPARED_DIRECTORY / "train")
        is_trained = metadata["params"]["train.episodes"] or metadata["params"].get("train.pretrain_steps")
        train_model = partial(_train_fold_model, metadata["asked"]) if is_trained else None
        rate = metadata["params"].get("predict.unknown", 0)
        result = evaluate_image_split(
            model, train_split, test_split, params.seed, train_model, load_unlabeled_pixels(), rate
        )
        # A paired comparison requires that both runs scored the same images.
        is_complete = result.image_count == (len(test_split.images) or len(train_split.images))
        selection_hash = "" if is_complete else hash_values(result.sample_rows)
        files = result.to_files(train_split.content_hash + test_split.content_hash, selection_hash)
        resolved_params = {"evaluate.seed": params.seed}
    else:
        result, resolved_params = _evaluate_stored_episodes(model, test_split, params)
        files = result.to_json()
    files["run"] = {
        "key": metadata["key"],
        "weights": metadata.get("weights"),
        "params": resolved_params,
        "asked": read_requested_params("data", "cub.crop_to_box", "evaluate"),
        "provenance": collect_provenance("evaluate", model.device),
    }
    # The DVC metrics file. More columns would push the parameters of `dvc exp show` off the screen.
    files["accuracy"] = {name: metrics["accuracy"] for name, metrics in files["metrics"].items()}
    with write_directory_atomically(EVALUATE_DIRECTORY) as directory:
        for stem, content in files.items():
            write_json(directory / f"{stem}.json", content)
    # DVC has stored the trained model by now, so its checkpoint is no longer needed.
    (get_cache_directory("checkpoints") / metadata["key"]).unlink(missing_ok=True)
    print(format_stage_result(metadata["params"], result))
    if verification := files["verification"]:
        print(
            f"Pair verification: accuracy {verification['accuracy']:.2%}, AUROC {verification['auroc']:.2%}."
        )
    record_evaluation(read_few_shot_run(Snapshot()))


def _evaluate_stored_episodes(
    model: Model, test_split: Split, params: EvaluateParams
) -> tuple[EpisodicResult, dict[str, int]]:
    """Return the result, including the data sets of `also_on`, and the resolved parameters."""
    if model.config.started_trained:
        validate_unseen_classes(model, test_split)
    index, pixel_hash = (
        load_episode_index(TEST_EPISODES_FILE),
        hash_file(PREPARED_DIRECTORY / "test/images.npy"),
    )
    result = evaluate_episodes(model, test_split, index, pixel_hash, Split.load(PREPARED_DIRECTORY / "val"))
    add_external_results(result, model, _iter_external_splits(params.also_on, model), params)
    episode_count, _, images_per_class = index[0].items.shape
    return result, {"evaluate.episodes": episode_count, "evaluate.query": images_per_class - index[0].shot}


def _iter_external_splits(sources: list[str], model: Model) -> Iterator[tuple[str, Split]]:
    cub = read_params_section("cub", CubParams)
    for source, manifest in zip(
        sources, map(DatasetManifest.from_json, read_manifest("also_on")), strict=True
    ):
        paths = manifest.fetch_paths(
            resolve_project_path(source), resolve_project_path(cub.archive), get_cache_directory("downloads")
        )
        yield source, create_test_split(manifest, paths, cub.crop_to_box, model.config.preparation)


def _train_fold_model(requested_params: dict[str, Any], examples: Split) -> Model:
    """Repeat the `train` stage on the examples of one fold."""
    model_values, train_values = requested_params["model"], requested_params["train"]
    encoder = resolve_encoder_path(model_values.get("encoder", "auto"))
    start_from = train_values.get("start_from", False)
    trainer = Trainer.from_image_split(
        ModelParams(**model_values | {"encoder": encoder}),
        TrainParams(**train_values | {"start_from": start_from and resolve_project_path(start_from)}),
        requested_params["seed"],
        examples,
    )
    trainer.run()
    return trainer.model


if __name__ == "__main__":
    run_stage(main)
