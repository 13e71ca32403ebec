"""Cases of the ops that read and write by index or by mask."""

from typing import Any

from lapilli.engine.matrix import Matrix
from lapilli.ops.case import Case, Input
from lapilli.ops.index import entries, masks


def _indices(*shape: int, low: int = 0, high: int = 7, view: str = "") -> Input:
    return Input(shape, "int32", view, low, high)


def _scatter(x: Input, value: Input, *indices: Input) -> Case:
    return Case("scatter", x, value, list(indices), call=entries.scatter)


def _flat_true(mask: Matrix) -> Any:
    return masks.flat_true(mask, 1000)


CASES = [
    Case("embedding", _indices(3, 11), Input((7, 384))),
    Case("embedding", _indices(5, 3, view="transposed"), Input((7, 5), "float16", "offset")),
    Case("embedding", _indices(), Input((7, 1100), view="transposed")),
    Case("embedding", _indices(0, 2), Input((7, 4))),
    Case("take", Input((3, 7, 3), "bool"), _indices(2, 2, low=-7), axis=1),
    Case("take", _indices(5, 7, high=2**31 - 1), _indices(9, low=-7), axis=-1),
    Case("take_along_axis", Input((2, 7, 6)), _indices(2, 9, 6, low=-7), 1),
    Case("take_along_axis", Input((4, 7), "bfloat16"), _indices(4, 3), -1),
    Case("one_hot", _indices(3, 5), 7, "float16"),
    Case("index", Input((7, 7, 40)), [_indices(3, 1, low=-7), _indices(5)], call=entries.pick),
    Case("index", Input((7, 9), "bool", "sliced"), [_indices(11)] * 2, call=entries.pick),
    _scatter(Input((7, 3, 40), "float16"), Input((9, 3, 40)), _indices(9, low=-7)),
    _scatter(Input((7, 7), "bool"), Input((300,), "bool"), _indices(300), _indices(300, low=-7)),
    _scatter(Input((7, 5), "bfloat16", "transposed"), Input((5,), "bfloat16"), _indices(2, 40)),
    Case(
        "scatter_add", Input((2, 7, 6), "float16"), _indices(3, 4, low=-7), Input((2, 3, 4, 6)), 1
    ),
    Case("scatter_add", Input((3, 2), view="transposed"), _indices(70, 2, high=3), Input((70, 2))),
    Case("scatter_add", Input((2, 20, 8)), _indices(150, low=-2, high=2), Input((2, 150, 8)), 1),
    Case("scatter_add", _indices(17, 3), _indices(70, 3, high=2), _indices(70, 3, view="sliced")),
    Case("bincount", _indices(300), length=9),
    Case("bincount", _indices(2100, high=2), Input((2100,), "bfloat16"), length=17),
    Case("nonzero", Input((30, 100), "bool", values=[0, 1, 0] * 1000), call=_flat_true),
    Case(
        "masked_assign",
        *(Input((9, 12), "float16"), Input((12,)), Input((9, 12), "bool", low=-1, high=4)),
        call=masks.assign_where,
    ),
]
