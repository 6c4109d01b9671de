"""The optimizers and the learning rate schedules."""

import copy

import pytest
import torch
from torch import nn

from pipeline.training.config import TrainParams
from pipeline.training.optimizers import build_optimizers, compute_lr_factor, orthogonalize_matrix


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_muon_orthogonalization_brings_singular_values_near_one(shape):
    torch.manual_seed(0)
    gradient = torch.randn(shape) * torch.linspace(0.1, 3, shape[1])
    singular_values = torch.linalg.svdvals(orthogonalize_matrix(gradient))
    assert 0.6 < singular_values.min() <= singular_values.max() < 1.25


def compute_factors(steps, **params):
    return [compute_lr_factor(step, TrainParams(**params)) for step in steps]


def test_step_schedule_halves_the_learning_rate_at_each_interval():
    factors = compute_factors((0, 1999, 2000, 4000), schedule="step", episodes=9000, halve_every=2000)
    assert factors == [1, 1, 0.5, 0.25]


def test_linear_schedule_warms_up_then_decays():
    assert compute_factors((14, 500, 750), schedule="linear", episodes=1000) == [0.5, 0.5, 0.25]


def test_cosine_schedule_warms_up_then_follows_half_a_period():
    factors = compute_factors((14, 300, 450, 600), schedule="cosine", episodes=900)
    assert factors == pytest.approx([0.5, 0.75, 0.5, 0.25])


def test_constant_schedule_has_no_warmup_or_decay():
    assert compute_factors((0, 999), schedule="constant", episodes=1000) == [1, 1]


@pytest.mark.parametrize(
    ("name", "create_reference"),
    [
        ("sgd", lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.8, weight_decay=0.05)),
        ("adam", lambda parameters: torch.optim.AdamW(parameters, 0.1, (0.8, 0.999), weight_decay=0.05)),
    ],
)
def test_optimizer_matches_pytorch(name, create_reference):
    torch.manual_seed(0)
    network, images = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), torch.randn(4, 2, 5, 5)
    reference = copy.deepcopy(network)
    params = TrainParams(optimizer=name, lr=0.1, momentum=0.8, weight_decay=0.05)
    [optimizer] = build_optimizers(network, nn.Identity(), params)
    for module, module_optimizer in [
        (network, optimizer),
        (reference, create_reference(reference.parameters())),
    ]:
        for step in range(5):
            module_optimizer.param_groups[0]["lr"] *= 0.5 if step == 3 else 1
            module_optimizer.zero_grad()
            module(images).square().mean().backward()
            module_optimizer.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())
