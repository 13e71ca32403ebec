"""Where a node comes from: its module's path, and its line in the model's source."""

import functools
import itertools
import os
import re
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from lapilli.engine.core import is_own_file

_TORCH = os.path.dirname(torch.__file__) + os.sep
_FRAME = re.compile(r'File "(.+)", line (\d+), in ')
_ROOT = re.compile(r"^([LG]\['[^']*'\]|self)")
_KEY = re.compile(r"(?:\._modules)?\['?([^]']*)'?\]")
_VARIABLE = re.compile(r"[LG]\['([^']*)'\]")
_MEMBER = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")
_RESUMED = "torch_dynamo_resume_in"  # how Dynamo names the rest of a function after a break
_CALL = torch.nn.Module._call_impl.__code__
_names: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()


def module_of(node: Node) -> str:
    """Return the path of a node's module within the compiled one, as `named_modules` writes it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    path, _ = list(stack.values())[-1]
    return _KEY.sub(r".\1", _ROOT.sub("", path.replace("getattr(", ""))).lstrip(".")


def double_inputs(module: GraphModule) -> list[str]:
    """Name the float64 inputs of Dynamo's graph, apart from the numbers that it made tensors of."""
    names = []
    for node in module.graph.find_nodes(op="placeholder"):
        value, argument = node.meta.get("example_value"), node.meta.get("grapharg")
        is_double = isinstance(value, torch.Tensor) and value.dtype == torch.float64
        if is_double and (value.ndim or not (argument and argument.pass_arg_as_tensor)):
            names.append(_input_name(node))
    return names


def _input_name(node: Node) -> str:
    """Name an input of Dynamo's graph as the user's code does."""
    source = getattr(node, "_dynamo_source", None)
    if source is None:
        return str(node.name)
    return _MEMBER.sub(r".\1", _VARIABLE.sub(r"\1", source.name))


def running_module() -> str:
    """Return the path of the module that is running. After a break, a graph begins inside it."""
    frame: types.FrameType | None = sys._getframe(1)
    modules = []
    while frame:
        if frame.f_code is _CALL:
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    names = (_name_in(outer, inner) for outer, inner in itertools.pairwise(reversed(modules)))
    return ".".join(name for name in names if name not in ("", "_orig_mod"))


def is_in_outermost_forward() -> bool:
    """Return whether the running graph's caller is the `forward` of the outermost module.

    After a break, a child or a helper function may have a graph of its own, which ends sooner.
    """
    frame: types.FrameType | None = sys._getframe(1)
    functions = 0
    while frame and frame.f_code is not _CALL:
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        functions += not (file.startswith(_TORCH) or is_own_file(file) or name.startswith(_RESUMED))
        frame = frame.f_back
    return frame is not None and functions <= 1 and not running_module()


def _name_in(outer: Any, inner: Any) -> str:
    if outer not in _names:
        _names[outer] = {id(module): name for name, module in outer.named_modules()}
    return _names[outer].get(id(inner), "")


def source_of(node: Node) -> tuple[str, int] | None:
    """Return the file and line of a node's innermost frame, outside PyTorch if there is one."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    users = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return (users[-1][0], int(users[-1][1])) if users else None


@functools.lru_cache(maxsize=4096)
def caller_at(source: tuple[str, int] | None) -> Callable[[Callable[[], Any]], Any]:
    """Make a caller that seems to stand at that line, so that traces and tracebacks name it."""
    call = lambda function: function()  # noqa: E731
    if source is not None:
        file, line = source
        call.__code__ = call.__code__.replace(co_filename=file, co_firstlineno=line)
    return call
