"""The episodic training loop, shared by every method, encoder and number of processes."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor, nn

from ..core import distributed
from ..core.constants import CurvePoint
from ..core.errors import InputError
from ..core.logging import create_progress_bar
from ..core.tensors import serialize_tensors
from ..data.split import Split
from ..model.model import Model
from .augmentation import Transform
from .checkpoint import TrainingState, get_trainable_state_dict, load_checkpoint, save_checkpoint
from .config import ResolvedTrainParams
from .optimizers import build_optimizers
from .step import TrainingStep
from .validation import Validator

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 15
CURVE_POINT_COUNT = 100
MAX_PENDING_LOSSES = 32  # steps between host synchronizations


def train_model(
    model: Model,
    split: Split,
    validator: Validator | None,
    params: ResolvedTrainParams,
    seed: int,
    checkpoint_path: Path | None = None,
    on_point: Callable[[CurvePoint], None] = lambda point: None,
    transform: Transform | None = None,
) -> list[CurvePoint]:
    """Train `model` in place, with one optimizer step per episode, after any classification pretraining.

    Args:
        model: Ends with its best weights on validation, and calibrated.
        split: The classes that episodes are sampled from.
        validator: If None, the last weights are kept.
        params: From `resolve_train_params`.
        seed: Determines the episodes, the augmentation and any dropout.
        checkpoint_path: Written periodically. Training resumes from it if it exists.
        on_point: Called with each new point of the learning curve.
        transform: Applied on the host to each training image, whenever it is sampled.

    Returns:
        The learning curve. Its `episode` counts the pretraining steps too.

    Raises:
        InputError: If the model has no trainable parameters, or the loss is not finite.
    """
    loop, state = _TrainingLoop(model, split, validator, seed, on_point, transform), TrainingState()
    class_count = len(split.label_sizes)
    if params.pretrain_steps:
        pretraining_params = params.model_copy(
            update={"episodes": params.pretrain_steps, "lr": params.pretrain_lr, "spliced": 0.0}
        )
        path = checkpoint_path and checkpoint_path.with_name(f"{checkpoint_path.name}.pretraining")
        with _freeze_parameters(model.method):
            _attach_classifier(model, lambda: nn.Linear(model.setup.embedding_dim, class_count), seed)
            state = loop.run_phase(_Phase("pretraining", "pretrain_lr", 0, pretraining_params, path), state)
        if state.best_weights and params.episodes:
            logger.info(
                f"Episodic training starts from step {state.best_step:,}, which has a validation accuracy of "
                f"{state.best_accuracy:.2%}."
            )
            state = TrainingState(state.step, curve=state.curve)  # each phase selects its own best weights
    if params.episodes:
        _attach_classifier(model, lambda: model.method.training_classifier(class_count), seed)
    state = loop.run_phase(_Phase("training", "lr", params.pretrain_steps, params, checkpoint_path), state)

    if state.step:
        _record_training_outcome(model, state, split, validator)
    if validator and distributed.RANK == 0:
        model.config = model.config.model_copy(update=validator.compute_calibration())
    return state.curve


@dataclass
class _Phase:
    """Consecutive steps with their own optimizers, schedule and checkpoint."""

    title: str
    lr_key: str  # the key in params.yaml that `params.lr` is from
    first_step: int
    params: ResolvedTrainParams  # `episodes` is the phase's step count
    checkpoint_path: Path | None

    @property
    def last_step(self) -> int:
        return self.first_step + self.params.episodes


@dataclass
class _TrainingLoop:
    """The arguments of `train_model` that its phases share."""

    model: Model
    split: Split
    validator: Validator | None
    seed: int
    on_point: Callable[[CurvePoint], None]
    transform: Transform | None

    def run_phase(self, phase: _Phase, state: TrainingState) -> TrainingState:
        """Continue from the phase's checkpoint, or else from `state`, and then load the best weights."""
        model = self.model
        optimizers = build_optimizers(model.encoder, model.method, phase.params)
        if restored_state := load_checkpoint(phase.checkpoint_path, model, optimizers):
            state = restored_state
            logger.info(f"Resuming from episode {state.step}.")

        is_pretrained = model.config.architecture or model.config.started_trained
        if not state.curve and (not phase.last_step or (self.validator and is_pretrained)):
            self._record_point(state, should_validate=True)  # the baseline, at step 0
        if state.step < phase.last_step:
            step = TrainingStep(model, self.split, optimizers, phase.params, self.seed, self.transform)
            self._run_steps(phase, step, state)
        _load_best_weights(model, state)
        return state

    def _run_steps(self, phase: _Phase, training_step: TrainingStep, state: TrainingState) -> None:
        """Run the remaining steps. Between reads of the losses, the host runs ahead of the device."""
        step_count, validation_count = phase.params.episodes, phase.params.validations
        validation_steps = {
            math.ceil(step_count * (n + 1) / validation_count) for n in range(validation_count)
        }
        curve_interval = math.ceil(step_count / CURVE_POINT_COUNT)
        checkpoint_path = phase.checkpoint_path if distributed.RANK == 0 else None
        pending_losses: list[Tensor] = []
        last_save_time = time.monotonic()
        progress_bar = create_progress_bar(
            range(state.step - phase.first_step, step_count),
            phase.title,
            step_count,
            initial=state.step - phase.first_step,
            unit="episode",
            disable=distributed.RANK != 0,
        )
        for step in progress_bar:
            pending_losses.append(training_step(step))
            state.step += 1

            should_validate = step + 1 in validation_steps  # always includes the last step
            should_record = should_validate or (step + 1) % curve_interval == 0
            should_save = checkpoint_path is not None and (
                step + 1 == step_count or time.monotonic() - last_save_time > CHECKPOINT_INTERVAL_SECONDS
            )
            if should_record or should_save or len(pending_losses) == MAX_PENDING_LOSSES:
                term_names = training_step.episode_loss.term_names or []
                state.recent_losses += _read_losses(pending_losses, term_names, state.step, phase)
                pending_losses.clear()
            if should_record:
                self._record_point(state, should_validate)
                best = {"best_val": f"{state.best_accuracy:.2%}"} if state.best_weights else {}
                progress_bar.set_postfix({"loss": state.curve[-1]["loss"], **best}, refresh=False)
            if checkpoint_path and should_save:
                save_checkpoint(checkpoint_path, state, self.model, training_step.optimizers)
                last_save_time = time.monotonic()

    def _record_point(self, state: TrainingState, should_validate: bool) -> None:
        validator = self.validator if should_validate and distributed.RANK == 0 else None
        self.on_point(_record_curve_point(state, self.model, validator))


def _read_losses(
    losses: list[Tensor], term_names: list[str], last_episode: int, phase: _Phase
) -> list[dict[str, float]]:
    """Copy the losses of consecutive episodes to the host, and raise `InputError` if one is not finite."""
    rows = torch.stack(losses).view(len(losses), -1).tolist()
    for episode, (loss, *terms) in enumerate(rows, last_episode - len(rows) + 1):
        if not math.isfinite(loss):
            causes = [name for name, term in zip(term_names, terms, strict=True) if not math.isfinite(term)]
            subject = f"the loss term {causes[0]}" if causes else "the loss"
            advice = f"lower train.{phase.lr_key} (now {phase.params.lr:g})"
            if episode == 1:
                advice = "no weight had been updated, so check the method's code"
            raise InputError(f"{subject} became {loss} at episode {episode}; {advice}")
    names = ["loss", *(f"loss/{name}" for name in term_names)]
    return [dict(zip(names, row, strict=True)) for row in rows]


@contextmanager
def _freeze_parameters(module: nn.Module) -> Iterator[None]:
    """DistributedDataParallel rejects trainable parameters that receive no gradient."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    module.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_()


def _attach_classifier(model: Model, create_classifier: Callable[[], nn.Module | None], seed: int) -> None:
    """Attach the classifier over all training classes, for a phase that trains with one."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("train.episodes: this model has no trainable parameters; use auto or 0")
    torch.manual_seed(seed)
    model.method.all_classes = create_classifier()
    model.method.to(model.device)


def _record_curve_point(state: TrainingState, model: Model, validator: Validator | None) -> CurvePoint:
    """Append a point to the curve. With a validator, also keep the weights if they are the best so far."""
    point: CurvePoint = {"episode": state.step}
    if state.recent_losses:
        for name in state.recent_losses[0]:
            point[name] = round(float(np.mean([losses[name] for losses in state.recent_losses])), 6)
        state.recent_losses.clear()
    if validator:
        accuracy = point["val_accuracy"] = round(validator.compute_accuracy(), 5)
        required_accuracy = state.best_accuracy
        if state.are_initial_weights_best:  # replace pretrained weights only for more than sampling noise
            required_accuracy += _compute_standard_error(state.best_accuracy, validator.image_count)
        if accuracy >= required_accuracy:
            state.best_accuracy, state.best_step = accuracy, state.step
            state.best_weights = {name: t.clone() for name, t in get_trainable_state_dict(model).items()}
    state.curve.append(point)
    return point


def _compute_standard_error(accuracy: float, image_count: int) -> float:
    """The binomial standard error, smoothed so that it is positive at an accuracy of 0 or 1."""
    return math.sqrt((accuracy * (1 - accuracy) + 1 / image_count) / image_count)


def _load_best_weights(model: Model, state: TrainingState) -> None:
    """Load rank 0's best weights (or its last) in every process, and detach the training classifier."""
    weights = state.best_weights or get_trainable_state_dict(model)
    payload = distributed.broadcast_bytes(serialize_tensors(weights))
    model.eval().load_state_dict(load(payload or b""), strict=False)
    model.method.all_classes = None


def _record_training_outcome(
    model: Model, state: TrainingState, split: Split, validator: Validator | None
) -> None:
    """Store which data the weights have seen, for leakage checks, and log the effect of fine-tuning."""
    if state.are_initial_weights_best:
        logger.info(
            f"Training did not clearly beat the {state.best_accuracy:.1%} validation accuracy of the "
            "pretrained model, so its weights are unchanged."
        )
        return
    model.record_training_data(split, validator.held_out_classes if validator else None)
    if state.best_weights and state.curve[0]["episode"] == 0:
        initial_accuracy = state.curve[0]["val_accuracy"]
        verb = (
            "raised" if state.best_accuracy >= initial_accuracy else "lowered"
        )  # possible after pretraining
        logger.info(
            f"Training {verb} the validation accuracy from {initial_accuracy:.1%} "
            f"to {state.best_accuracy:.1%}."
        )
