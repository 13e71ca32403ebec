"""The backward ops of the row norms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lapilli.base.errors import DTypeError
from lapilli.base.integers import ceil_div
from lapilli.engine.call import Matrices, apply
from lapilli.engine.contract import UNIT, Expected, register_shared
from lapilli.engine.dtypes import FLOAT32, Array
from lapilli.engine.layout import Layout, Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.norm.rows import Grid, Rows, checked_axes, rows_of
from lapilli.ops.overrides import Overridable
from lapilli.ops.reduce import teams
from lapilli.ops.reduce.reductions import reduce_rows

Gradients = tuple[Matrix | None, Matrix | None, Matrix | None]
Mask = Sequence[bool] | None
INPUT_KERNEL, PARAMETER_KERNEL = (
    Kernel("norm_backward", "norm/norm_backward.comp"),
    Kernel("norm_parameters", "norm/norm_parameters.comp"),
)
_PARTITIONS = {"usual": 1.0, "fewer": 0.25, "more": 4.0}


def layer_norm_backward(
    x: Matrix,
    weight: Matrix | None,
    grad: Matrix,
    mean: Matrix,
    rstd: Matrix,
    *,
    begin_axis: int = -1,
    output_mask: Mask = None,
) -> Gradients:
    """dx, dweight and dbias, from the output's gradient and `layer_norm_with_stats`' statistics.

    `output_mask` has a bool for each result; one that is masked out is None and costs nothing.
    By default all are computed, except dweight where there is no weight.

    >>> dx, dweight, dbias = ops.layer_norm_backward(x, weight, grad, mean, rstd)
    """
    inputs = (x, weight, grad, mean, rstd)
    dx, dweight, dbias = _call("layer_norm_backward", inputs, output_mask, begin_axis=begin_axis)
    return dx, dweight, dbias


def rms_norm_backward(
    x: Matrix,
    weight: Matrix | None,
    grad: Matrix,
    rstd: Matrix,
    *,
    begin_axis: int = -1,
    output_mask: Mask = None,
) -> tuple[Matrix | None, Matrix | None]:
    """dx and dweight of `rms_norm`; see `layer_norm_backward`."""
    inputs = (x, weight, grad, rstd)
    dx, dweight = _call("rms_norm_backward", inputs, output_mask, begin_axis=begin_axis)
    return dx, dweight


def group_norm_backward(
    x: Matrix,
    groups: int,
    weight: Matrix | None,
    grad: Matrix,
    mean: Matrix,
    rstd: Matrix,
    *,
    output_mask: Mask = None,
) -> Gradients:
    """dx, dweight and dbias of `group_norm`; see `layer_norm_backward`."""
    inputs = (x, weight, grad, mean, rstd)
    dx, dweight, dbias = _call("group_norm_backward", inputs, output_mask, groups=groups)
    return dx, dweight, dbias


def instance_norm_backward(
    x: Matrix,
    weight: Matrix | None,
    grad: Matrix,
    mean: Matrix,
    rstd: Matrix,
    *,
    output_mask: Mask = None,
) -> Gradients:
    """dx, dweight and dbias of `instance_norm`; see `layer_norm_backward`."""
    inputs = (x, weight, grad, mean, rstd)
    dx, dweight, dbias = _call("instance_norm_backward", inputs, output_mask)
    return dx, dweight, dbias


def _call(op: str, inputs: Matrices, output_mask: Mask, **axes: int) -> Matrices:
    possible = {"dx": True, "dweight": inputs[1] is not None}
    if op != "rms_norm_backward":
        possible["dbias"] = True
    mask = arguments.wanted_outputs(output_mask, op, possible)
    return apply(BACKWARDS[op], inputs, {**checked_axes(op, axes), "output_mask": mask})


def with_mean(op: str, operands: Sequence[Any]) -> Sequence[Any]:
    """RMSNorm's operands in the others' order, with None for its mean and for any dbias."""
    if op != "rms_norm_backward":
        return operands
    x, weight, grad, rstd, *outputs = operands
    return x, weight, grad, None, rstd, *outputs, *[None] * bool(outputs)


def _masked(results: Sequence[Any], mask: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(result if wanted else None for result, wanted in zip(results, mask, strict=False))


def _infer(op: str, *specs: Spec | None, output_mask: Sequence[bool], **axes: int) -> Any:
    x, weight, grad, mean, rstd = with_mean(op, specs)
    arguments.require(op, x=x, grad=grad)
    rows = rows_of(op, x.shape, **axes)
    statistics = {"mean": mean, "rstd": rstd} if rows.centred else {"rstd": rstd}
    arguments.require(op, **statistics)
    rows.check_parameters(op, x, weight=weight)
    arguments.floating(op, grad=grad)
    arguments.shaped(op, x.shape, "the shape of x", grad=grad)
    source = f"as {op.replace('backward', 'with_stats')} gives it"
    arguments.shaped(op, rows.statistics_shape, source, **statistics)
    for name, spec in statistics.items():
        if spec.dtype != FLOAT32:
            raise DTypeError(f"{op}: {name} is {spec}, but must be float32, {source}")
    return _masked((x, weight, Spec(rows.parameter_shape)), output_mask)


def _reference(op: str, *arrays: Array | None, output_mask: Sequence[bool], **axes: int) -> Any:
    x, weight, grad, mean, rstd = with_mean(op, arrays)
    rows = rows_of(op, x.shape, **axes)
    grad, rstd = rows.of_x(grad), rows.of_statistic(rstd)
    normal = (rows.of_x(x) - (0 if mean is None else rows.of_statistic(mean))) * rstd

    def average(terms: Array) -> Expected:
        value, size = (t.sum((2, 3), keepdims=True) / rows.width for t in (terms, np.abs(terms)))
        return Expected(value, bounds.sum_error(rows.width + 32, size))

    def per_parameter(terms: Array) -> Expected:
        value, size = (t.sum((0, 3)).reshape(rows.parameter_shape) for t in (terms, np.abs(terms)))
        return Expected(value, bounds.sum_error(rows.samples * rows.inner + 8, size))

    scaled = grad * rows.of_parameter(weight, 1.0)
    level, slope = average(scaled * rows.centred), average(scaled * normal)
    dx = rstd * (scaled - level.value - normal * slope.value)
    error = np.abs(rstd) * (8 * UNIT * np.abs(scaled) + level.error + np.abs(normal) * slope.error)
    for_x = Expected(dx.reshape(x.shape), error.reshape(x.shape))
    return _masked((for_x, per_parameter(grad * normal), per_parameter(grad)), output_mask)


def _lower(op: str, b: Builder, *views: Any, output_mask: Sequence[bool], **axes: int) -> None:
    x, weight, grad, mean, rstd, dx, dweight, dbias = with_mean(op, views)
    rows = rows_of(op, x.shape, **axes)
    if not rows.samples:
        strided.zero(b, dweight)
        strided.zero(b, dbias)
        return
    # Any copy that the strides demand is made here, once for both kernels.
    operands = {"grad": strided.reshaped(b, grad, rows.samples, rows.groups * rows.width)}
    if dx or dweight:
        operands["x"] = strided.reshaped(b, x, *operands["grad"].shape)
        for name, statistic in (("mean", mean), ("rstd", rstd)):
            if flat := strided.flat(b, statistic):
                operands[name] = flat.view(rows.samples, rows.groups)
    if dx:
        _input_gradient(b, rows, operands, weight, dx)
    if dweight or dbias:
        outputs = {name: y for name, y in (("dweight", dweight), ("dbias", dbias)) if y}
        _parameter_gradients(b, rows, operands if dweight else {"grad": operands["grad"]}, outputs)


def _input_gradient(
    b: Builder, rows: Rows, operands: dict[str, Layout], weight: Layout | None, dx: Layout
) -> None:
    grid = Grid(b, rows, operands["x"], weighted=weight is not None)
    inputs = {
        "x": grid.x,
        "grad": grid.elements(operands["grad"]),
        "weight": grid.parameter(weight),
        "mean": grid.statistic(operands.get("mean")),
        "rstd": grid.statistic(operands["rstd"]),
    }
    outputs, constants = {"dx": grid.elements(dx)}, {"MAPPING": grid.mapping}
    workers = teams.for_sums(b, grid.teams, grid.x, inputs["grad"], run=grid.uniform_run)
    teams.measure_and_apply(b, INPUT_KERNEL, workers, inputs, outputs, grid.push, constants)


def _parameter_gradients(
    b: Builder, rows: Rows, operands: dict[str, Layout], outputs: dict[str, Layout]
) -> None:
    """Sum over each partition of the samples, then merge the partitions in a fixed order."""
    parameters = rows.groups * rows.channels
    along = rows.groups == rows.inner == 1
    columns, width = (1, parameters) if along else (parameters, rows.inner)
    grad = operands["grad"].view(rows.samples, columns, width)
    workers = teams.spread(b, width, 1) if along else teams.choose(b, grad, key="channel")
    large = [operands[name] for name in operands.keys() & {"x", "grad"}]
    workers = teams.for_sums(b, workers, *large, run=width)
    depth = _depth(b, workers, grad, large)
    partitions = ceil_div(rows.samples, depth)
    per_partition = 1 if along else workers.segments
    merged = partitions * per_partition > 1
    sums = {
        name: b.temporary((partitions * per_partition, parameters)) if merged else y
        for name, y in outputs.items()
    }
    steps = {"sums_step0": per_partition * parameters, "sums_step1": 1}
    steps["sums_step"] = 1 if along else parameters
    whole, rest = divmod(rows.samples, depth)
    for first, count, deep in ((0, whole, depth), (whole, 1, rest)):
        if not deep:
            continue
        views = {}
        for name, view in operands.items():
            tail = (columns, width) if name in ("x", "grad") else (1, rows.groups)
            part = view.narrow(0, first * depth, count * deep)
            views[name] = part.view(count, deep, *tail).permute((0, 2, 1, 3))
        for name, view in sums.items():
            part = view.view(partitions, per_partition, parameters).narrow(0, first, count)
            views[name] = part if along else part.permute((0, 2, 1))
        push = {"depth": deep, "channels": rows.channels, **steps}
        teams.dispatch(b, PARAMETER_KERNEL, workers, views, push, {"ALONG": along})
    if merged:
        for name, view in sums.items():
            reduce_rows(b, "sum", view.view(1, *view.shape).move_last(1), outputs[name])


@Overridable
def useful_partitions(b: Builder, workers: teams.Teams, samples: int, columns: int) -> float:
    filling = teams.enough(b, workers) / (columns * workers.segments)
    return min(filling, samples * workers.iterations / 8)


def _depth(b: Builder, workers: teams.Teams, grid: Layout, large: Sequence[Layout]) -> int:
    """Samples per partition: few enough to fill the device, and many enough to repay the merge."""
    samples, columns, _ = grid.shape
    wanted = useful_partitions(b, workers, samples, columns)
    reach = max(abs(view.strides[0]) * view.dtype.itemsize for view in large) or 1
    most = min(
        teams.LONGEST_LOOP // workers.iterations, b.target.limits.storage_range // 2 // reach
    )
    depths: dict[int, str] = {}
    for option, factor in _PARTITIONS.items():
        depth = ceil_div(samples, max(1, round(wanted * factor)))
        depths.setdefault(max(1, min(depth, most)), option)
    options = {option: depth for depth, option in depths.items()}
    return options[b.choose("partitions", list(options))]


BACKWARDS = {
    op: register_shared(op, _infer, _reference, _lower, f"for each sum, {bounds.SUM_BOUND}")
    for op in (f"{kind}_norm_backward" for kind in ("layer", "rms", "group", "instance"))
}
