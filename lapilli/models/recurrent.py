"""The short causal convolution, as the module that families with recurrent layers share."""

from functools import partial

from lapilli import Matrix, nn
from lapilli.generate.specs import conv_state
from lapilli.generate.step import Step
from lapilli.io.stored import StoredTensor
from lapilli.nn.parameters import fan_in_uniform, parameter


class CausalConv1d(nn.Module):
    """A depthwise convolution of each token with those before it. It has `Conv1d`'s parameters."""

    weight: Matrix
    bias: Matrix | None

    def __init__(
        self, channels: int, kernel_size: int, *, bias: bool = False, activation: str | None = None
    ) -> None:
        self.state_shape = conv_state(channels, kernel_size)
        initial = partial(fan_in_uniform, kernel_size)
        self.weight = parameter((channels, 1, kernel_size), initial)
        self.bias = parameter((channels,), initial) if bias else None
        self.activation = activation

    def forward(self, x: Matrix, step: Step, layer: int) -> Matrix:
        return step.causal_conv(layer, x, self.weight[:, 0], self.bias, self.activation)


def with_conv_axis(weight: StoredTensor) -> StoredTensor:
    """GGUF drops the middle axis of a convolution's weight `[channels, 1, kernel_size]`."""
    if len(weight.shape) != 2:
        return weight
    return weight.mapped(lambda values: values[:, None], (weight.shape[0], 1, weight.shape[1]))
