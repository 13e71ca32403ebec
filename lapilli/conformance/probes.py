"""The small cases that try a kernel before its first use. Each is quick, and has ragged edges."""

from collections.abc import Sequence

from lapilli.ops.case import Case, Input
from lapilli.ops.fused.cases import PROJECTIONS
from lapilli.ops.quantized.cases import linear, words


def _inputs(dtype: str, *shapes: tuple[int, ...]) -> list[Input]:
    return [Input(shape, dtype) for shape in shapes]


def _attention(dtype: str, queries: int, width: int) -> Case:
    return Case(
        "attention", *_inputs(dtype, (2, queries, width), *[(1, 70, width)] * 2), causal=True
    )


_ROWS, _VECTOR = Input((9, 520)), Input((520,))
_PRODUCTS = [
    Case("linear", *_inputs("float32", (20, 24), (36, 24))),
    Case("linear", *_inputs("float16", (72, 104), (80, 104))),
    Case("linear", *_inputs("bfloat16", (72, 104), (80, 104))),
    Case("linear", *_inputs("float32", (2, 1152), (6, 1152))),
]
_QUANTIZED = [
    linear("q4_k", Input((rows, 512)), words("q4_k", 18, 512), round_inputs=True)
    for rows in (1, 40)
]
_STATISTICS = Input((9,), low=0.5)
_BACKWARD = Case("layer_norm_backward", _ROWS, _VECTOR, _ROWS, _STATISTICS, _STATISTICS)
_IMAGES = Input((2, 4, 24, 24))
_BY_FAMILY = {
    "gemm": [*_PRODUCTS, *_QUANTIZED],
    "quantized": [*_QUANTIZED, *PROJECTIONS],
    "attention": [
        _attention("float32", 40, 8),
        _attention("float16", 40, 32),
        _attention("float32", 1, 16),
    ],
    "norm": [Case("layer_norm", _ROWS, _VECTOR, _VECTOR), Case("layer_norm", Input((2, 4096)))],
    "norm_backward": [_BACKWARD],
    "norm_parameters": [
        Case("group_norm_backward", _IMAGES, 2, Input((4,)), _IMAGES, *[Input((2, 2), low=0.5)] * 2)
    ],
    "normalize": [Case("normalize", _ROWS)],
    "statistics": [Case("var", _ROWS, axis=1)],
    "softmax": [Case("softmax", _ROWS)],
    "reduce": [Case("sum", _ROWS, axis=1), Case("sum", Input((9, 512)), axis=1)],
}


def for_kernel(name: str) -> Sequence[Case]:
    """The first of these that can be made to use the kernel is the one to run."""
    return _BY_FAMILY.get(name.partition("/")[0], ())
