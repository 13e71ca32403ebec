"""The cache of recipes, and the choice between an op's lowerings."""

import functools
from collections.abc import Mapping
from typing import Any

from lapilli.base import settings
from lapilli.base.lru import Lru
from lapilli.engine.contract import Op
from lapilli.engine.layout import Layout
from lapilli.engine.lowering import tuner
from lapilli.engine.lowering.builder import lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.tuning import TuningFile, shape_class
from lapilli.engine.runtime.runtime import Runtime

Layouts = tuple[Layout | None, ...]


class Planner:
    """Callers hold the runtime's lock."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._recipes: Lru[tuple[Any, ...], Recipe] = Lru(4096)
        self.device = runtime.device  # what lowerings are told; a benchmark may pose as a GPU
        self.mode = settings.choice("TUNE", ("cached", "off", "on"))
        self.tuning = TuningFile(runtime.device, runtime.binding.name)

    def recipe(
        self, op: Op, inputs: Layouts, attributes: Mapping[str, Any], outputs: Layouts | None = None
    ) -> Recipe:
        key = (op, inputs, outputs, *attributes.items())
        recipe = self._recipes.get(key)
        if recipe is None:
            build = functools.partial(lower, op, self.device, inputs, attributes, outputs=outputs)
            recipe = build()
            if choices := self.tuned(recipe):
                recipe = build(choices=choices)
            self._recipes.put(key, recipe)
        return recipe

    def tuned(self, default: Recipe) -> Mapping[str, str]:
        """The choices to make in place of the default recipe's, timing them now if asked to."""
        if self.mode == "off" or all(len(options) == 1 for options in default.options.values()):
            return {}
        key = shape_class(default)
        choices = self.tuning.get(key)
        if choices is None and self.mode == "on":
            choices = tuner.tune(self._runtime, default).choices
            self.tuning.put(key, choices)
        return choices or {}

    def forget(self) -> None:
        """Plan anew from here on, after `device`, `mode` or the tuning results changed."""
        self._recipes.clear()
