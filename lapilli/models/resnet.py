"""ResNet, under timm's and torchvision's names for its weights."""

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.models.files import Config
from lapilli.models.layers import ConvNorm, Linear
from lapilli.models.weights import Weights

_BASIC, _BOTTLENECK = (3, 3), (1, 3, 1)
Architecture = tuple[tuple[int, ...], tuple[int, ...]]  # a block's kernel sizes; blocks per stage
ARCHITECTURES: dict[str, Architecture] = {
    "resnet18": (_BASIC, (2, 2, 2, 2)),
    "resnet34": (_BASIC, (3, 4, 6, 3)),
    "resnet50": (_BOTTLENECK, (3, 4, 6, 3)),
    "resnet101": (_BOTTLENECK, (3, 4, 23, 3)),
    "resnet152": (_BOTTLENECK, (3, 8, 36, 3)),
}
_STANDARD = {"global_pool": "avg", "output_stride": 32, "cardinality": 1, "stem_type": ""}
_STANDARD |= {"replace_stem_pool": False, "avg_down": False, "down_kernel_size": 1}


def read_architecture(config: Config) -> Architecture:
    name = str(
        config.raw("architecture") or config.raw("architectures") or config.raw("model_type")
    )
    if name not in ARCHITECTURES:
        raise lp.UnsupportedError(
            f"{config.origin}: ImageClassifier does not know the architecture {name}; "
            f"it knows timm's {', '.join(ARCHITECTURES)}"
        )
    # These matter only in training, or show in the weights' shapes.
    free = "num_classes in_chans drop_rate drop_path_rate drop_block_rate zero_init_last img_size"
    Config(
        dict(config.section("model_args").items()), f"{config.origin}: model_args"
    ).refuse_unknown(f"{free} base_width stem_width channels", _STANDARD)
    if config.raw("global_pool") not in (None, "avg"):
        raise lp.UnsupportedError(
            f"{config.origin}: ImageClassifier knows only the global_pool avg"
        )
    return ARCHITECTURES[name]


class ResNet:
    def __init__(
        self, weights: Weights, architecture: Architecture, channels: int, classes: int
    ) -> None:
        sizes, depths = architecture
        self._dtype = weights.dtype
        self._stem = ConvNorm(weights, "conv1", "bn1", channels, size=7, stride=2)
        self._blocks: dict[str, _Block] = {}
        channels = self._stem.channels
        for stage, depth in enumerate(depths, start=1):
            for index in range(depth):
                name = f"layer{stage}.{index}"
                stride = 2 if stage > 1 and index == 0 else 1
                self._blocks[name] = _Block(weights, name, sizes, channels, stride)
                channels = self._blocks[name].channels
        self._classifier = Linear(weights, "fc", inputs=channels, outputs=classes)

    def forward(self, pixels: Matrix) -> Matrix:
        """[N, C, H, W] to float32 logits."""
        scope = pixels.engine.scope
        with scope("stem"):
            x = pixels if pixels.dtype == self._dtype else pixels.astype(self._dtype)
            x = ops.max_pool2d(ops.relu(self._stem(x)), 3, stride=2, padding=1)
        for name, block in self._blocks.items():
            with scope(name):
                x = block(x)
        with scope("head"):
            images, channels, height, width = x.shape
            x = ops.mean(x.reshape(images, channels, height * width), axis=2)
            return self._classifier(x if x.dtype.name == "float32" else x.astype("float32"))


class _Block:
    def __init__(
        self, weights: Weights, name: str, sizes: tuple[int, ...], inputs: int, stride: int
    ) -> None:
        self._steps: list[ConvNorm] = []
        self.channels = inputs
        for index, size in enumerate(sizes):
            conv, norm = f"{name}.conv{index + 1}", f"{name}.bn{index + 1}"
            step = stride if index == sizes.index(3) else 1
            self._steps.append(ConvNorm(weights, conv, norm, self.channels, size, step))
            self.channels = self._steps[-1].channels
        self._shortcut = None
        if stride != 1 or inputs != self.channels:
            conv, norm = f"{name}.downsample.0", f"{name}.downsample.1"
            self._shortcut = ConvNorm(weights, conv, norm, inputs, 1, stride)

    def __call__(self, x: Matrix) -> Matrix:
        shortcut = x if self._shortcut is None else self._shortcut(x)
        for step in self._steps[:-1]:
            x = ops.relu(step(x))
        return ops.relu(self._steps[-1](x) + shortcut)
