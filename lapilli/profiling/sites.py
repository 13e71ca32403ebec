"""Finding the user's line on the stack, and the part of Lapilli through which it acts."""

import functools
import os
import sys
import sysconfig
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from lapilli.engine.core import is_own_file

_PACKAGE = Path(__file__).parent.parent
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
_MATRIX_MAKERS = {"matrix", "from_dlpack", "quantized", "quantize"}


class Via(Enum):
    """The part of Lapilli through which a line calls the engine."""

    DIRECT = auto()  # ops, matrices and capture
    LAYERS = (
        auto()
    )  # layers, optimisers, files and printing, which the line cannot tell how to work
    ONNX = auto()
    TORCH = auto()
    MODELS = auto()  # models, generation and the server, which keep to their own rules
    ENGINE = auto()  # checks, traces and tuning, which are not the line's work


# A call may pass through several parts, as when a model calls a layer, which calls an op. It counts
# as made through the one that comes last here, since that one decides what the line can change.
_PRECEDENCE = (Via.DIRECT, Via.LAYERS, Via.ONNX, Via.TORCH, Via.MODELS)
_PARTS = {
    "engine/printing.py": Via.LAYERS,
    "engine/lowering/tuner.py": Via.ENGINE,
    **dict.fromkeys(("base", "engine", "ops", "graph", "frontend", "profiling"), Via.DIRECT),
    **dict.fromkeys(("nn", "optim", "io"), Via.LAYERS),
    "onnx": Via.ONNX,
    "torch": Via.TORCH,
    **dict.fromkeys(("conformance", "trace"), Via.ENGINE),
}


class Place(NamedTuple):
    """A line of the user's. Work that has none has the number 0, and a description as its file."""

    file: str
    line: int

    def __str__(self) -> str:
        if not self.line:
            return self.file
        path = Path(self.file)
        short = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        return f"{short}:{self.line}"


NO_LINE = Place("(threads with no line of yours)", 0)
ENGINES_OWN = Place("(checks, traces and tuning)", 0)


class Site(NamedTuple):
    place: Place
    via: Via


def current_site() -> Site:
    via = Via.DIRECT
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if (part := _part_of(file)) is None:
            # The code that Dynamo puts in the place of a function stands at its `def`.
            if via is not Via.TORCH or frame.f_lineno != frame.f_code.co_firstlineno:
                return Site(Place(file, frame.f_lineno), via)
        elif part is Via.ENGINE:
            return Site(ENGINES_OWN, part)
        elif part is not via and _PRECEDENCE.index(part) > _PRECEDENCE.index(via):
            via = part
        frame = frame.f_back
    return Site(NO_LINE, via)


def asks_for_matrix() -> bool:
    """Whether the user's line has called `lp.matrix` or its like, and not an op on an array."""
    called = ""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _part_of(frame.f_code.co_filename) is not None:
        if frame.f_code.co_name != "call":  # which is the wrapper that `explained` adds
            called = frame.f_code.co_name
        frame = frame.f_back
    return called in _MATRIX_MAKERS


@functools.lru_cache(maxsize=4096)
def place_of(source: str) -> Place | None:
    """Return the place that a text such as "train.py:12" names, if it is the user's."""
    file, _, line = source.rpartition(":")
    return Place(file, int(line)) if line.isdigit() and _part_of(file) is None else None


@functools.lru_cache(maxsize=4096)
def _part_of(file: str) -> Via | None:
    """Return how a frame in this file acts on the engine, or None if it is the user's."""
    if is_own_file(file):
        path = Path(file).relative_to(_PACKAGE)
        return _PARTS.get(path.as_posix(), _PARTS.get(path.parts[0], Via.MODELS))
    is_library = file.startswith(("<", _STANDARD_LIBRARY)) or _INSTALLED & set(Path(file).parts)
    return Via.DIRECT if is_library and not _is_the_program(file) else None


def _is_the_program(file: str) -> bool:
    """Whether an installed file is the one that Python was asked to run, or of its package."""
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", "")
    folders = getattr(sys.modules.get(name.partition(".")[0]), "__path__", ())
    is_main = file == getattr(main, "__file__", None)
    return is_main or any(file.startswith(folder + os.sep) for folder in folders)
