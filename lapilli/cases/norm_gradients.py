"""Cases of the norms' backward ops. The statistics are drawn freely, as the contracts allow."""

from lapilli.cases.case import Case, Input


def _statistics(*shape: int, centre: float = 0) -> tuple[Input, Input]:
    return Input(shape, low=centre - 1, high=centre + 1), Input(shape, low=0.5)


_X, _IMAGE, _SHORT = Input((67, 96)), Input((2, 6, 28, 25)), Input((3, 4, 3, 3))
_EVEN = Input((5, 4, 16, 20), view="offset")

CASES = [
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
