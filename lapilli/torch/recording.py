"""`activations`: what each module of a model takes and gives in eager PyTorch."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils._pytree import tree_map_only

import lapilli as lp
from lapilli.engine.dtypes import Array
from lapilli.trace.analysis.compare.reference import INDEX_KEY, Index, IndexedCall

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def activations(module: torch.nn.Module, /, *inputs: Any, **keywords: Any) -> dict[str, Array]:
    """Run `module(*inputs, **keywords)` eagerly, and return each module's result by its path.

    The root's path is "". A result that holds several tensors is represented by its first, and
    bfloat16 is widened to float32. Keys that begin with a dot hold what `Trace.compare` needs
    besides: the inputs, further results, later calls and their order. The whole can be saved as
    safetensors. The module, the inputs and PyTorch's random state are left as they were.
    """
    if not isinstance(module, torch.nn.Module):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        raise lp.DTypeError(f"activations: expected a torch.nn.Module, got a {kind}")
    module = getattr(module, "_orig_mod", module)
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise lp.UnsupportedError(
            "activations: TorchScript runs no hooks; pass the module that it was made from"
        )
    recorder = _Recorder()
    inputs, keywords = tree_map_only(Tensor, Tensor.clone, (inputs, keywords))
    with contextlib.ExitStack() as stack:
        stack.enter_context(_eagerly())
        first_paths: dict[torch.nn.Module, str] = {}
        for name, each in module.named_modules(remove_duplicate=False):
            if hasattr(each, "_orig_mod"):
                continue  # The module inside a compiled one takes its path.
            path = ".".join(part for part in name.split(".") if part != "_orig_mod")
            if first_paths.setdefault(each, path) != path:
                recorder.index.aliases[path] = first_paths[each]
                continue
            # These go round the user's own hooks, whose effect is then a part of the module.
            begin, end = partial(recorder.begin, path), recorder.end
            stack.enter_context(
                each.register_forward_pre_hook(begin, prepend=True, with_kwargs=True)
            )
            stack.enter_context(each.register_forward_hook(end))
        torch.func.functional_call(module, _written_state(module), inputs, keywords)
    return recorder.finished()


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Run with no gradients, no compiler, and none of the fast paths that skip child modules."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng())
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and it loads slowly.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        yield


def _written_state(module: torch.nn.Module) -> dict[str, Tensor]:
    """Copies of the tensors that a call may write: buffers, and tables that limit their norms."""
    state = dict(module.named_buffers())
    for name, each in module.named_modules():
        if getattr(each, "max_norm", None) is not None:
            state |= each.named_parameters(name, recurse=False)
    return {name: tensor.detach().clone() for name, tensor in state.items()}


class _Recorder:
    def __init__(self) -> None:
        self.index = Index([], {}, [])
        self._arrays: dict[str, Array] = {}
        self._others: dict[str, Array] = {}  # under the keys that begin with a dot
        self._keys: dict[tuple[Any, ...], str] = {}  # by contents, so that each is kept once
        self._running: list[IndexedCall] = []

    def begin(self, path: str, module: Any, arguments: Any, keywords: Any) -> None:
        caller = self._running[-1].path if self._running else None
        inputs = [self._keep(tensor) for _, tensor in _tensors_in((arguments, keywords))]
        self._running.append(IndexedCall(path, caller, len(self.index.calls), inputs, []))

    def end(self, module: Any, arguments: Any, result: Any) -> None:
        call = self._running.pop()
        for position, tensor in _tensors_in(result):
            is_first = call.path not in self._arrays
            key = self._keep(tensor, call.path if is_first else None)
            if key not in call.outputs:
                call.outputs.append(key)
                call.names.append(position)
            if (name := str(tensor.dtype).removeprefix("torch.")) not in self.index.types:
                self.index.types.append(name)
        self.index.calls.append(call)

    def finished(self) -> dict[str, Array]:
        index = np.frombuffer(msgspec.json.encode(self.index), np.uint8).copy()
        return self._arrays | self._others | {INDEX_KEY: index}

    def _keep(self, tensor: Tensor, path: str | None = None) -> str:
        """Copy a tensor now, since a later module may write to it, and return its key."""
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
            tensor = tensor.float()
        array = tensor.clone(memory_format=torch.contiguous_format).numpy()
        contents = (
            array.dtype,
            array.shape,
            xxhash.xxh3_128_digest(array.reshape(-1).view("u1").data),
        )
        if path is not None:
            self._arrays[path], self._keys[contents] = array, path
        elif contents not in self._keys:
            self._keys[contents] = key = f".{len(self._others)}"
            self._others[key] = array
        return self._keys[contents]


def _tensors_in(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield the dense tensors in nested tuples, lists, mappings and dataclasses.

    Each comes with its position or key, such as "1.0" or "logits".
    """
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_meta):
            yield ".".join(keys), value.dequantize() if value.is_quantized else value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, (*keys, str(key)))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        yield from _tensors_in(fields, keys)
