"""What a lowering is written against. It sees layouts and a `Target`, never data."""

import math
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from lapilli.base.errors import LimitError
from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.contract import Op
from lapilli.engine.dtypes import CODES, FLOAT32, DType
from lapilli.engine.layout import U32_MAX, Layout, Shape
from lapilli.engine.lowering.kernel import Kernel, Variant
from lapilli.engine.lowering.recipe import Dispatch, Extra, Scalar
from lapilli.engine.lowering.target import Target

_STRIDED, _QUADS, _REPEATED = 0, 1, 2  # how an operand's last axis lies, as in elements.glsl
_COST_PER_ELEMENT = 40  # moving an element takes about as long as this many operations
_MATRIX_SPEEDUP = 4  # of matrix hardware, so that a measured speed holds for any kernel
_ALIGNMENT = 16


def float_bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))


class Builder:
    """Collects the dispatches of one op.

    With `workspace`, every temporary lies in one buffer from that byte on, and nothing is kept
    between calls: that is how a public `Plan` runs without allocating.
    """

    def __init__(
        self,
        op: Op,
        target: Target,
        first_extra: int,
        wanted: Mapping[str, str],
        workspace: int | None,
    ) -> None:
        self.target = target
        self.name = op.contract.name
        self.dispatches: list[Dispatch] = []
        self.extras: list[Extra] = []
        self.choices: dict[str, str] = {}
        self.options: dict[str, tuple[str, ...]] = {}
        self.arithmetic: dict[str, int | str] = {}
        self._wanted = wanted
        self._first_extra = first_extra
        self._workspace = workspace
        self._packing: int | None = None
        # These are the temporaries of `scratch`, as words: those in use, and those given back.
        self._borrowed: list[Layout] | None = None
        self._spare: list[Layout] = []
        if workspace is not None:
            self.extras.append(Extra("temporary", aligned(workspace, _ALIGNMENT)))

    def choose(self, key: str, options: Sequence[str]) -> str:
        """One of several ways to go on. The first is the default; the tuner tries them all."""
        wanted = self._wanted.get(key)
        self.options[key] = tuple(dict.fromkeys(options))
        self.choices[key] = wanted if wanted is not None and wanted in options else options[0]
        return self.choices[key]

    def keep_choices(self) -> None:
        """Make later choices take the options chosen so far, wherever they offer them.

        A recipe records one option for each key. A lowering of several like parts calls this
        after each, so that the record describes them all.
        """
        self._wanted = {**self.choices, **self._wanted}

    def asked(self, key: str) -> str | None:
        """What a trace, a case or a tuning file wants at a choice, or of an arithmetic."""
        return self._wanted.get(key)

    def is_asked_for(self, option: str) -> bool:
        """Whether an option is wanted at any choice, so that it must not be pruned."""
        return option in self._wanted.values()

    def declare(self, **arithmetic: int | str) -> None:
        """Say how this lowering departs from plain float32 sums. Its contract's bound follows."""
        self.arithmetic |= arithmetic

    def keeps(self, *sources: Layout) -> bool:
        """Whether what `packed` computes from these lasts beyond the call."""
        return self._workspace is None and all(s.slot < self._first_extra for s in sources)

    def temporary(self, shape: Shape, dtype: DType = FLOAT32) -> Layout:
        """A contiguous scratch matrix, of undefined contents, that lasts for the call."""
        nbytes = aligned(math.prod(shape) * dtype.itemsize, _ALIGNMENT)
        if self._borrowed is None:
            return self._new_temporary(nbytes, shape, dtype)
        if fitting := [words for words in self._spare if 4 * words.size >= nbytes]:
            self._spare.remove(words := min(fitting, key=lambda words: words.size))
        else:
            words = self._new_temporary(nbytes, (nbytes // 4,), FLOAT32)
        self._borrowed.append(words)
        return Layout.dense(shape, dtype, 4 * words.offset // dtype.itemsize, words.slot)

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """The temporaries made inside last only to its end, and then serve the next such block."""
        outer, self._borrowed = self._borrowed, []
        yield
        self._spare += self._borrowed
        self._borrowed = outer

    def _new_temporary(self, nbytes: int, shape: Shape, dtype: DType) -> Layout:
        if self._workspace is None:
            return self._add(Extra("temporary", nbytes), shape, dtype)
        start = self.extras[0].nbytes
        self.target.check_buffer(start + nbytes, self.name, "the workspace")
        self.extras[0] = Extra("temporary", start + nbytes)
        return Layout.dense(shape, dtype, start // dtype.itemsize, self._first_extra)

    def packed(
        self,
        tag: Hashable,
        sources: Sequence[Layout | None],
        shape: Shape,
        dtype: DType,
        fill: Callable[[Layout], None],
    ) -> Layout:
        """A matrix that `fill` computes from inputs, again only after one of them is written."""
        used = [source for source in sources if source is not None]
        slots = tuple(source.slot for source in used)
        if not self.keeps(*used):
            result = self.temporary(shape, dtype)
            fill(result)
            return result
        views = tuple(source and source._replace(slot=-1) for source in sources)
        nbytes = aligned(math.prod(shape) * dtype.itemsize, _ALIGNMENT)
        extra = Extra(
            "packed", nbytes, (tag, views, shape, dtype), slots, (used[0].span, used[0].size)
        )
        result = self._add(extra, shape, dtype)
        self._packing = result.slot
        fill(result)
        self._packing = None
        return result

    def fault(self) -> Layout:
        """Where `faults.glsl` reports a bad index, for reads of the result to raise."""
        return self._add(Extra("fault", 16), (4,), FLOAT32)

    def group_size(self, wanted: int = 256) -> int:
        """Invocations per workgroup for a kernel that does not care."""
        return min(wanted, self.target.largest_group)

    def dispatch(
        self,
        kernel: Kernel,
        groups: int,
        buffers: Mapping[str, Layout | None],
        push: Mapping[str, int | float | Scalar],
        constants: Mapping[str, int],
        *,
        defines: Mapping[str, str] | None = None,
        flops: float = 0.0,
        subgroup_size: int = 0,
    ) -> None:
        """Run `groups` workgroups, however many dispatches the device's limits make of that.

        `buffers` has a view, or None, for the kernel's bindings. Each view fills the push constant
        `<name>_offset`, and tells the shader its type and how its last axis lies. `push` has all
        the others, but for an absent binding's `<name>_...`. Specialization constants that are not
        given keep their defaults. `subgroup_size` is one of the target's `full_subgroups`.
        """
        if groups == 0:
            return
        interface = kernel.interface
        kernel.check_arguments(
            {name: view is not None for name, view in buffers.items()}, push, constants
        )
        views = [buffers.get(name) for name in interface.bindings]
        writes = tuple(access != "read" for access in interface.bindings.values())
        self._check_limits(kernel, constants.get("GROUP_SIZE", 1), groups)

        values, windows = dict(push), []
        for name, view in zip(interface.bindings, views, strict=True):
            windows.append(self._window(name, view) if view else 0)
            if view:
                values[f"{name}_offset"] = view.offset - windows[-1] // view.dtype.itemsize
        written = [i for i, view in enumerate(views) if view and writes[i]]
        slots = [view.slot if view else -1 for view in views]
        for index, view in enumerate(views):
            if view is None and writes[index]:  # a shared dummy would be a hazard between ops
                slots[index], windows[index] = slots[written[0]], windows[written[0]]

        words = [0] * (max(number for number, _ in interface.constants.values()) + 1)
        words[: len(views)] = map(_form, views)
        for number, default in interface.constants.values():
            words[number] = default
        for name, value in constants.items():
            words[interface.constants[name][0]] = self._word(name, value)

        macros = {**(defines or {}), **self._feature_macros(views, writes)}
        variant = Variant(kernel, tuple(sorted(macros.items())))
        work = flops / _MATRIX_SPEEDUP if "MATRIX_M" in constants else flops
        cost = work + _COST_PER_ELEMENT * max(view.size for view in views if view)
        for first, grid in self._grids(groups, cost):
            values["first_group"] = first
            packed, scalars = self._pack(interface.push, values)
            self.dispatches.append(
                Dispatch(
                    variant,
                    tuple(words),
                    tuple(slots),
                    tuple(view is not None for view in views),
                    tuple(windows) if any(windows) else (),
                    writes,
                    packed,
                    scalars,
                    grid,
                    cost * math.prod(grid) / groups,
                    flops * math.prod(grid) / groups,
                    subgroup_size,
                    self._packing,
                )
            )

    def fits(self, view: Layout) -> bool:
        """Whether one binding can reach all of a view."""
        low, high = view.byte_span
        limits = self.target.limits
        movable = "buffer_offsets" in self.target.features
        start = low - low % limits.offset_alignment if movable else 0
        return high - start <= limits.storage_range

    def _add(self, extra: Extra, shape: Shape, dtype: DType) -> Layout:
        self.target.check_buffer(extra.nbytes, self.name, f"a scratch matrix {list(shape)}")
        self.extras.append(extra)
        return Layout.dense(shape, dtype, 0, self._first_extra + len(self.extras) - 1)

    def _window(self, name: str, view: Layout) -> int:
        low, high = view.byte_span
        limits = self.target.limits
        if high <= limits.storage_range:
            return 0
        if not self.fits(view):
            raise LimitError(
                f"{self.name}: {name} {list(view.shape)} spans {high - low} bytes, more than the "
                f"device's storage-buffer range of {limits.storage_range}; split it"
            )
        return low - low % limits.offset_alignment

    def _feature_macros(
        self, views: Sequence[Layout | None], writes: Sequence[bool]
    ) -> dict[str, str]:
        features, macros = self.target.features, {}
        pairs = zip(views, writes, strict=True)
        if "storage16" in features and any(v and w and v.dtype.itemsize == 2 for v, w in pairs):
            macros["STORAGE16"] = "1"
        if "int64" in features:
            macros["WIDE_ACCESS"] = "1"
        if self.target.slow_precise:
            macros["PINNED"] = "1"
        return macros

    def _check_limits(self, kernel: Kernel, invocations: int, groups: int) -> None:
        limits, interface = self.target.limits, kernel.interface
        for what, needed, allowed in (
            ("invocations per workgroup", invocations, limits.invocations),
            ("storage buffers", len(interface.bindings), limits.storage_buffers),
            ("bytes of push constants", 4 * len(interface.push), limits.push_bytes),
            ("workgroups", groups, U32_MAX),
        ):
            if needed > allowed:
                raise LimitError(
                    f"{self.name}: the kernel {kernel.name} needs {needed} {what}, "
                    f"and the limit is {allowed}"
                )

    def _grids(self, groups: int, cost: float) -> Iterator[tuple[int, tuple[int, int, int]]]:
        """Grids that cover the groups exactly, each short enough for one submission."""
        width, height, _ = self.target.limits.workgroups
        width = min(width, 65535)
        pieces = max(1, math.ceil(cost / self.target.submission_budget))
        most = min(max(ceil_div(groups, pieces), 256), width * height)
        first = 0
        while first < groups:
            count = min(most, groups - first)
            grid = (count, 1, 1) if count <= width else (width, count // width, 1)
            yield first, grid
            first += math.prod(grid)

    def _pack(
        self, fields: Mapping[str, str], values: Mapping[str, Any]
    ) -> tuple[bytes, tuple[tuple[int, Scalar], ...]]:
        words, scalars = [], []
        for index, (name, kind) in enumerate(fields.items()):
            value = values.get(name, 0)
            if isinstance(value, Scalar):
                scalars.append((4 * index, value))
                value = 0
            words.append(float_bits(value) if kind == "float" else self._word(name, value))
        return struct.pack(f"<{len(words)}I", *words), tuple(scalars)

    def _word(self, name: str, value: int) -> int:
        if not -(2**31) <= value <= U32_MAX:
            raise LimitError(f"{self.name}: {name} is {value}, which does not fit 32 bits")
        return int(value) & U32_MAX  # a negative stride wraps, and so does the shader's sum


def moves_in_quads(view: Layout) -> bool:
    """Whether a shader can load and store four elements of the last axis as one vector."""
    return moves_in(4, view)


def moves_in(count: int, view: Layout) -> bool:
    """Whether the last axis is made of whole, aligned runs of `count` contiguous elements."""
    if not view.ndim or view.strides[-1] != 1:
        return False
    outer = [s for n, s in zip(view.shape[:-1], view.strides[:-1], strict=True) if n > 1]
    return all(number % count == 0 for number in (view.offset, view.shape[-1], *outer))


def _form(view: Layout | None) -> int:
    if view is None:
        return 0
    pattern = _QUADS if moves_in_quads(view) else _STRIDED
    if view.ndim and view.strides[-1] == 0:
        pattern = _REPEATED
    return CODES[view.dtype] | pattern << 4
