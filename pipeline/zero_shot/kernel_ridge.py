"""The default zero-shot head: kernel ridge regression from attributes to whitened class means."""

import functools
import itertools
import operator
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.statistics import sample_evenly
from ..methods.attributes import AttributePrototypes, SeenClassDiscount
from ..methods.method import class_means
from ..methods.ridge import compute_gram_matrix
from .heads import FEATURE_CHUNK_SIZE, ClassSubset, Hyperparameters, TuningResult, create_head

REGRESSION_GRID: dict[str, tuple[float, ...]] = {
    "power": (0.5, 1.0),  # the exponent of the attributes' power normalization
    "standardised": (0.0, 1.0),  # z-scoring helps attributes with mixed units, and hurts others
    "sharpness": (0.5, 1.5),  # the RBF kernel's inverse bandwidth
    "penalty": (0.01, 0.1),  # the ridge regularization strength
}
# The most expensive hyperparameters vary slowest, so that consecutive grid points share their work.
HYPERPARAMETER_GRID = REGRESSION_GRID | {
    "shrinkage": (0.3, 0.6, 0.9),  # of the within-class covariance, toward a multiple of the identity
    "discount": (0.0, 0.2),  # the fraction of the most similar seen classes to subtract from a query
}
RESIDUAL_WEIGHT = 0.2  # of the leave-one-out residuals' covariance, in the whitening
MAX_ANCHORS = 1000  # the exact regression is cubic in the number of classes
MAX_FLOAT64_CLASSES = 1000  # beyond it, the products over the classes use float32; the solves never do
DIAGONAL_JITTER = 1e-7  # two classes with the same attributes would make the system singular


@torch.no_grad()
def tune_kernel_ridge(train: ClassSubset, val: ClassSubset, trainval: ClassSubset, seed: int) -> TuningResult:
    """Select the hyperparameters by grid search on `val`, and refit on `trainval`. `seed` is unused."""
    grid = [
        dict(zip(HYPERPARAMETER_GRID, values, strict=True))
        for values in itertools.product(*HYPERPARAMETER_GRID.values())
    ]
    accuracies = [_compute_accuracy(head, val) for head in _fit_grid(train, grid)]
    best = grid[np.argmax(accuracies)]
    return TuningResult(next(_fit_grid(train, [best])), next(_fit_grid(trainval, [best])), best)


def _compute_accuracy(head: AttributePrototypes, val: ClassSubset) -> float:
    """Return the balanced accuracy of a grid point's head, which may be modified."""
    assert isinstance(head.discount, SeenClassDiscount)
    if head.discount.share == 0:  # attending to the seen classes would take half of the time, to no effect
        head.discount.seen = head.discount.seen[:0]
    return val.compute_class_accuracies(head).mean().item()


@torch.no_grad()
def _fit_grid(seen: ClassSubset, grid: list[Hyperparameters]) -> Iterator[AttributePrototypes]:
    """Yield the same head object, refitted for each grid point."""
    means, within_class_covariance = _compute_means_and_covariance(seen)
    (eigenvalues, eigenvectors), center = torch.linalg.eigh(within_class_covariance), means.mean(0)
    means = means - center
    anchor_indices = sample_evenly(len(means), MAX_ANCHORS)
    head = create_head(seen, "cosine", len(center), len(anchor_indices))
    head.class_map.bias.zero_()
    means = means.float() if len(means) > MAX_FLOAT64_CLASSES else means

    @functools.lru_cache(maxsize=1)
    def load_kernel(*kernel_values: float) -> tuple[Tensor, Tensor]:
        head.describe.load_state_dict(
            {"anchors": seen.attributes[anchor_indices], "shape": torch.tensor(kernel_values)}
        )
        kernel = head.describe(seen.attributes).double()
        return kernel, compute_gram_matrix(kernel)

    for (*kernel_values, alpha), subgrid in itertools.groupby(grid, operator.itemgetter(*REGRESSION_GRID)):
        kernel, gram = load_kernel(*kernel_values)
        solution, residual_factor = _solve_ridge(kernel, gram + alpha * kernel[anchor_indices], means)
        for shrinkage, grid_points in itertools.groupby(subgrid, operator.itemgetter("shrinkage")):
            whitening = _compute_whitening(eigenvalues, eigenvectors, shrinkage, residual_factor)
            targets = F.normalize(means @ whitening.T.to(means.dtype))
            head.query_map.load_state_dict({"weight": whitening, "bias": -whitening @ center})
            head.class_map.weight.copy_((solution @ targets).T)
            for grid_point in grid_points:
                head.discount.register_buffer("seen", targets[anchor_indices].float())
                head.discount.register_buffer("share", torch.tensor(grid_point["discount"]))
                yield head


def _solve_ridge(kernel: Tensor, normal_matrix: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
    """Solve the Nystrom approximation, which is exact if every class is an anchor.

    Args:
        kernel: [classes, anchors].
        normal_matrix: [anchors, anchors], regularized. It is modified.
        means: [classes, D], centered. Their dtype is that of the returned matrix.

    Returns:
        The matrix [anchors, classes] that maps targets to dual coefficients, and a factor R such that
        R.T @ R is the covariance of the leave-one-out residuals of `means`.
    """
    normal_matrix.diagonal().add_(DIAGONAL_JITTER)
    solution = torch.linalg.solve(normal_matrix, kernel.T)  # rounding can make it indefinite, so no Cholesky
    leverage = (kernel * solution.T).sum(1, keepdim=True)
    kernel, solution = kernel.to(means.dtype), solution.to(means.dtype)
    residuals = (means - kernel @ (solution @ means)) / (1 - leverage).to(means.dtype)
    return solution, torch.linalg.qr(residuals, mode="r").R.double() / len(residuals) ** 0.5


def _compute_whitening(
    eigenvalues: Tensor, eigenvectors: Tensor, shrinkage: float, residual_factor: Tensor
) -> Tensor:
    """Return [D, D], which whitens the shrunk within-class covariance plus the weighted residuals'."""
    whitening = (eigenvectors * (eigenvalues.lerp(eigenvalues.mean(), shrinkage) + 1e-12).rsqrt()).T
    _, singular_values, directions = torch.linalg.svd(residual_factor @ whitening.T, full_matrices=False)
    scales = (1 + RESIDUAL_WEIGHT * singular_values.square()).rsqrt()
    return whitening - (directions.T * (1 - scales)) @ (directions @ whitening)


def _compute_means_and_covariance(seen: ClassSubset) -> tuple[Tensor, Tensor]:
    """Return the class means [classes, D] and the pooled within-class covariance [D, D], over all views."""
    features, labels = seen.features.flatten(0, 1), seen.labels.repeat_interleave(seen.features.shape[1])
    # The last columns are compared only with the class names' embeddings.
    features = features[:, : features.shape[1] - seen.name_embeddings.shape[1]]
    means = class_means(features[None], labels)[0].double()
    scatter = means.new_zeros(means.shape[1], means.shape[1])
    chunks = zip(features.split(FEATURE_CHUNK_SIZE), labels.split(FEATURE_CHUNK_SIZE), strict=True)
    for chunk_features, chunk_labels in chunks:
        residuals = chunk_features - means[chunk_labels]
        scatter += residuals.T @ residuals
    return means, scatter / len(labels)
