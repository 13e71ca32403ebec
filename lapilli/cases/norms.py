"""Cases of the norms' forward ops. Between them they take each mapping of `channels.glsl`."""

from math import inf, nan

from lapilli.cases.case import Case, Input


def _affine(*shape: int, dtype: str = "float32") -> tuple[Input, Input]:
    return Input(shape, dtype), Input(shape, dtype)


def _far(*shape: int) -> Input:
    return Input(shape, low=1e4 - 1, high=1e4 + 1)


def _running(channels: int) -> tuple[Input, Input]:
    return Input((channels,)), Input((channels,), low=0.01)


_SPECIAL = [[777] * 5, [0] * 5, [1e4, 0, 1, 0, 1], [1, inf, 2, 3, 4], [1, 2, 3, 4, nan]]

CASES = [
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
    Case("group_norm_with_stats", _far(2, 6, 28, 25), 2, *_affine(6)),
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
