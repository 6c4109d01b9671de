"""Replaying a training step as one CUDA graph, which removes the launch overhead of its small kernels."""

import logging
import pickle
import random
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core import distributed
from ..core.errors import summarize_error

logger = logging.getLogger(__name__)

WARMUP_STEP_COUNT = 3  # eager steps, which initialize the optimizer state, cuDNN and cuBLAS
SYNCHRONIZATION_WARNING = "called a synchronizing CUDA operation"


class GraphedStep:
    """Runs a step eagerly during warm-up, and then replays it as a graph if it can be captured.

    Every call performs exactly one step: warm-up steps are real ones, and capture executes nothing.

    Args:
        step: Reads only static buffers, updates the weights in place, and returns the detached loss.
        model: The module that `step` trains.
        optimizers: Those that `step` uses. Their learning rates must be device tensors.
        device: A CUDA device.
    """

    def __init__(
        self, step: Callable[[], Tensor], model: nn.Module, optimizers: list[Optimizer], device: torch.device
    ) -> None:
        self.step, self.model, self.optimizers, self.device = step, model, optimizers, device
        self.stream = torch.cuda.Stream(device)  # the default stream cannot be captured
        self.graph: torch.cuda.CUDAGraph | None = None
        self.static_loss = torch.empty(0)
        self.remaining_warmup_steps = WARMUP_STEP_COUNT
        self.is_eager = False
        if distributed.WORLD_SIZE > 1:
            self._disable_capture("its gradients are averaged across processes")
        elif opted_out := [m for m in model.modules() if not getattr(m, "is_capturable", True)]:
            self._disable_capture(f"{type(opted_out[0]).__name__}.is_capturable is False")

    def __call__(self) -> Tensor:
        """Perform one step, and return its loss without waiting for it."""
        if not self.is_eager and self.graph is None:
            if self.remaining_warmup_steps:
                return self._run_warmup_step()
            self._capture_graph()
        if self.graph is None:
            return self.step()
        self.graph.replay()
        return self.static_loss.clone()

    def _run_warmup_step(self) -> Tensor:
        self.remaining_warmup_steps -= 1
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            # Lazy initialization may synchronize, so only the last warm-up step is checked.
            loss = self.step() if self.remaining_warmup_steps else self._run_checked_step()
        torch.cuda.current_stream(self.device).wait_stream(self.stream)
        return loss

    def _run_checked_step(self) -> Tensor:
        """Run a step, and fall back if it does something on the host that a replay would omit."""
        rng_states, debug_mode = _serialize_host_rng_states(), torch.cuda.get_sync_debug_mode()
        attributes = _list_scalar_attributes(self.model)
        with warnings.catch_warnings(record=True, action="always") as records:
            torch.cuda.set_sync_debug_mode("warn")  # "error" would abort the step halfway
            try:
                loss = self.step()
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
        if record := next((r for r in records if SYNCHRONIZATION_WARNING in str(r.message)), None):
            self._disable_capture(
                f"it synchronizes with the host at {Path(record.filename).name}:{record.lineno}"
            )
        elif rng_states != _serialize_host_rng_states():
            self._disable_capture("it draws random numbers on the host")
        elif attributes != _list_scalar_attributes(self.model):
            self._disable_capture("it changes a Python attribute of a module")
        return loss

    def _capture_graph(self) -> None:
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self.stream.device_index]
        generator_state = generator.clone_state()
        self._set_capturable(True)
        try:
            # The outer context restores the current stream even if ending the capture raises.
            with (
                torch.cuda.stream(self.stream),
                torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"),
            ):
                self.static_loss = self.step()
        except RuntimeError as error:
            generator.graphsafe_set_state(generator_state)  # an aborted capture leaves it in capture mode
            self._disable_capture(f"capture failed ({summarize_error(error.__context__ or error)})")
        else:
            self.graph = graph
        finally:
            self._set_capturable(False)

    def _set_capturable(self, is_capturable: bool) -> None:
        # Fused Adam runs the same kernel either way, but requires the flag in a capture and warns outside.
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["capturable"] = is_capturable

    def _disable_capture(self, reason: str) -> None:
        self.is_eager = True
        logger.info(f"The training step runs eagerly instead of as a CUDA graph, because {reason}.")


def _list_scalar_attributes(model: nn.Module) -> list[int | float]:
    """Return the numbers that the modules hold outside tensors, such as a counter for annealing."""
    values = (value for module in model.modules() for value in vars(module).values())
    return [value for value in values if isinstance(value, int | float)]


def _serialize_host_rng_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
