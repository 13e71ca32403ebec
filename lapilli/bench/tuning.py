"""Tuning all the calls that some work makes, the costliest first."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lapilli import Engine
from lapilli.bench.timing import Work
from lapilli.engine.call import Call
from lapilli.engine.lowering import tuner
from lapilli.engine.lowering.builder import lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.tuning import shape_class


@dataclass
class Target:
    """A class of calls that has a choice of lowerings, and how often the work made one."""

    key: str
    recipe: Recipe
    calls: int = 0

    def __str__(self) -> str:
        shapes = ("x".join(map(str, view.shape)) for view in self.recipe.inputs[:2] if view)
        return " ".join([self.recipe.op.contract.name, *shapes])


class _Collector:
    def __init__(self) -> None:
        self.targets: dict[str, Target] = {}

    def before(self, call: Call) -> None:
        if any(len(options) > 1 for options in call.recipe.options.values()):
            key = shape_class(call.recipe)
            self.targets.setdefault(key, Target(key, call.recipe)).calls += 1

    def after(self, call: Call) -> None:
        pass

    def abandon(self, call: Call) -> None:
        pass

    def finish(self) -> None:
        pass


def find_targets(engine: Engine, works: Sequence[Work]) -> list[Target]:
    collector = _Collector()
    with engine._observed_by(collector):
        for work in works:
            work()
    engine.synchronize()

    def cost(target: Target) -> float:
        return target.calls * sum(step.cost for step in target.recipe.steps)

    return sorted(collector.targets.values(), key=cost, reverse=True)


def tune_targets(
    engine: Engine, targets: Sequence[Target], budget: float
) -> Iterator[tuple[Target, tuner.Result]]:
    """Tune until the seconds are spent. Each winner is stored at once, so stopping loses none."""
    deadline = time.monotonic() + budget
    runtime, planner = engine._runtime, engine._planner
    for target in targets:
        if time.monotonic() >= deadline:
            return
        seen = target.recipe
        with runtime.lock:
            default = lower(seen.op, runtime.device, seen.inputs, seen.attributes)
            result = tuner.tune(runtime, default)
            planner.tuning.put(target.key, result.choices)
            planner.forget()
        yield target, result
