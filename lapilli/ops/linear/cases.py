"""Cases of `linear`, its gradients and `matmul`."""

from lapilli.ops.case import Case, Input

_HALF, _BRAIN = "float16", "bfloat16"


def _in_tile(tile: str, op: str, *inputs: Input) -> Case:
    """Return a case that asks for a tile which only a much larger product gets by default."""
    return Case(op, *inputs, choices={"gemm": tile})


def _linear_in_tile(tile: str, dtype: str) -> Case:
    return _in_tile(tile, "linear", Input((136, 72), dtype), Input((131, 72), dtype), Input((131,)))


_REAL_TILES = [
    *(_linear_in_tile(f"tiled-{tile}", "float32") for tile in ("128x128", "128x64", "64x64")),
    *(
        _linear_in_tile(f"cooperative-{tile}", _HALF)
        for tile in ("128x128-wide", "128x128", "128x64", "64x64")
    ),
    _linear_in_tile("cooperative-128x128", _BRAIN),
    _in_tile("tiled-128x64", "matmul", Input((132, 48), view="transposed"), Input((48, 76))),
    _in_tile(
        "cooperative-128x128",
        "matmul",
        Input((136, 72), _HALF, "transposed"),
        Input((72, 152), _HALF),
    ),
    Case("linear", Input((8, 4096), low=0), Input((6, 4096), low=0)),
    Case("linear", Input((7, 4096), _HALF, low=0), Input((6, 4096), _HALF, low=0)),
]

CASES = [
    Case("linear", Input((37, 29)), Input((45, 29)), Input((45,))),
    Case("linear", Input((2, 70, 128)), Input((260, 128)), Input((260,)), activation="gelu"),
    Case("linear", Input((1, 1100)), Input((37, 1100)), Input((37,)), activation="tanh"),
    Case("linear", Input((2, 1152)), Input((6, 1152), view="offset"), Input((6,), _HALF)),
    Case("linear", Input((1, 8272), low=0), Input((3, 8272), low=0), activation="relu"),
    Case("linear", Input((3, 200), _HALF), Input((22, 200), _HALF)),
    Case("linear", Input((5, 64)), Input((40, 64), view="transposed"), activation="silu"),
    Case("linear", Input((50, 7)), Input((3, 7)), Input((3,), view="sliced"), activation="relu"),
    Case("linear", Input((12, 8300), low=0), Input((12, 8300), low=0)),
    Case("linear", Input((70, 520), _HALF), Input((100, 520), _HALF), Input((100,))),
    Case("linear", Input((11, 9), _HALF, "offset"), Input((13, 9), _HALF, "sliced")),
    Case("linear", Input((2, 9, 5), _BRAIN, "transposed"), Input((11, 5)), Input((11,), _HALF)),
    Case("linear", Input((136, 64), _HALF), Input((144, 64), _HALF), activation="relu"),
    Case("linear", Input((40, 72)), Input((24, 72), _HALF), Input((24,)), round_inputs=True),
    Case("linear", Input((20, 40), _BRAIN), Input((24, 40), _BRAIN)),
    Case("linear", Input((3, 520), _HALF), Input((10, 520), _HALF), Input((10,))),
    Case("linear", Input((1, 1040)), Input((7, 1040), _BRAIN), activation="silu"),
    Case("linear_backward", Input((40, 24), _HALF), Input((48, 24), _HALF), Input((40, 48), _HALF)),
    Case("linear", Input((0, 4)), Input((3, 4)), Input((3,))),
    Case("linear_backward", Input((2, 19, 21)), Input((13, 21)), Input((2, 19, 13))),
    Case("linear_backward", Input((3, 5), _HALF), Input((7, 5), _BRAIN), Input((3, 7))),
    Case("linear_backward", Input((0, 4)), Input((3, 4)), Input((0, 3))),
    Case(
        "linear_backward",
        *(Input((9000, 3), low=0), Input((2, 3)), Input((9000, 2), low=0)),
        output_mask=(False, True, True),
    ),
    Case("matmul", Input((3, 17, 9)), Input((3, 9, 21))),
    Case("matmul", Input((2, 5, 48)), Input((2, 48, 16))),
    Case("matmul", Input((19, 10)), Input((10, 44), _BRAIN)),
    Case("matmul", Input((2, 1, 3, 10, 9)), Input((2, 1, 9, 11))),
    Case("matmul", Input((2, 2, 600)), Input((2, 600, 5), _HALF)),
    Case("matmul", Input((2, 20, 33), _HALF, "transposed"), Input((2, 33, 18), _HALF)),
    Case("matmul", Input((2, 131, 67), view="offset"), Input((67, 75), _BRAIN)),
    Case("matmul", Input((7,)), Input((7,))),
    Case("matmul", Input((7,)), Input((2, 7, 3))),
    Case("matmul", Input((2, 3, 7)), Input((7,))),
    Case("matmul", Input((3, 0)), Input((0, 5))),
    *_REAL_TILES,
]
