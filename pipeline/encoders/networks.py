"""Small convolutional networks, to train from scratch. Each builder is named after its key in `ENCODERS`."""

from itertools import pairwise

from torch import Tensor, nn

type Activation = type[nn.ReLU | nn.SiLU]

CONV4_CHANNELS = 64
MAX_FINAL_MAP_SIZE = 6  # `resnet` adds stages until its feature map is no larger
EXTRA_STAGE_CHANNELS = 128  # for the stages that `widths` does not cover


def conv4(channels: int, size: int) -> nn.Module:
    """Build the Conv-4 of Vinyals et al. 2016 and Snell et al. 2017: 64 x 1 x 1 maps from 28 pixels."""
    return nn.Sequential(_build_conv4_block(channels), *(_build_conv4_block() for _ in range(3)))


def conv4_maps(channels: int, size: int) -> nn.Module:
    """Build the Conv-4 of Sung et al. 2018, which pools only twice: 64 x 5 x 5 maps from 28 pixels."""
    return nn.Sequential(
        _build_conv4_block(channels, padding=0),
        _build_conv4_block(padding=0),
        _build_conv4_block(pool=False),
        _build_conv4_block(pool=False),
    )


def _build_conv4_block(in_channels: int = CONV4_CHANNELS, padding: int = 1, pool: bool = True) -> nn.Module:
    """Conv, BatchNorm, ReLU, max-pool. With ReLU last and no bias it is the same function, but cheaper."""
    return nn.Sequential(
        nn.Conv2d(in_channels, CONV4_CHANNELS, 3, padding=padding, bias=False),
        nn.BatchNorm2d(CONV4_CHANNELS),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.ReLU(inplace=True),
    )


def resnet(
    channels: int,
    size: int,
    widths: tuple[int, ...] = (16, 48, 96),
    embedding_dim: int = 128,
    stem_kernel_size: int = 5,
    activation: Activation = nn.ReLU,
) -> nn.Module:
    """Build a small residual network. Its stem has stride 2, since full-resolution convolutions cost most.

    Args:
        widths: The channel counts of the stem and of the stages, each of which halves the resolution.
    """
    in_channels, stage_widths = widths[0], iter(widths[1:])
    layers = [_build_conv_block(channels, in_channels, activation, stem_kernel_size, stride=2)]
    map_size = (size + stem_kernel_size % 2) // 2
    while map_size > MAX_FINAL_MAP_SIZE:
        out_channels = next(stage_widths, EXTRA_STAGE_CHANNELS)
        layers.append(_build_conv_block(in_channels, out_channels, activation, pool=True))
        layers.append(ResidualConv(out_channels, activation))
        in_channels, map_size = out_channels, map_size // 2
    return nn.Sequential(*layers, LinearProjection(in_channels * map_size**2, embedding_dim))


def _build_conv_block(
    in_channels: int,
    out_channels: int,
    activation: Activation,
    kernel_size: int = 3,
    stride: int = 1,
    pool: bool = False,
) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),  # first, so that BatchNorm has a quarter of the work
        nn.BatchNorm2d(out_channels),
        activation(inplace=True),
    )


class ResidualConv(nn.Module):
    """One convolution block with an identity shortcut."""

    def __init__(self, channels: int, activation: Activation) -> None:
        super().__init__()
        self.branch = _build_conv_block(channels, channels, activation)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.branch(maps)


class LinearProjection(nn.Module):
    """Project a whole feature map to [N, embedding_dim, 1, 1]. Unlike pooling, this keeps the layout."""

    def __init__(self, in_features: int, embedding_dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, embedding_dim, bias=False)
        self.norm = nn.BatchNorm1d(embedding_dim, affine=False)

    def forward(self, maps: Tensor) -> Tensor:
        return self.norm(self.linear(maps.movedim(1, -1).flatten(1)))[..., None, None]


def resnet12(channels: int, size: int, widths: tuple[int, ...] = (16, 40, 80, 160)) -> nn.Module:
    """Build the ResNet-12 of the few-shot literature, by default at a quarter of its usual widths."""
    blocks = (ResNet12Block(*channel_counts) for channel_counts in pairwise((channels, *widths)))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1))


class ResNet12Block(nn.Module):
    """Three convolutions with a projection shortcut, followed by 2 x 2 max pooling."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()

        def build_conv_norm(channels: int, kernel_size: int) -> nn.Module:
            convolution = nn.Conv2d(channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))

        activation = nn.LeakyReLU(0.1, inplace=True)
        self.branch = nn.Sequential(
            *(build_conv_norm(in_channels, 3), activation),
            *(build_conv_norm(out_channels, 3), activation),
            build_conv_norm(out_channels, 3),
        )
        self.shortcut = build_conv_norm(in_channels, 1)
        self.end = nn.Sequential(nn.MaxPool2d(2), activation)

    def forward(self, maps: Tensor) -> Tensor:
        return self.end(self.branch(maps) + self.shortcut(maps))


def pixels(channels: int, size: int) -> nn.Module:
    """Build the raw-pixel baseline, which has no parameters."""
    return nn.Identity()
