"""A differentiable ridge regression head."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .method import Method, Setup, State, class_means, get_marked_class_size, rank_within_class

# The initial L2 penalty and logit scale. An untrained encoder learns faster with stronger regularization.
INITIAL_ALPHA, INITIAL_LOGIT_SCALE = 0.1, 10.0
SCRATCH_ALPHA, SCRATCH_LOGIT_SCALE = 3.0, 60.0
INTERCEPT_SCALING = 3.0  # the constant feature; large, so that the intercept is barely regularized

# The prior weight of the last layer's feature group, where each other group has 1.
LAST_LAYER_PRIOR = 1.5
ONE_SHOT_LAST_LAYER_PRIOR = 4.0  # without a same-class pair, no separability can be estimated
MIN_SEPARABILITY = 0.05
MAX_SEPARABILITY_EXAMPLES = 1024
EXAMPLES_PER_ROUND = 4  # they are selected round-robin, this many per class, to include same-class pairs

# Up to this many examples, the system is inverted explicitly, in a few batched operations that suit episodes.
MAX_INVERSION_EXAMPLES = 1024
MAX_FLOAT32_WEIGHT_RATIO = 200  # of sample_weight to alpha; beyond it, a leverage can be too close to 1
ROW_CHUNK_SIZE = 4096
GRAM_BLOCK_SIZE = 512


class Ridge(Method):
    """Ridge regression from embeddings to one-hot labels (R2D2, Bertinetto et al. 2019).

    Embeddings are centered and L2-normalized first. The center and the regression are both class-balanced.
    Gradients flow through the closed-form solution.
    """

    default_distance = None
    scores_pairs = False
    uses_feature_groups = True
    is_capturable = False  # batched inversion may dispatch to MAGMA, which does not support CUDA graphs

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.group_count = setup.feature_group_count
        self.log_penalty = nn.Parameter(torch.tensor(math.log(INITIAL_ALPHA)))
        self.log_scale = nn.Parameter(
            torch.tensor(math.log(INITIAL_LOGIT_SCALE)), requires_grad=setup.params.temperature
        )

    def start_from_scratch(self) -> None:
        nn.init.constant_(self.log_penalty, math.log(SCRATCH_ALPHA))
        nn.init.constant_(self.log_scale, math.log(SCRATCH_LOGIT_SCALE))

    def fit(self, support: Tensor, labels: Tensor) -> State:
        """Return the center [E, 1, D], the weights [E, D, classes] and the bias."""
        prototypes = class_means(support, labels)
        center, class_count = prototypes.mean(1, keepdim=True), prototypes.shape[1]
        normalized = self._normalize_groups(support, center)
        layer_weights = self._estimate_layer_weights(normalized, labels)
        inputs = normalized.mul_(layer_weights).flatten(2)
        weights, bias = self._fit_balanced_regression(inputs, labels, class_count)
        # Equalize the weight norms: minority classes get smaller norms, which lowers their logits.
        norms = weights.norm(dim=1, keepdim=True) + 1e-12
        class_scales = norms.mean(2, keepdim=True) / norms
        feature_scales = layer_weights.expand_as(normalized[:, :1]).flatten(2).mT
        return center, class_scales * weights * feature_scales, class_scales * bias

    def score(self, state: State, queries: Tensor) -> Tensor:
        center, weights, bias = state
        return self.log_scale.exp() * (self._normalize_groups(queries, center).flatten(2) @ weights + bias)

    def _fit_balanced_regression(
        self, inputs: Tensor, labels: Tensor, class_count: int
    ) -> tuple[Tensor, Tensor]:
        one_hot = (labels[:, None] == torch.arange(class_count, device=labels.device)).to(inputs.dtype)
        class_sizes = one_hot.sum(0)
        sample_weight = class_sizes.mean() / class_sizes[labels]
        targets, alpha = one_hot - 1 / class_count, self.log_penalty.exp()
        if get_marked_class_size(labels) or class_sizes.min() == class_sizes.max():
            return solve_ridge(inputs, targets, sample_weight, alpha)[0], 0 * targets[:1]
        # A minority class is overfitted, so its unseen images get lower logits than its examples.
        # The bias is therefore corrected with leave-one-out predictions.
        inputs = F.pad(inputs, (0, 1), value=INTERCEPT_SCALING)
        solution, loo_predictions = solve_ridge(inputs, targets, sample_weight, alpha, leave_out=True)
        weights, intercept = solution[:, :-1], INTERCEPT_SCALING * solution[:, -1:]
        return weights, intercept - class_means(loo_predictions, labels).mean(1, keepdim=True)

    def _normalize_groups(self, embeddings: Tensor, center: Tensor) -> Tensor:
        """Map [E, N, D] to centered, unit-length feature groups, [E, N, groups, D / groups]."""
        return F.normalize((embeddings - center).unflatten(2, (self.group_count, -1)), dim=-1, eps=1e-6)

    @torch.no_grad()
    def _estimate_layer_weights(self, normalized: Tensor, labels: Tensor) -> Tensor:
        """Return a scale for each feature group, [E, 1, groups, 1], whose squares sum to 1.

        A squared scale is proportional to the group's prior times its squared separability: the mean cosine
        of same-class pairs, as a z-score among the cosines of different-class pairs.
        """
        weights = normalized.new_ones(len(normalized), self.group_count)
        if self.group_count == 1:
            return weights[:, None, :, None]
        subset, positive_pairs, negative_pairs = _select_pairs(labels)
        weights[:, 0] = LAST_LAYER_PRIOR if len(positive_pairs) else ONE_SHOT_LAST_LAYER_PRIOR
        if len(positive_pairs) and len(negative_pairs):
            groups = normalized[:, subset].transpose(1, 2)
            cosines = (groups @ groups.mT).flatten(2)
            negative_std, negative_mean = torch.std_mean(cosines[..., negative_pairs], dim=-1)
            separability = (cosines[..., positive_pairs].mean(-1) - negative_mean) / (negative_std + 1e-6)
            weights *= separability.clamp(min=MIN_SEPARABILITY).square()
        return (weights / weights.sum(1, keepdim=True)).sqrt()[:, None, :, None]


def _select_pairs(labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return M examples' indices, and their same-class and different-class pairs as indices into [M * M]."""
    rounds = rank_within_class(labels) // EXAMPLES_PER_ROUND
    subset = (rounds * len(labels) + labels).argsort(stable=True)[:MAX_SEPARABILITY_EXAMPLES]
    count = len(subset)
    # A sort replaces boolean indexing, which would synchronize: 0 is the diagonal, 1 same-class, 2 the rest.
    kinds = (1 + (labels[subset, None] != labels[subset]).byte()).fill_diagonal_(0).flatten()
    shot = get_marked_class_size(labels)
    positive_count = count * (shot - 1) if shot and count == len(labels) else int((kinds == 1).sum())
    _, positive_pairs, negative_pairs = kinds.argsort(stable=True).tensor_split(
        [count, count + positive_count]
    )
    return subset, positive_pairs, negative_pairs


def solve_ridge(
    inputs: Tensor, targets: Tensor, sample_weight: Tensor, alpha: Tensor, leave_out: bool = False
) -> tuple[Tensor, ...]:
    """Minimize sum(sample_weight * (inputs @ W - targets)²) + alpha * sum(W²) for each episode.

    The dual form is solved if S <= D, and otherwise the primal, so that the system is the smaller one.

    Args:
        inputs: [E, S, D].
        targets: [S, classes].
        sample_weight: [S].
        alpha: The scalar L2 penalty.
        leave_out: Whether leave-one-out predictions are required. They may be returned regardless.

    Returns:
        W [E, D, classes], then the closed-form leave-one-out predictions [E, S, classes].
    """
    _, sample_count, feature_count = inputs.shape
    has_float64 = inputs.device.type != "mps"
    if sample_count > MAX_INVERSION_EXAMPLES and has_float64:
        dtype = torch.float64 if sample_weight.max() > MAX_FLOAT32_WEIGHT_RATIO * alpha else inputs.dtype
        solve = _solve_dual_by_cholesky if sample_count <= feature_count else _solve_primal_by_cholesky
        results = solve(inputs, targets.to(dtype), sample_weight.to(dtype), alpha, leave_out)
        return tuple(result.to(inputs.dtype) for result in results)
    # Unlike `inv`, `inv_ex` does not synchronize with the host. Both matrices are positive definite.
    if sample_count <= feature_count:
        inverse, _ = torch.linalg.inv_ex(inputs @ inputs.mT + torch.diag(alpha / sample_weight))
        dual_weights = inverse @ targets
        return inputs.mT @ dual_weights, targets - dual_weights / inverse.diagonal(dim1=1, dim2=2)[..., None]
    if leave_out and has_float64:  # a tiny class's leverage is too close to 1 for float32
        inputs, targets, sample_weight = inputs.double(), targets.double(), sample_weight.double()
    weighted_inputs = inputs.mT * sample_weight
    inverse, _ = torch.linalg.inv_ex(
        weighted_inputs @ inputs + alpha * torch.eye(feature_count, device=inputs.device)
    )
    weights = inverse @ (weighted_inputs @ targets)
    if not leave_out:
        return (weights,)
    leverage = sample_weight[:, None] * (inputs @ inverse * inputs).sum(2, keepdim=True)
    return weights.float(), (targets - (targets - inputs @ weights) / (1 - leverage)).float()


def _solve_dual_by_cholesky(
    inputs: Tensor, targets: Tensor, sample_weight: Tensor, alpha: Tensor, leave_out: bool
) -> tuple[Tensor, ...]:
    """As `solve_ridge`, in the dtype of `targets`."""
    inputs = inputs.to(targets.dtype)
    factor = _compute_cholesky_factor(compute_gram_matrix(inputs.mT), alpha / sample_weight)
    dual_weights = torch.cholesky_solve(targets, factor)
    weights = inputs.mT @ dual_weights
    if not leave_out:
        return (weights,)
    return weights, targets - dual_weights / torch.cholesky_inverse(factor).diagonal(dim1=1, dim2=2)[
        ..., None
    ]


def _solve_primal_by_cholesky(
    inputs: Tensor, targets: Tensor, sample_weight: Tensor, alpha: Tensor, leave_out: bool
) -> tuple[Tensor, ...]:
    """As `solve_ridge`, in the dtype of `targets`. Only a chunk of `inputs` is copied at a time."""
    row_scales = sample_weight.sqrt()[:, None]
    chunks = [slice(start, start + ROW_CHUNK_SIZE) for start in range(0, len(targets), ROW_CHUNK_SIZE)]
    gram = moments = targets.new_zeros(())
    for rows in chunks:
        scaled = inputs[:, rows] * row_scales[rows]
        gram = compute_gram_matrix(scaled).add_(gram)
        moments = moments + scaled.mT @ (targets[rows] * row_scales[rows])
    factor = _compute_cholesky_factor(gram, alpha)
    weights = torch.cholesky_solve(moments, factor)
    if not leave_out:
        return (weights,)
    loo_residuals = []
    for rows in chunks:
        chunk = inputs[:, rows].to(targets.dtype)
        whitened = torch.linalg.solve_triangular(factor, chunk.mT, upper=False)
        leverage = sample_weight[rows] * whitened.square().sum(1)
        loo_residuals.append((targets[rows] - chunk @ weights) / (1 - leverage[..., None]))
    return weights, targets - torch.cat(loo_residuals, dim=1)


def _compute_cholesky_factor(gram: Tensor, penalties: Tensor) -> Tensor:
    """Add `penalties` to the diagonal of `gram` [E, N, N] in place, and return its Cholesky factor."""
    gram.diagonal(dim1=1, dim2=2).add_(penalties)
    return torch.linalg.cholesky(gram)


def compute_gram_matrix(inputs: Tensor) -> Tensor:
    """Return `inputs.mT @ inputs` in about half the operations, by symmetry. PyTorch has no SYRK."""
    if inputs.shape[-1] <= GRAM_BLOCK_SIZE:
        return inputs.mT @ inputs
    gram = inputs.new_empty(*inputs.shape[:-2], inputs.shape[-1], inputs.shape[-1])
    for start in range(0, inputs.shape[-1], GRAM_BLOCK_SIZE):
        block = slice(start, start + GRAM_BLOCK_SIZE)
        products = inputs[..., block].mT @ inputs[..., start:]
        gram[..., start:, block], gram[..., block, start:] = products.mT, products
    return gram
