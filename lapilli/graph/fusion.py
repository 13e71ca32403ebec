"""Rules that put a fused op in the place of its parts.

What can be fused is stated beside each kernel, in `ops/fused/`. This module searches the graph for
those patterns, and gives their operands the shapes that the kernels expect.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lapilli.engine.contract import REGISTRY
from lapilli.engine.dtypes import FLOATS
from lapilli.engine.layout import Layout, Shape
from lapilli.graph.graph import Node, Value, Values, layouts
from lapilli.graph.rewriter import Rewriter, Rule
from lapilli.ops.elementwise.functions import FUNCTIONS
from lapilli.ops.elementwise.strided import OPERANDS
from lapilli.ops.fused import chains, rope_write
from lapilli.ops.fused.parts import Part, Pattern, Step, operand_orders

_MOST_CANDIDATES = 4  # readers of one value that are tried for a step, so that a search is short


class _Member(NamedTuple):
    """A node as a part of a fused op, which may see its operands and result in other shapes."""

    node: Node
    inputs: Values
    result: Value


_Members = dict[str, _Member]  # by role
_Form = tuple[Pattern, Sequence[Step]]


def fusing(*patterns: Pattern, forms: slice = slice(None), backwards: bool = False) -> Rule:
    """Return the rule that fuses each occurrence of these patterns, in some or all their forms."""
    by_first_op: dict[str, list[_Form]] = defaultdict(list)
    for pattern in patterns:
        for steps in pattern.forms[forms]:
            required = next(index for index, step in enumerate(steps) if not step.optional)
            for op in {op for step in steps[: required + 1] for op in step.ops}:
                by_first_op[op].append((pattern, steps))

    def apply(rewriter: Rewriter, start: Node) -> None:
        _fuse(by_first_op[start.name], rewriter, start)

    return Rule(by_first_op, apply, backwards)


def _fuse(forms: Sequence[_Form], rewriter: Rewriter, start: Node) -> None:
    for pattern, steps in forms:
        # A pattern that names its input may begin at any of that input's readers.
        named = dict(zip(filter(None, steps[0].reads), filter(None, start.inputs), strict=False))
        for members in _search(rewriter, start, steps, {}, named):
            nodes = [member.node for member in members.values()]
            if len(nodes) > 1 and start in nodes:
                main = members[pattern.main].node
                if _merge(rewriter, pattern.name, list(members.values()), main):
                    return


def _search(
    rewriter: Rewriter,
    start: Node,
    steps: Sequence[Step],
    members: _Members,
    named: Mapping[str, Value],
) -> Iterator[_Members]:
    """Yield each way of giving nodes to the remaining steps, the longer ways first."""
    if not steps:
        yield members
        return
    step, taken = steps[0], [member.node for member in members.values()]
    source = next((named[name] for name in step.reads if name and name in named), None)
    candidates = [
        node
        for node in ([start] if source is None else rewriter.readers(source))
        if node.name in step.ops and node not in taken
        if rewriter.position[node] >= rewriter.position[start]
        if not node.overwrites or node.op.updates
    ]
    for node in candidates[:_MOST_CANDIDATES]:
        for inputs in operand_orders(node.name, node.inputs):
            for joined in _join(step, _Member(node, inputs, node.result), members, named):
                member = joined[step.role]
                if step.when(*layouts(member.inputs), **node.attributes):
                    now_named = {**named, step.gives: member.result}
                    yield from _search(rewriter, start, steps[1:], joined, now_named)
            if source is None:  # either order would give the same match
                break
    if step.optional:
        yield from _search(rewriter, start, steps[1:], members, named)


def _join(
    step: Step, new: _Member, members: _Members, named: Mapping[str, Value]
) -> Iterator[_Members]:
    """Yield each way of adding `new` to the members, so that it reads what its step names.

    Inside a fused op, a part must read an earlier part's result in exactly that result's shape. In
    the graph a reshape or transpose may lie between the two, and then one of them is restated in
    the other's shape: an elementwise reader if there is one, and else a lone producer.
    """
    # By operand: `wanted` is the view that the pattern names, and `seen` the one that `new` reads.
    wanted = {slot: named[name] for slot, name in enumerate(step.reads) if name and name in named}
    seen = {slot: view for slot in wanted if (view := new.inputs[slot])}
    if any(slot not in seen or seen[slot].block is not wanted[slot].block for slot in wanted):
        return
    if wanted and (new.node.name in FUNCTIONS or new.node.name == "batch_norm"):
        if all(view.is_whole for view in seen.values()):
            yield from (members | {step.role: each} for each in _reshaped_readers(new, wanted))
    elif seen == wanted:
        yield members | {step.role: new}
    elif len(members) == len(seen) == 1:
        ((role, producer),), (view,) = members.items(), seen.values()
        if rearranged := _rearranged_producer(producer, view):
            yield {role: rearranged, step.role: new}


def _reshaped_readers(reader: _Member, results: Mapping[int, Value]) -> Iterator[_Member]:
    """Yield the ways to compute an elementwise reader in the shape of the `results` that it reads.

    So `y.reshape(s) + b` becomes `(y + b2).reshape(s)`, where b2 is a view of b. `results` has the
    earlier parts' results, by the number of the reader's operand.
    """
    y, old = results[0].layout, reader.result.layout
    if (old.size, old.dtype) != (y.size, y.dtype):
        return
    inputs = tuple([results.get(slot, value) for slot, value in enumerate(reader.inputs)])
    reshaped = _Member(reader.node, inputs, Value(reader.result.block, y))
    if reader.node.name == "batch_norm":
        if old.shape[:2] == y.shape[:2]:  # each element stays in its channel
            yield reshaped
    elif len(results) == len(inputs):  # there is no other operand to reshape
        yield reshaped
    elif term := inputs[1]:
        for view in _term_views(term.layout, old, y.shape):
            yield _Member(reader.node, (inputs[0], Value(term.block, view)), reshaped.result)


@functools.lru_cache(maxsize=256)  # a model's layers repeat their shapes
def _term_views(term: Layout, total: Layout, shape: Shape) -> list[Layout]:
    """List the views of an operand with which an op's result `total` can be computed in `shape`.

    They all broadcast to the same values, but a pattern accepts only some: a bias must be `[n]`,
    and a residual must have the full shape. For a bias and a shape `[m, n]` the list is `[1, n]`
    and `[n]`. The full shape comes last, and only for an operand that does not repeat.
    """
    full = _reshaped_term(term, total, shape)
    if full is None:
        return []
    once = full.select(tuple([slice(None if stride else 1) for stride in full.strides]))
    # `once` has length 1 along each axis that only repeats. Leading axes of length 1 can go.
    views = [once.view(*once.shape[a:]) for a in range(once.ndim) if set(once.shape[:a]) <= {1}]
    return list(dict.fromkeys([*views, full] if term.size == full.size else views))


def _reshaped_term(term: Layout, total: Layout, shape: Shape) -> Layout | None:
    """Return an elementwise op's operand, for computing that op's result `total` in `shape`."""
    if term.dtype not in FLOATS or (not term.ndim and term.dtype != total.dtype):
        return None  # with a rank, a term has more say in the result's type
    return term.broadcast_to(total.shape).reshape(shape)


def _rearranged_producer(producer: _Member, result: Value) -> _Member | None:
    """Rearrange the operands of an `add`, a cast or a `rope` as `result` arranges its result."""
    old, view = producer.result.layout, result.layout
    if producer.node.name == "copy" and result.is_whole and (source := producer.inputs[0]):
        layout = source.layout.reshape(view.shape)
        return layout and _Member(producer.node, (Value(source.block, layout),), result)
    if producer.node.name == "add" and result.is_whole:
        terms = [
            Value(term.block, layout)
            for term in filter(None, producer.inputs)
            if (layout := _reshaped_term(term.layout, old, view.shape))
        ]
        return _Member(producer.node, tuple(terms), result) if len(terms) == 2 else None
    if producer.node.name != "rope" or view.shape[-1:] != old.shape[-1:]:
        return None
    # A rope turns each row by itself, so it may take its rows in any arrangement. The reader's view
    # must be a reshape of the result (`stored`) and then a transpose of the leading axes (`back`).
    # Sorting the axes by stride undoes that transpose. x and the positions get the same steps.
    x, positions, frequencies = producer.inputs
    order = sorted(range(view.ndim - 1), key=lambda axis: -view.strides[axis])
    stored = view.permute([*order, view.ndim - 1])
    if not (x and positions and Value(result.block, stored).is_whole):
        return None
    rows = x.layout.reshape(stored.shape)
    row_positions = positions.layout.broadcast_to(old.shape[:-1]).reshape(stored.shape[:-1])
    if rows is None or row_positions is None:
        return None
    back = [order.index(axis) for axis in range(len(order))]
    x = Value(x.block, rows.permute([*back, len(back)]))
    positions = Value(positions.block, row_positions.permute(back))
    return _Member(producer.node, (x, positions, frequencies), result)


def fuse_rope_write(rewriter: Rewriter, keys: Node) -> None:
    """Join a `rope` of keys with their `cache_write`, and with the queries' `rope` and its cast.

    The queries have only the positions in common with the keys, so no search by steps finds them.
    """
    write, positions = rewriter.sole_reader(keys.result), keys.inputs[1]
    if not (write and write.name == "cache_write" and positions and _rotates_tokens(keys)):
        return
    rotation = _by_token(_Member(keys, keys.inputs, keys.result))
    if not _is_same_view(write.inputs[1], rotation.result):
        return
    readers = rewriter.readers(positions)
    place = readers.index(keys)
    first = [rotation, _Member(write, write.inputs, write.result)]
    for node in readers[place + 1 : place + 2] + readers[max(place - 1, 0) : place]:
        if _rotates_tokens(node) and node.inputs[1:] == keys.inputs[1:]:
            for cast in _casts_of(rewriter, node.result):
                rest = map(_by_token, [_Member(node, node.inputs, node.result), *cast])
                if _merge(rewriter, rope_write.PATTERN.name, [*first, *rest], write):
                    return
    _merge(rewriter, rope_write.PATTERN.name, first, write)


def _is_same_view(first: Value | None, second: Value) -> bool:
    """The stride of an axis of one element makes no difference."""
    if first is None or first.block is not second.block:
        return False
    a, b = first.layout, second.layout
    steps = zip(a.shape, a.strides, b.strides, strict=False)
    return (a.shape, a.offset) == (b.shape, b.offset) and all(n == 1 or s == t for n, s, t in steps)


def _rotates_tokens(node: Node) -> bool:
    """Whether a node is a `rope` of `[heads, tokens, head_dim]`, with a position for each token."""
    if node.name != "rope" or node.overwrites:
        return False
    positions, shape = node.inputs[1], node.result.layout.shape
    return len(shape) == 3 and positions is not None and positions.layout.shape == shape[1:2]


def _by_token(member: _Member) -> _Member:
    """View such a `rope`, or its cast, with the tokens first, as `cache_write` has them."""

    def swapped(value: Value | None) -> Value:
        assert value is not None
        return Value(value.block, value.layout.permute((1, 0, 2)))

    x, *rest = member.inputs
    if rest and (positions := rest[0]):
        rest[0] = Value(positions.block, positions.layout.select((slice(None), None)))
    return _Member(member.node, (swapped(x), *rest), swapped(member.result))


def _casts_of(rewriter: Rewriter, value: Value) -> Iterator[list[_Member]]:
    """Yield the cast that alone reads all of a value, in the value's shape, and then no cast."""
    cast = rewriter.sole_reader(value)
    if cast and cast.name == "copy" and not cast.overwrites:
        source, result = cast.inputs[0], cast.result
        if source and source.is_whole and result.is_whole:
            view = Layout.dense(value.layout.shape, result.layout.dtype)
            yield [_Member(cast, (value,), Value(result.block, view))]
    yield []


def fuse_elementwise(rewriter: Rewriter, last: Node) -> None:
    """Grow a chain back from `last`, through the elementwise ops that only the chain reads.

    A smaller op is left alone, since the chain would repeat it for each place it broadcasts to.
    """
    members, shape = [_Member(last, last.inputs, last.result)], last.result.layout.shape
    pending = set(filter(None, map(rewriter.writer, last.inputs)))
    while pending:
        node = rewriter.in_order(pending)[-1]
        pending.remove(node)
        if node.name not in chains.OPS or node.result.layout.shape != shape:
            continue
        longer = [_Member(node, node.inputs, node.result), *members]
        views = [v for m in members for v in m.inputs if v and v.block is node.result.block]
        if not all(view.is_whole and view.layout.shape == shape for view in views):
            continue
        inputs, parts = _describe(longer)
        nodes = {member.node for member in longer}
        if chains.fits_kernel(len(inputs), parts) and rewriter.can_merge(nodes, at=last):
            members = longer
            pending.update(filter(None, map(rewriter.writer, node.inputs)))
    if len(members) > 1:
        _merge(rewriter, chains.FUSED_CHAIN.contract.name, members, members[0].node)


def _merge(rewriter: Rewriter, op: str, members: Sequence[_Member], main: Node) -> bool:
    """Replace the members by a fused op, where the last of them runs or else where `main` does."""
    nodes = tuple([member.node for member in members])
    last = rewriter.in_order(nodes)[-1]
    update = next((node for node in nodes if node.overwrites), None)
    places = [last] if last.overwrites else [last, main]
    at = next((place for place in places if rewriter.can_merge(nodes, place)), None)
    if at is None or not main.result.block.nbytes:
        return False
    inputs, parts = _describe(members)
    if update and any(value.block is update.result.block for value in inputs[1:]):
        return False  # the kernel would read what it is writing
    read = {operand for part in parts for operand in part.operands}
    outputs = [
        value
        for index, member in enumerate(members, len(inputs))
        if index not in read
        for value in (member.result, *member.node.outputs[1:])
    ]
    attributes, origin = {"parts": tuple(map(tuple, parts))}, (main.scope, main.source)
    fused = Node(REGISTRY[op], inputs, tuple(outputs), attributes, {}, *origin, bool(update), nodes)
    return rewriter.replace(nodes, [fused], at)


def _describe(members: Sequence[_Member]) -> tuple[tuple[Value, ...], list[Part]]:
    """Return a fused op's inputs and parts. A matrix that it updates is its first input."""
    updated = [member.result for member in members if member.node.overwrites]
    results = {m.result.block: index for index, m in enumerate(members) if not m.node.overwrites}
    operands = [v for member in members for v in member.inputs if v and v.block not in results]
    inputs = tuple(dict.fromkeys(updated + operands))

    def operand(node: Node, slot: int, value: Value | None) -> int | str | None:
        if value is None:
            key = OPERANDS[slot] if slot < len(OPERANDS) else ""
            return repr(node.scalars[key]) if key in node.scalars else None
        return len(inputs) + results[value.block] if value.block in results else inputs.index(value)

    parts = []
    for node, values, _ in members:
        indices = tuple([operand(node, slot, value) for slot, value in enumerate(values)])
        parts.append(Part(node.name, indices, tuple(node.attributes.items())))
    return inputs, parts
