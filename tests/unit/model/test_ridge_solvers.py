"""The forms of ridge regression agree with each other and with scikit-learn."""

import pytest
import torch

from pipeline.methods import ridge
from pipeline.methods.method import Setup, mark_balanced
from pipeline.model.config import ModelParams

FEATURE_COUNT = 12
DUAL_AND_PRIMAL_COUNTS = [8, 40]


def select_cholesky(monkeypatch):
    """Make small problems take the path of large ones, with several chunks and blocks."""
    monkeypatch.setattr(ridge, "MAX_INVERSION_EXAMPLES", 0)
    monkeypatch.setattr(ridge, "ROW_CHUNK_SIZE", 16)
    monkeypatch.setattr(ridge, "GRAM_BLOCK_SIZE", 5)


def create_method():
    return ridge.Ridge(Setup(ModelParams(), (FEATURE_COUNT,), 1, feature_group_count=2))


@pytest.mark.parametrize("example_count", DUAL_AND_PRIMAL_COUNTS)
@pytest.mark.parametrize(("use_cholesky", "first_weight"), [(False, 1), (True, 1), (True, 1e5)])
def test_solve_ridge_matches_scikit_learn(example_count, use_cholesky, first_weight, monkeypatch):
    from sklearn.linear_model import Ridge

    if use_cholesky:
        select_cholesky(monkeypatch)
    torch.manual_seed(0)
    inputs, targets = torch.randn(example_count, FEATURE_COUNT), torch.randn(example_count, 3)
    sample_weight = torch.rand(example_count) + 0.5
    sample_weight[0] = first_weight  # a large one has a leverage that float32 cannot tell from 1
    weights, leave_one_out = ridge.solve_ridge(inputs[None], targets, sample_weight, torch.tensor(0.7), True)

    inputs, targets, sample_weight = (each.double().numpy() for each in (inputs, targets, sample_weight))
    reference = Ridge(0.7, fit_intercept=False)
    assert weights[0].T.numpy() == pytest.approx(
        reference.fit(inputs, targets, sample_weight).coef_, abs=1e-4
    )
    expected = reference.fit(inputs[1:], targets[1:], sample_weight[1:]).predict(inputs[:1])
    assert leave_one_out[0, :1].numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("class_sizes", [[4, 4], [6, 2], [20, 20], [30, 8, 2]])
def test_cholesky_and_inversion_give_the_same_logits_and_gradients(class_sizes, monkeypatch):
    torch.manual_seed(0)
    method, labels = create_method(), torch.repeat_interleave(torch.tensor(class_sizes))
    support, queries = torch.randn(2, len(labels), FEATURE_COUNT), torch.randn(2, 5, FEATURE_COUNT)

    def compute_logits_and_gradients():
        logits = method(support.requires_grad_(), labels, queries)
        return logits, *torch.autograd.grad(logits.square().mean(), (support, method.log_penalty))

    expected = compute_logits_and_gradients()
    select_cholesky(monkeypatch)
    torch.testing.assert_close(compute_logits_and_gradients(), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("shot", [1, 6])
def test_declared_episode_shot_does_not_change_the_logits(shot):
    torch.manual_seed(0)
    method, labels = create_method(), torch.arange(3).repeat_interleave(shot)
    support, queries = torch.randn(2, len(labels), FEATURE_COUNT), torch.randn(2, 5, FEATURE_COUNT)
    expected = method(support, labels, queries)
    mark_balanced(labels, shot)
    torch.testing.assert_close(method(support, labels, queries), expected, rtol=1e-3, atol=1e-3)
