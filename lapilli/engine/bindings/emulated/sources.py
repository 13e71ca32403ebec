"""From a place in a SPIR-V module to its line of GLSL.

The interpreter runs the very module that a card would get, which has no lines and no names. When
something is to be reported, glslang compiles the source again with both, and the two modules are
laid side by side.
"""

import difflib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lapilli.base.errors import CompileError
from lapilli.engine.bindings.emulated import spirv
from lapilli.engine.bindings.emulated.lanes import MemoryName, Site
from lapilli.engine.bindings.protocol import DispatchOrigin

_USER_FILES = ("body", "header")  # the texts of a custom op


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class _Contents:
    """A module's instructions by place, and what debug information it has."""

    def __init__(self, code: bytes) -> None:
        self.names: list[str] = []  # of the instructions
        self.lines: list[Line | None] = []
        self.variables: list[str] = []  # the names of the global ones
        texts, line = {}, None
        for name, words, _ in spirv.instructions(code):
            if name in ("String", "Name"):
                texts[words[0]] = spirv.text_of(words[1:])
            elif name == "Line":
                line = Line(texts.get(words[0], ""), words[1])
            elif name == "Function" or (self.names and name not in spirv.DEBUG):
                self.names.append(name)
                self.lines.append(line)
            elif name == "Variable":
                self.variables.append(texts.get(words[1], ""))


class SourceMap:
    """`caveat` says why lines are missing or only approximate, where they are."""

    def __init__(self, code: bytes, origin: DispatchOrigin) -> None:
        self._origin = origin
        self._lines: dict[int, Line | None] = {}
        self._variables: Sequence[str] = ()
        self.caveat = ""
        if origin.debug_module is None:
            self.caveat = "There are no GLSL lines, because the kernel's source is not known here"
            return
        try:
            debug = _Contents(origin.debug_module())
        except CompileError as error:
            self.caveat = f"There are no GLSL lines, because {str(error).splitlines()[0]}"
            return
        own = _Contents(code)
        if len(own.variables) == len(debug.variables):
            self._variables = debug.variables
        if own.names == debug.names:
            self._lines = dict(enumerate(debug.lines))
            return
        self._lines = {a: debug.lines[b] for a, b in _matching_places(own.names, debug.names)}
        self.caveat = (
            "The lines are approximate, because this module was built from another source or by "
            "another glslang than the one here"
        )

    def lines(self, site: Site) -> tuple[str, ...]:
        """The line of an instruction, then those of the calls that led to it."""
        return tuple(map(str, self._frames(site))) or (f"instruction {site[-1]}",)

    def text(self, site: Site) -> str:
        """The GLSL on the first of `lines`."""
        for file, number in self._frames(site)[:1]:
            return "".join(self._origin.files.get(file, "").splitlines()[number - 1 : number])
        return ""

    def name(self, memory: MemoryName) -> str:
        names = self._variables if memory.is_shared else self._origin.bindings
        if memory.number < len(names) and names[memory.number]:
            return names[memory.number]
        return f"{'shared variable' if memory.is_shared else 'binding'} {memory.number}"

    def _frames(self, site: Site) -> list[Line]:
        """In a custom op, the lines that Lapilli wraps around the user's are left out."""
        lines = [line for place in reversed(site) if (line := self._lines.get(place))]
        lines = list(dict.fromkeys(lines))
        return [line for line in lines if line.file in _USER_FILES] or lines


def _matching_places(ours: Sequence[str], theirs: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Align two modules block by block, and then instruction by instruction where blocks differ."""
    (our_starts, our_blocks), (their_starts, their_blocks) = _blocks(ours), _blocks(theirs)
    blocks = difflib.SequenceMatcher(None, our_blocks, their_blocks, autojunk=False)
    for verdict, a, a_end, b, b_end in blocks.get_opcodes():
        here = range(our_starts[a], our_starts[a_end])
        there = range(their_starts[b], their_starts[b_end])
        if verdict == "equal":
            yield from zip(here, there, strict=True)
            continue
        pair = ours[here.start : here.stop], theirs[there.start : there.stop]
        for i, j, length in difflib.SequenceMatcher(None, *pair).get_matching_blocks():
            yield from zip(here[i : i + length], there[j : j + length], strict=True)


def _blocks(names: Sequence[str]) -> tuple[list[int], list[tuple[str, ...]]]:
    starts = [0, *(place for place, name in enumerate(names) if name == "Label"), len(names)]
    return starts, [tuple(names[start:end]) for start, end in itertools.pairwise(starts)]
