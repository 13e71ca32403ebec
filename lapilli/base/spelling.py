"""Errors that name Lapilli's spelling of what NumPy or PyTorch users guessed."""

import difflib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar, cast

from lapilli.base.errors import DTypeError, LapilliError

Function = TypeVar("Function", bound=Callable[..., Any])

# Each line: the names that others use, then what to write here.
_NAMES = """
    clamp clamp_min clamp_max hardtanh relu6: ops.clip
    cat hstack vstack append: ops.concatenate
    gather index_select index: ops.take, ops.take_along_axis or x[indices]
    scatter index_put index_copy put put_along_axis: x[indices] = values
    index_add scatter_reduce segment_sum: ops.scatter_add
    masked_fill: ops.where, or x[mask] = value
    masked_select: x[mask]
    permute permute_dims: ops.transpose(x, axes), or x.transpose(axes)
    view: x.reshape
    unsqueeze: ops.expand_dims, or x[None]
    expand expand_as: ops.broadcast_to
    chunk array_split tensor_split unbind: ops.split
    repeat_interleave: ops.repeat
    movedim: ops.moveaxis
    t: x.T
    dot mm bmm inner: ops.matmul, or a @ b
    outer tensordot diagonal: ops.einsum
    pow: ops.power, or a ** b
    mul: ops.multiply
    sub: ops.subtract
    div true_divide: ops.divide
    neg: ops.negative
    mod: ops.remainder, or a % b
    eq: ops.equal
    ne: ops.not_equal
    lt le gt ge: the operators < <= > >=
    amax: ops.max
    amin: ops.min
    around rint: ops.round
    asin: ops.arcsin
    acos: ops.arccos
    atan: ops.arctan
    atan2: ops.arctan2
    asinh: ops.arcsinh
    acosh: ops.arccosh
    atanh: ops.arctanh
    swish: ops.silu
    argwhere: ops.nonzero
    reduce: ops.sum, ops.max and their kin
    norm: ops.normalize or ops.layer_norm; a length is ops.sqrt(ops.sum(x * x))
    conv convolve: ops.conv1d or ops.conv2d
    pool: ops.max_pool2d or ops.avg_pool2d
    upsample resize: ops.interpolate
    scaled_dot_product_attention: ops.attention
    rand uniform: ops.random.uniform
    randn normal: ops.random.normal
    manual_seed: the seed argument of ops.random's functions
    array asarray tensor as_tensor from_numpy: lp.matrix
    Tensor ndarray: lp.Matrix
    float half bfloat16 int long bool type: x.astype
    float64 double: float32, since devices have no float64
    int64: int32, since devices have no int64
    clone contiguous: x.copy
    cpu: x.numpy()
    detach: lp.stop_gradient(x), or x.numpy() to read it
    backward grad requires_grad requires_grad_ autograd: lp.grad(f), or lp.value_and_grad(f)
    no_grad inference_mode: lp.stop_gradient; outside lp.grad, nothing is kept for a gradient
    Adam: lp.optim.AdamW with weight_decay=0
    cuda device: x.to(engine), and x.engine.device
    dim: x.ndim
    numel: x.size
    fill fill_ zero_ copy_: x[...] = value
    compile jit: lp.capture
    engine: lp.Engine, or lp.default_engine
    trace: engine.record
"""
_ADVICE = {
    name: line.partition(": ")[2]
    for line in _NAMES.strip().splitlines()
    for name in line.partition(": ")[0].split()
}
# Others' keywords, and those of ours that may stand for each.
_KEYWORDS = {
    "dim": ("axis",),
    "dims": ("axis", "axes", "reps"),
    "axes": ("axis",),
    "dim0": ("axis1",),
    "dim1": ("axis2",),
    "start_dim": ("start_axis",),
    "end_dim": ("end_axis",),
    "keepdim": ("keepdims",),
    "correction": ("ddof",),
    "unbiased": ("ddof",),
    "input": ("x",),
    "a": ("x",),
    "min": ("a_min",),
    "max": ("a_max",),
    "size": ("shape",),
    "shape": ("size",),
    "shifts": ("shift",),
    "diagonal": ("k",),
    "value": ("constant_values", "fill_value"),
    "index": ("indices",),
    "attn_mask": ("mask",),
    "is_causal": ("causal",),
    "num_groups": ("groups",),
    "device": ("engine",),
    "mean": ("loc",),
    "std": ("scale",),
}
_ABSENT_KEYWORDS = {
    "out": "write out[...] = result",
    "inplace": "write x[...] = result",
    "dtype": "use astype",
}


def advice(name: str, own: Iterable[str], ops: Iterable[str] = ()) -> str:
    """What to write for a name that an object with the names `own` lacks; empty if nothing fits."""
    if name.startswith("_"):
        return ""
    if name in ops:
        return f"; use ops.{name}"
    if name in _ADVICE:
        return f"; use {_ADVICE[name]}"
    if name.removesuffix("_") in ops:
        return f"; ops do not work in place, so write x[...] = ops.{name[:-1]}(x, ...)"
    close = difflib.get_close_matches(name, [n for n in own if not n.startswith("_")], 1, 0.75)
    return f"; did you mean {close[0]}?" if close else ""


def explained(function: Function, name: str | None = None) -> Function:
    """The function, with errors that start with its name and correct a guessed keyword."""
    label = name or function.__name__

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except LapilliError as error:
            if not str(error).startswith(label):
                error.args = (f"{label}: {error}",)
            raise
        except TypeError:
            parameters = inspect.signature(function).parameters
            unknown = [keyword for keyword in keywords if keyword not in parameters]
            if not unknown:
                raise
        raise DTypeError(f"{label}: has no argument {unknown[0]}; {_ours(unknown[0], parameters)}")

    return cast(Function, call)


def _ours(keyword: str, parameters: Iterable[str]) -> str:
    ours = [name for name in _KEYWORDS.get(keyword, ()) if name in parameters]
    if ours:
        return f"use {ours[0]}="
    listing = ", ".join(name for name in parameters if name != "self")
    return _ABSENT_KEYWORDS.get(keyword, f"it takes {listing}")


class Subpackage:
    """A subpackage whose name is a function's in other libraries. Calling it gives advice."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules[self._name], name)

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        hint = advice(self._name.rpartition(".")[2], ())
        raise DTypeError(f"{self._name} is a part of Lapilli's source, not a function{hint}")
