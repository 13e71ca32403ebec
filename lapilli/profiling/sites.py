"""Finding the user's line on the stack, and the part of Lapilli through which it acts."""

import functools
import inspect
import os
import sys
import sysconfig
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from lapilli.engine.core import is_own_file
from lapilli.engine.engine import Engine, from_dlpack, matrix
from lapilli.ops.quantized.weights import quantize

_PACKAGE = Path(__file__).parent.parent
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = {"site-packages", "dist-packages"}
# Python gives these names to code that a person types at a prompt.
_PROMPTS = ("<stdin>", "<console>", "<python-input-", "<ipython-input-")
# It gives this one to the program of `python -c`, and also to code that libraries generate.
_STRING = "<string>"
_MAKERS = (matrix, from_dlpack, quantize, Engine.matrix, Engine.quantized)
_MAKER_CODE = {inspect.unwrap(maker).__code__ for maker in _MAKERS}
_WRAPPER_CODE = {maker.__code__ for maker in _MAKERS} - _MAKER_CODE  # other functions share these


class Via(Enum):
    """The part of Lapilli through which a line calls the engine."""

    DIRECT = auto()  # ops, matrices and capture
    LAYERS = auto()  # layers, optimisers, files and printing, whose work the line cannot change
    ONNX = auto()
    TORCH = auto()
    MODELS = auto()  # models, generation and the server, which keep to their own rules
    ENGINE = auto()  # checks, traces and tuning, which are not the line's work


# A call may pass through several parts, as when a model calls a layer, which calls an op. It counts
# as made through the one that comes last here, since that one decides what the line can change.
_PRECEDENCE = (Via.DIRECT, Via.LAYERS, Via.ONNX, Via.TORCH, Via.MODELS)
# Each package of Lapilli is listed here, as a test makes sure.
PARTS = {
    "engine/printing.py": Via.LAYERS,
    "engine/lowering/tuner.py": Via.ENGINE,
    **dict.fromkeys(("base", "engine", "ops", "graph", "frontend", "profiling"), Via.DIRECT),
    **dict.fromkeys(("nn", "optim", "io"), Via.LAYERS),
    "onnx": Via.ONNX,
    "torch": Via.TORCH,
    **dict.fromkeys(("models", "generate", "finetune", "serve", "ray", "bench", "cli"), Via.MODELS),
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
        if (part := _part_of_frame(frame)) is None:
            # The code that Dynamo puts in the place of a function stands at its `def`.
            if via is not Via.TORCH or frame.f_lineno != frame.f_code.co_firstlineno:
                return Site(Place(frame.f_code.co_filename, frame.f_lineno), via)
        elif part is Via.ENGINE:
            return Site(ENGINES_OWN, part)
        elif part is not via and _PRECEDENCE.index(part) > _PRECEDENCE.index(via):
            via = part
        frame = frame.f_back
    return Site(NO_LINE, via)


def asks_for_matrix() -> bool:
    """Whether the user's line has called `lp.matrix` or its like, and not an op on an array."""
    outermost = None  # of Lapilli's functions below the user's line
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _part_of_frame(frame) is not None:
        if is_own_file(frame.f_code.co_filename) and frame.f_code not in _WRAPPER_CODE:
            outermost = frame.f_code
        frame = frame.f_back
    return outermost in _MAKER_CODE


@functools.lru_cache(maxsize=4096)
def place_of(source: str) -> Place | None:
    """Return the place that a text such as "train.py:12" names, if it is the user's."""
    file, _, line = source.rpartition(":")
    return Place(file, int(line)) if line.isdigit() and _part_of(file) is None else None


def _part_of_frame(frame: FrameType) -> Via | None:
    file = frame.f_code.co_filename
    if file == _STRING and frame.f_globals.get("__name__") != "__main__":
        return Via.DIRECT  # generated code, such as a dataclass's `__init__`
    return _part_of(file)


@functools.lru_cache(maxsize=4096)
def _part_of(file: str) -> Via | None:
    """Return how a frame in this file acts on the engine, or None if it is the user's."""
    if is_own_file(file):
        path = Path(file).relative_to(_PACKAGE)
        return PARTS.get(path.as_posix(), PARTS.get(path.parts[0], Via.DIRECT))
    is_command = file == _STRING and not hasattr(sys.modules["__main__"], "__file__")
    if is_command or file.startswith(_PROMPTS):
        return None
    is_library = file.startswith(("<", _STANDARD_LIBRARY)) or _INSTALLED & set(Path(file).parts)
    return Via.DIRECT if is_library and not _is_the_program(file) else None


def _is_the_program(file: str) -> bool:
    """Whether an installed file is the one that Python was asked to run, or of its package."""
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", "")
    folders = getattr(sys.modules.get(name.partition(".")[0]), "__path__", ())
    is_main = file == getattr(main, "__file__", None)
    return is_main or any(file.startswith(folder + os.sep) for folder in folders)
