"""Ops that PyTorch would take apart before a back end sees them, kept whole with their gradients.

While AOT Autograd traces, each is replaced by an op of our own namespace, which has no kernel.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size

aten, _KEYS = torch.ops.aten, torch._C.DispatchKey
_COMPOSITE = _KEYS.CompositeImplicitAutograd
_library = torch.library.Library("lapilli", "DEF")


def _define(schema: str, shapes: Callable[..., Any], gradients: Callable[..., Any] | None) -> Any:
    op = getattr(torch.ops.lapilli, _library.define(schema)).default
    torch.library.register_fake(op, shapes, lib=_library)
    if gradients:
        torch.library.register_autograd(op, gradients, setup_context=_save, lib=_library)
    return op


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.others = [each for each in inputs if not isinstance(each, Tensor | None)]
    statistics = output[1:] if isinstance(output, tuple) else ()
    ctx.save_for_backward(
        *(each for each in inputs if isinstance(each, Tensor | None)), *statistics
    )


def _wanted(ctx: Any, count: int) -> list[bool]:
    return [*ctx.needs_input_grad, *[False] * count][:count]


def _only(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    return tuple(each if asked else None for each, asked in zip(gradients, wanted, strict=True))


def _linear_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, _), wanted = ctx.saved_tensors, _wanted(ctx, 3)
    gradients = _LINEAR_BACKWARD(x, weight, grad, wanted)
    return _only(gradients, wanted)


def _rms_norm_gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, rstd), wanted = ctx.saved_tensors, _wanted(ctx, 2)
    dx, dweight = _RMS_NORM_BACKWARD(x, weight, grad, rstd, ctx.others[0], wanted)
    return dx if wanted[0] else None, dweight if wanted[1] else None, None, None


def _attention_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = _wanted(ctx, 4)
    gradients = _ATTENTION_BACKWARD(grad, *ctx.saved_tensors, *ctx.others, wanted)
    return *_only(gradients, wanted), None, None


def _repeat_kv(x: Tensor, q: Tensor) -> Tensor:
    shared = x.ndim > 2 and q.ndim > 2 and 1 < x.shape[-3] < q.shape[-3]
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if shared else x


def _attention_shape(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: float) -> Any:
    """Trace PyTorch's own op, since the model's next `view` may rely on its strides."""
    grouped = _repeat_kv(k, q) is not k or _repeat_kv(v, q) is not v
    return _ATTENTION_OP._op_dk(_COMPOSITE, q, k, v, mask, 0.0, causal, enable_gqa=grouped)


_ATTENTION_OP = aten.scaled_dot_product_attention.default
_LINEAR = _define(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]),
    _linear_gradients,
)
_LINEAR_BACKWARD = _define(
    "linear_backward(Tensor x, Tensor weight, Tensor grad, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor)",
    lambda x, w, grad, _: (x.new_empty(x.shape), w.new_empty(w.shape), w.new_empty(w.shape[0])),
    None,
)
_RMS_NORM = _define(
    "rms_norm(Tensor x, Tensor? weight, int axes, float eps) -> (Tensor, Tensor)",
    lambda x, w, axes, eps: (torch.empty_like(x), x.new_empty(x.shape[:-axes], dtype=torch.float)),
    _rms_norm_gradients,
)
_RMS_NORM_BACKWARD = _define(
    "rms_norm_backward(Tensor x, Tensor? weight, Tensor grad, Tensor rstd, int axes, bool[] wanted)"
    " -> (Tensor, Tensor)",
    lambda x, w, grad, rstd, axes, _: (x.new_empty(x.shape), x.new_empty(x.shape[-axes:])),
    None,
)
_ATTENTION = _define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal, float scale) -> Tensor",
    _attention_shape,
    _attention_gradients,
)
_ATTENTION_BACKWARD = _define(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, bool causal,"
    " float scale, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda grad, *rest: tuple(
        grad.new_empty(0) if x is None else x.new_empty(x.shape) for x in rest[:4]
    ),
    None,
)
MAX_POOL_BACKWARD = _define(
    "max_pool_backward(Tensor grad, Tensor x, int rank, int[] kernel_size, int[] stride,"
    " int[] padding, int[] dilation, bool ceil_mode) -> Tensor",
    lambda grad, x, *_: torch.empty_like(x),
    None,
)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    usual = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    if not usual or not weight.numel():
        return NotImplemented
    return _LINEAR(x, weight, bias) if x.ndim > 1 else _LINEAR(x[None], weight, bias)[0]


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p or not (q.numel() and k.numel() and v.numel()):
        return NotImplemented
    factor = int(q.shape[-1]) ** -0.5 if scale is None else scale
    return _ATTENTION(q, k, v, attn_mask, is_causal, factor)


def _rms_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Any:
    if not x.numel():
        return NotImplemented
    default = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return _RMS_NORM(x, weight, len(shape), default if eps is None else eps)[0]


def _instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    use_input_stats: bool,
    _: float,
    eps: float,
    *__: Any,
) -> Any:
    if not use_input_stats or mean is not None or var is not None or not x.numel():
        return NotImplemented
    return torch.group_norm(x, int(x.shape[1]), weight, bias, eps)


REPLACED: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    _ATTENTION_OP: _attention,
    aten.rms_norm.default: _rms_norm,
    aten.instance_norm.default: _instance_norm,
}
# These have gradients of their own, but PyTorch traces through them unless it is kept from it.
_RESIZES = [
    getattr(aten, name)
    for kind in ("nearest", "nearest_exact", "linear", "bilinear", "bicubic", "trilinear")
    for name in (f"{start}upsample_{kind}{rank}d" for start in ("", "_") for rank in (1, 2, 3))
    if hasattr(aten, name)
]


def _by_size(op: Any, x: Tensor, size: Any, *rest: Any) -> Any:
    """Call a resize's default form for its `vec` form, which takes a size or factors."""
    *options, factors = rest
    size = upsample_compute_output_size(x.shape, size, factors)
    return op.default(x, size, *options, *(factors or [None] * len(size)))


def _in_place_of(op: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    theirs = op.py_kernels.get(_COMPOSITE) or (lambda *a, **k: op._op_dk(_COMPOSITE, *a, **k))

    def kernel(x: Tensor, *arguments: Any, **keywords: Any) -> Any:
        # Doubles may have to run in PyTorch, where our ops have no kernels.
        is_held = x.is_floating_point() and x.dtype != torch.float64
        plain = is_held and not torch._C._are_functorch_transforms_active()
        result = ours(x, *arguments, **keywords) if plain else NotImplemented
        return theirs(x, *arguments, **keywords) if result is NotImplemented else result

    return kernel


@contextmanager
def _with_kernels(op: Any, kernels: dict[Any, Any]) -> Iterator[None]:
    outer, op.py_kernels = op.py_kernels, kernels
    op._dispatch_cache.clear()
    try:
        yield
    finally:
        op.py_kernels = outer
        op._dispatch_cache.clear()


@contextmanager
def kept() -> Iterator[None]:
    """Keep the ops whole in a block. Only tracing sees this, and one thread traces at a time."""
    with ExitStack() as stack:
        for op, ours in REPLACED.items():
            kernels = op.py_kernels | {_COMPOSITE: _in_place_of(op, ours)}
            stack.enter_context(_with_kernels(op, kernels))
        for op in _RESIZES:
            early = dict.fromkeys((_COMPOSITE, _KEYS.Autograd), functools.partial(_by_size, op))
            later = {key: f for key, f in op.default.py_kernels.items() if key not in early}
            stack.enter_context(_with_kernels(op.default, later))
            stack.enter_context(_with_kernels(op.vec, op.vec.py_kernels | early))
        yield
