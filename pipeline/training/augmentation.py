"""Batched data augmentation. Images are float [N, C, H, W] in 0..1.

The `sample_*` functions draw parameters on the host, and the others apply them on the device.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.errors import InputError, summarize_error

type Transform = Callable[[Tensor], Tensor]  # a user's augmentation of one image, [C, H, W] in 0..1

MESH_SIZE = 4  # control points per side of a warp

# Drawings: the maximum change of each entry of the affine matrix (scale, shear and translation), and the
# standard deviation of each control point's elastic displacement. An image spans -1..1.
MAX_AFFINE_JITTER = np.array([[0.105, 0.125, 0.07], [0.125, 0.105, 0.07]])
ELASTIC_STD = 0.06

MIN_CROP_SCALE = 0.7  # relative to each side of a photo
COLOR_JITTER_RANGE = (0.8, 1.2)  # factors for brightness and contrast

MAX_SPLICE_OFFSET = 0.15  # distance of the dividing line from the image's center
SPLICE_EDGE_SLOPE = 8  # blends over about two pixels of a 32-pixel image

MAX_TRANSFORM_OVERSHOOT = 0.9  # beyond 0..1: admits additive noise, but not normalization to -1..1


def apply_transform(transform: Transform, pixels: np.ndarray) -> Tensor:
    """Call a user's transform on each uint8 image of [N, H, W, C], and return float [N, H, W, C] in 0..255.

    Raises:
        InputError: If the transform does not map a tensor to one of the same shape and range.
    """
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    requirement = (
        f"transform must map a float tensor of shape {list(images.shape[1:])} in 0..1 to another such tensor"
    )
    try:
        results = [transform(image) for image in images]
    except TypeError as error:
        raise InputError(f"{requirement}, so omit any ToTensor ({summarize_error(error)})") from error
    for result in results:
        if not isinstance(result, Tensor) or result.shape != images.shape[1:]:
            description = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise InputError(f"{requirement}, but it returned {description}")
    batch = torch.stack(results).float()
    low, high = batch.aminmax()
    if not -MAX_TRANSFORM_OVERSHOOT <= low <= high <= 1 + MAX_TRANSFORM_OVERSHOOT:
        raise InputError(
            f"{requirement}, but it returned values from {low:.3g} to {high:.3g}; omit any Normalize, "
            "since validation and test images are not transformed"
        )
    return batch.permute(0, 2, 3, 1) * 255


def sample_drawing_warps(rng: np.random.Generator, image_count: int) -> np.ndarray:
    """Sample meshes for `warp_images`: affine jitter plus elastic distortion."""
    affine_matrices = np.eye(2, 3) + MAX_AFFINE_JITTER * rng.uniform(-1, 1, (image_count, 2, 3))
    displacements = rng.normal(0, ELASTIC_STD, (image_count, 2, MESH_SIZE, MESH_SIZE))
    return _transform_mesh(affine_matrices) + displacements


def sample_photo_warps(rng: np.random.Generator, image_count: int) -> np.ndarray:
    """Sample meshes for `warp_images`: a random resized crop and a horizontal flip."""
    crop_scales = rng.uniform(MIN_CROP_SCALE, 1, (image_count, 2))
    affine_matrices = np.zeros((image_count, 2, 3))
    affine_matrices[:, 0, 0] = crop_scales[:, 0] * rng.choice([-1, 1], image_count)  # -1 flips
    affine_matrices[:, 1, 1] = crop_scales[:, 1]
    affine_matrices[:, :, 2] = (1 - crop_scales) * rng.uniform(-1, 1, (image_count, 2))  # inside the image
    return _transform_mesh(affine_matrices)


def _transform_mesh(affine_matrices: np.ndarray) -> np.ndarray:
    x, y = np.meshgrid(*[np.linspace(-1, 1, MESH_SIZE)] * 2)
    return np.tensordot(affine_matrices, [x, y, np.ones_like(x)], 1)


def warp_images(images: Tensor, meshes: Tensor) -> Tensor:
    """Resample each image at its mesh of source coordinates, [N, 2, MESH_SIZE, MESH_SIZE]."""
    # In deterministic mode on CUDA, `F.interpolate` replaces this kernel by dozens, for the sake of a
    # backward pass that is not needed here.
    grid = torch.ops.aten.upsample_bilinear2d(meshes, images.shape[2:], align_corners=True)
    warped = F.grid_sample(images, grid.movedim(1, -1), align_corners=True)
    return torch.empty_like(images).copy_(warped)  # restores channels-last, even with one channel


def sample_color_factors(rng: np.random.Generator, image_count: int) -> np.ndarray:
    """Sample the brightness and contrast factors for `jitter_colors`, [2, N, 1, 1, 1]."""
    return rng.uniform(*COLOR_JITTER_RANGE, (2, image_count, 1, 1, 1))


def jitter_colors(images: Tensor, factors: Tensor) -> Tensor:
    """Scale each image's contrast and brightness."""
    brightness, contrast = factors
    mean = images.mean((1, 2, 3), keepdim=True)
    return ((mean + contrast * (images - mean)) * brightness).clamp(0, 1)


def sample_splice_masks(rng: np.random.Generator, class_count: int, image_size: int) -> np.ndarray:
    """Sample a soft half-plane mask for each class to splice, [class_count, 1, 1, H, W]."""
    y, x = np.meshgrid(*[np.linspace(-1, 1, image_size)] * 2, indexing="ij")
    angles = rng.uniform(-np.pi, np.pi, (class_count, 1, 1, 1, 1))
    offsets = rng.uniform(-MAX_SPLICE_OFFSET, MAX_SPLICE_OFFSET, angles.shape)
    signed_distances = np.cos(angles) * x + np.sin(angles) * y + offsets
    return (0.5 + SPLICE_EDGE_SLOPE * signed_distances).clip(0, 1)


def splice_classes(images: Tensor, n_way: int, masks: Tensor) -> Tensor:
    """Replace an episode's first classes by synthetic ones, each blended with the next class under its mask.

    Args:
        images: [n_way * images per class, C, H, W], ordered by class.
        n_way: The number of classes.
        masks: From `sample_splice_masks`, fewer than `n_way`. All images of a class share one.
    """
    by_class, class_count = images.unflatten(0, (n_way, -1)), len(masks)
    blended = by_class[:class_count].lerp(by_class[1 : class_count + 1], masks).flatten(0, 1)
    result = images.clone()
    result[: len(blended)] = blended
    return result
