"""Probes: a real call, cut down as far as it still runs the very same pipelines.

A pipeline is a module with its specialization constants, so a probe has the call's tile, head
width, block format and types. Only such sizes as the number of rows or of keys are smaller.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from lapilli.base.errors import LapilliError
from lapilli.engine.layout import Layout, Shape, Spec
from lapilli.engine.lowering.kernel import Variant
from lapilli.engine.lowering.lower import lower
from lapilli.engine.lowering.recipe import Dispatch, Recipe
from lapilli.engine.lowering.target import Target
from lapilli.ops.attention.attention import ATTENTION
from lapilli.ops.attention.backward import ATTENTION_BACKWARD
from lapilli.ops.attention.paged import PAGED_ATTENTION
from lapilli.ops.case import MARGIN
from lapilli.ops.experts import products as experts
from lapilli.trace.analysis.axes import Dimension, Signature, specs_of

LARGEST_COST = 2e9  # of a probe, whose float64 reference then takes about a second
_LARGEST_TILE, _WIDEST_HEAD = 128, 256
_BACKWARD_TILE = 64  # the largest in attention's backward pass
_SINKS = 5  # their place among attention's inputs
_ALIGNMENT = 16  # elements; no kernel tells a more aligned stride or offset from this

Specs = Sequence[Spec | None]


class Pipeline(NamedTuple):
    """What a driver compiles for a dispatch."""

    variant: Variant
    constants: tuple[int, ...]
    subgroup_size: int


def pipeline_of(dispatch: Dispatch) -> Pipeline:
    return Pipeline(dispatch.variant, dispatch.constants, dispatch.subgroup_size)


def cost_of(recipe: Recipe) -> float:
    return sum(max(dispatch.cost, dispatch.flops) for dispatch in recipe.dispatches)


def probe_for(recipe: Recipe, target: Target, dispatches: Collection[Dispatch]) -> Recipe:
    """A small call that runs the pipelines of these dispatches, with margins around its operands.

    Where only a huge call has those very constants, the probe keeps the modules and the choices.
    """
    exact = _shrunk(recipe, target, dispatches, pipeline_of)
    if exact is not None and cost_of(exact) <= LARGEST_COST:
        return exact
    return _shrunk(recipe, target, dispatches, lambda d: d.variant) or exact or recipe


def _shrunk(
    recipe: Recipe,
    target: Target,
    dispatches: Collection[Dispatch],
    identity: Callable[[Dispatch], Hashable],
) -> Recipe | None:
    """Shrink one dimension after another, as long as each dispatch keeps its `identity`."""
    needed = set(map(identity, dispatches))

    def lowered(specs: Specs, workspace: int | None) -> Recipe | None:
        with suppress(LapilliError):  # the op refuses these sizes
            for small in _at_sizes(recipe, target, specs, workspace):
                if needed <= set(map(identity, small.dispatches)):
                    return small
        return None

    # A plan keeps no repacks, and may have other kernels for that reason.
    for workspace in (None, 0):
        if (best := lowered(specs_of(recipe.inputs), workspace)) is None:
            continue
        for smaller in _ways_to_shrink(_signature(recipe)):
            attempts = (lowered(specs, workspace) for specs in smaller(_signature(best)))
            best = next(filter(None, attempts), best)
        return best
    return None


def _signature(recipe: Recipe) -> Signature:
    return Signature(recipe.op.contract, recipe.attributes, specs_of(recipe.inputs))


def _ways_to_shrink(call: Signature) -> list[Callable[[Signature], Iterator[Specs]]]:
    """Each gives smaller inputs to try, the smallest first."""
    along = (functools.partial(_along, dimension) for dimension in call.dimensions())
    return [*along, _with_fewer_heads, _with_fewer_pages, _with_fewer_experts]


def _along(dimension: Dimension, call: Signature) -> Iterator[Specs]:
    """A batch goes down to two entries, and a long axis to one tile and a ragged part."""
    first, axis = call.inputs[0], dimension.inputs[0]
    sizes = [2, 4, 8, 16, 32, 64] if first and axis is not None and axis < first.ndim - 2 else []
    if call.contract is ATTENTION_BACKWARD.contract:  # whose pipelines fix the number of heads
        sizes += [_BACKWARD_TILE + 9, _BACKWARD_TILE + 8]
    whole = _LARGEST_TILE
    while whole < dimension.size and dimension.size > _WIDEST_HEAD:
        sizes += [whole + 9, whole + 8, whole + (dimension.size % 32 or 32), 2 * whole]
        whole *= 2
    for size in sizes:
        if size < dimension.size:
            yield call.resized(dimension.inputs, size).inputs


def _with_fewer_heads(call: Signature) -> Iterator[Specs]:
    """Attention's heads must shrink in proportion, since kernels know how many share a key."""
    axes = [spec.ndim - 3 if spec and spec.ndim > 2 else None for spec in call.inputs]
    if call.contract is ATTENTION.contract and len(axes) > _SINKS:
        axes[_SINKS] = 0
    heads = [
        spec.shape[axis] if spec and axis is not None else 1
        for spec, axis in zip(call.inputs, axes, strict=True)
    ]
    common = math.gcd(*(count for count in heads if count > 1))
    for divisor in (d for d in range(common // 2, 1, -1) if common % d == 0):
        yield [
            Spec((*spec.shape[:axis], count // divisor, *spec.shape[axis + 1 :]), spec.dtype)
            if spec and axis is not None and count > 1
            else spec
            for spec, axis, count in zip(call.inputs, axes, heads, strict=True)
        ]


def _with_fewer_pages(call: Signature) -> Iterator[Specs]:
    """Paged attention has as many keys as a row of its page table can name.

    The widest heads cost so much that they get only one tile of keys and a ragged part.
    """
    if call.contract is PAGED_ATTENTION.contract:
        q, cache, table, *sinks = call.inputs
        assert q is not None
        assert table is not None
        sequences, length = table.shape
        fewest = 9 if q.shape[-1] > _WIDEST_HEAD else 17
        for pages in (count for count in (9, 17, 33, 65, 129) if fewest <= count < length - 1):
            yield [q, cache, Spec((sequences, 1 + pages), table.dtype), *sinks]


def _with_fewer_experts(call: Signature) -> Iterator[Specs]:
    """A few experts stand for all, with just enough tokens to fill their tiles."""
    if call.contract is experts.LINEAR.contract:
        stacks = {1, 3}  # the places of the weights and biases; the other inputs are by token
    elif call.contract is experts.GLU.contract:
        stacks = {1, 2, 4, 5}
    else:
        return
    for count, tokens in itertools.product((3, 8, 32), (48, 8)):
        yield [
            spec
            and Spec(
                (min(spec.shape[0], count if i in stacks else tokens), *spec.shape[1:]), spec.dtype
            )
            for i, spec in enumerate(call.inputs)
        ]


def _at_sizes(
    recipe: Recipe, target: Target, specs: Specs, workspace: int | None
) -> Iterator[Recipe]:
    """The lowerings of the same call on other inputs that make the recipe's choices."""

    def resized(views: Sequence[Layout | None], specs: Specs) -> list[Layout | None]:
        pairs = zip(views, specs, strict=True)
        return [_resized(view, spec.shape) if view and spec else None for view, spec in pairs]

    op, attributes = recipe.op, recipe.attributes
    inputs = resized(recipe.inputs, specs)
    outputs = resized(recipe.outputs, op.contract.outputs(specs, attributes))
    build = functools.partial(
        lower, op, target, inputs, attributes, outputs=outputs, workspace=workspace
    )
    asked = {**{name: str(value) for name, value in recipe.arithmetic.items()}, **recipe.choices}
    first = build(choices=asked)
    if any(first.choices.get(key, option) != option for key, option in recipe.choices.items()):
        return
    yield first
    # A small call has choices that a large one has not, such as whether to split its sum.
    new = {key: options for key, options in first.options.items() if key not in asked}
    for picked in itertools.islice(itertools.product(*new.values()), 1, None):
        yield build(choices=asked | dict(zip(new, picked, strict=True)))


def _resized(view: Layout, shape: Shape) -> Layout:
    """A view of another shape, with the same order of axes, gaps, broadcasts and alignment."""
    strides = [0] * view.ndim
    old_extent = extent = 1
    for axis in sorted(range(view.ndim), key=lambda a: (abs(view.strides[a]), view.shape[a])):
        old = abs(view.strides[axis])
        if old == 0:
            continue
        new = extent if old == old_extent else extent + ((old - extent) % _ALIGNMENT or _ALIGNMENT)
        strides[axis] = new if view.strides[axis] > 0 else -new
        if view.shape[axis] > 1:
            old_extent, extent = old * view.shape[axis], new * shape[axis]
    lowest = Layout(shape, tuple(strides), 0, view.dtype).span[0]
    offset = MARGIN - lowest
    return Layout(shape, tuple(strides), offset + (view.offset - offset) % _ALIGNMENT, view.dtype)
