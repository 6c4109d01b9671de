"""Checkpoints, from which training resumes with bit-identical results.

A checkpoint is a SHA-256 digest followed by a safetensors file, whose keys are `SECTION/NAME`. The sections
are `model`, `best`, `progress`, and `OPTIMIZER_INDEX:PARAMETER_INDEX` for each parameter's optimizer state.
"""

import hashlib
import json
import logging
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core import distributed
from ..core.constants import CurvePoint
from ..core.io import write_atomically
from ..core.tensors import serialize_tensors

logger = logging.getLogger(__name__)

DIGEST_BYTES = 32


@dataclass
class TrainingState:
    """The state of the training loop, apart from the model and the optimizers."""

    step: int = 0  # the number of completed steps, in all phases
    # The loss and its named terms at each step since the last point of the curve.
    recent_losses: list[dict[str, float]] = field(default_factory=list)
    curve: list[CurvePoint] = field(default_factory=list)
    best_accuracy: float = -1.0
    best_step: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)  # empty until the first validation

    @property
    def are_initial_weights_best(self) -> bool:
        """Whether the weights were validated before training, and no later ones have replaced them."""
        return bool(self.best_weights) and self.best_step == 0


def get_trainable_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict without the frozen parameters, which may be nearly all of it."""
    frozen_names = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in frozen_names}


def save_checkpoint(path: Path, state: TrainingState, model: nn.Module, optimizers: list[Optimizer]) -> None:
    """Write a checkpoint atomically."""
    metadata = {
        "step": state.step,
        "losses": state.recent_losses,
        "curve": state.curve,
        "best_accuracy": state.best_accuracy,
        "best_step": state.best_step,
        "best_weights": {},  # stored in the section `best`
    }
    sections = {
        "model": get_trainable_state_dict(model),
        "best": state.best_weights,
        "progress": {"json": torch.frombuffer(bytearray(json.dumps(metadata).encode()), dtype=torch.uint8)},
    }
    for optimizer_index, optimizer in enumerate(optimizers):
        for parameter_index, parameter_state in optimizer.state_dict()["state"].items():
            sections[f"{optimizer_index}:{parameter_index}"] = parameter_state
    payload = serialize_tensors(
        {f"{section}/{name}": tensor for section in sections for name, tensor in sections[section].items()}
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)


def load_checkpoint(path: Path | None, model: nn.Module, optimizers: list[Optimizer]) -> TrainingState | None:
    """Restore `model` and `optimizers` in place, in every process, from rank 0's checkpoint.

    Returns:
        The loop's state, or None if the checkpoint is missing or corrupt.
    """
    payload = distributed.broadcast_bytes(_read_payload(path) if path and distributed.RANK == 0 else None)
    if not payload:
        return None
    sections: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in load(payload).items():
        section, _, name = key.partition("/")
        sections[section][name] = tensor
    model.load_state_dict(sections["model"], strict=False)
    for optimizer_index, optimizer in enumerate(optimizers):
        optimizer_state = {}
        for parameter_index, parameter in enumerate(optimizer.param_groups[0]["params"]):
            # Fused Adam ignores strides, so its state needs the parameter's memory format.
            optimizer_state[parameter_index] = {
                name: torch.empty_like(parameter).copy_(tensor) if tensor.ndim == 4 else tensor
                for name, tensor in sections[f"{optimizer_index}:{parameter_index}"].items()
            }
        optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})
    metadata = json.loads(sections["progress"]["json"].numpy().tobytes())
    return TrainingState(
        step=metadata["step"],
        recent_losses=metadata["losses"],
        curve=metadata["curve"],
        best_accuracy=metadata["best_accuracy"],
        best_step=metadata["best_step"],
        best_weights=sections["best"],
    )


def _read_payload(path: Path) -> bytes | None:
    if not path.exists():
        return None
    content = path.read_bytes()
    digest, payload = content[:DIGEST_BYTES], content[DIGEST_BYTES:]
    if hashlib.sha256(payload).digest() != digest:
        logger.warning(f"the checkpoint {path} is corrupt, so training restarts from episode 0.")
        return None
    return payload
