"""The translation of each instruction into a step: a function that runs it for all lanes."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lapilli.engine.bindings.emulated import arithmetic, atomics, glsl, spirv
from lapilli.engine.bindings.emulated.cooperative import CooperativeMatrices
from lapilli.engine.bindings.emulated.lanes import Lanes
from lapilli.engine.bindings.emulated.module import Module
from lapilli.engine.bindings.emulated.resources import Resources
from lapilli.engine.bindings.emulated.spirv import Function, Instruction, UnknownInstructionError
from lapilli.engine.bindings.emulated.subgroups import Subgroups
from lapilli.engine.bindings.emulated.values import Array, Operation, Type, Value

Step = Callable[[], None]
_DIVISIONS = frozenset({"UDiv", "UMod", "SDiv", "SMod", "SRem"})
_SHIFTS = frozenset({"ShiftLeftLogical", "ShiftRightLogical", "ShiftRightArithmetic"})
_SUBGROUP_PREFIX = "GroupNonUniform"
_NOWHERE = 0  # no instruction has this id, so a result that nothing reads goes there


class Translator:
    """`values` holds every value by its id. Steps read and write it.

    `call(place, function, *arguments)` runs a function of the module.
    """

    def __init__(
        self,
        module: Module,
        lanes: Lanes,
        resources: Resources,
        matrices: CooperativeMatrices,
        call: Operation,
    ) -> None:
        self._module, self._lanes, self._resources = module, lanes, resources
        self._matrices, self._subgroups, self._call = (
            matrices,
            Subgroups(lanes, module.poison),
            call,
        )
        self.values: dict[int, Value] = dict(module.constants)
        self.types: dict[int, Type] = dict(module.constant_types)
        self._constants = set(module.constants)
        self._results: set[int] = set()

    def translate(self, function: Function, block: Sequence[Instruction]) -> list[Step]:
        """The steps of a block without its final branch. What is constant is computed now."""
        steps: list[Step | None] = []
        element_stores = _element_stores(block)
        for instruction in block:
            try:
                if instruction.place in element_stores:
                    steps.append(self._log_element_store(instruction))
                if instruction.name in _DIVISIONS or instruction.name in _SHIFTS:
                    steps.append(self._guard(instruction))
                steps.append(self._step(function, instruction))
            except UnknownInstructionError as error:
                raise UnknownInstructionError(*error.args, instruction.place) from None
        return [step for step in steps if step]

    def release(self) -> None:
        """Drop what the steps have computed, because a pipeline lives long."""
        for id in self._results:
            self.values.pop(id, None)

    def _step(self, function: Function, instruction: Instruction) -> Step | None:
        name, words, place = instruction
        values, module = self.values, self._module
        match name:
            case "Store":
                return self._store(place, words[0], words[1], words[0] in function.temporaries)
            case "ControlBarrier":
                scope, semantics = module.number(words[0]), module.number(words[2])
                return partial(self._resources.barrier, place, scope, semantics)
            case "MemoryBarrier":
                return partial(self._resources.memory_barrier, module.number(words[1]))
            case "AtomicStore":
                return self._assign(_NOWHERE, _atomic(place, name), [words[0], words[3]])
            case "CooperativeMatrixStoreKHR":
                store = partial(self._matrices.store, place, self.types[words[1]])
                return self._assign(_NOWHERE, store, words[:4])
        if len(words) < 2 or words[0] not in module.types:
            raise UnknownInstructionError(f"the instruction Op{name}")

        type, result, operands = module.types[words[0]], words[1], words[2:]
        self.types[result] = type
        if name == "Variable":
            return None  # the machine makes these
        if name == "Phi":
            self._results.add(result)  # and sets these as it branches
            return None
        if name == "Load":
            return self._load(place, result, operands[0])
        if effect := self._effect(name, place, type, operands):
            return self._assign(result, *effect)
        operation, arguments = self._computation(name, type, operands)
        if not self._constants.issuperset(arguments):
            return self._assign(result, operation, arguments)
        values[result] = operation(*(values[argument] for argument in arguments))
        self._constants.add(result)
        return None

    def _effect(
        self, name: str, place: int, type: Type, words: Sequence[int]
    ) -> tuple[Operation, Sequence[int]] | None:
        """The function and arguments of an instruction that involves memory or other lanes."""
        match name:
            case "AccessChain" | "InBoundsAccessChain":
                return lambda base, *indices: base.chain(place, indices), words
            case "FunctionCall":
                return partial(self._call, place, words[0]), words[1:]
            case "ConvertUToPtr":
                return partial(self._resources.pointer_at, type), words
            case "AtomicCompareExchange":
                return _atomic(place, name), [words[0], *words[4:]]
            case "CooperativeMatrixLoadKHR":
                return partial(self._matrices.load, place, type), words[:3]
            case "CooperativeMatrixMulAddKHR" if type.dtype.kind != "u":
                types = [self.types[word] for word in words[:3]]
                return partial(self._matrices.multiply_add, place, types), words[:3]
            case "ExtInst" if (function := self._glsl_name(words)) in glsl.WITH_POINTER:
                split = glsl.FUNCTIONS[glsl.WITH_POINTER[function]]
                return partial(_store_second, place, split), words[2:]
        if name in atomics.UPDATES:
            return _atomic(place, name), [words[0], *words[3:]]
        if name.startswith(_SUBGROUP_PREFIX):
            name = name.removeprefix(_SUBGROUP_PREFIX)
            return self._subgroups.operation_of(name, place, type, words[1:])
        return None

    def _computation(
        self, name: str, type: Type, words: Sequence[int]
    ) -> tuple[Operation, Sequence[int]]:
        """The function and arguments of an instruction whose result depends on those alone."""
        match name:
            case "Undef":
                return partial(self._module.poison.value, type), ()
            case "CooperativeMatrixLengthKHR":
                return partial(np.full, 1, self._module.types[words[0]].count, np.uint32), ()
            case "ExtInst":
                function = self._glsl_name(words)
                if function not in glsl.FUNCTIONS:
                    raise UnknownInstructionError(f"the extended instruction {function}")
                return glsl.FUNCTIONS[function], words[2:]
        return arithmetic.operation_of(name, type, words, self._module.poison)

    def _glsl_name(self, words: Sequence[int]) -> str:
        instruction_set, number = self._module.instruction_sets[words[0]], words[1]
        if instruction_set == "GLSL.std.450" and number in spirv.GLSL:
            return spirv.GLSL[number]
        return f"{number} of {instruction_set}"

    def _guard(self, instruction: Instruction) -> Step | None:
        """A step that flags a division or a shift whose result SPIR-V leaves undefined."""
        name, (type, _, _, operand), place = instruction
        values, lanes = self.values, self._lanes
        bits = 8 * self._module.types[type].dtype.itemsize
        is_shift = name in _SHIFTS

        def undefined() -> Array:
            result: Array = values[operand] >= bits if is_shift else values[operand] == 0
            return result

        def guard() -> None:
            faulty = undefined()
            if faulty.any() and (faulty := np.atleast_2d(faulty).any(0) & lanes.active.on).any():
                if is_shift:
                    text = f"shifts {bits} bits by {bits} or more"
                    lanes.flag("undefined shift", place, faulty.argmax(), text)
                else:
                    text = "divides an integer by zero"
                    lanes.flag("division by zero", place, faulty.argmax(), text)

        return None if operand in self._constants and not undefined().any() else guard

    def _log_element_store(self, atomic_and: Instruction) -> Step:
        _, (_, _, pointer, _, _, mask), place = atomic_and
        values = self.values
        return lambda: values[pointer].log_element_store(place, values[mask])

    def _load(self, place: int, result: int, pointer: int) -> Step:
        values = self.values
        self._results.add(result)

        def load() -> None:
            values[result] = values[pointer].load(place)

        return load

    def _store(self, place: int, pointer: int, value: int, is_temporary: bool) -> Step:
        values = self.values

        def store() -> None:
            values[pointer].store(place, values[value])

        def overwrite() -> None:  # no inactive lane will read it, so nothing need be kept
            values[pointer].value = values[value]

        return overwrite if is_temporary else store

    def _assign(self, result: int, operation: Operation, arguments: Sequence[int]) -> Step:
        """One and two arguments are by far the most common, and so have their own steps."""
        values = self.values
        first, second, *_ = *arguments, _NOWHERE, _NOWHERE
        self._results.add(result)

        def unary() -> None:
            values[result] = operation(values[first])

        def binary() -> None:
            values[result] = operation(values[first], values[second])

        def general() -> None:
            values[result] = operation(*[values[argument] for argument in arguments])

        return {1: unary, 2: binary}.get(len(arguments), general)


def _element_stores(block: Sequence[Instruction]) -> set[int]:
    """The place of each atomic AND that an atomic OR follows, as in the store of a lone bool."""
    updates = (instruction for instruction in block if instruction.name in atomics.UPDATES)
    pairs = itertools.pairwise(updates)
    return {a.place for a, b in pairs if (a.name, b.name) == ("AtomicAnd", "AtomicOr")}


def _atomic(place: int, name: str) -> Operation:
    return lambda pointer, *operands: pointer.atomic(place, name, *operands)


def _store_second(place: int, split: Operation, value: Array, pointer: Value) -> Value:
    first, second = split(value)
    pointer.store(place, second)
    return first
