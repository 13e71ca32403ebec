"""Einstein's notation, composed of views, sums and matrix products."""

import functools
import math
import re
import string
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from lapilli.base.errors import ArgumentError, LimitError, ShapeError
from lapilli.engine.dtypes import BOOL, FLOATS, Array, promote
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    matrix: Matrix
    labels: str  # one for each axis, none twice

    def ordered(self, labels: Sequence[str]) -> Matrix:
        """A view with these axes, and one of size 1 for each that it lacks."""
        moved = self.matrix.transpose([self.labels.index(c) for c in labels if c in self.labels])
        return moved[tuple([slice(None) if c in self.labels else None for c in labels])]


def einsum(subscripts: str, *operands: Matrix | Array) -> Matrix:
    """Compute sums of products in NumPy's `einsum` notation.

    The operands are contracted two at a time, in a cheap order. As in NumPy, a single operand with
    nothing to sum gives a view.

    >>> ops.einsum("bhqd,bhkd->bhqk", q, k)
    """
    given = [
        arguments.matrix(m, "einsum", "each operand")
        for m in arguments.on_device("einsum", *operands)
    ]
    inputs, output = _parsed(subscripts, given)
    sizes = _sizes(subscripts, inputs, given)
    dtype = functools.reduce(promote, (matrix.dtype for matrix in given))
    terms = [_term(*pair, sizes) for pair in zip(given, inputs, strict=True)]
    for step in _order(terms, output):
        first, *others = (terms.pop(place) for place in sorted(step, reverse=True))
        while others:
            second = others.pop()
            needed = output + "".join(term.labels for term in terms + others)
            first = _contracted(second, first, needed)
        terms.append(first)
    result = _summed(terms[0], output).ordered(output)
    return result if result.dtype == dtype else result.astype(dtype)


def _parsed(subscripts: str, operands: Sequence[Matrix]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with unused letters for `...`."""
    if not isinstance(subscripts, str):
        raise ArgumentError(f"einsum: the subscripts must be text, not {type(subscripts).__name__}")
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    matches = [_TERM.fullmatch(text) for text in (*left.split(","), right)]
    *parts, result = (match.groups("") for match in matches if match) if all(matches) else [()]
    if len(parts) != len(operands) or not parts:
        raise ArgumentError(
            f"einsum: {subscripts!r} must have a term of letters, and at most one '...', for each "
            f"of the {len(operands)} operands"
        )
    spare = "".join(c for c in string.ascii_letters if c not in subscripts)
    inputs, widest = [], 0
    for (head, dots, tail), operand in zip(parts, operands, strict=True):
        hidden = operand.ndim - len(head + tail)
        if hidden < 0 or (hidden and not dots):
            raise ShapeError(f"einsum: {head + dots + tail!r} does not suit {list(operand.shape)}")
        if hidden > len(spare):
            raise LimitError(f"einsum: {subscripts!r} has more than 52 axes in all")
        inputs.append(head + spare[:hidden][::-1] + tail)
        widest = max(widest, hidden)
    counts = Counter(filter(str.isalpha, left))
    head, dots, tail = (
        result if arrow else ("", "...", "".join(sorted(c for c in counts if counts[c] == 1)))
    )
    if len(set(head + tail) & set(counts)) < len(head + tail):
        raise ArgumentError(
            f"einsum: each letter of the result in {subscripts!r} must be an operand's, once"
        )
    return inputs, head + (spare[:widest][::-1] if dots else "") + tail


def _sizes(subscripts: str, inputs: Sequence[str], operands: Sequence[Matrix]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for labels, operand in zip(inputs, operands, strict=True):
        for label, size in zip(labels, operand.shape, strict=True):
            known = sizes.get(label, 1)
            if (known != size and 1 not in (known, size)) or size != operand.shape[
                labels.index(label)
            ]:
                shapes = ", ".join(str(list(matrix.shape)) for matrix in operands)
                raise ShapeError(f"einsum: the sizes of {shapes} do not agree under {subscripts!r}")
            sizes[label] = known if size == 1 else size
    return sizes


def _term(matrix: Matrix, labels: str, sizes: dict[str, int]) -> _Term:
    """A repeated label gives a diagonal, and an axis that only broadcasts goes."""
    view = matrix.layout
    kept = "".join(c for c in dict.fromkeys(labels) if view.shape[labels.index(c)] == sizes[c])
    strides = [
        sum(s for s, own in zip(view.strides, labels, strict=True) if own == c) for c in kept
    ]
    shape = tuple([sizes[label] for label in kept])
    return _Term(matrix.with_layout(view._replace(shape=shape, strides=tuple(strides))), kept)


def _order(terms: Sequence[_Term], output: str) -> list[tuple[int, ...]]:
    if len(terms) < 3:
        return [tuple(range(len(terms)))]
    hollow = [np.broadcast_to(np.False_, term.matrix.shape) for term in terms]
    formula = f"{','.join(term.labels for term in terms)}->{output}"
    return list(np.einsum_path(formula, *hollow, optimize=("greedy", 2**32))[0][1:])


def _summed(term: _Term, needed: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    add = term.matrix.any if term.matrix.dtype == BOOL else term.matrix.sum
    return _Term(add(axes), "".join(c for c in term.labels if c in needed)) if axes else term


def _contracted(a: _Term, b: _Term, needed: str) -> _Term:
    a, b = _summed(a, needed + b.labels), _summed(b, needed + a.labels)
    shared = [label for label in a.labels if label in b.labels]
    batch, depth = [c for c in shared if c in needed], [c for c in shared if c not in needed]
    rows, columns = ([c for c in term.labels if c not in shared] for term in (a, b))
    labels = "".join(batch + rows + columns)
    if not depth or a.matrix.dtype not in FLOATS or b.matrix.dtype not in FLOATS:
        every = labels + "".join(depth)
        return _summed(_Term(a.ordered(every) * b.ordered(every), every), labels)
    sizes = dict(zip(a.labels + b.labels, a.matrix.shape + b.matrix.shape, strict=True))

    def as_matrices(term: _Term, *groups: list[str]) -> Matrix:
        shape = [sizes[c] for c in batch] + [math.prod(sizes[c] for c in group) for group in groups]
        return term.ordered(batch + groups[0] + groups[1]).reshape(shape)

    product = as_matrices(a, rows, depth) @ as_matrices(b, columns, depth).mT
    return _Term(product.reshape([sizes[label] for label in labels]), labels)
