"""An add, and the norm of its sum, in one pass. The sum is rounded as `add` would round it."""

from typing import Any

from lapilli.engine.contract import Contract, register
from lapilli.engine.dtypes import FLOAT32, FLOATS, Array
from lapilli.engine.lowering.builder import Builder
from lapilli.ops.fused.parts import Part, Parts, Pattern, Step
from lapilli.ops.norm.norms import NORMS, lower_norm


def _adds_floats(*terms: Any, **attributes: Any) -> bool:
    return all(term is not None and term.dtype in FLOATS for term in terms)


PATTERN = Pattern(
    "fused_norm",
    [[Step("add", {"add"}, (), "sum", _adds_floats), Step("norm", NORMS, ("sum",), "y")]],
    main="norm",
)


def _reference(*arrays: Array | None, parts: Parts) -> Any:
    match = PATTERN.match_arrays(arrays, parts)
    total = match.parts["add"].expect(arrays)[0].value.astype(FLOAT32)
    return match.parts["norm"].expect([*arrays, total.astype(match.results["add"].dtype)])


def _lower(b: Builder, *views: Any, parts: Parts) -> None:
    add, norm = (Part(*part) for part in parts)
    input_count = norm.operands[0]  # the sum's index follows those of the inputs
    assert isinstance(input_count, int)
    y, *statistics = views[input_count:]
    x, residual = sorted(add.pick(views), key=lambda term: -term.size)
    weight, bias = (*norm.pick(views)[1:], None)[:2]
    mean, rstd = (None, None, *statistics)[-2:]
    lower_norm(b, norm.name, x, weight, bias, y, mean, rstd, residual=residual, **norm.keywords)


register(
    Contract(PATTERN.name, PATTERN.infer, _reference, "the norm's, of the rounded sum"), _lower
)
