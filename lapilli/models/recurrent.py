"""The short causal convolution, as the module that families with recurrent layers share."""

from functools import partial

from lapilli import Matrix, nn
from lapilli.io.stored import StoredTensor
from lapilli.nn.parameters import fan_in_uniform, parameter
from lapilli.ops.recurrent.convolution import causal_conv, check_taps


class CausalConv1d(nn.Module):
    """A depthwise convolution of each token with those before it. It has `Conv1d`'s parameters."""

    weight: Matrix
    bias: Matrix | None

    def __init__(
        self, channels: int, kernel_size: int, *, bias: bool = False, activation: str | None = None
    ) -> None:
        check_taps(kernel_size)
        initial = partial(fan_in_uniform, kernel_size)
        self.weight = parameter((channels, 1, kernel_size), initial)
        self.bias = parameter((channels,), initial) if bias else None
        self.activation = activation
        self.state_shape = (kernel_size - 1, channels)

    def forward(self, x: Matrix, states: Matrix, slots: Matrix) -> Matrix:
        """The arguments are those that `Step.recurrent` gives its function."""
        weight = self.weight[:, 0]
        return causal_conv(states, x, weight, self.bias, slots, activation=self.activation)


def with_conv_axis(weight: StoredTensor) -> StoredTensor:
    """GGUF drops the middle axis of a convolution's weight `[channels, 1, kernel_size]`."""
    if len(weight.shape) != 2:
        return weight
    return weight.mapped(lambda values: values[:, None], (weight.shape[0], 1, weight.shape[1]))
