"""Resizing images, and sampling them."""

import functools
from typing import Any

import lapilli as lp
from lapilli import Matrix, ops
from lapilli.torch.aten.gradients import gradients_of
from lapilli.torch.aten.rules import Sizes, maps

_MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **dict.fromkeys(["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], "linear"),
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "linear",
    "_upsample_bicubic2d_aa": "cubic",
}


def _resized(name: str, x: Matrix, size: Sizes, *rest: Any) -> Matrix:
    """If the model gave scale factors, those place the samples, and not the rounded sizes."""
    mode = _MODES[name]
    aligned, *factors = (None, *rest) if "nearest" in mode else rest
    lengths = zip(x.shape[2:], factors, size, strict=True)
    by_factor = not aligned and all(f and int(n * f) == wanted for n, f, wanted in lengths)
    if any(factors) and not (aligned or by_factor):
        raise lp.UnsupportedError(f"the scales {factors} do not give the size {list(size)}")
    how = {"scale_factor": factors} if by_factor else {"size": size}
    return ops.interpolate(x, **how, mode=mode, align_corners=aligned, antialias="_aa" in name)


def _resized_backward(name: str, grad: Matrix, size: Sizes, shape: Sizes, *rest: Any) -> Any:
    """Resizing is linear, so its gradient needs only the input's shape."""
    x = grad.engine.zeros(shape, grad.dtype)
    return gradients_of(lambda x: _resized(name, x, size, *rest), grad, x)[0]


for _name in _MODES:
    maps(f"{_name}.default", floats=True)(functools.partial(_resized, _name))
    maps(f"{_name}_backward.default")(functools.partial(_resized_backward, _name))


@maps("grid_sampler_2d", floats=True)
def grid_sample(x: Matrix, grid: Matrix, mode: int, padding: int, aligned: bool) -> Matrix:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return ops.grid_sample(x, grid, modes[mode], paddings[padding], aligned)


@maps("grid_sampler_2d_backward")
def grid_sample_backward(grad: Matrix, x: Matrix, grid: Matrix, *rest: Any) -> Any:
    *options, wanted = rest
    return gradients_of(lambda *each: grid_sample(*each, *options), grad, x, grid, wanted=wanted)
