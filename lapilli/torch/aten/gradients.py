"""Computing ATen's backward ops by Lapilli's own gradient rules."""

from collections.abc import Callable, Sequence
from typing import Any

import lapilli as lp
from lapilli import Matrix


def gradients_of(
    forward: Callable[..., Matrix],
    grad: Matrix,
    *inputs: Any,
    wanted: Sequence[bool] | None = None,
) -> list[Any]:
    """Return the gradient of `forward(*inputs)` for each wanted input, and None for the others.

    The backward graph is captured, so only those forward ops run whose results a rule reads.
    """
    places = [place for place in range(len(inputs)) if wanted is None or wanted[place]]
    if not places:
        return [None] * len(inputs)

    def of_wanted(primals: dict[int, Matrix]) -> Matrix:
        return forward(*(primals.get(place, each) for place, each in enumerate(inputs)))

    _, pullback = lp.vjp(of_wanted, {place: inputs[place] for place in places})
    (found,) = pullback(grad)
    return [found.get(place) for place in range(len(inputs))]
