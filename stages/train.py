"""Train on episodes, and keep the best weights on validation. In a split by image, also fit the head."""

import os

from filelock import FileLock

from pipeline.core import distributed
from pipeline.core.config import flatten_dict
from pipeline.core.constants import CURVE_NAMES, CurvePoint
from pipeline.core.device import enable_deterministic_algorithms, select_device
from pipeline.core.errors import InputError
from pipeline.core.io import hash_file, write_directory_atomically, write_json
from pipeline.core.process import configure_malloc_thresholds
from pipeline.core.tensors import hash_serialized_tensors
from pipeline.data.episodes import load_episode_index
from pipeline.data.split import Split
from pipeline.model.config import ModelParams, PredictParams
from pipeline.model.embeddings import LabeledEmbeddings
from pipeline.model.fitting import fit_head
from pipeline.model.serialization import save_model
from pipeline.project.paths import (
    MODEL_DIRECTORY,
    PREPARED_DIRECTORY,
    TRAIN_DIRECTORY,
    VALIDATION_EPISODES_FILE,
    get_cache_directory,
    resolve_encoder_path,
    resolve_project_path,
)
from pipeline.project.recording import record_training
from pipeline.project.runs import get_validation_accuracy
from pipeline.training.config import TrainParams
from pipeline.training.trainer import Trainer
from stages import load_unlabeled_pixels, read_params_section, read_training_seed, run_stage
from stages.provenance import create_run_metadata, read_requested_params


def train_stage() -> None:
    """Run the stage in this process, which may be one of several under torchrun."""
    params = read_params_section("train", TrainParams)
    configure_malloc_thresholds()
    enable_deterministic_algorithms(device := select_device(params.device))
    with distributed.join_process_group(device):
        split = Split.load(PREPARED_DIRECTORY / "train")
        predict_params = read_params_section("predict", PredictParams)
        if predict_params != PredictParams() and not split.is_split_by_image:
            raise InputError(
                "only a classifier of your classes stores thresholds; set `data.split: images`, or set "
                "predict.unknown and predict.target_precision to 0"
            )
        trainer = _create_trainer(params, split)
        if distributed.RANK == 0:
            _train_and_save(trainer, split, predict_params)
        else:
            trainer.run()
            if split.is_split_by_image:  # contributes this rank's shard of the head's examples
                LabeledEmbeddings.from_split(trainer.model, split, sharded=True)


def _create_trainer(params: TrainParams, split: Split) -> Trainer:
    model_params, seed = read_params_section("model", ModelParams), read_training_seed()
    model_params = model_params.model_copy(update={"encoder": resolve_encoder_path(model_params.encoder)})
    if params.start_from:
        params = params.model_copy(update={"start_from": resolve_project_path(params.start_from)})
    if split.is_split_by_image:
        return Trainer.from_image_split(model_params, params, seed, split)
    validation_split = Split.load(PREPARED_DIRECTORY / "val")
    validation_episodes = load_episode_index(VALIDATION_EPISODES_FILE)
    return Trainer.from_class_split(model_params, params, seed, split, validation_split, validation_episodes)


def _train_and_save(trainer: Trainer, split: Split, predict_params: PredictParams) -> None:
    model, metadata = trainer.model, _build_run_metadata(trainer, split, predict_params)
    # Queue workers are serialized if they would share a checkpoint, or oversubscribe the CPU.
    uses_all_cores = model.device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ
    lock = FileLock(get_cache_directory("locks") / ("cores" if uses_all_cores else metadata["key"]))
    with lock, record_training(metadata) as on_point:
        curve = trainer.run(get_cache_directory("checkpoints") / metadata["key"], on_point)
        if split.is_split_by_image:
            examples = LabeledEmbeddings.from_split(model, split, sharded=True)
            pixels = load_unlabeled_pixels()
            pool = None if pixels is None else LabeledEmbeddings.from_unlabeled_pixels(model, pixels)
            head = fit_head(model, examples, split.groups_enabled, pool)
            rate = predict_params.unknown or head.false_rejection_rate  # the model `anomaly` has a default
            head = head.fit_thresholds(rate, predict_params.target_precision)
            save_model(model, MODEL_DIRECTORY, head)
        else:
            model.save(MODEL_DIRECTORY)
        _write_run_files(metadata, curve)


def _build_run_metadata(trainer: Trainer, split: Split, predict_params: PredictParams) -> dict:
    """Return the content of run.json, except for the hash of the final weights."""
    model = trainer.model
    resolved_params = {
        "seed": trainer.seed,
        "data": {"source": split.title, **split.transform.model_dump(), "views": len(split.views)}
        | ({} if (pixels := load_unlabeled_pixels()) is None else {"unlabeled_images": len(pixels)}),
        "model": model.config.model.model_dump(),
        "train": trainer.params.to_run_params(),
        "predict": predict_params.model_dump(exclude_defaults=True),
    }
    metadata = create_run_metadata(
        "train",
        model.config.model.method,
        flatten_dict(resolved_params),
        model.device,
        processes=distributed.WORLD_SIZE,
        initial_weights=hash_serialized_tensors(model.state_dict()),
    )
    return metadata | {
        "asked": read_requested_params(
            "seed", "data", "cub.crop_to_box", "episodes", "model", "train", "predict"
        )
    }


def _write_run_files(metadata: dict, curve: list[CurvePoint]) -> None:
    metadata = metadata | {"weights": hash_file(MODEL_DIRECTORY / "model.safetensors")}
    accuracy = get_validation_accuracy(metadata, curve)
    with write_directory_atomically(TRAIN_DIRECTORY) as directory:
        for name in CURVE_NAMES:
            points = [  # `loss/NAME`, a named term, is stored with `loss`
                {key: value for key, value in point.items() if key.partition("/")[0] in ("episode", name)}
                for point in curve
                if name in point
            ]
            write_json(directory / f"{name}.json", points)
        write_json(directory / "run.json", metadata)
        write_json(directory / "validation.json", {} if accuracy is None else {"val": accuracy})


if __name__ == "__main__":
    run_stage(train_stage)
