"""A SPIR-V binary as declarations and functions, before any constant is specialised.

opcodes.json has the numbers of Khronos's specifications. It also lists the instructions that the
interpreter does not know, so that an error can name them.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

_OPCODES = msgspec.json.decode(
    Path(__file__).with_name("opcodes.json").read_bytes(), type=dict[str, dict[int, str]]
)
CORE, GLSL = _OPCODES["core"], _OPCODES["GLSL.std.450"]
DEBUG = frozenset(
    {"Source", "SourceContinued", "SourceExtension", "Name", "MemberName", "String"}
    | {"Line", "NoLine", "ModuleProcessed"}
)
_HEADER_WORDS = 5
_NO_EFFECT = frozenset({"Nop", "FunctionEnd", "LoopMerge", "SelectionMerge"})


class Instruction(NamedTuple):
    """`name` lacks SPIR-V's prefix "Op".

    `place` counts the instructions from the first function on, without the debug information. It
    is therefore the same in a module that was compiled with line numbers.
    """

    name: str
    words: list[int]
    place: int


class UnknownInstructionError(Exception):
    """The module uses something that the interpreter does not implement."""


@dataclass(eq=False)
class Function:
    parameters: list[int] = field(default_factory=list)
    blocks: dict[int, list[Instruction]] = field(default_factory=dict)  # by label, in order

    @functools.cached_property
    def temporaries(self) -> frozenset[int]:
        """The variables that one block sets and then uses, and that no other block mentions."""
        uses: dict[int, list[tuple[int, str]]] = defaultdict(list)
        variables = []
        for label, block in self.blocks.items():
            for name, words, _ in block:
                if name == "Variable":
                    variables.append(words[1])
                    continue
                for word in words:
                    uses[word].append((label, name))
        return frozenset(
            variable
            for variable in variables
            if len({label for label, _ in uses[variable]}) == 1 and uses[variable][0][1] == "Store"
        )


class Binary(NamedTuple):
    declarations: list[Instruction]
    functions: dict[int, Function]
    barrier_scopes: set[int]  # the ids of the constants that are a barrier's execution scope


def instructions(code: bytes) -> Iterator[Instruction]:
    words = np.frombuffer(code, np.uint32).tolist()
    at, place, in_functions = _HEADER_WORDS, 0, False
    while at < len(words):
        length, opcode = divmod(words[at], 2**16)
        name = CORE.get(opcode) or f"code {opcode}"
        yield Instruction(name, words[at + 1 : at + length], place)
        at += max(length, 1)
        in_functions = in_functions or name == "Function"
        if in_functions and name not in DEBUG:
            place += 1


@functools.lru_cache(maxsize=64)
def parse(code: bytes) -> Binary:
    binary = Binary([], {}, set())
    function, block = None, []
    for instruction in instructions(code):
        name, words, _ = instruction
        if name in DEBUG or name in _NO_EFFECT:
            continue
        if name == "Function":
            function = binary.functions[words[1]] = Function()
        elif function is None:
            binary.declarations.append(instruction)
        elif name == "FunctionParameter":
            function.parameters.append(words[1])
        elif name == "Label":
            block = function.blocks[words[0]] = []
        else:
            block.append(instruction)
            if name == "ControlBarrier":
                binary.barrier_scopes.add(words[0])
    return binary


def text_of(words: Sequence[int]) -> str:
    """Decode a literal string."""
    return np.array(words, np.uint32).tobytes().partition(b"\0")[0].decode(errors="replace")
