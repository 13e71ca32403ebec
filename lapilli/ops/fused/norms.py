"""An add, and the norm of its sum, in one pass. The sum is rounded as `add` would round it."""

from collections.abc import Sequence
from typing import Any

from lapilli.engine.contract import Contract, register
from lapilli.engine.dtypes import FLOAT32, FLOATS, Array
from lapilli.engine.layout import Spec
from lapilli.engine.lowering.builder import Builder
from lapilli.ops.fused.parts import Part, Parts, infer_parts, malformed, parse_parts
from lapilli.ops.norm.norms import NORMS, lower_norm

_NAME = "fused_norm"


def _parse(inputs: Sequence[Spec | None], parts: Parts) -> tuple[Part, Part, Spec]:
    """The add, the norm, and the spec of the sum."""
    found = parse_parts(_NAME, parts, len(inputs), {"add", *NORMS})
    add, norm = found[0], found[-1]
    valid = len(found) == 2 and add.name == "add" and norm.name in NORMS
    valid = valid and all(term and term.dtype in FLOATS for term in add.pick(inputs))
    if not valid or norm.operands[:1] != (len(inputs),) or len(inputs) in norm.operands[1:]:
        raise malformed(_NAME, parts)
    return add, norm, infer_parts([add], inputs)[0]


def _infer(*specs: Spec | None, parts: Parts) -> tuple[Spec | None, ...]:
    _, norm, total = _parse(specs, parts)
    return norm.contract.outputs(norm.pick([*specs, total]), norm.keywords)


def _reference(*arrays: Array | None, parts: Parts) -> Any:
    add, norm, total = _parse(
        [None if a is None else Spec(a.shape, a.dtype) for a in arrays], parts
    )
    return norm.expect([*arrays, add.expect(arrays)[0].value.astype(FLOAT32).astype(total.dtype)])


def _lower(b: Builder, *views: Any, parts: Parts) -> None:
    add, norm = (Part(*part) for part in parts)
    count = norm.operands[0]
    assert isinstance(count, int)
    y, *statistics = views[count:]
    terms: list[Any] = add.pick(views)
    x, residual = sorted(terms, key=lambda term: -term.size)
    weight, bias = (*norm.pick(views)[1:], None)[:2]
    mean, rstd = (None, None, *statistics)[-2:]
    lower_norm(b, norm.name, x, weight, bias, y, mean, rstd, residual=residual, **norm.keywords)


FUSED_NORM = register(Contract(_NAME, _infer, _reference, "the norm's, of the rounded sum"), _lower)
