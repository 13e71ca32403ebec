"""ResNet, under timm's and torchvision's names for its modules."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import lapilli as lp
from lapilli import Matrix, nn, ops
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.config import Config

BASIC, BOTTLENECK = (3, 3), (1, 3, 1)  # the kernel sizes of a block's convolutions
_SIZES = {
    "resnet18": (BASIC, (2, 2, 2, 2)),
    "resnet34": (BASIC, (3, 4, 6, 3)),
    "resnet50": (BOTTLENECK, (3, 4, 6, 3)),
    "resnet101": (BOTTLENECK, (3, 4, 23, 3)),
    "resnet152": (BOTTLENECK, (3, 8, 36, 3)),
}
# timm's model_args that matter only in training or show in the weights' shapes, and the values
# that the others must have.
_FREE_ARGUMENTS = (
    "num_classes in_chans drop_rate drop_path_rate drop_block_rate zero_init_last img_size "
    "base_width stem_width channels"
)
_STANDARD_ARGUMENTS = {
    "global_pool": "avg",
    "output_stride": 32,
    "cardinality": 1,
    "stem_type": "",
    "replace_stem_pool": False,
    "avg_down": False,
    "down_kernel_size": 1,
}


@dataclass(frozen=True)
class ResNetConfig:
    kernel_sizes: tuple[int, ...]
    depths: tuple[int, ...]  # the blocks in each stage
    in_channels: int = 3
    num_classes: int = 1000
    widths: Mapping[str, int] = field(default_factory=dict)  # by path, if not the paper's

    def with_widths_of(self, tensors: Checkpoint) -> "ResNetConfig":
        filters = {name: tensor.shape[0] for name, tensor in tensors.items() if tensor.shape}
        return replace(self, widths={n.removesuffix(".weight"): c for n, c in filters.items() if c})


def _convolution(in_channels: int, out_channels: int, size: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, size, stride, size // 2, bias=False)


class Block(nn.Module):
    """Convolutions `conv1`, `conv2` and so on, each with its batch norm, beside a shortcut."""

    def __init__(
        self, in_channels: int, widths: list[int], kernel_sizes: tuple[int, ...], stride: int
    ) -> None:
        self.depth, channels = len(widths), in_channels
        for index, (width, size) in enumerate(zip(widths, kernel_sizes, strict=True)):
            own_stride = stride if index == kernel_sizes.index(3) else 1
            setattr(self, f"conv{index + 1}", _convolution(channels, width, size, own_stride))
            setattr(self, f"bn{index + 1}", nn.BatchNorm2d(width))
            channels = width
        self.downsample = None
        if stride != 1 or in_channels != channels:
            projection = _convolution(in_channels, channels, 1, stride)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(channels))

    def forward(self, x: Matrix) -> Matrix:
        shortcut = x if self.downsample is None else self.downsample(x)
        for number in range(1, self.depth + 1):
            x = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(x))
            x = ops.relu(x + shortcut if number == self.depth else x)
        return x


class GlobalPool(nn.Module):
    """The float32 mean of each channel."""

    def forward(self, x: Matrix) -> Matrix:
        images, channels, height, width = x.shape
        means = ops.mean(x.reshape(images, channels, height * width), axis=2)
        return means if means.dtype == lp.float32 else means.astype(lp.float32)


class ResNet(nn.Module):
    architectures: ClassVar[tuple[str, ...]] = tuple(_SIZES)  # in timm's config.json
    unused: ClassVar[tuple[str, ...]] = (r"\.num_batches_tracked$",)

    def __init__(self, config: ResNetConfig) -> None:
        channels = config.widths.get("conv1", 64)
        self.conv1 = _convolution(config.in_channels, channels, size=7, stride=2)
        self.bn1, self.act1 = nn.BatchNorm2d(channels), nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.stages = [f"layer{stage + 1}" for stage in range(len(config.depths))]
        for stage, (name, depth) in enumerate(zip(self.stages, config.depths, strict=True)):
            base, blocks = 64 << stage, nn.Sequential()
            usual = (base, base, 4 * base) if config.kernel_sizes == BOTTLENECK else (base, base)
            for index in range(depth):
                widths = [
                    config.widths.get(f"{name}.{index}.conv{number}", width)
                    for number, width in enumerate(usual, start=1)
                ]
                stride = 2 if stage > 0 and index == 0 else 1
                blocks.append(Block(channels, widths, config.kernel_sizes, stride))
                channels = widths[-1]
            setattr(self, name, blocks)
        self.global_pool, self.fc = GlobalPool(), nn.Linear(channels, config.num_classes)

    def forward(self, pixels: Matrix) -> Any:
        """The float32 logits of normalised pixels `[N, C, H, W]`."""
        dtype = self.conv1.weight.dtype
        x = pixels if pixels.dtype == dtype else pixels.astype(dtype)
        x = self.maxpool(self.act1(self.bn1(self.conv1(x))))
        for name in self.stages:
            x = getattr(self, name)(x)
        return self.fc(self.global_pool(x))

    @classmethod
    def config_from_timm(cls, settings: Config, in_channels: int, num_classes: int) -> ResNetConfig:
        arguments = dict(settings.section("model_args").items())
        Config(arguments, f"{settings.origin}: model_args").refuse_unknown(
            _FREE_ARGUMENTS, _STANDARD_ARGUMENTS
        )
        settings.choice("global_pool", ("avg",), "the global_pool", "avg")
        return ResNetConfig(*_SIZES[settings.get("architecture", str)], in_channels, num_classes)
