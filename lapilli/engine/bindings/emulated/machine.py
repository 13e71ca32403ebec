"""Control flow: all lanes of a batch go through a function together.

Each block has a mask of the lanes that wait at it, and the earliest block with any runs next.
glslang puts a construct's merge block after its body, so that is where lanes meet again. It also
keeps whatever outlives a loop in a variable, so only variables and phis must preserve the entries
of inactive lanes. SPIR-V from an optimiser would need more.
"""

from collections.abc import Callable, Sequence

import numpy as np

from lapilli.engine.bindings.emulated.cooperative import CooperativeMatrices
from lapilli.engine.bindings.emulated.lanes import Lanes, Mask, Site
from lapilli.engine.bindings.emulated.module import Module
from lapilli.engine.bindings.emulated.resources import Resources
from lapilli.engine.bindings.emulated.spirv import Function, Instruction, UnknownInstructionError
from lapilli.engine.bindings.emulated.steps import Step, Translator
from lapilli.engine.bindings.emulated.values import Value, blend
from lapilli.engine.bindings.emulated.variables import Frame, Variable

Watch = Callable[[int, Site], None]  # takes the batch's count of instructions, and a loop's site
_WATCH_EVERY = 2048  # instructions


class _Routine:
    """A function of one pipeline. SPIR-V has no recursion, so one frame serves every call."""

    def __init__(self, function: Function) -> None:
        self.function, self.frame = function, Frame()
        self.labels, self.blocks = list(function.blocks), list(function.blocks.values())
        self.ranks = {label: rank for rank, label in enumerate(self.labels)}
        self.phis = [[i.words for i in block if i.name == "Phi"] for block in self.blocks]
        # A block is translated when it first runs, so code that constants switch off is free.
        self.steps: list[list[Step] | None] = [None] * len(self.blocks)
        self.variables: list[Variable] = []  # those that each call must reset


class Machine:
    def __init__(
        self, module: Module, lanes: Lanes, resources: Resources, matrices: CooperativeMatrices
    ) -> None:
        self._module, self._lanes = module, lanes
        self._translator = Translator(module, lanes, resources, matrices, self._call_from)
        self.values = self._translator.values
        self._routines: dict[int, _Routine] = {}
        self._variables: list[Variable] = []
        self._executed = self._next_watch = 0
        self._main = self._routine(module.entry_point)

    def add_variable(self, id: int, variable: Variable) -> Variable:
        self.values[id] = variable
        self._variables.append(variable)
        return variable

    @property
    def main_frame(self) -> Frame:
        return self._main.frame

    def run(self, watch: Watch) -> None:
        """Run the entry point for the batch of lanes. Now and then a loop calls `watch`."""
        self._watch, self._executed, self._next_watch = watch, 0, _WATCH_EVERY
        self._call(self._main, ())

    def release(self) -> None:
        self._translator.release()
        for variable in self._variables:
            variable.value = variable.initial
        for routine in self._routines.values():
            for parameter in routine.function.parameters:
                self.values.pop(parameter, None)

    def _routine(self, id: int) -> _Routine:
        function = self._module.functions[id]
        routine = _Routine(function)
        for name, words, _ in routine.blocks[0]:
            if name == "Variable":
                type = self._module.types[words[0]].element
                initial = (
                    self.values[words[3]] if len(words) > 3 else self._module.poison.value(type)
                )
                variable = Variable(self._lanes, routine.frame, type, initial)
                self.add_variable(words[1], variable)
                if words[1] not in function.temporaries:
                    routine.variables.append(variable)
        self._routines[id] = routine
        return routine

    def _call_from(self, place: int, function: int, *arguments: Value) -> Value:
        lanes, outer = self._lanes, self._lanes.calls
        lanes.calls = (*outer, place)
        result = self._call(self._routines.get(function) or self._routine(function), arguments)
        lanes.calls = outer
        return result

    def _call(self, routine: _Routine, arguments: Sequence[Value]) -> Value:
        lanes, values, frame = self._lanes, self.values, routine.frame
        callers, result = lanes.active, None
        values.update(zip(routine.function.parameters, arguments, strict=True))
        for variable in routine.variables:
            variable.value = variable.initial
        frame.live, waiting = callers.count, {0: callers}
        while waiting:
            rank = min(waiting)
            active = lanes.active = waiting.pop(rank)
            block, steps = routine.blocks[rank], routine.steps[rank]
            if steps is None:
                steps = self._translator.translate(routine.function, block[:-1])
                routine.steps[rank] = steps
            for step in steps:
                step()
            self._executed += len(block)
            ending = block[-1]
            if ending.name in ("Return", "ReturnValue"):
                frame.live -= active.count
                if ending.words:
                    value = values[ending.words[0]]
                    result = value if result is None else blend(active.on, value, result)
                continue
            for label, takers in self._branch(ending, active):
                target = routine.ranks[label]
                if target <= rank and self._executed >= self._next_watch:
                    self._next_watch = self._executed + _WATCH_EVERY
                    self._watch(self._executed, (*lanes.calls, ending.place))
                earlier = waiting.get(target)
                for _, phi, *sources in routine.phis[target]:
                    value = values[sources[2 * sources[1::2].index(routine.labels[rank])]]
                    values[phi] = blend(takers.on, value, values[phi]) if earlier else value
                if earlier and earlier.count + takers.count == callers.count:
                    takers = callers
                elif earlier:
                    takers = Mask(earlier.on | takers.on)
                waiting[target] = takers
        lanes.active = callers
        return result

    def _branch(self, ending: Instruction, active: Mask) -> Sequence[tuple[int, Mask]]:
        """The label of each block that some of the active lanes go to, with those lanes."""
        name, words, place = ending
        if name == "Branch":
            return ((words[0], active),)
        if name == "Switch":
            selector, labels = self.values[words[0]], np.full(len(active.on), words[1])
            for number, label in zip(words[2::2], words[3::2], strict=True):
                labels = np.where(selector == number, label, labels)
            taken = np.unique(active.compress(labels)).tolist()
            return [(label, Mask(active.on & (labels == label))) for label in taken]
        if name != "BranchConditional":
            raise UnknownInstructionError(f"the instruction Op{name}", place)
        condition = self.values[words[0]]
        if len(condition) == 1:
            return ((words[1 if condition[0] else 2], active),)
        takers = Mask(active.on & condition)
        if takers.count in (0, active.count):
            return ((words[1 if takers.count else 2], active),)
        return (words[1], takers), (words[2], Mask(active.on ^ takers.on))
