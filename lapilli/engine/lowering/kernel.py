"""A shader's source, and its interface as read from that source."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from lapilli.base.errors import CompileError

SHADERS = Path(__file__).parents[2] / "shaders"
_INCLUDE = re.compile(r'\s*#include\s+"([^"]+)"')
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_BINDING = re.compile(r"^(INPUT|OUTPUT|INOUT)\((\d+), *(\w+)\)", re.MULTILINE)
_CONSTANT = re.compile(r"layout\(constant_id = (\d+)\) const \w+ (\w+) = (\w+);")
_PUSH_BLOCK = re.compile(r"layout\(push_constant\) uniform \w+ \{(.*?)\}", re.DOTALL)
_PUSH_FIELDS = re.compile(r"(uint|int|float)\s+([^;]+);")
_ACCESS = {"INPUT": "read", "OUTPUT": "write", "INOUT": "read_write"}


class Interface(NamedTuple):
    bindings: dict[str, str]  # name -> access, in binding order
    push: dict[str, str]  # name -> GLSL type, in memory order
    constants: dict[str, tuple[int, int]]  # name -> constant_id and default


class Kernel:
    """A `file` under `shaders/`, or a `source` given as text. Nothing is read until it is needed.

    Traces and plans hold the name, so it stays as it is when the file moves.
    """

    def __init__(self, name: str, file: str | None = None, *, source: str | None = None) -> None:
        self.name = name
        self.file = file or f"{name}.comp"
        self._source = source

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The text of the source and, once `text` has been read, of its includes."""
        return {self.file: self._source if self._source is not None else _read(self.file)}

    @functools.cached_property
    def text(self) -> str:
        """The source with each include in place, once, and lines numbered as in their files."""
        return "\n".join(self._expand(self.file, set())) + "\n"

    @functools.cached_property
    def interface(self) -> Interface:
        code = without_comments(self.text)
        declared = sorted(_BINDING.findall(code), key=lambda match: int(match[1]))
        block = _PUSH_BLOCK.search(code)
        if block is None or [int(match[1]) for match in declared] != list(range(len(declared))):
            raise CompileError(f"{self.name}: needs push constants, and bindings numbered from 0")
        words = {"true": "1", "false": "0"}
        return Interface(
            {name: _ACCESS[kind] for kind, _, name in declared},
            {
                name.strip(): kind
                for kind, names in _PUSH_FIELDS.findall(block[1])
                for name in names.split(",")
            },
            {
                name: (int(number), int(words.get(default, default).rstrip("u")))
                for number, name, default in _CONSTANT.findall(code)
            },
        )

    def check_arguments(
        self, present: Mapping[str, bool], push: Collection[str], constants: Collection[str]
    ) -> None:
        """Refuse a dispatch that does not match the source. `present` is by the bindings' names."""
        bindings, fields, declared = self.interface
        absent = tuple(f"{name}_" for name in bindings if not present.get(name))
        filled = {"first_group", *(f"{name}_offset" for name in bindings), *push}
        missing = [name for name in fields if name not in filled and not name.startswith(absent)]
        unknown = [
            name
            for given, known in ((present, bindings), (push, fields), (constants, declared))
            for name in given
            if name not in known
        ]
        if unknown:
            raise CompileError(
                f"{self.name} is given {', '.join(unknown)}, but does not declare it"
            )
        if missing:
            raise CompileError(f"{self.name} is not given the push constant {', '.join(missing)}")

    def _expand(self, file: str, included: set[str]) -> Iterator[str]:
        for number, line in enumerate(self.files[file].splitlines(), start=1):
            include = _INCLUDE.match(line)
            if include and include[1] not in included:
                included.add(include[1])
                self.files[include[1]] = _read(include[1])
                yield f'#line 1 "{include[1]}"'
                yield from self._expand(include[1], included)
            elif not include:
                yield line
            if include or line.startswith("#version"):
                yield f'#line {number + 1} "{file}"'


class Variant(NamedTuple):
    """A kernel and its preprocessor definitions: what one SPIR-V module is compiled from."""

    kernel: Kernel
    defines: tuple[tuple[str, str], ...] = ()

    @property
    def text(self) -> str:
        version = re.search(r"^#version.*\n", self.kernel.text, re.MULTILINE)
        if version is None:
            raise CompileError(f"{self.kernel.name}: the source has no #version line")
        preamble = ["#extension GL_GOOGLE_cpp_style_line_directive : require"]
        preamble += [f"#define {name} {value}" for name, value in self.defines]
        return version[0] + "\n".join(preamble) + "\n" + self.kernel.text[version.end() :]


def without_comments(source: str) -> str:
    return _COMMENT.sub("", source)


def _read(file: str) -> str:
    try:
        return (SHADERS / file).read_text(encoding="utf-8")
    except OSError as error:
        raise CompileError(f"the shader file {file} cannot be read: {error.strerror}") from None
