"""The cache of recipes, and the choice between an op's lowerings."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from lapilli.base import settings
from lapilli.base.lru import Lru
from lapilli.engine.contract import Op
from lapilli.engine.layout import Layout
from lapilli.engine.lowering import tuner
from lapilli.engine.lowering.lower import lower
from lapilli.engine.lowering.recipe import Recipe
from lapilli.engine.lowering.target import Target
from lapilli.engine.lowering.tuning import TuningFile, shape_class

Layouts = tuple[Layout | None, ...]
# The optional features that a recipe rests on, and with which its kernels fail on this device.
# The flag says that the recipe stands in for one that has failed.
FirstUseCheck = Callable[[Recipe, Target, bool], Collection[str]]


class Planner:
    """Callers hold the engine's lock."""

    def __init__(self, runner: tuner.Runner, tuning: TuningFile) -> None:
        self._runner = runner
        self._recipes: Lru[tuple[Any, ...], Recipe] = Lru(4096)
        self._drafts: Lru[tuple[Any, ...], Recipe] = Lru(4096)
        self._mode = settings.choice("TUNE", ("cached", "off", "on"))
        self.target = runner.target
        self.tuning = tuning
        self.faulty_features: FirstUseCheck = lambda recipe, target, is_fallback: ()

    def recipe(
        self, op: Op, inputs: Layouts, attributes: Mapping[str, Any], outputs: Layouts | None = None
    ) -> Recipe:
        key = (op, inputs, outputs, *attributes.items())
        recipe = self._recipes.get(key)
        if recipe is None:

            def build(target: Target) -> Recipe:
                if target is self.target:
                    return self.draft(op, inputs, attributes, outputs)
                # The tuner would run the very kernels that a smaller target is there to avoid.
                return lower(op, target, inputs, attributes, outputs=outputs)

            recipe = self._recipes.put(key, self.sound(build, self.target)[0])
        return recipe

    def draft(
        self, op: Op, inputs: Layouts, attributes: Mapping[str, Any], outputs: Layouts | None = None
    ) -> Recipe:
        """The recipe that a call gets if it passes its first-use check. It must not run before."""
        key = (op, inputs, outputs, *attributes.items())
        draft = self._drafts.get(key)
        if draft is None:
            lowered = functools.partial(lower, op, self.target, inputs, attributes, outputs=outputs)
            default = lowered()
            choices = self.tuned(default)
            draft = self._drafts.put(key, lowered(choices=choices) if choices else default)
        return draft

    def sound(self, build: Callable[[Target], Recipe], target: Target) -> tuple[Recipe, Target]:
        """The best recipe that passes its first-use check, and the target that gave it."""
        recipe, is_fallback = build(target), False
        while faulty := target.features & set(self.faulty_features(recipe, target, is_fallback)):
            target, is_fallback = target.without(faulty), True
            recipe = build(target)
        return recipe, target

    def tuned(self, default: Recipe) -> Mapping[str, str]:
        """The choices to make in place of the default recipe's, timing them now if asked to."""
        if self._mode == "off" or not default.has_alternatives:
            return {}
        choices = self.tuning.get(shape_class(default), default.shader_folders)
        if choices is None and self._mode == "on":
            choices = self._stored(default).choices
        return choices or {}

    def stored_choices(self, default: Recipe) -> Mapping[str, str]:
        """The choices that `tuned` would give without timing anything."""
        if self._mode == "off":
            return {}
        return self.tuning.get(shape_class(default), default.shader_folders) or {}

    def tune(self, default: Recipe) -> tuner.Winner:
        """Time a call's lowerings whatever is stored, and use the winner from here on."""
        winner = self._stored(default)
        self._recipes.clear()
        self._drafts.clear()
        return winner

    def pose(self, target: Target) -> None:
        """From here on, give each op the default lowering of another target."""
        self.target, self._mode = target, "off"
        self._recipes.clear()
        self._drafts.clear()

    def _stored(self, default: Recipe) -> tuner.Winner:
        def passes_first_use(recipe: Recipe) -> bool:
            return not self.faulty_features(recipe, self._runner.target, False)

        winner = tuner.tune(self._runner, default, passes_first_use)
        self.tuning.put(shape_class(default), winner.choices, winner.shader_folders)
        return winner
