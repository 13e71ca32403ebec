"""Cases of the norms, their gradients, softmax and cross-entropy."""

from math import inf, nan

from lapilli.ops.case import Case, Input
from lapilli.ops.reduce.statistics import class_losses


def _affine(*shape: int, dtype: str = "float32") -> tuple[Input, Input]:
    return Input(shape, dtype), Input(shape, dtype)


def _far(*shape: int) -> Input:
    return Input(shape, low=1e4 - 1, high=1e4 + 1)


def _running(channels: int) -> tuple[Input, Input]:
    return Input((channels,)), Input((channels,), low=0.01)


def _statistics(*shape: int, centre: float = 0) -> tuple[Input, Input]:
    return Input(shape, low=centre - 1, high=centre + 1), Input(shape, low=0.5)


_SPECIAL = [[777] * 5, [0] * 5, [1e4, 0, 1, 0, 1], [1, inf, 2, 3, 4], [1, 2, 3, 4, nan]]

# Between them they take each mapping of `channels.glsl`.
_FORWARD = [
    Case("layer_norm", Input((67, 96)), *_affine(96)),
    Case("layer_norm", Input((5, 5), values=_SPECIAL)),
    Case(
        "layer_norm_with_stats",
        Input((2, 3, 7), "float16", "offset"),
        Input((3, 7), "bfloat16", "transposed"),
        Input((3, 7)),
        begin_axis=1,
    ),
    Case("layer_norm_with_stats", _far(9001), None, Input((9001,))),
    Case("layer_norm", Input((3, 1)), *_affine(1)),
    Case("layer_norm_with_stats", Input((0, 4)), *_affine(4)),
    Case("rms_norm", Input((19, 40), "bfloat16", "transposed"), Input((40,), "float16")),
    Case("rms_norm", Input((3, 2100))),
    Case("rms_norm_with_stats", Input((2, 4400), "float16", low=19000, high=20000)),
    # So far from 0, a float32 mean is too coarse for a weight's gradient to be held to float64's.
    Case("group_norm_with_stats", _far(2, 6, 28, 25), 2),
    Case("group_norm_with_stats", Input((1, 4, 28, 25)), 2, *_affine(4)),
    Case("group_norm", Input((2, 4, 16, 16), view="offset"), 2, *_affine(4)),
    Case("group_norm", Input((2, 6, 7, 7), "float16"), 3, *_affine(6, dtype="float16")),
    Case("group_norm", Input((3, 6, 2, 2)), 2, Input((6,), view="sliced"), eps=0.1),
    Case("group_norm", Input((5, 12)), 2, *_affine(12)),
    Case("instance_norm_with_stats", Input((2, 3, 2, 3, 5), view="sliced"), *_affine(3)),
    Case("instance_norm", Input((2, 3, 1))),
    Case("batch_norm", _far(2, 3, 12, 13), _far(3), Input((3,), low=0), *_affine(3)),
    Case("batch_norm", Input((2, 3, 7), "float16", "transposed"), *_running(3), None, Input((3,))),
    Case("batch_norm", Input((5, 7), "bfloat16"), *_running(7), Input((7,), view="sliced")),
    Case("batch_norm", Input((0, 3, 2)), *_running(3)),
]

_X, _IMAGE, _SHORT = Input((67, 96)), Input((2, 6, 28, 25)), Input((3, 4, 3, 3))
_EVEN = Input((5, 4, 16, 20), view="offset")

# The statistics are drawn freely, as the contracts allow.
_BACKWARD = [
    Case("layer_norm_backward", _X, Input((96,)), _X, *_statistics(67)),
    Case(
        "layer_norm_backward",
        Input((5, 3, 7), "float16", "offset"),
        Input((3, 7), "bfloat16"),
        Input((5, 3, 7), view="transposed"),
        Input((5,), view="sliced"),
        Input((5,), low=0.5),
        begin_axis=1,
    ),
    Case(
        "layer_norm_backward",
        Input((9001,), low=1e4 - 1, high=1e4 + 1),
        None,
        Input((9001,)),
        *_statistics(centre=1e4),
        output_mask=(True, False, False),
    ),
    Case("layer_norm_backward", _X, None, _X, *_statistics(67), output_mask=(False, False, True)),
    Case("layer_norm_backward", Input((0, 4)), Input((4,)), Input((0, 4)), *_statistics(0)),
    Case("rms_norm_backward", Input((3, 4)), Input((4,)), Input((3, 4)), Input((3,), low=0.5)),
    Case("group_norm_backward", _IMAGE, 2, Input((6,)), _IMAGE, *_statistics(2, 2)),
    Case("group_norm_backward", _EVEN, 2, Input((4,)), _EVEN, *_statistics(5, 2)),
    Case(
        "group_norm_backward", Input((37, 6)), 3, Input((6,)), Input((37, 6)), *_statistics(37, 3)
    ),
    Case("instance_norm_backward", _SHORT, Input((4,), "float16"), _SHORT, *_statistics(3, 4)),
    Case(
        "instance_norm_backward",
        Input((2, 2, 4400), low=1),  # a long sum that cancels would hide a small fault
        Input((2,)),
        Input((2, 2, 4400), low=0),
        *_statistics(2, 2),
        output_mask=(False, True, False),
    ),
]

_ROWS = [
    [-1e5, -1e5, -1e5, -1e5, -1e5],
    [3e38, 3e38, -3e38, 0, 1],
    [-inf, 1, -inf, 2, -inf],
    [-inf, -inf, -inf, -inf, -inf],
    [0, 1, 2, 3, inf],
    [0, nan, 2, 3, 4],
]
_EXTREMES = Input((6, 5), values=_ROWS)
_MASKED = [-inf] * 6000 + [index / 300 for index in range(3001)]  # whole segments have no weight

_SOFTMAX = [
    Case("softmax", Input((3, 7, 128), low=-30, high=30)),
    Case("softmax", Input((5, 384), "float16")),
    Case("softmax", _EXTREMES),
    Case("softmax", Input((3, 37), "float16", "offset")),
    Case("softmax", Input((2, 50, 17), "bfloat16"), axis=1),
    Case("softmax", Input((1, 9001), values=_MASKED)),
    Case("softmax", Input((4, 1))),
    Case("softmax", Input(())),
    Case("softmax", Input((0, 3))),
    Case("log_softmax", Input((5, 5), values=[_ROWS[0], *_ROWS[2:]])),
    Case("log_softmax", Input((1100, 2), low=-200, high=200), axis=0),
]

_CLASSES = Input((6,), "int32", values=[0, 2, 0, 1, -100, 4])
_OTHERS = [
    Case("normalize", Input((5, 5), values=_SPECIAL)),
    Case("normalize", Input((2, 9001), "float16", "offset")),
    Case("normalize", Input((3, 50, 17), "bfloat16"), 1, 1),
    Case("cross_entropy", _EXTREMES, _CLASSES, 1, -100, call=class_losses),
    Case(
        "cross_entropy",
        *(Input((2, 9001, 3), "float16", low=-9), Input((2, 3), "int32", low=0, high=9001), 1, 0),
        call=class_losses,
    ),
]

CASES = [*_FORWARD, *_BACKWARD, *_SOFTMAX, *_OTHERS]
