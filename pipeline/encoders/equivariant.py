"""A group-equivariant CNN (Cohen and Welling 2016) for D4, the eight rotations and reflections of a square.

Each filter has one tied copy per group element. Rotating an image then only permutes its embedding, so 6
and 9 stay distinct, but what is learned about a stroke in one orientation applies to all the others.
"""

from functools import cache, reduce

import torch
from torch import Tensor, nn

from .networks import resnet

GROUP_ORDER = 8
EMBEDDING_DIM = 256


def equivariant(channels: int, size: int, widths: tuple[int, ...] = (16, 48, 96)) -> nn.Module:
    """Build `resnet` with its weights tied over D4. Each of `widths` must be a multiple of 8."""
    # With a stride of 2, only a kernel of even size samples the image symmetrically.
    network = resnet(channels, size, widths, EMBEDDING_DIM, stem_kernel_size=6, activation=nn.SiLU)
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    for index, convolution in enumerate(convolutions):
        out_channels, in_channels, kernel_size, _ = convolution.weight.shape
        indices = _compute_tied_indices(out_channels, in_channels, kernel_size, is_lifting=index == 0)
        _tie_weights(convolution, indices)
    # The linear layer is one more convolution, whose kernel covers the whole channels-last feature map.
    [linear] = (module for module in network.modules() if isinstance(module, nn.Linear))
    map_channels = convolutions[-1].out_channels
    map_size = round((linear.in_features / map_channels) ** 0.5)
    _tie_weights(linear, _compute_tied_indices(EMBEDDING_DIM, map_channels, map_size).movedim(1, -1))
    return network


def _compute_tied_indices(
    out_channels: int, in_channels: int, kernel_size: int, is_lifting: bool = False
) -> Tensor:
    """Return the index of each weight's free parameter, [out_channels, in_channels, height, width].

    The lifting layer takes the image. In later layers the input channels come in blocks of eight, which a
    group element also permutes.
    """
    parameter_count = out_channels // GROUP_ORDER * in_channels * kernel_size**2
    base_filters = torch.arange(parameter_count).view(-1, in_channels, kernel_size, kernel_size)
    blocks = None if is_lifting else base_filters.unflatten(1, (-1, GROUP_ORDER))
    orbit = []
    for element in range(GROUP_ORDER):
        filters = base_filters if blocks is None else blocks[:, :, _get_permutation(element)].flatten(1, 2)
        orbit.append(_transform_filters(filters, element))
    return torch.stack(orbit, dim=1).flatten(0, 1)


def _tie_weights(layer: nn.Conv2d | nn.Linear, indices: Tensor) -> None:
    """Make tied weights equal, and give each their mean gradient. The forward pass costs nothing extra."""
    with torch.no_grad():
        layer.weight.copy_(layer.weight.flatten()[indices].reshape_as(layer.weight))
    indices = indices.flatten()
    orbits = indices.argsort(stable=True).view(-1, GROUP_ORDER).T.flatten()
    get_tables = cache(lambda device: (indices.to(device), orbits.to(device)))
    layer.weight.register_hook(lambda gradient: _average_gradient(gradient, *get_tables(gradient.device)))


def _average_gradient(gradient: Tensor, indices: Tensor, orbits: Tensor) -> Tensor:
    """`indices` maps weights to free parameters. `orbits` is its inverse, [GROUP_ORDER * parameters]."""
    # Gather instead of `index_add`, whose deterministic CUDA kernel sorts the indices on every call.
    sums = reduce(torch.add, gradient.flatten().index_select(0, orbits).view(GROUP_ORDER, -1))
    return (sums / GROUP_ORDER).index_select(0, indices).view_as(gradient)


def _transform_filters(filters: Tensor, element: int) -> Tensor:
    """Elements 0 to 3 rotate by multiples of 90 degrees, and 4 to 7 also reflect."""
    rotated = filters.rot90(element % 4, (-2, -1))
    return rotated.flip(-1) if element >= 4 else rotated


@cache
def _get_permutation(element: int) -> list[int]:
    """Return, for each group element g, the element h such that applying h and then `element` gives g."""
    squares = [_transform_filters(torch.arange(4).view(2, 2), other) for other in range(GROUP_ORDER)]
    composed = [_transform_filters(square, element).tolist() for square in squares]
    return [composed.index(square.tolist()) for square in squares]
