"""What the row norms share: how `x` falls into rows, and how rows meet their weights."""

import math
from dataclasses import dataclass

from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout, Shape, Spec, resolve_axis
from lapilli.engine.lowering.builder import Builder
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.overrides import Overridable
from lapilli.ops.reduce import teams

_ALONG, _RUNS, _PER_QUAD, _PER_ELEMENT = range(4)  # as in channels.glsl


@dataclass(frozen=True)
class Rows:
    """`x` as `[samples, groups, channels, inner]`.

    A row is one group of one sample, and a parameter has a value for each channel of each group.
    LayerNorm and RMSNorm have one group, in which each element is a channel.
    """

    samples: int
    groups: int
    channels: int
    inner: int
    statistics_shape: Shape
    parameter_shape: Shape
    centred: bool = True

    @property
    def width(self) -> int:
        return self.channels * self.inner

    def check_parameters(self, op: str, x: Spec, **parameters: Spec | None) -> None:
        arguments.floating(op, x=x, **parameters)
        why = f"one value for each feature or channel of x {list(x.shape)}"
        arguments.shaped(op, self.parameter_shape, why, **parameters)

    def of_x(self, array: Array) -> Array:
        return bounds.wide(array).reshape(self.samples, self.groups, self.channels, self.inner)

    def of_parameter(self, array: Array | None, absent: float) -> Array | float:
        return absent if array is None else bounds.wide(array).reshape(self.groups, -1, 1)

    def of_statistic(self, array: Array) -> Array:
        return bounds.wide(array).reshape(self.samples, self.groups, 1, 1)


def checked_axes(op: str, axes: dict[str, int]) -> dict[str, int]:
    """`begin_axis` or `groups`, whichever the norm has."""
    return {
        name: arguments.integer(value, op, name, 1 if name == "groups" else None)
        for name, value in axes.items()
    }


def rows_of(
    op: str, shape: Shape, *, begin_axis: int | None = None, groups: int | None = None
) -> Rows:
    """Validate a shape for a norm over trailing axes, over groups, or else over each channel."""
    if begin_axis is not None:
        axis = resolve_axis(begin_axis, len(shape), op)
        samples, width = math.prod(shape[:axis]), math.prod(shape[axis:])
        rows = Rows(samples, 1, width, 1, shape[:axis], shape[axis:], "rms_norm" not in op)
    else:
        rows = _channel_rows(op, shape, groups)
    if not rows.width:
        raise ShapeError(f"{op}: x {list(shape)} has no elements along the axes to normalise")
    return rows


def _channel_rows(op: str, shape: Shape, groups: int | None) -> Rows:
    if len(shape) < (3 if groups is None else 2) or not shape[1]:
        form = "[N, C, length, ...]" if groups is None else "[N, C, ...]"
        raise ShapeError(f"{op}: x has shape {list(shape)}, but must be {form} with C at least 1")
    samples, channels = shape[:2]
    groups = groups or channels
    if channels % groups:
        raise ShapeError(
            f"{op}: the {channels} channels of x {list(shape)} do not divide into {groups} groups"
        )
    inner = math.prod(shape[2:])
    return Rows(samples, groups, channels // groups, inner, (samples, groups), (channels,))


@Overridable
def worth_holding(b: Builder, rows: Rows, weighted: bool) -> bool:
    """Whether a row that fits in registers should stay there, and not be read twice."""
    return True


class Grid:
    """The teams of a norm's kernel, and its operands as that kernel takes them."""

    def __init__(self, b: Builder, rows: Rows, x: Layout, *, weighted: bool) -> None:
        self._b, self._rows, self._weighted = b, rows, weighted
        # Where all rows have the same weights they are columns of one line, found with no division.
        self._shape = (1, rows.samples) if rows.groups == 1 else (rows.samples, rows.groups)
        x = strided.reshaped(b, x, *self._shape, rows.width)
        self.teams = teams.choose(b, x, hold=worth_holding(b, rows, weighted))
        self.mapping = self._mapping() if weighted else _ALONG
        self.x = self.elements(x)
        self.push = {"channels": rows.channels * (rows.groups > 1), "inner": rows.inner}

    @property
    def same_weights(self) -> bool:
        """Whether the quads of every row meet the same quads of the weights."""
        return self._rows.groups == 1 and self.mapping == _ALONG

    @property
    def uniform_run(self) -> int:
        """The length of the kernel's runs if each has one weight or none, else 1."""
        if self.mapping == _RUNS:
            return self._rows.inner
        return 1 if self._weighted else self._rows.width

    def elements(self, view: Layout | None) -> Layout | None:
        rows = self._rows
        if view is None:
            return None
        view = strided.reshaped(self._b, view, *self._shape, rows.width)
        # A run's quads start with its channel, so the channel decides whether they are aligned.
        runs = self.mapping == _RUNS
        return view.view(*self._shape, rows.channels, rows.inner) if runs else view

    def parameter(self, view: Layout | None) -> Layout | None:
        view, rows = strided.flat(self._b, view), self._rows
        return view and view.view(1, rows.groups, rows.channels)

    def statistic(self, view: Layout | None) -> Layout | None:
        view = strided.flat(self._b, view)
        return view and view.view(*self._shape)

    def _mapping(self) -> int:
        rows, workers = self._rows, self.teams
        if rows.inner == 1:
            return _ALONG
        if rows.channels == 1 or (not workers.held and rows.inner >= 4 * workers.size):
            return _RUNS
        return _PER_ELEMENT if rows.inner % 4 else _PER_QUAD
