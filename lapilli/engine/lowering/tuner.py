"""Timing an op's lowerings on scratch buffers."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lapilli.engine.contract import Expected, excess
from lapilli.engine.dtypes import BOOL, FLOATS, Array
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import alternatives, lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.runtime.memory import Storage
from lapilli.engine.runtime.runtime import Runtime

_ROUNDS = 5
_ROUND_SECONDS = 0.005
_MARGIN = 0.95  # a rival must beat the default by more than noise


class Result(NamedTuple):
    choices: Mapping[str, str]
    seconds: float
    default_seconds: float


def tune(runtime: Runtime, default: Recipe) -> Result:
    """Find the fastest lowering of a call, among those whose result keeps the contract."""
    op = default.op
    inputs = [view and view._replace(offset=view.offset - view.span[0]) for view in default.inputs]
    trial = _Trial(runtime, default, inputs)

    def build(choices: Mapping[str, str]) -> Recipe:
        return lower(op, runtime.device, inputs, default.attributes, choices=choices)

    candidates = list(alternatives(build))
    right = [recipe for recipe in candidates if trial.is_right(recipe)]
    if not right:
        return Result({}, math.nan, math.nan)
    seconds = dict.fromkeys(right, math.inf)
    for turn in range(_ROUNDS):  # interleaved, so that a change of clock speed favours none
        for recipe in right:
            if turn < 2 or seconds[recipe] <= 3 * min(seconds.values()):
                seconds[recipe] = min(seconds[recipe], trial.time(recipe))
    usual = seconds.get(candidates[0], math.inf)
    best = min(right, key=seconds.__getitem__)
    best = best if seconds[best] < _MARGIN * usual else candidates[0]
    return Result(best.choices, seconds[best], usual)


class _Trial:
    """Seeded inputs for one call, and what the contract expects of them."""

    def __init__(self, runtime: Runtime, call: Recipe, inputs: Sequence[Layout | None]) -> None:
        self._runtime = runtime
        contract = call.op.contract
        self._name = contract.name
        self._scalars = dict.fromkeys(contract.scalars, 1)
        random = np.random.default_rng(0)
        spans = [None if view is None else _scratch(view, random) for view in inputs]
        arrays = [
            None if view is None or span is None else view.over(span)
            for view, span in zip(inputs, spans, strict=True)
        ]
        self._inputs = [None if s is None else runtime.upload(s, self._name) for s in spans]
        self._expected: Sequence[Expected | None] = contract.expect(
            arrays, {**call.attributes, **self._scalars}
        )
        self._outputs: list[Storage] = []

    def is_right(self, recipe: Recipe) -> bool:
        # Fresh outputs full of NaN, so that a kernel cannot pass on its predecessor's result.
        self._outputs = [
            self._runtime.upload(np.full(nbytes, 0xFF, np.uint8), self._name)
            for nbytes in recipe.output_bytes
        ]
        self._run(recipe, 1)
        for storage, view, expected in zip(
            self._outputs, recipe.outputs, self._expected, strict=True
        ):
            if view is not None and expected is not None:
                worst = excess(self._runtime.download(storage, view), expected).max(initial=0)
                if worst > 1:
                    warnings.warn(
                        f"{self._name}: the lowering {recipe.lowering} gave a wrong result on "
                        f"{self._runtime.device.name} ({worst:.3g} times the error bound) and is "
                        "dropped; please report this",
                        stacklevel=1,
                    )
                    return False
        return True

    def time(self, recipe: Recipe) -> float:
        once = self._run(recipe, 1)
        repeats = min(32, int(_ROUND_SECONDS / once))
        return min(once, self._run(recipe, repeats) / repeats) if repeats > 1 else once

    def _run(self, recipe: Recipe, repeats: int) -> float:
        queue = self._runtime.queue
        queue.wait()
        start = time.perf_counter()
        for _ in range(repeats):
            self._runtime.launch(recipe, [*self._inputs, *self._outputs], self._scalars)
        queue.wait()
        return time.perf_counter() - start


def _scratch(view: Layout, random: np.random.Generator) -> Array:
    count = view.span[1]
    if view.dtype not in FLOATS:  # zero is a valid index, and true keeps every key
        return np.full(count, view.dtype == BOOL, view.dtype)
    low = 0.25 if view.ndim == 1 else -1.0  # a vector may be a variance
    return random.uniform(low, 1.0, count).astype(view.dtype)
