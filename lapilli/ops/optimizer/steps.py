"""The ops behind `lapilli.optim`. They are not public.

Each takes a float32 parameter, its gradient, a schedule, and float32 state in the parameter's
shape. The schedule has the learning rate and the number of this step, from 1. It lies on the
device, so that a captured program can serve every step.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lapilli.base.errors import DTypeError, ShapeError
from lapilli.base.integers import ceil_div
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided

_SGD, _ADAMW = Kernel("optimizer/sgd"), Kernel("optimizer/adamw")
_TINY = float(np.finfo(np.float32).tiny)
_LOG_OF_ZERO = -100.0  # its exponential is zero in float32


def _infer(
    op: str, parameter: Spec, grad: Spec, schedule: Spec, *state: Spec | None
) -> tuple[Spec | None, ...]:
    arguments.require(op, parameter=parameter, grad=grad, schedule=schedule)
    arguments.floating(op, grad=grad)
    if parameter.dtype != FLOAT32 or schedule != Spec(2):
        raise DTypeError(f"{op}: expected float32 and float32[2], not {parameter} and {schedule}")
    if grad.shape != parameter.shape or any(spec not in (None, parameter) for spec in state):
        raise ShapeError(f"{op}: the gradient {grad} or the state does not suit {parameter}")
    return parameter, *state


def _reference_sgd(
    parameter: Array,
    grad: Array,
    schedule: Array,
    average: Array | None,
    *,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> tuple[Expected, Expected | None]:
    p, (rate, step) = bounds.wide(parameter), bounds.wide(schedule)
    g, decay = bounds.wide(grad) * (-1 if maximize else 1), weight_decay and weight_decay * p
    g, size, new_average = g + decay, np.abs(g) + np.abs(decay), None
    if average is not None:
        kept, gain = (momentum * bounds.wide(average), 1 - dampening) if step > 1 else (0, 1)
        velocity, velocity_size = kept + gain * g, np.abs(kept) + abs(gain) * size
        new_average = Expected(velocity, 8 * UNIT * velocity_size + 4 * _TINY)
        g = g + momentum * velocity if nesterov else velocity
        size = size + momentum * velocity_size if nesterov else velocity_size
    return Expected(p - rate * g, 12 * UNIT * abs(rate) * size + 4 * _TINY), new_average


def _reference_adamw(
    parameter: Array,
    grad: Array,
    schedule: Array,
    average: Array,
    squares: Array,
    largest: Array | None,
    *,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    maximize: bool,
) -> tuple[Expected, Expected, Expected, Expected | None]:
    p, (rate, step), (beta1, beta2) = bounds.wide(parameter), bounds.wide(schedule), betas
    g = bounds.wide(grad) * (-1 if maximize else 1)
    kept, added = beta1 * bounds.wide(average), (1 - beta1) * g
    m = Expected(kept + added, 4 * UNIT * (np.abs(kept) + np.abs(added)) + 2 * _TINY)
    square = beta2 * bounds.wide(squares) + (1 - beta2) * g * g
    v, most = Expected(square, 6 * UNIT * np.abs(square) + 2 * _TINY), None
    if largest is not None:
        most = Expected(np.maximum(bounds.wide(largest), square), v.error)

    def step_size(values: Array) -> Expected:
        root = np.sqrt(np.maximum(values, 0) / (1 - beta2**step))
        size = rate / (1 - beta1**step) / (root + eps)
        return Expected(size, 32 * UNIT * np.abs(size))

    size, decayed = bounds.through(step_size, most or v), p * (1 - rate * weight_decay)
    error = 3 * UNIT * np.abs(p) + size.error * np.abs(m.value) + np.abs(size.value) * m.error
    return Expected(decayed - size.value * m.value, error), m, v, most


def _lower_sgd(
    b: Builder,
    *views: Layout | None,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> None:
    names = ("parameter", "grad", "schedule", "average", "new_parameter", "new_average")
    flat = {name: strided.flat(b, view) for name, view in zip(names, views, strict=True)}
    push = {"direction": -1.0 if maximize else 1.0, "weight_decay": weight_decay}
    push |= {"momentum": momentum, "gain": 1.0 - dampening}
    _dispatch(b, _SGD, flat, push, {"NESTEROV": nesterov})


def _lower_adamw(
    b: Builder,
    *views: Layout | None,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    maximize: bool,
) -> None:
    names = ["parameter", "grad", "schedule", "average", "squares", "largest"]
    names += ["new_parameter", "new_average", "new_squares", "new_largest"]
    flat = {name: strided.flat(b, view) for name, view in zip(names, views, strict=True)}
    largest, new_largest = flat.pop("largest"), flat.pop("new_largest")
    push = {"eps": eps, "weight_decay": weight_decay}
    for number, beta in enumerate(betas, 1):
        push |= {f"beta{number}": beta, f"gain{number}": 1.0 - beta}
        push[f"log_beta{number}"] = math.log(beta) if beta else _LOG_OF_ZERO
    push["gain1"] *= -1 if maximize else 1
    if largest is None:
        _dispatch(b, _ADAMW, flat, push, {})
        return
    averaging = flat | {"parameter": largest, "new_parameter": new_largest}
    _dispatch(b, _ADAMW, averaging, push, {"MOVES": False})
    moving = flat | {"average": flat["new_average"], "squares": new_largest}
    moving |= {"new_average": None, "new_squares": None}
    _dispatch(b, _ADAMW, moving, push, {"AVERAGES": False})


def _dispatch(
    b: Builder,
    kernel: Kernel,
    views: Mapping[str, Layout | None],
    push: Mapping[str, float],
    constants: Mapping[str, int],
) -> None:
    """Launch the kernel over flat views, in halves while one is too long for a binding."""
    long = {name: view for name, view in views.items() if view and name != "schedule"}
    size, group = long["parameter"].size, b.group_size()
    half = size // 8 * 4
    if half and "buffer_offsets" in b.target.features and not all(map(b.fits, long.values())):
        for start, length in ((0, half), (half, size - half)):
            parts = {name: view.narrow(0, start, length) for name, view in long.items()}
            _dispatch(b, kernel, {**views, **parts}, push, constants)
        return
    constants = {**constants, "GROUP_SIZE": group}
    b.dispatch(kernel, ceil_div(size, 4 * group), views, {**push, "size": size}, constants)


def _sample(parameter: Spec, grad: Spec, schedule: Spec, *state: Any, **_: Any) -> dict[int, Array]:
    """The averages of squares are positive, and the step has a number."""
    squares = np.linspace(0.01, 1, parameter.size, dtype=np.float32).reshape(parameter.shape)
    places = [place for place, spec in enumerate(state[1:], 4) if spec is not None]
    return {2: np.array([0.01, 3], np.float32), **dict.fromkeys(places, squares)}


SGD_STEP = register(
    Contract(
        "sgd_step",
        lambda *specs, **_: _infer("sgd_step", *specs),
        _reference_sgd,
        "12 * 2^-24 of the magnitudes of the update's terms",
    ),
    _lower_sgd,
    sample=_sample,
)
ADAMW_STEP = register(
    Contract(
        "adamw_step",
        lambda *specs, **_: _infer("adamw_step", *specs),
        _reference_adamw,
        "3 * 2^-24 of the parameter, 32 * 2^-24 of the update, and what the averages' errors move",
    ),
    _lower_adamw,
    sample=_sample,
)
