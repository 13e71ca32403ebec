"""Cases of `interpolate`, `resample` and `grid_sample`."""

import functools

from lapilli.ops.case import Case, Input

_resize = functools.partial(Case, "interpolate")
_sample = functools.partial(Case, "grid_sample")
_IMAGES, _GRID = Input((2, 3, 9, 11)), Input((2, 5, 7, 2), low=-3, high=3)

CASES = [
    _resize(Input((2, 3, 5, 7), "float16", "transposed"), (12, 4)),
    _resize(Input((2, 3, 20)), scale_factor=1.75, mode="nearest-exact"),
    _resize(_IMAGES, scale_factor=(2, 1.3), mode="bilinear"),
    _resize(Input((1, 2, 3, 4, 5), "bfloat16"), (7, 1, 9), mode="trilinear", align_corners=True),
    _resize(_IMAGES, (13, 6), mode="bicubic"),
    _resize(Input((1, 2, 40, 33), view="sliced"), (7, 50), mode="bicubic", antialias=True),
    Case("resample", Input((3, 20), "float16"), 33, 0.6, -0.4),
    Case("resample", _IMAGES, 4, -2.5, 9.25, 2, mode="cubic", filter_scale=2.5),
    Case("resample", Input((7, 6), view="transposed"), 9, 1.5, -2.75, 0, exclude_outside=True),
    Case("resample", Input((2, 9)), 14, 0.65, -0.2, mode="cubic", cubic_a=-0.5),
    _sample(_IMAGES, Input((2, 5, 7, 2), low=-1.2, high=1.2)),
    _sample(Input((2, 3, 9, 11), "float16", "transposed"), _GRID, "nearest", "border", True),
    _sample(_IMAGES, _GRID, "bicubic", "reflection"),
]
