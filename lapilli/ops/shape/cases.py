"""Cases of `pad` and `roll`."""

from lapilli.ops.case import Case, Input

CASES = [
    Case("pad", Input((2, 3, 5, 8)), ((0, 0), (0, 0), (1, 2), (4, 3)), constant_values=-1.5),
    Case("pad", Input((2, 1, 2, 2, 3), "bool"), 1, constant_values=True),
    Case("pad", Input((0, 3), "int32"), 2, constant_values=7),
    Case("pad", Input((3, 5), "float16", "transposed"), (2, 3), "edge"),
    *(Case("pad", Input((1, 3, 5)), (7, 12), mode) for mode in ("reflect", "symmetric", "wrap")),
    Case("roll", Input((3, 5, 12)), (-2, 4), (1, 2)),
    Case("roll", Input((7, 9), "bfloat16", "sliced"), 3, 1),
]
