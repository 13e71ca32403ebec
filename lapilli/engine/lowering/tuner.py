"""Timing an op's lowerings on scratch buffers."""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from lapilli.base.errors import CheckError, OutOfMemoryError
from lapilli.base.integers import ceil_div
from lapilli.engine.bindings.device import Device
from lapilli.engine.contract import Expectations, excess
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.lower import alternatives, lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.samples import sample_inputs
from lapilli.engine.lowering.target import Target

_ROUNDS = 5
_ROUND_SECONDS = 0.005
_MARGIN = 0.95  # a rival must beat the default by more than noise
_MOST_COPIES = 128  # of a call's weights
_SMALLEST_WEIGHTS = 2**16  # bytes; the time to launch a call hides the reading of less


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


def tune(runner: Runner, default: Recipe, may_run: Callable[[Recipe], bool]) -> Winner:
    """Find the fastest lowering of a call, among those that may run and keep the contract."""
    op = default.op
    inputs = [view and view._replace(offset=view.offset - view.span[0]) for view in default.inputs]
    trial = _Trial(runner, default, inputs)

    def build(choices: Mapping[str, str]) -> Recipe:
        return lower(op, runner.target, inputs, default.attributes, choices=choices)

    candidates = list(alternatives(build))
    folders = {folder for recipe in candidates for folder in recipe.shader_folders}
    allowed = list(filter(may_run, candidates))
    if not allowed:  # the planner then does without their features
        return Winner({}, math.nan, math.nan, folders)
    right = [recipe for recipe in allowed if trial.is_right(recipe)]
    if not right:
        raise CheckError(
            f"{op.contract.name}: every lowering gave a wrong result on {runner.device}; try "
            "another driver, and please report this with the output of `lapilli doctor --full`"
        )
    trial.copy_weights(default)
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
        samples = sample_inputs(call.op, [view and view.spec for view in inputs], call.attributes)
        self._spans = spans = [
            None if view is None or sample is None else _span(view, sample)
            for view, sample in zip(inputs, samples, strict=True)
        ]
        arrays = [
            None if view is None or span is None else view.over(span)
            for view, span in zip(inputs, spans, strict=True)
        ]
        self._copies = [self._upload(spans)]  # each has a storage for every input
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

    def copy_weights(self, call: Recipe) -> None:
        """Make so many copies of all inputs but the first that a pass leaves none in the cache.

        A model reads each weight from memory, and a call that is repeated would not. One that
        computes for so long that the pass would be slow is not bound by memory, and gets fewer.
        """
        target, weights = self._runner.target, self._spans[1:]
        nbytes = sum(span.nbytes for span in weights if span is not None)
        if nbytes < _SMALLEST_WEIGHTS:
            return
        affordable = int(target.submission_budget / 4 / sum(d.cost for d in call.dispatches))
        count = min(ceil_div(2 * target.cache_bytes, nbytes), affordable, _MOST_COPIES)
        try:
            while len(self._copies) < count:
                self._copies.append([self._copies[0][0], *self._upload(weights)])
        except OutOfMemoryError:  # half of them go again, to leave room for temporaries
            del self._copies[ceil_div(len(self._copies), 2) :]

    def time(self, recipe: Recipe) -> float:
        """Seconds for one call, without the repacking of its weights, which a model does once."""
        copies = len(self._copies)
        if copies > 1 or any(extra.kind == "packed" for extra in recipe.extras):
            self._run(recipe, copies)
        if copies > 1:
            return self._run(recipe, copies) / copies
        once = self._run(recipe, 1)
        repeats = min(32, int(_ROUND_SECONDS / once))
        return min(once, self._run(recipe, repeats) / repeats) if repeats > 1 else once

    def _run(self, recipe: Recipe, repeats: int) -> float:
        self._runner.wait()
        start = time.perf_counter()
        for inputs in itertools.islice(itertools.cycle(self._copies), repeats):
            self._runner.launch(recipe, [*inputs, *self._outputs], self._scalars)
        self._runner.wait()
        return time.perf_counter() - start

    def _upload(self, spans: Sequence[Array | None]) -> list[Any]:
        return [None if span is None else self._runner.upload(span, self._name) for span in spans]


def _span(view: Layout, array: Array) -> Array:
    """The memory behind a view that starts at its first element, with these values."""
    span = np.zeros(view.span[1], view.dtype)
    view.over(span)[...] = array
    return span
