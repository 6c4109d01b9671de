"""This project's side of `benchmarks.speed` and `benchmarks.gpu`. Times are in seconds."""

import logging
import math
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workload import (
    DEVICE,
    N_QUERY,
    N_WAY,
    TARGET_ACCURACY,
    TIMED_EPISODE_COUNT,
    WARMUP_EPISODE_COUNT,
    dispatch_timer,
    load_split,
    load_validation_set,
    time_call,
    time_command,
)
from pipeline import Classifier
from pipeline.core.device import enable_deterministic_algorithms
from pipeline.core.process import configure_malloc_thresholds
from pipeline.data.config import EpisodeParams
from pipeline.data.episodes import sample_validation_index
from pipeline.evaluation.config import EvaluateParams
from pipeline.evaluation.index import sample_test_episodes
from pipeline.model.config import ModelParams
from pipeline.model.model import Model
from pipeline.model.scoring import SplitEmbeddings, predict_episodes
from pipeline.training.config import TrainParams
from pipeline.training.loop import train_model
from pipeline.training.trainer import Trainer, create_model, resolve_train_params
from pipeline.training.validation import EpisodeValidator

logger = logging.getLogger("benchmarks")  # __name__ is "__main__"

SNELL_PARAMS = TrainParams(
    way=N_WAY, query=N_QUERY, related=1, take_turns=False, augment=False, optimizer="adam", halve_every=2000
)
SCHEDULE_LENGTHS = (50, 75, 100, 125, 150, 200, 250, 300, 350, 400, 500, 600, 800)
TRAINED_MODEL_DIRECTORY = Path("trained")


def _configure_as_train_stage() -> None:
    configure_malloc_thresholds()
    enable_deterministic_algorithms(DEVICE)


def _load_snell_model() -> Model:
    return Model.load(Path("model")).to(DEVICE)


def time_episode(precision: str, episode_count: int = TIMED_EPISODE_COUNT) -> float:
    """Time one of Snell's episodes, as the mean of a whole run: a GPU runs single episodes asynchronously."""
    _configure_as_train_stage()
    model, split = _load_snell_model(), load_split("train")

    def time_training(count: int) -> float:
        params = SNELL_PARAMS.model_copy(update={"episodes": count, "precision": precision})
        return time_call(
            partial(train_model, model, split, None, resolve_train_params(params, model, split), 0)
        )

    time_training(WARMUP_EPISODE_COUNT)
    return time_training(episode_count) / episode_count


def time_default_training(episode_count: int, validation_count: int) -> float:
    """Time the default recipe as the `train` stage runs it, including validation. Save the model."""
    _configure_as_train_stage()
    train_split, validation_split = load_split("train", "default"), load_split("val", "default")
    episodes = sample_validation_index(validation_split, EpisodeParams())
    params = TrainParams(episodes=episode_count, validations=validation_count)
    trainer = Trainer.from_class_split(ModelParams(), params, 0, train_split, validation_split, episodes)
    seconds = time_call(partial(trainer.run, Path("checkpoint")))
    trainer.model.save(TRAINED_MODEL_DIRECTORY)
    return seconds


def time_training_to_target(preprocessing: str, all_views: bool = False) -> float:
    """Time the shortest run that reaches TARGET_ACCURACY. Each length has its own schedule."""
    split = load_split("train", preprocessing)
    for episode_count in SCHEDULE_LENGTHS:
        model = create_model(ModelParams(all_views=all_views), split, 1, seed=0).to(DEVICE)
        params = resolve_train_params(TrainParams(episodes=episode_count), model, split)
        seconds = time_call(partial(train_model, model, split, None, params, 0))
        if EpisodeValidator(model, *load_validation_set(preprocessing)).compute_accuracy() >= TARGET_ACCURACY:
            logger.info(f"fewshot reached the target accuracy with {episode_count} episodes.")
            return seconds
    return math.inf


def time_evaluation(precomputed: bool) -> float:
    """Time the four test settings, from images or from precomputed embeddings."""
    split = load_split("test")
    embeddings = SplitEmbeddings(_load_snell_model(), split)
    if precomputed:
        embeddings.embed_missing(np.arange(len(split)))
    return time_call(
        lambda: [
            predict_episodes(embeddings, episodes)
            for episodes in sample_test_episodes(split, EvaluateParams())
        ]
    )


def time_prediction() -> float:
    """Time fitting on support/ and classifying queries/."""
    return time_call(lambda: Classifier("support", "model").predict("queries"))


def time_prediction_command() -> float:
    """As `time_prediction`, through `fewshot predict`."""
    return time_command(
        sys.executable, "-m", "pipeline", "predict", "--support=support", "--model=model", "queries"
    )


def time_photo_prediction(model: str, path_list: str, warmup_count: int) -> float:
    """Time `predict` with an empty embedding cache, on the listed files after the first `warmup_count`."""
    paths = Path(path_list).read_text().splitlines()
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["FEWSHOT_CACHE"] = cache_directory
        classifier = Classifier({"a": paths[:1], "b": paths[1:2]}, model, names=False)
        classifier.predict(paths[2:warmup_count])
        return time_call(partial(classifier.predict, paths[warmup_count:]))


if __name__ == "__main__":
    dispatch_timer(
        time_episode,
        time_default_training,
        time_training_to_target,
        time_evaluation,
        time_prediction,
        time_prediction_command,
        time_photo_prediction,
    )
