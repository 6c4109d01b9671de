"""Few-shot methods: closed-form losses, shared contracts, and agreement with easyfsl."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.core.errors import InputError
from pipeline.data.images.transform import ImageTransform
from pipeline.methods import METHODS
from pipeline.methods.method import Method, Setup, mark_balanced
from pipeline.model.config import ModelConfig, ModelParams, resolve_model_params
from pipeline.model.model import Model

# The contract tests below run on every registered method.
VARIANTS = [
    *(
        {"method": name, "distance": distance}
        for name, method in METHODS.items()
        for distance in (("euclidean", "cosine") if method.default_distance else ("auto",))
    ),
    {"method": "relation", "shape": (3, 4, 4)},
]
FCE_VARIANT = {"method": "matching", "fce": True}
deterministic_examples = settings(max_examples=10, deadline=None, derandomize=True)
class_sizes = st.lists(st.integers(1, 4), min_size=2, max_size=5)


def build_method(shape=(48, 1, 1), shot=1, **values):
    torch.manual_seed(0)
    params = resolve_model_params(ModelParams(**values), "drawings")
    return METHODS[params.method](Setup(params, shape, shot, params.options)).eval()


def create_episodes(sizes, query_count=6):
    torch.manual_seed(1)
    return (
        torch.randn(2, sum(sizes), 48),
        torch.repeat_interleave(torch.tensor(sizes)),
        torch.randn(2, query_count, 48),
    )


def compute_loss(method, support, labels, query):
    """Return the loss of one query of class 0."""
    return method.loss(
        torch.tensor([support]), torch.tensor(labels), torch.tensor([[query]]), torch.tensor([0])
    ).item()


def test_prototypical_loss_matches_closed_form():
    # The prototypes are (1, 0) and (0, 3), at squared distances 1 and 5 from the query.
    loss = compute_loss(build_method(temperature=False), [[0.0, 0], [2, 0], [0, 3]], [0, 0, 1], [1.0, 1])
    assert loss == pytest.approx(1 + math.log(math.exp(-1) + math.exp(-5)), rel=1e-4)


def test_matching_loss_matches_closed_form():
    # The cosines are 1 and 0 in the true class, and -1 in the other.
    loss = compute_loss(
        build_method(method="matching", temperature=False), [[2.0, 0], [0, 3], [-1, 0]], [0, 0, 1], [5.0, 0]
    )
    assert loss == pytest.approx(-math.log((math.e + 1) / (math.e + 1 + 1 / math.e)), rel=1e-5)


def test_siamese_contrastive_loss_matches_closed_form():
    # A positive pair at distance 5, a negative pair at 1, and a negative pair beyond the margin of 3.
    method = build_method(method="siamese", temperature=False, margin=3.0)
    assert compute_loss(method, [[3.0, 4], [1, 0], [0, 9]], [0, 1, 2], [0.0, 0]) == pytest.approx(
        (25 / 2 + 4 / 2 + 0) / 3
    )


def test_relation_loss_matches_closed_form():
    method = build_method(method="relation", shape=(1, 1, 1))
    with torch.no_grad():  # make the network 1 - (class - query)^2
        method.first.weight.zero_()[0, :, 0, 0] = torch.tensor([1.0, -1])
        method.rest[-1].weight.fill_(-1)
        method.rest[-1].bias.fill_(1)
    expected = ((0.5 - 1) ** 2 + (1 / (1 + math.exp(3))) ** 2) / 2
    assert compute_loss(method, [[1.0], [2]], [0, 1], [0.0]) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(3, 4, 4), (48, 1, 1)])
def test_relation_logit_equals_relation_module_on_concatenated_maps(shape):
    method = build_method(method="relation", shape=shape, shot=2)
    for weight in method.parameters():
        weight.data.mul_(torch.rand_like(weight) + 0.5)
    support, labels, queries = create_episodes([2, 2])
    pair = torch.cat([support[1, 2:].sum(0).view(shape), queries[1, 4].view(shape)])
    torch.testing.assert_close(
        method(support, labels, queries)[1, 4, 1], method.rest(method.first(pair[None]))[0, 0]
    )


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_matching_equals_prototypical_at_one_shot(distance):
    matching, prototypical = (
        build_method(method=name, distance=distance)(*create_episodes([1] * 5))
        for name in ("matching", "prototypical")
    )
    torch.testing.assert_close(matching.softmax(-1), prototypical.softmax(-1))


def test_matching_logits_stay_finite_for_distant_classes():
    support, labels, queries = create_episodes([2, 3])
    assert (
        build_method(method="matching", distance="euclidean")(100 * support, labels, queries).isfinite().all()
    )


@pytest.mark.parametrize("variant", [*VARIANTS, FCE_VARIANT], ids=str)
@deterministic_examples
@given(class_sizes)
def test_query_logits_are_independent_of_other_queries(variant, sizes):
    method, (support, labels, queries) = build_method(**variant), create_episodes(sizes)
    single_query_logits = method(support[:1], labels, queries[:1, 2:3])
    torch.testing.assert_close(
        single_query_logits, method(support, labels, queries)[:1, 2:3], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@deterministic_examples
@given(class_sizes)
def test_permuting_classes_permutes_logits(variant, sizes):
    method, (support, labels, queries) = build_method(**variant), create_episodes(sizes)
    class_permutation, support_order = torch.randperm(len(sizes)), torch.randperm(len(labels))
    permuted_logits = method(support[:, support_order], class_permutation[labels][support_order], queries)
    torch.testing.assert_close(
        permuted_logits[..., class_permutation], method(support, labels, queries), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("variant", [*VARIANTS, FCE_VARIANT], ids=str)
def test_score_depends_on_the_support_only_through_the_state(variant):
    method, (support, labels, queries) = build_method(**variant), create_episodes([2, 1, 3])
    state = method.fit(support, labels)
    method.fit(-support, labels)
    assert all(isinstance(item, torch.Tensor) for item in state)
    for scorer in (method, build_method(**variant)):
        assert scorer.score(state, queries).shape == (2, 6, 3)
        torch.testing.assert_close(scorer.score(state, queries), method(support, labels, queries))


def test_model_uses_overridden_forward_instead_of_inherited_score(monkeypatch):
    class Farthest(METHODS["prototypical"]):
        def forward(self, support, labels, queries):
            return -super().forward(support, labels, queries)

    def compute_logits(name):
        params = resolve_model_params(ModelParams(method=name, encoder="pixels"), "photos")
        model = Model(
            ModelConfig(model=params, preparation=ImageTransform(kind="photos", size=16, fit="stretch"))
        )
        support, labels, queries = create_episodes([2, 2])
        return model.scorer.compute_inductive_logits(model.scorer.fit(support, labels), queries)

    monkeypatch.setitem(METHODS, "farthest", Farthest)
    torch.testing.assert_close(compute_logits("farthest"), -compute_logits("prototypical"))


def test_method_options_are_validated_and_never_silently_ignored(monkeypatch):
    class Tuned(Method):
        class Options(Method.Options):
            power: float = 1.0

    monkeypatch.setitem(METHODS, "tuned", Tuned)
    assert build_method(method="tuned").options.power == 1
    assert build_method(method="tuned", options={"power": 2}).options.power == 2
    assert build_method(options={"power": 1}).options.model_dump() == {}  # as in a sweep over both methods
    assert build_method(method="tuned", options={"power": None, "lr": None}).options.power == 1
    for values, message in [
        ({"method": "tuned", "options": {"power": "high"}}, "power: 'high' should be a valid number"),
        ({"method": "tuned", "options": {"powr": 2}}, "powr: no such key; the keys are power"),
        ({"options": {"power": 2}}, "no effect on the method prototypical.*power=null"),
    ]:
        with pytest.raises(InputError, match=message):
            build_method(**values)


def test_full_context_embeddings_get_gradients_and_change_logits():
    method, inputs = build_method(**FCE_VARIANT), create_episodes([2, 2])
    method.loss(*inputs, torch.tensor([0, 1] * 3)).backward()
    assert all(weight.grad.abs().sum() > 0 for weight in method.context.parameters())
    assert not torch.allclose(method(*inputs), build_method(method="matching")(*inputs), atol=1e-2)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_identical_pairs_give_finite_gradients(variant):
    embeddings, labels = torch.ones(1, 2, 48, requires_grad=True), torch.tensor([0, 1])
    build_method(**variant).loss(embeddings, labels, embeddings, labels).backward()
    assert embeddings.grad.isfinite().all()


def test_prototypical_agrees_with_easyfsl():
    from easyfsl.methods import PrototypicalNetworks

    support, labels, queries = create_episodes([5, 3, 4, 1], query_count=200)
    reference = PrototypicalNetworks()
    reference.process_support_set(support[0], labels)
    logits = build_method(temperature=False)(support, labels, queries)[0]
    # easyfsl does not square the distance.
    torch.testing.assert_close(-(-logits).sqrt(), reference(queries[0]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["baseline", "tim"])
def test_finetuned_classifiers_agree_with_easyfsl(name):
    from easyfsl.methods import TIM, Finetune

    support, labels, queries = create_episodes([3] * 4, query_count=40)
    method = build_method(method=name, temperature=False, options={"steps": 10, "lr": 0.01, "sharpness": 7.0})
    logits = (method.score_together if method.is_transductive else method)(support, labels, queries)
    for index in range(2):
        reference = (partial(TIM, conditional_entropy_weight=1.0) if name == "tim" else Finetune)(
            fine_tuning_steps=10, fine_tuning_lr=0.01, temperature=7.0, feature_normalization=2
        )
        reference.process_support_set(support[index], labels)
        torch.testing.assert_close(logits[index] + 1, reference(queries[index]), atol=1e-3, rtol=0)


def test_tim_is_transductive_only_in_score_together():
    tim, (support, labels, queries) = build_method(method="tim"), create_episodes([1, 2, 1])
    with_six_queries, with_two_queries = (
        tim.score_together(support, labels, queries[:, :count])[:, 0] for count in (6, 2)
    )
    assert not torch.allclose(with_six_queries, with_two_queries, atol=1e-2)
    assert tim(support, labels, queries).equal(build_method(method="baseline")(support, labels, queries))


def test_anil_inner_step_matches_closed_form():
    # From zero, each class's weights move by half of its example minus half of the other class's.
    method = build_method(method="anil", temperature=False, options={"steps": 1, "lr": 2.0})
    (weights,) = method.fit(torch.tensor([[[3.0, 0], [0, 5]]]), torch.tensor([0, 1]))
    torch.testing.assert_close(weights, torch.tensor([[[1.0, -1], [-1, 1]]]))


@pytest.mark.parametrize("name", ["anil", "ridge"])
def test_fit_is_differentiable_with_respect_to_the_support(name):
    method, (support, labels, queries) = (
        build_method(method=name).double().train(),
        create_episodes([2, 2], query_count=2),
    )
    support, queries = (tensor[:1, :, :5].double() for tensor in (support, queries))
    assert torch.autograd.gradcheck(
        lambda support: method(support, labels, queries), support.requires_grad_()
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"method": "relation", "distance": "cosine"}, "model.distance: relation learns its own comparison"),
        ({"method": "maml"}, "model.method.*prototypical, matching"),
        ({"fce": True}, "model.fce"),
    ],
)
def test_invalid_model_params_raise_input_error(values, message):
    with pytest.raises(InputError, match=message):
        build_method(**values)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_marking_labels_as_balanced_does_not_change_logits(variant):
    method, (support, labels, queries) = build_method(**variant), create_episodes([3, 3, 3, 3])
    expected = method(support, labels, queries)
    torch.testing.assert_close(method(support, mark_balanced(labels, 3), queries), expected)
