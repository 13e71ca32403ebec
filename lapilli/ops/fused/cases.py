"""Cases of the ops that capture fuses. `parts` is written as `parts.py` describes."""

from typing import Any

from lapilli.engine.call import apply
from lapilli.engine.contract import REGISTRY
from lapilli.engine.matrix import Matrix
from lapilli.ops.case import Case, Input
from lapilli.ops.elementwise.cases import SPECIAL
from lapilli.ops.quantized.cases import words
from lapilli.ops.quantized.formats import FORMATS


def _part(name: str, *operands: int | str | None, **attributes: Any) -> tuple[Any, ...]:
    return name, operands, tuple(attributes.items())


def _cases(
    label: str, op: str, parts: list[tuple[Any, ...]], *calls: tuple[Input, ...], **choices: str
) -> list[Case]:
    def call(*inputs: Matrix) -> Any:
        results = apply(REGISTRY[op], inputs, {"parts": tuple(parts)})
        return results[0] if len(results) == 1 else results

    return [Case(f"{op}_{label}", *inputs, call=call, choices=choices) for inputs in calls]


def _conv(*operands: int | None, groups: int = 1) -> tuple[Any, ...]:
    geometry = {"stride": (1, 1), "dilation": (1, 1), "padding": (1, 1, 1, 1), "groups": groups}
    return _part("conv2d", *operands, **geometry, activation=None)


def _inputs(*shapes: tuple[int, ...], dtype: str = "float32") -> tuple[Input, ...]:
    return tuple(Input(shape, dtype) for shape in shapes)


def _statistics(channels: int, dtype: str = "float32") -> tuple[Input, Input]:
    return Input((channels,), dtype), Input((channels,), dtype, low=0.2)


def _linear(
    *operands: int | None, format: str = "", width: int = 96, **options: bool
) -> tuple[Any, ...]:
    if not format:
        return _part("linear", *operands, activation=None, **options)
    blocks = {"format": format, "width": width}
    return _part("quantized_linear", *operands, activation=None, **blocks, **options)


def _rope(*operands: int | None, interleaved: bool = False) -> tuple[Any, ...]:
    return _part("rope", *operands, base=1e4, interleaved=interleaved)


def _norm(*operands: int | None) -> tuple[Any, ...]:
    return _part("rms_norm", *operands, eps=1e-5, begin_axis=-1)


PROJECTIONS = _cases(
    "three",
    "fused_projections",
    [
        _norm(0, 1),
        _linear(7, 2, 5, format="q5_1"),
        _linear(7, 3, None),
        _linear(7, 4, 6, format="q8_0"),
    ],
    (
        *_inputs((3, 1, 96), (96,)),
        *(words("q5_1", 37, 96), Input((8, 96), "bfloat16"), words("q8_0", 6, 96)),
        *_inputs((37,), (6,)),
    ),
)
ROUNDED_PROJECTIONS = [
    *_cases(
        "three_rounded",
        "fused_projections",
        [
            _norm(0, 1),
            _linear(6, 2, 5, format="q4_k", width=512, round_inputs=True),
            _linear(6, 3, None, format="q5_0", width=512, round_inputs=True),
            _linear(6, 4, None, format="q6_k", width=512, round_inputs=True),
        ],
        (
            *_inputs((3, 512), (512,)),
            words("q4_k", 37, 512, deviation=0.01),
            *(words("q5_0", 8, 512), words("q6_k", 6, 512), Input((37,))),
        ),
    ),
    *_cases(
        "gated_rounded",
        "fused_projections",
        [
            _norm(0, 1),
            *(_linear(4, at, None, format="q4_0", width=320, round_inputs=True) for at in (2, 3)),
            _part("silu", 5),
            _part("multiply", 7, 6),
        ],
        (*_inputs((1, 320), (320,)), *[words("q4_0", 10, 320, deviation=0.04)] * 2),
    ),
]


def _quantized_projections(formats: tuple[str, ...]) -> list[Case]:
    """Return a decoder's q, k and v projections, each of which has a block format of its own."""
    parts = [_linear(0, at, None, format=name, width=256) for at, name in enumerate(formats, 1)]
    inputs = (Input((1, 256)), *(words(name, 6, 256) for name in formats))
    return _cases("_".join(formats), "fused_projections", parts, inputs)


# The last group is filled up from the start, since a lone product is not fused.
FORMAT_GROUPS = [(*FORMATS, *FORMATS)[at : at + 3] for at in range(0, len(FORMATS), 3)]
LINEARS = [
    *_cases(
        "three",
        "fused_linears",
        [
            _norm(0, 1),
            _linear(6, 2, 5, format="q5_1", round_inputs=True),
            _linear(6, 3, None, format="q8_0", round_inputs=True),
            _linear(6, 4, None, format="q8_0", round_inputs=True),
        ],
        (
            *_inputs((2, 7, 96), (96,)),
            *(words("q5_1", 37, 96), words("q8_0", 12, 96), words("q8_0", 9, 96), Input((37,))),
        ),
    ),
    *_cases(
        "gated",
        "fused_linears",
        [
            _norm(0, None),
            *(_linear(3, weight, None, round_inputs=True) for weight in (1, 2)),
            *(_part("silu", 4), _part("multiply", 6, 5)),
        ],
        (Input((11, 40), view="transposed"), *_inputs((35, 40), (35, 40), dtype="float16")),
    ),
]
# A cache, k, the positions, v, the slots, q, and perhaps frequencies for a part of each head.
_POSITIONS, _SLOTS = Input((3, 1), "int32", low=0, high=99), Input((3,), "int32", values=[5, -1, 2])
ROPE_WRITES = [
    *_cases(
        "keys",
        "fused_rope_write",
        [_rope(1, 2, None), _part("cache_write", 0, 5, 3, 4)],
        (Input((2, 4, 64), "float16"), Input((3, 2, 16)), _POSITIONS, Input((3, 2, 16)), _SLOTS),
    ),
    *_cases(
        "rounded",
        "fused_rope_write",
        [
            *(_rope(1, 2, None), _part("cache_write", 0, 6, 3, 4), _rope(5, 2, None)),
            _part("copy", 8, dtype="float16"),
        ],
        (
            *(Input((2, 4, 64), "float16"), Input((3, 2, 16)), _POSITIONS),
            *(Input((3, 2, 16)), _SLOTS, Input((3, 6, 16))),
        ),
    ),
    *(
        case
        for label, interleaved in (("partial", False), ("interleaved", True))
        for case in _cases(
            label,
            "fused_rope_write",
            [
                _rope(1, 2, 6, interleaved=interleaved),
                _part("cache_write", 0, 7, 3, 4),
                _rope(5, 2, 6, interleaved=interleaved),
            ],
            (
                *(Input((2, 4, 56)), Input((3, 1, 28)), _POSITIONS, Input((3, 1, 28))),
                *(_SLOTS, Input((3, 2, 28)), Input((8,), low=0, high=1)),
            ),
        )
    ),
]
_NUMBER = (None, "float")
CASES = [
    *PROJECTIONS,
    *ROUNDED_PROJECTIONS,
    *LINEARS,
    *ROPE_WRITES,
    *_cases(
        "widened",
        "fused_quantized_linear",
        [
            _part("copy", 0, dtype="float32"),
            _linear(3, 1, None, format="q8_0", round_inputs=True),
            _part("add", 4, 2),
        ],
        (Input((10, 96), "float16"), words("q8_0", 12, 96), Input((10, 12))),
    ),
    *(case for formats in FORMAT_GROUPS for case in _quantized_projections(formats)),
    *_cases(
        "gated",
        "fused_projections",
        [_linear(0, 1, None), _linear(0, 2, None), _part("silu", 3), _part("multiply", 5, 4)],
        (Input((1, 64), "float16", "offset"), *_inputs((35, 64), (35, 64))),
        (Input((2, 4096), low=0), *[Input((6, 4096), "float16", low=0, high=0.001)] * 2),
    ),
    *_cases(
        "keys",
        "fused_rope_scatter",
        [_rope(1, 2, None), _part("scatter", 0, 4, 3)],
        (
            *(Input((7, 3, 12), "float16"), Input((2, 3, 3, 12))),
            *(Input((2, 3, 1), "int32", low=0, high=99), Input((2, 3), "int32", low=-7, high=7)),
        ),
    ),
    *_cases(
        "residual_gelu",
        "fused_linear",
        [_part("linear", 0, 1, 2, activation=None), _part("add", 4, 3), _part("gelu", 5)],
        _inputs((2, 9, 20), (13, 20), (13,), (2, 9, 13)),
    ),
    *_cases(
        "norm",
        "fused_linear",
        [
            _part("linear", 0, 1, None, activation=None),
            _part("batch_norm", 4, 2, 3, None, None, eps=1e-5),
        ],
        (*_inputs((11, 12), (5, 12), dtype="float16"), *_statistics(5, "float16")),
    ),
    *_cases(
        "bias_residual",
        "fused_matmul",
        [_part("matmul", 0, 1), _part("add", 4, 2), _part("add", 5, 3)],
        (*_inputs((2, 5, 7), (2, 7, 9), (9,)), Input((2, 5, 9), view="transposed")),
    ),
    *_cases(
        "norm_residual_relu",
        "fused_conv2d",
        [
            _conv(0, 1, 2),
            _part("batch_norm", 8, 3, 4, 5, 6, eps=1e-5),
            _part("add", 9, 7),
            _part("relu", 10),
        ],
        (
            *_inputs((2, 3, 5, 7), (10, 3, 3, 3), (10,)),
            *_statistics(10),
            *_inputs((10,), (10,), (2, 10, 5, 7)),
        ),
        (
            *_inputs((1, 12, 10, 10), (64, 12, 3, 3), (64,)),
            *_statistics(64),
            *_inputs((64,), (64,), (1, 64, 10, 10)),
        ),
    ),
    *_cases(
        "winograd",
        "fused_conv2d",
        [
            _conv(0, 1, None),
            _part("batch_norm", 5, 2, 3, None, None, eps=1e-5),
            _part("add", 6, 4),
        ],
        (*_inputs((2, 6, 6, 8), (5, 6, 3, 3)), *_statistics(5), Input((2, 5, 6, 8))),
        winograd="2",
    ),
    *_cases(
        "depthwise",
        "fused_conv2d",
        [
            _conv(0, 1, None, groups=3),
            _part("add", 6, 2),
            _part("batch_norm", 7, 3, 4, None, None, eps=1e-5),
            _part("add", 8, 5),
        ],
        (*_inputs((1, 3, 4, 6), (3, 1, 3, 3), (3, 1, 1)), *_statistics(3), Input((1, 3, 4, 6))),
    ),
    *_cases(
        "layer",
        "fused_norm",
        [_part("add", 0, 1), _part("layer_norm", 4, 2, 3, eps=1e-5, begin_axis=-1)],
        _inputs((2, 3, 40), (2, 3, 40), (40,), (40,)),
        _inputs((3, 13), (2, 3, 13), (13,), (13,), dtype="float16"),
    ),
    *_cases(
        "rms_with_stats",
        "fused_norm",
        [_part("add", 0, 1), _part("rms_norm_with_stats", 3, 2, eps=1e-6, begin_axis=-1)],
        _inputs((5, 24), (5, 24), (24,), dtype="bfloat16"),
    ),
    *_cases(
        "scaled_sum",
        "fused_elementwise",
        [_part("multiply", 0, "0.3", kinds=_NUMBER), _part("add", 2, 1)],
        _inputs((7, 12), (12,)),
        (Input((16, 1), values=SPECIAL), Input((16,), values=SPECIAL)),
    ),
    *_cases(
        "rounding",
        "fused_elementwise",
        [
            _part("copy", 0, dtype="bfloat16"),
            _part("multiply", 1, 1),
            _part("subtract", 2, 0),
            _part("copy", 3, dtype="int32"),
            _part("greater", 4, "1", kinds=(None, "int")),
            _part("where", 5, 3, "-inf", kinds=(None, None, "float")),
        ],
        (Input((5, 7), view="transposed", low=-3, high=3),),
    ),
]
