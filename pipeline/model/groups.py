"""Groups of dependent images, and folds that keep each group together."""

import math
from dataclasses import replace

import numpy as np
import torch

from ..core.constants import NEAR_DUPLICATE_SOURCE
from .embeddings import LabeledEmbeddings
from .model import Model
from .near_duplicates import find_near_duplicates

NEVER_HELD_OUT = -1


def assign_groups(
    model: Model, examples: LabeledEmbeddings, groups_enabled: bool = True
) -> tuple[LabeledEmbeddings, np.ndarray]:
    """Merge the declared groups with near-duplicates, by connected components.

    Args:
        model: The model that embedded the examples.
        examples: Distinct images, in any order.
        groups_enabled: False for `groups="none"`. Near-duplicates then still share a group, except in
            a class that consists of nothing else.

    Returns:
        The examples with `groups` set, and the near-duplicate pairs as [pair_count, 2] row indices.
    """
    order, kind = examples.compute_canonical_order(), model.config.preparation.kind
    pairs = find_near_duplicates(
        examples.embeddings, examples.perceptual_hashes, examples.targets, order, kind
    )
    if not groups_enabled:
        targets = examples.targets.cpu().numpy()
        pair_targets, sizes = targets[pairs[:, 0]], np.bincount(targets)
        pairs = pairs[(np.bincount(pair_targets, minlength=len(sizes)) < sizes - 1)[pair_targets]]
    declared_sources = [source for source in examples.group_sources if source != NEAR_DUPLICATE_SOURCE]
    if not len(pairs):
        return replace(examples, groups=examples.declared_groups, group_sources=declared_sources), pairs

    from scipy.sparse import csgraph, csr_array  # slow to import, and most sets have no pair

    group_ids, nodes = np.unique(examples.declared_groups.cpu().numpy(), return_inverse=True)
    graph = csr_array((np.ones(len(pairs)), tuple(nodes[pairs].T)), (len(group_ids), len(group_ids)))
    _, components = csgraph.connected_components(graph, directed=False)
    # A component takes its smallest ID, which does not depend on the order of the rows.
    smallest_ids = group_ids[np.unique(components, return_index=True)[1]]
    groups = examples.targets.new_tensor(smallest_ids[components[nodes]])
    sources = declared_sources + [NEAR_DUPLICATE_SOURCE] * (len(smallest_ids) < len(group_ids))
    return replace(examples, groups=groups, group_sources=sources), pairs


def assign_folds(examples: LabeledEmbeddings, max_fold_count: int, seed: int = 0) -> torch.Tensor:
    """Assign stratified, grouped folds that do not depend on the order of the examples.

    Each group, the largest first, goes to the fold that has the least of its classes. scikit-learn's
    StratifiedGroupKFold does the same, but may hold out all examples of a class.

    Returns:
        [N] fold indices. A group that some class cannot do without has NEVER_HELD_OUT.
    """
    targets = examples.targets.cpu().numpy()
    _, groups, group_sizes = np.unique(examples.groups.cpu().numpy(), return_inverse=True, return_counts=True)
    if not len(targets):
        return examples.targets
    class_sizes = np.bincount(targets)
    # The group-by-class contingency table, in compressed sparse row form.
    cells, cell_counts = np.unique(groups * len(class_sizes) + targets, return_counts=True)
    cell_groups, cell_classes = np.divmod(cells, len(class_sizes))
    row_starts = cell_groups.searchsorted(np.arange(len(group_sizes) + 1))
    held_out_counts = np.zeros((max_fold_count, len(class_sizes)), int)
    group_folds = np.full(len(group_sizes), NEVER_HELD_OUT)
    shuffled = np.random.default_rng(seed).permutation(len(group_sizes))
    for group in shuffled[(-group_sizes[shuffled]).argsort(stable=True)]:
        row = slice(row_starts[group], row_starts[group + 1])
        classes, counts = cell_classes[row], cell_counts[row]
        fractions = (held_out_counts[:, classes] + counts) / class_sizes[classes]
        costs = np.where((fractions < 1).all(1), fractions @ counts, np.inf)
        if np.isfinite(costs[fold := costs.argmin()]):
            held_out_counts[fold, classes] += counts
            group_folds[group] = fold
    return examples.targets.new_tensor(group_folds[groups])


def list_fold_masks(examples: LabeledEmbeddings, max_fold_count: int, seed: int = 0) -> list[torch.Tensor]:
    """Return, for each fold of `assign_folds`, a mask [N] of the examples that it holds out."""
    folds = assign_folds(examples, max_fold_count, seed)
    return [folds == fold for fold in folds.unique().tolist() if fold != NEVER_HELD_OUT]


def sample_holdout(examples: LabeledEmbeddings, fraction: float) -> np.ndarray:
    """Return a mask [N] of about `fraction` of each class's groups, leaving it at least two."""
    targets, groups = examples.targets.cpu().numpy(), examples.groups.cpu().numpy()
    rng, is_held_out = np.random.default_rng(0), dict[int, bool]()
    for target in range(len(examples.labels)):
        class_groups = list(dict.fromkeys(groups[targets == target].tolist()))
        quota = math.ceil(fraction * len(class_groups)) if len(class_groups) > 2 else 0
        quota -= sum(is_held_out.get(group, False) for group in class_groups)  # shared with earlier classes
        for index in rng.permutation(len(class_groups)):
            if class_groups[index] not in is_held_out:
                is_held_out[class_groups[index]] = quota > 0
                quota -= 1
    return np.array([is_held_out[group] for group in groups.tolist()], bool)
