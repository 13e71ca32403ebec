"""Cases of the recurrent ops. Their sequences start anew, go on, share a state, or are padding."""

from lapilli.ops.case import Case, Input
from lapilli.ops.recurrent.convolution import causal_conv
from lapilli.ops.recurrent.delta_rule import gated_delta_rule
from lapilli.ops.recurrent.delta_scan import delta_scan

Slots = list[tuple[int, int, int]]  # see slots.py
_ROWS = 5


def _slots(slots: Slots, view: str = "") -> Input:
    return Input((len(slots), 3), "int32", view, values=slots)


def convolution(
    slots: Slots,
    length: int,
    channels: int,
    taps: int,
    *,
    dtype: str = "float32",
    view: str = "",
    bias: bool = False,
    activation: str | None = None,
) -> Case:
    return Case(
        "causal_conv",
        Input((_ROWS, taps - 1, channels)),
        Input((len(slots), length, channels), dtype, view),
        Input((channels, taps), dtype, view),
        Input((channels,), dtype, view) if bias else None,
        _slots(slots, view),
        call=causal_conv,
        activation=activation,
    )


def delta_rule(
    slots: Slots,
    length: int,
    heads: tuple[int, int],
    dims: tuple[int, int],
    *,
    dtype: str = "float32",
    view: str = "",
    gate_size: float = 2.0,
) -> Case:
    """`heads` and `dims` are those of the keys and of the values."""
    (key_heads, value_heads), (key_dim, value_dim) = heads, dims
    width = 2 * key_heads * key_dim + value_heads * value_dim
    gate = Input((len(slots), length, value_heads), dtype, view, -gate_size, gate_size)
    return Case(
        "gated_delta_rule",
        Input((_ROWS, value_heads, value_dim, key_dim)),
        Input((len(slots), length, width), dtype, view),
        gate,
        gate,
        Input((value_heads,), dtype, view, low=-5, high=1),
        Input((value_heads,), dtype, view),
        _slots(slots, view),
        call=gated_delta_rule,
    )


def scan(batch: int, chunks: int, size: int, key_dim: int, value_dim: int, view: str = "") -> Case:
    longest = key_dim**-0.5  # no key is longer than 1
    return Case(
        "delta_scan",
        Input((batch, chunks, size, key_dim), view=view, low=-longest, high=longest),
        Input((batch, chunks, size, value_dim), view=view),
        Input((batch, chunks, size), view=view, low=0, high=1),
        Input((batch, chunks, size + 1), view=view, low=-0.5, high=0),
        Input((batch, chunks, value_dim, key_dim), view=view),
        call=delta_scan,
    )


_DECODING = [(3, 0, 1), (-1, 4, 1), (3, 1, 1), (-1, -1, 0)]

CASES = [
    convolution(_DECODING, 1, 264, 4, activation="silu"),
    convolution([(2, 4, 19), (-1, 0, 2), (2, 1, 1), (2, 3, 0)], 19, 36, 4, activation="silu"),
    convolution([(1, 0, 99), (7, 9, 11)], 16, 13, 3, dtype="bfloat16", view="sliced", bias=True),
    convolution([(0, 1, 5)], 9, 8, 8, dtype="float16", view="offset", bias=True),
    delta_rule(_DECODING, 1, (1, 2), (128, 20)),
    delta_rule([(2, 4, 35), (-1, 0, 3)], 35, (1, 1), (128, 16)),
    delta_rule([(0, 3, 18), (0, 1, 0), (7, 9, 99)], 20, (2, 6), (12, 7), view="sliced"),
    delta_rule([(4, 2, 5)], 6, (2, 2), (256, 3), dtype="bfloat16", view="offset"),
    delta_rule([(4, 2, 9)], 9, (1, 3), (40, 9), dtype="float16", gate_size=120),
    scan(1, 2, 4, 128, 18),
    scan(2, 3, 3, 12, 5, "sliced"),
]
