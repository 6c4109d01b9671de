"""The encoders that start untrained. To add one, write its file and give it a line here.

Each is built from the images' channels and size, and takes images [N, channels, size, size] in 0..1
to feature maps [N, C, height, width] or vectors [N, D]. Any other name is a pretrained model.
"""

from collections.abc import Callable
from functools import partial

from torch import nn

from .equivariant import equivariant
from .networks import conv4, conv4_maps, pixels, resnet, resnet12

# Where an encoder needs fewer episodes than the usual 4,000, or has time for no more.
EPISODES = {"equivariant": 2500, "resnet12": 1200}

ENCODERS: dict[str, Callable[[int, int], nn.Module]] = {
    "equivariant": equivariant,
    "equivariant_wide": partial(equivariant, widths=(32, 96, 192)),
    "resnet": resnet,
    "resnet_wide": partial(resnet, widths=(24, 64, 128)),
    "resnet12": resnet12,
    "resnet12_full": partial(resnet12, widths=(64, 160, 320, 640)),
    "conv4": conv4,
    "conv4_maps": conv4_maps,
    "pixels": pixels,
}
