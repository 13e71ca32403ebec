"""Timing an op's lowerings on scratch buffers."""

import math
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from lapilli.engine.bindings.device import Device
from lapilli.engine.contract import Expectations, excess
from lapilli.engine.dtypes import BOOL, FLOATS, Array
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.lower import alternatives, lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.target import Target

_ROUNDS = 5
_ROUND_SECONDS = 0.005
_MARGIN = 0.95  # a rival must beat the default by more than noise


class Runner(Protocol):
    """An open device, as far as the tuner needs one."""

    device: Device
    target: Target

    def upload(self, array: Array, op: str) -> Any: ...

    def download(self, storage: Any, layout: Layout) -> Array: ...

    def launch(
        self, recipe: Recipe, storages: Sequence[Any], scalars: Mapping[str, Any]
    ) -> None: ...

    def wait(self) -> None: ...


class Winner(NamedTuple):
    choices: Mapping[str, str]
    seconds: float
    default_seconds: float
    shader_folders: set[str]  # of all that competed


def tune(runner: Runner, default: Recipe) -> Winner:
    """Find the fastest lowering of a call, among those whose result keeps the contract."""
    op = default.op
    inputs = [view and view._replace(offset=view.offset - view.span[0]) for view in default.inputs]
    trial = _Trial(runner, default, inputs)

    def build(choices: Mapping[str, str]) -> Recipe:
        return lower(op, runner.target, inputs, default.attributes, choices=choices)

    candidates = list(alternatives(build))
    folders = {folder for recipe in candidates for folder in recipe.shader_folders}
    right = [recipe for recipe in candidates if trial.is_right(recipe)]
    if not right:
        return Winner({}, math.nan, math.nan, folders)
    seconds = dict.fromkeys(right, math.inf)
    for iteration in range(_ROUNDS):  # interleaved, so that a change of clock speed favours none
        for recipe in right:
            if iteration < 2 or seconds[recipe] <= 3 * min(seconds.values()):
                seconds[recipe] = min(seconds[recipe], trial.time(recipe))
    usual = seconds.get(candidates[0], math.inf)
    best = min(right, key=seconds.__getitem__)
    best = best if seconds[best] < _MARGIN * usual else candidates[0]
    return Winner(best.choices, seconds[best], usual, folders)


class _Trial:
    """Seeded inputs for one call, and what the contract expects of them."""

    def __init__(self, runner: Runner, call: Recipe, inputs: Sequence[Layout | None]) -> None:
        self._runner = runner
        contract = call.op.contract
        self._name = contract.name
        self._scalars = dict.fromkeys(contract.scalars, 1)
        random = np.random.default_rng(0)
        spans = [None if view is None else _scratch(view, random) for view in inputs]
        arrays = [
            None if view is None or span is None else view.over(span)
            for view, span in zip(inputs, spans, strict=True)
        ]
        self._inputs = [None if s is None else runner.upload(s, self._name) for s in spans]
        self._expected = Expectations(contract, arrays, {**call.attributes, **self._scalars})
        self._outputs: list[Any] = []

    def is_right(self, recipe: Recipe) -> bool:
        # Fresh outputs full of NaN, so that a kernel cannot pass on its predecessor's result.
        self._outputs = [
            self._runner.upload(np.full(nbytes, 0xFF, np.uint8), self._name)
            for nbytes in recipe.output_bytes
        ]
        self._run(recipe, 1)
        for storage, view, expected in zip(
            self._outputs, recipe.outputs, self._expected.under(recipe.arithmetic), strict=True
        ):
            if view is not None and expected is not None:
                worst = excess(self._runner.download(storage, view), expected).max(initial=0)
                if worst > 1:
                    warnings.warn(
                        f"{self._name}: the lowering {recipe.lowering} gave a wrong result on "
                        f"{self._runner.device.name} ({worst:.3g} times the error bound) and is "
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
        self._runner.wait()
        start = time.perf_counter()
        for _ in range(repeats):
            self._runner.launch(recipe, [*self._inputs, *self._outputs], self._scalars)
        self._runner.wait()
        return time.perf_counter() - start


def _scratch(view: Layout, random: np.random.Generator) -> Array:
    count = view.span[1]
    if view.dtype not in FLOATS:  # zero is a valid index, and true keeps every key
        return np.full(count, view.dtype == BOOL, view.dtype)
    low = 0.25 if view.ndim == 1 else -1.0  # a vector may be a variance
    return random.uniform(low, 1.0, count).astype(view.dtype)
