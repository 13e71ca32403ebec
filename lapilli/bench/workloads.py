"""The one table of ops that `bench`, `bench --card`, `tune` and `scripts/cards` measure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from lapilli import Engine, Matrix, ops
from lapilli.bench import baselines
from lapilli.conformance import model_calls
from lapilli.conformance.runner import request_of
from lapilli.engine.call import layouts
from lapilli.engine.dtypes import Array
from lapilli.engine.layout import Shape
from lapilli.ops.attention.paged import paged_attention
from lapilli.ops.attention.pages import row_length
from lapilli.ops.case import Case, Input
from lapilli.ops.linear.gemm import VECTOR_ROWS

_ALL = np.s_[:]


@dataclass(frozen=True)
class Workload:
    """One call of an op, with what is needed to judge its time."""

    name: str
    case: Case
    flops: float = 0
    baseline: str | None = None  # the name of the workload that its time is compared with
    # An index into each input, and last the part of the result that those parts give. Checking the
    # whole of a large result against its contract would take minutes.
    samples: Sequence[Any] = ()
    dtype: str = "float32"

    @cached_property
    def nbytes(self) -> int:
        """The least that must move: each input and output once, but for vectors such as biases."""
        request = request_of(None, self.case)
        inputs = [view and view.spec for view in layouts(request.inputs)]
        outputs = request.op.contract.outputs(inputs, request.attributes)
        return sum(spec.nbytes for spec in (*inputs, *outputs) if spec and spec.ndim > 1)

    def prepare(self, engine: Engine) -> tuple[Callable[[], Any], list[Array]]:
        """Upload seeded inputs. Return the call on them, and their values."""
        random, arrays = np.random.default_rng(0), []

        def upload(wanted: Input) -> Matrix:
            if wanted.values is None:
                array = random.standard_normal(wanted.shape, np.float32).astype(wanted.dtype)
            else:
                array = wanted.array(random)
            arrays.append(array)
            if wanted.view == "transposed":
                return engine.matrix(array.swapaxes(-1, -2)).mT
            return engine.matrix(array)

        arguments, keywords = self.case.substitute(upload)
        return partial(self.case.call, *arguments, **keywords), arrays


def standard() -> list[Workload]:
    """What `lapilli bench` times and `lapilli tune` tunes. Any device runs these in seconds."""
    size = (512, 768, 768)
    product = linear("float32", *size)
    x, weight = product.case.arguments
    plain = Case("plain_linear", x, weight, call=baselines.plain_linear)
    transposed = Case("linear", replace(x, view="transposed"), replace(weight, view="transposed"))
    backward = partial(Case, "linear_backward", x, weight, x)
    like_the_product = [
        linear("float32", 511, 769, 767),
        replace(linear("float16", *size), name="linear float16"),
        Workload("linear transposed", transposed, product.flops),
        Workload("linear dx", backward(output_mask=(True, False, False)), product.flops),
        Workload("linear dweight", backward(output_mask=(False, True, False)), product.flops),
        linear("float32", 5120, 768, 768),
        replace(conv2d("float32", (1, 64, 56, 56), 64, 3), name="conv2d 3x3 64x56x56"),
        replace(attention("float32", *[(1, 12, 1024, 64)] * 2), name="attention 12x1024x64"),
    ]
    rows, image = Input((2048, 768)), Input((2, 320, 32, 32))
    channels, statistics = Input((320,)), Input((2, 32))
    group_norm = Case("group_norm", image, 32, channels, channels)
    gradient = Case("group_norm_backward", image, 32, channels, image, statistics, statistics)
    return [
        Workload("one invocation per output", plain, product.flops),
        replace(product, baseline="one invocation per output"),
        *(replace(workload, baseline=product.name) for workload in like_the_product),
        linear("float32", 1, 768, 3072),
        copy(rows),
        *(
            replace(rowwise(op, "float32", rows.shape), baseline=copy(rows).name)
            for op in ("layer_norm", "rms_norm", "softmax")
        ),
        copy(image),
        Workload("group_norm 2x320x32x32", group_norm, baseline=copy(image).name),
        Workload("group_norm_backward", gradient, baseline="group_norm 2x320x32x32"),
    ]


def for_a_card(batch: int) -> list[Workload]:
    """What `bench --card` times and checks, the most telling first.

    `batch` is 32 for a large card, whose caches the operands must outgrow.
    """
    half, few = "float16", max(1, batch // 8)
    return [
        linear(half, 128 * batch, 4096, 4096),
        linear(half, 1, 4096, 4096 * min(batch, 7)),
        attention(half, *[(few, 16, 2048, 64)] * 2),
        conv2d(half, (batch, 128, 28, 28), 128, 3),
        rowwise("layer_norm", half, (512 * batch, 4096)),
        linear("float32", 128 * batch, 4096, 4096),
        linear("bfloat16", 128 * batch, 4096, 4096),
        linear(half, 512, 768, 3072),
        attention(half, *[(few, 8, 2048, 128)] * 2, causal=True),
        attention(half, (2 * few, 32, 1, 128), (2 * few, 8, 4096, 128)),
        attention("float32", *[(few, 16, 1024, 64)] * 2),
        conv2d(half, (batch, 256, 56, 56), 64, 1),
        conv2d("float32", (batch, 128, 28, 28), 128, 3),
        rowwise("rms_norm", half, (512 * batch, 4096)),
        rowwise("softmax", "float32", (1024 * batch, 1024)),
    ]


def for_counting() -> list[Workload]:
    """The kernels of real decoders, whose instructions and traffic `scripts/cards` counts."""
    half = "float16"
    matmul = Case("matmul", Input((2048, 512), half), Input((512, 4096), half))
    matvec = Case("linear", Input((1, 4096)), Input((4096, 4096), half))
    return [
        replace(linear(half, 2048, 512, 4096), name="float16 linear 2048x512x4096"),
        Workload("float16 matmul 2048x512x4096", matmul),
        replace(linear("float32", 2048, 128, 4096), name="float32 linear 2048x128x4096"),
        Workload("float16 matvec 4096x4096", matvec),
        *(quantized(format, 1, 4096, 4096) for format in ("q4_0", "q4_k", "q6_k", "q8_0")),
        quantized("q4_k", 8, 4096, 4096),
        *(quantized(format, 512, 4096, 4096) for format in ("q4_0", "q4_k")),
        *(
            Workload(f"q4_k experts' {part}, {tokens}x8 of 128", case)
            for tokens in (1, 256, 512)
            for calls in [model_calls.expert_calls("q4_k", tokens, 128, 2048, 768)]
            for part, case in zip(("gate and up", "down"), calls, strict=True)
        ),
        _cached_attention("prefill", half, 512, 512),
        _cached_attention("decode", "float32", 1, 4096),
        *(
            paged(cache, queries, keys, 4096)
            for cache in (half, "q8_0")
            for queries, keys in ((512, 512), (1, 4096), (1, 200), (8, 4096))
        ),
        rowwise("rms_norm", "float32", (512, 4096)),
    ]


def linear(dtype: str, m: int, k: int, n: int) -> Workload:
    rows, columns = np.s_[:: 1 + m // 31], np.s_[:: 1 + n // 509]
    case = Case("linear", Input((m, k), dtype), Input((n, k), dtype))
    samples = [rows, columns, (rows, columns)]
    return Workload(f"linear {_label(m, k, n)}", case, 2.0 * m * k * n, None, samples, dtype)


def quantized(format: str, m: int, k: int, n: int) -> Workload:
    name = f"{'prefill' if m > VECTOR_ROWS else 'matvec'} {_label(m, k, n)}"
    if m == 1:
        name = f"matvec {_label(n, k)}"
    return Workload(f"{format} {name}", model_calls.quantized(format, m, k, n), 2.0 * m * k * n)


def attention(dtype: str, q: Shape, k: Shape, *, causal: bool = False) -> Workload:
    name = f"attention {_label(*q)}"
    if causal:
        name += ", causal"
    elif q != k:
        name += f" on {_label(*k[1:3])} keys"
    case = Case("attention", Input(q, dtype), Input(k, dtype), Input(k, dtype), causal=causal)
    flops = (2.0 if causal else 4.0) * math.prod(q) * k[2]
    query_heads, kv_head = np.s_[-1:, -(q[1] // k[1]) :], np.s_[-1:, -1:]
    return Workload(name, case, flops, None, [query_heads, kv_head, kv_head, query_heads], dtype)


def conv2d(dtype: str, x: Shape, filters: int, size: int) -> Workload:
    name = f"conv2d {_label(size, size)} {_label(*x)} to {filters}"
    weight = Input((filters, x[1], size, size), dtype)
    case = Case("conv2d", Input(x, dtype), weight, padding=size // 2)
    flops, last_image = 2.0 * math.prod(x) * filters * size**2, np.s_[-1:]
    return Workload(name, case, flops, None, [last_image, _ALL, last_image], dtype)


def rowwise(op: str, dtype: str, x: Shape) -> Workload:
    vectors = {"layer_norm": 2, "rms_norm": 1, "softmax": 0}[op]
    case = Case(op, Input(x, dtype), *[Input(x[1:], dtype)] * vectors)
    rows = np.s_[:: 1 + x[0] // 61]
    return Workload(f"{op} {_label(*x)}", case, 0, None, [rows, *[_ALL] * vectors, rows], dtype)


def paged(cache_type: str, queries: int, keys: int, capacity: int) -> Workload:
    """Llama 8B's attention to one sequence, whose pages lie in the cache from last to first."""
    pages, is_q8_0 = capacity // 16, cache_type == "q8_0"
    shape = (pages, 16, row_length(8 * 128, quantized=is_q8_0))
    cache = Input(shape, "int32" if is_q8_0 else cache_type)
    table = Input((1, 1 + pages), "int32", values=[keys, *reversed(range(pages))])
    phase, dtype = ("prefill", "float16") if queries > 8 else ("decode", "float32")
    q = Input((1, 32, queries, 128), dtype)
    case = Case("paged_attention", q, cache, table, call=paged_attention)
    return Workload(f"{cache_type} paged {phase} attention, {queries} of {keys} keys", case)


def copy(x: Input) -> Workload:
    return Workload(f"copy {_label(*x.shape)}", Case("copy", x))


def _cached_attention(phase: str, dtype: str, queries: int, keys: int) -> Workload:
    """The cache is as a decoder keeps it, with the heads of one token side by side."""

    def attend(q: Matrix, k: Matrix, v: Matrix, lengths: Matrix) -> Matrix:
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        return ops.attention(q, k, v, causal=True, key_lengths=lengths)

    cache, lengths = Input((1, keys, 8, 128), "float16"), Input((1,), "int32", values=[keys])
    case = Case(
        "attention", Input((1, 32, queries, 128), dtype), cache, cache, lengths, call=attend
    )
    return Workload(f"{phase} attention, {queries} of {keys} keys", case)


def _label(*sizes: int) -> str:
    return "x".join(map(str, sizes))
