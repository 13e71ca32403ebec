"""Matrix products: MatMul, Gemm and Einsum."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lapilli import ops
from lapilli.base.errors import ShapeError
from lapilli.engine.dtypes import FLOAT32, FLOATS
from lapilli.engine.matrix import Matrix
from lapilli.frontend import values
from lapilli.onnx.operators.registry import Signature, operator

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")
_FIRST_UNNAMED = 0x100  # the axes under an ellipsis are labelled with characters from here on


@operator("MatMul", overflows=True)
def matmul(a: Matrix, b: Matrix) -> Matrix:
    if a.dtype in FLOATS:
        return ops.matmul(a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2:][0]:
        raise ShapeError(f"the shapes {list(a.shape)} and {list(b.shape)} do not multiply")
    # The product kernels work in float32, which would round large integers.
    if b.ndim == 1:
        return ops.sum(a * b, -1)
    return ops.sum(a[..., None] * (b if a.ndim == 1 else b[..., None, :, :]), -2)


@operator("Gemm", overflows=True)
def gemm(
    a: Matrix,
    b: Matrix,
    c: Matrix | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Matrix:
    if not a.ndim or b.ndim != 2:
        raise ShapeError(f"A {list(a.shape)} needs rank 1 or more, and B {list(b.shape)} rank 2")
    a = values.move_axis(a, -1, -2) if trans_a and a.ndim > 1 else a
    weight, c = b if trans_b else b.T, c if beta else None
    if a.dtype in FLOATS and a.ndim > 1 and weight.size:
        if alpha == beta == 1 and (c is None or c.shape in (weight.shape[:1], (1, len(weight)))):
            bias = None if c is None else c.reshape(-1)
            # The types differ only if the session was asked for narrower weights.
            return ops.linear(a, weight, bias, round_inputs=a.dtype != weight.dtype)
        a = values.cast(a, FLOAT32)  # so that the sum is rounded once
    product = matmul(a, weight.T)
    product = product if alpha == 1 else product * alpha
    if c is None:
        return product
    return product + values.broadcast(
        c if beta == 1 else values.cast(c, FLOAT32) * beta, product.shape
    )


class _Term(NamedTuple):
    x: Matrix
    labels: str  # one for each axis

    def arranged(self, labels: str) -> Matrix:
        return self.x.transpose([self.labels.index(label) for label in labels])

    def sizes(self, labels: str) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]


def _check_equation(node: Signature) -> str | None:
    equation = node.attributes["equation"].replace(" ", "")
    valid = _EQUATION.fullmatch(equation) and equation.count(",") + 1 == len(node.types)
    return None if valid else f"with the equation {equation!r} for {len(node.types)} inputs"


@operator("Einsum", overflows=True, check=_check_equation)
def einsum(*operands: Matrix, equation: str) -> Matrix:
    """From left to right, each pair of terms is one batched product."""
    terms, result = _parse(equation.replace(" ", ""), operands)
    terms = [_diagonals(term) for term in terms]
    first, *others = terms
    while others:
        second, *others = others
        first = _contract(first, second, result + "".join(term.labels for term in others))
    return _summed(first, result).arranged(result)


def _parse(equation: str, operands: Sequence[Matrix]) -> tuple[list[_Term], str]:
    left, arrow, result = equation.partition("->")
    terms, most = [], 0
    for text, x in zip(left.split(","), operands, strict=True):
        unnamed = x.ndim - len(text.replace("...", ""))
        if unnamed < 0 or (unnamed and "..." not in text):
            raise ShapeError(f"the term {text!r} of {equation!r} does not fit {list(x.shape)}")
        terms.append(_Term(x, text.replace("...", _unnamed_labels(unnamed))))
        most = max(most, unnamed)
    if not arrow:
        once = [label for label, count in Counter(left).items() if count == 1 and label.isalpha()]
        result = "..." + "".join(sorted(once))
    if len(set(letters := result.replace("...", ""))) < len(letters) or set(letters) - set(left):
        raise ShapeError(f"the result of {equation!r} repeats a label, or has a new one")
    return terms, result.replace("...", _unnamed_labels(most))


def _unnamed_labels(count: int) -> str:
    """They count from the right, as broadcasting does."""
    return "".join(chr(_FIRST_UNNAMED + place) for place in reversed(range(count)))


def _diagonals(term: _Term) -> _Term:
    """A label that occurs twice in one term picks a diagonal."""
    x, labels = term
    for label in labels:
        while labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            size = x.shape[first]
            if x.shape[last] != size:
                raise ShapeError(f"the axes {label!r} of {list(term.x.shape)} differ in size")
            x = values.move_axis(values.move_axis(x, last, -1), first, -1)
            x = x.reshape(*x.shape[:-2], size * size)[..., :: size + 1]
            labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
    return _Term(x, labels)


def _summed(term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    labels = "".join(label for label in term.labels if label in kept)
    return _Term(values.reduce("sum", term.x, axes), labels)


def _contract(a: _Term, b: _Term, later: str) -> _Term:
    a, b = _summed(a, later + b.labels), _summed(b, later + a.labels)
    batch = "".join(label for label in a.labels if label in b.labels and label in later)
    inner = "".join(label for label in a.labels if label in b.labels and label not in later)
    rows = "".join(label for label in a.labels if label not in b.labels)
    columns = "".join(label for label in b.labels if label not in a.labels)
    depths = [m if n == 1 else n for m, n in zip(a.sizes(inner), b.sizes(inner), strict=True)]

    def as_rows(term: _Term, own: str) -> Matrix:
        x = values.broadcast(term.arranged(batch + own + inner), term.sizes(batch + own) + depths)
        return x.reshape(*term.sizes(batch), math.prod(term.sizes(own)), math.prod(depths))

    product = matmul(as_rows(a, rows), values.move_axis(as_rows(b, columns), -1, -2))
    shape = (*product.shape[:-2], *a.sizes(rows), *b.sizes(columns))
    return _Term(product.reshape(shape), batch + rows + columns)
