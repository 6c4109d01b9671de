"""The optimizers and the learning-rate schedules."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .config import ResolvedTrainParams

WARMUP_STEPS = 30
ADAM_TO_MUON_LR_RATIO = 0.1  # for the parameters that Muon does not train, such as biases and scales
ADAM_BETA2 = 0.999

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of Muon's quintic iteration


def compute_lr_factor(step: int, params: ResolvedTrainParams) -> float:
    """Return the learning rate at `step`, as a fraction of the peak."""
    warmup_factor, progress = (step + 1) / WARMUP_STEPS, step / params.episodes
    match params.schedule:
        case "linear":
            return min(warmup_factor, 1 - progress)
        case "cosine":  # Loshchilov and Hutter 2017, without restarts
            return min(warmup_factor, (1 + math.cos(math.pi * progress)) / 2)
        case "step":  # Snell et al. 2017
            return 0.5 ** (step // params.halve_every)
        case "constant":
            return 1.0


def build_optimizers(
    encoder: nn.Module, method: nn.Module, params: ResolvedTrainParams
) -> list[torch.optim.Optimizer]:
    """Create the optimizers for all trainable parameters.

    Each has one parameter group, whose `lr` is a device tensor and whose `peak_lr` is a number. Muon trains
    only the encoder's matrices and filters; Adam then trains the rest, without weight decay.
    """
    parameters = [p for p in (*encoder.parameters(), *method.parameters()) if p.requires_grad]
    lr, momentum, weight_decay = params.lr, params.momentum, params.weight_decay
    optimizers: list[torch.optim.Optimizer] = []
    if params.optimizer == "muon":
        if filters := [p for p in encoder.parameters() if p.requires_grad and p.ndim > 1]:
            optimizers.append(Muon([_create_parameter_group(filters, lr)], momentum, weight_decay))
        parameters = [p for p in parameters if all(p is not weight for weight in filters)]
        lr, weight_decay = lr * ADAM_TO_MUON_LR_RATIO, 0.0
    if not parameters:
        return optimizers
    groups = [_create_parameter_group(parameters, lr)]
    if params.optimizer == "sgd":
        return [SGD(groups, momentum, weight_decay)]
    adam = torch.optim.AdamW(groups, betas=(momentum, ADAM_BETA2), weight_decay=weight_decay, fused=True)
    return [*optimizers, adam]


def _create_parameter_group(parameters: list[nn.Parameter], peak_lr: float) -> dict:
    # A CUDA graph would freeze a Python number. Fused Adam reads float64 on the CPU, and float32 elsewhere.
    dtype = torch.float64 if parameters[0].is_cpu else torch.float32
    lr = torch.tensor(peak_lr, dtype=dtype, device=parameters[0].device)
    return {"params": parameters, "peak_lr": peak_lr, "lr": lr}


class SGD(torch.optim.Optimizer):
    """SGD with heavy-ball momentum and an L2 penalty, as `torch.optim.SGD` computes it.

    That class converts a tensor learning rate to a Python number, which a CUDA graph cannot capture, unless
    it is fused. The fused kernel requires the gradients to have their parameters' memory format.
    """

    def __init__(self, groups: Iterable[dict], momentum: float, weight_decay: float) -> None:
        super().__init__(groups, {"momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if "velocity" not in self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
                velocity = self.state[weight]["velocity"].mul_(group["momentum"])
                velocity.add_(weight.grad).add_(weight, alpha=group["weight_decay"])
                weight.addcmul_(velocity, group["lr"], value=-1)


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024): Nesterov momentum with orthogonalized updates and decoupled weight decay.

    `torch.optim.Muon` rejects convolution filters, and computes in bfloat16, which many CPUs only emulate.
    Each group needs an `lr`, as a scalar tensor.
    """

    def __init__(self, groups: Iterable[dict], momentum: float, weight_decay: float) -> None:
        super().__init__(groups, {"momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            decay_factor = 1 - group["lr"] * group["weight_decay"]
            for weight in group["params"]:
                if "velocity" not in self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
                velocity = self.state[weight]["velocity"].lerp_(weight.grad, 1 - group["momentum"])
                update = orthogonalize_matrix(weight.grad.lerp(velocity, group["momentum"]).flatten(1))
                weight.mul_(decay_factor).addcmul_(update.view(weight.shape), group["lr"], value=-1)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Map the singular values of `matrix` close to 1 by Newton-Schulz iteration.

    The iteration runs on the small Gram matrix, so the wide matrix is multiplied only twice.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T.contiguous()
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    gram, product = matrix @ matrix.T, None
    for remaining_steps in reversed(range(NEWTON_SCHULZ_STEPS)):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        product = factor if product is None else factor @ product
        if remaining_steps:
            gram = factor @ gram @ factor
    return product @ matrix  # type: ignore[operator]
