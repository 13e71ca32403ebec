"""A SPIR-V module with its specialization constants filled in: its types, constants, variables."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from lapilli.engine.bindings.emulated import arithmetic, spirv
from lapilli.engine.bindings.emulated.poison import Poison
from lapilli.engine.bindings.emulated.spirv import UnknownInstructionError
from lapilli.engine.bindings.emulated.values import Type, Value, construct, from_bytes

# The numbers are those of the SPIR-V specification.
INPUT, SHARED, PRIVATE, PUSH_CONSTANTS, BUFFER = 1, 4, 6, 9, 12  # storage classes
_SPEC_ID, _ARRAY_STRIDE, _BUILT_IN, _BINDING, _OFFSET = 1, 6, 11, 33, 35  # decorations
_WORKGROUP_SIZE = 25  # a built-in
_LOCAL_SIZE = 17  # an execution mode
_BFLOAT16 = 0  # a floating-point encoding
_WITHOUT_EFFECT = frozenset({"Extension", "MemoryModel", "TypeForwardPointer"})


class GlobalVariable(NamedTuple):
    id: int
    type: Type
    storage_class: int
    built_in: int | None
    binding: int | None
    initializer: Value


class Module:
    """`subgroup_size` decides how many elements of a cooperative matrix each lane holds."""

    def __init__(
        self, code: bytes, specialization: Sequence[int], subgroup_size: int, poison: Poison
    ) -> None:
        binary = spirv.parse(code)
        self.poison = poison
        self.functions = binary.functions
        self.entry_point = 0
        self.workgroup_shape = (1, 1, 1)
        self.capabilities: set[int] = set()
        self.instruction_sets: dict[int, str] = {}
        self.types: dict[int, Type] = {}
        self.constants: dict[int, Value] = {}
        self.constant_types: dict[int, Type] = {}
        self.variables: list[GlobalVariable] = []
        self._decorations: dict[int | tuple[int, int], dict[int, int]] = defaultdict(dict)
        self._specialization, self._subgroup_size = specialization, subgroup_size
        for name, words, _ in binary.declarations:
            self._declare(name, words)
        self.barrier_scopes = set(map(self.number, binary.barrier_scopes))

    def number(self, constant: int) -> int:
        return int(self.constants[constant][0])

    def _declare(self, name: str, words: list[int]) -> None:
        match name:
            case "Capability":
                self.capabilities.add(words[0])
            case "ExtInstImport":
                self.instruction_sets[words[0]] = spirv.text_of(words[1:])
            case "EntryPoint":
                self.entry_point = words[1]
            case "ExecutionMode":
                if words[1] == _LOCAL_SIZE:
                    self.workgroup_shape = (words[2], words[3], words[4])
            case "Decorate":
                self._decorations[words[0]][words[1]] = words[-1]
            case "MemberDecorate":
                self._decorations[words[0], words[1]][words[2]] = words[-1]
            case "Variable":
                self.variables.append(self._variable(*words))
            case _ if name in _WITHOUT_EFFECT:
                pass
            case _ if name.startswith("Type"):
                self.types[words[0]] = self._type(name, words[0], words[1:])
            case _ if name.startswith(("Constant", "SpecConstant", "Undef")):
                type = self.constant_types[words[1]] = self.types[words[0]]
                value = self.constants[words[1]] = self._constant(name, type, words[1], words[2:])
                if self._decorations[words[1]].get(_BUILT_IN) == _WORKGROUP_SIZE:
                    self.workgroup_shape = tuple(value[:, 0].tolist())
            case _:
                raise UnknownInstructionError(f"the instruction Op{name}")

    def _variable(self, pointer: int, id: int, storage: int, initial: int = 0) -> GlobalVariable:
        decorations = self._decorations[id]
        return GlobalVariable(
            id,
            self.types[pointer].element,
            storage,
            decorations.get(_BUILT_IN),
            decorations.get(_BINDING),
            self.constants.get(initial),
        )

    def _type(self, name: str, id: int, words: list[int]) -> Type:
        match name, words:
            case "TypeVoid" | "TypeFunction", _:
                return Type("void")
            case "TypeBool", _:
                return Type("scalar", np.dtype(bool), size=4)
            case "TypeInt", [bits, _]:
                return Type("scalar", np.dtype(f"u{bits // 8}"), size=bits // 8)
            case "TypeFloat", [bits]:
                return Type("scalar", np.dtype(f"f{bits // 8}"), size=bits // 8)
            case "TypeFloat", [16, encoding] if encoding == _BFLOAT16:
                return Type("scalar", np.dtype(ml_dtypes.bfloat16), size=2)
            case "TypePointer", [_, pointee]:
                return Type("pointer", parts=[self.types[pointee]])
            case "TypeStruct", _:
                return self._struct(id, [self.types[word] for word in words])
            case "TypeVector" | "TypeMatrix", [element, count]:
                return self._sequence(id, element, count, is_vector=name == "TypeVector")
            case "TypeArray", [element, length]:
                return self._sequence(id, element, self.number(length))
            case "TypeRuntimeArray", [element]:
                return self._sequence(id, element, 0)
            case "TypeCooperativeMatrixKHR", [element, _, *sizes]:
                scalar, shape = self.types[element], tuple(map(self.number, sizes))
                share = shape[0] * shape[1] // self._subgroup_size
                return Type("cooperative", scalar.dtype, [scalar], share, shape=shape)
        raise UnknownInstructionError(f"the instruction Op{name} with the operands {words}")

    def _sequence(self, id: int, element_id: int, count: int, *, is_vector: bool = False) -> Type:
        element = self.types[element_id]
        stride = self._decorations[id].get(_ARRAY_STRIDE, element.size)
        if is_vector:
            return Type("vector", element.dtype, [element], count, count * stride, stride)
        return Type("array", element.dtype, [element], count, count * stride, stride)

    def _struct(self, id: int, members: list[Type]) -> Type:
        """Shared memory has no offsets of its own, so there each scalar gets its natural one."""
        offsets, end = [], 0
        widest = max((member.dtype for member in members), key=lambda dtype: dtype.itemsize)
        alignment = max(widest.itemsize, 4)
        for index, member in enumerate(members):
            offsets.append(self._decorations[id, index].get(_OFFSET, end))
            end = offsets[-1] + member.size
            end += -end % alignment
        return Type("struct", widest, members, len(members), end, offsets=offsets)

    def _constant(self, name: str, type: Type, id: int, words: list[int]) -> Value:
        match name.removeprefix("Spec"):
            case "Undef":
                return self.poison.value(type)
            case "ConstantNull":
                return from_bytes(type, bytes(type.size or type.count * type.dtype.itemsize))
            case "ConstantComposite":
                return construct(type, *(self.constants[word] for word in words))
            case "ConstantOp":
                opcode = spirv.CORE[words[0]]
                operation, operands = arithmetic.operation_of(opcode, type, words[1:], self.poison)
                return operation(*(self.constants[operand] for operand in operands))
            case "Constant" | "ConstantTrue" | "ConstantFalse":
                number = self._decorations[id].get(_SPEC_ID, len(self._specialization))
                if number < len(self._specialization):
                    words = [self._specialization[number], 0]
                words = words or [int(name.endswith("True"))]
                return from_bytes(type, np.array(words, np.uint32).tobytes())
        raise UnknownInstructionError(f"the instruction Op{name}")
