"""Calls at the sizes of real models. The case table is small, and these reach the larger tiles.

Their inputs have only shapes. To run one, cut it down with `probes.probe_for`.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from lapilli.engine.call import apply
from lapilli.engine.matrix import Matrix
from lapilli.ops.attention.backward import attention_backward
from lapilli.ops.attention.cache_write import cache_write
from lapilli.ops.attention.paged import paged_attention
from lapilli.ops.attention.pages import row_length
from lapilli.ops.case import Case, Input
from lapilli.ops.conv.backward import conv2d_weight_backward
from lapilli.ops.experts import cases as experts
from lapilli.ops.fused.linears import FUSED_LINEARS
from lapilli.ops.fused.projections import FUSED_PROJECTIONS
from lapilli.ops.linear.gemm import VECTOR_ROWS
from lapilli.ops.quantized.cases import backward, linear
from lapilli.ops.quantized.formats import FORMATS
from lapilli.ops.recurrent import cases as recurrent


def _words(name: str, rows: int, width: int = 4096) -> Input:
    """A weight in a block format, or with no name in float16."""
    return (
        Input((rows, FORMATS[name].words(width)), "int32")
        if name
        else Input((rows, width), "float16")
    )


def quantized(name: str, m: int, k: int, n: int) -> Case:
    return linear(name, Input((m, k)), _words(name, n, k), round_inputs=True)


def _part(name: str, *operands: int | None, **attributes: Any) -> tuple[Any, ...]:
    return name, operands, tuple(attributes.items())


def _projections(rows: int, *names: str) -> Case:
    """Three are a decoder's q, k and v, and two its gate and up."""
    op = FUSED_LINEARS if rows > VECTOR_ROWS else FUSED_PROJECTIONS
    parts, normed = [_part("rms_norm", 0, 1, eps=1e-5, begin_axis=-1)], 2 + len(names)
    for place, name in enumerate(names, 2):
        own = {"format": name, "width": 4096} if name else {}
        kind = "quantized_linear" if name else "linear"
        parts.append(_part(kind, normed, place, None, activation=None, round_inputs=True, **own))
    if len(names) == 2:
        parts += [_part("silu", normed + 1), _part("multiply", normed + 3, normed + 2)]
    inputs = (Input((rows, 4096)), Input((4096,)), *(_words(name, 4096) for name in names))

    def call(*matrices: Matrix) -> Any:
        return apply(op, matrices, {"parts": tuple(parts)})

    return Case("_".join([op.contract.name, *names]), *inputs, call=call)


def _of_type(dtype: str) -> Iterator[Case]:
    def new(*shape: int) -> Input:
        return Input(shape, dtype)

    for m, k, n in [(4096, 1024, 4096), (512, 768, 3072), (511, 769, 767), (1, 4096, 4096)]:
        yield Case("linear", new(m, k), new(n, k), new(n), activation="gelu")
        yield Case("linear_backward", new(m, k), new(n, k), new(m, n))
    yield Case("linear", new(4, 384), new(1536, 384))
    yield Case("linear", new(8, 4096), new(4096, 4096))
    yield Case("linear_backward", new(8192, 64), new(64, 64), new(8192, 64))
    for images, channels, side in [(1, 64, 56), (32, 128, 28), (1, 256, 14), (1, 512, 7)]:
        x = new(images, channels, side, side)
        yield Case("conv2d", x, new(channels, channels, 3, 3), padding=1, activation="relu")
    yield Case("conv2d", new(8, 64, 56, 56), new(128, 64, 3, 3), stride=2, padding=1)
    yield Case("conv2d", new(32, 3, 224, 224), new(64, 3, 7, 7), stride=2, padding=3)
    yield Case("conv2d", new(8, 96, 56, 56), new(96, 1, 7, 7), padding=3, groups=96)
    yield Case("conv2d", new(8, 256, 56, 56), new(64, 256, 1, 1))
    weight = partial(Case, "conv2d_weight_backward", call=conv2d_weight_backward)
    x = new(32, 128, 28, 28)
    yield weight(x, x, (3, 3), padding=(1,) * 4)
    yield weight(x, x, (7, 7), padding=(3,) * 4, groups=128)
    yield weight(
        new(32, 3, 224, 224), new(32, 64, 112, 112), (7, 7), stride=(2, 2), padding=(3,) * 4
    )
    yield Case("conv_transpose2d", x, new(128, 64, 3, 3), stride=2, padding=1, output_padding=1)
    yield Case("attention", *[new(8, 12, 128, 64)] * 3, Input((8, 1, 1, 128), "bool"))
    yield Case("attention", new(1, 32, 1, 128), *[new(1, 4, 4096, 128)] * 2)
    for queries, width in [(1024, 32), (1024, 64), (1024, 128), (1024, 256), (1, 64)]:
        keys = new(2, 12, 1024, width)
        yield Case("attention", new(2, 12, queries, width), keys, keys, causal=True)
    for heads, kv_heads, width in [(9, 3, 64), (32, 8, 128), (8, 4, 256), (8, 1, 512)]:
        q, keys = new(1, heads, 512, width), new(1, kv_heads, 512, width)
        yield Case("attention_backward", q, q, q, keys, keys, call=attention_backward, causal=True)
    x, bias = new(8, 12, 128, 64), new(12, 128, 128)
    yield Case(
        "attention_backward",
        *[x] * 5,
        bias,
        call=attention_backward,
        output_mask=[True] * 4 + [False],
    )
    for width in (384, 768, 4096, 2**20):
        x = new(2**22 // width, width)
        yield Case("layer_norm", x, new(width), new(width))
        yield Case("softmax", x)
    yield Case("group_norm", new(2, 320, 32, 32), 32, new(320), new(320))
    yield Case("sum", new(4096, 4096), axis=0)
    cache: dict[str, Any] = {"key_lengths": Input((1,), "int32"), "causal": True}
    for queries in (1, 512):
        yield Case("attention", new(1, 32, queries, 128), *[new(1, 8, 4096, 128)] * 2, **cache)
    yield Case("topk", new(256_000), 50)


def _paged(kv_heads: int, head_dim: int, **sinks: Any) -> Iterator[Case]:
    elements, table = kv_heads * head_dim, Input((1, 257), "int32")
    for dtype in ("float16", "int32"):
        cache = Input((256, 16, row_length(elements, quantized=dtype == "int32")), dtype)
        for q in (Input((1, 32, 1, head_dim)), Input((1, 32, 512, head_dim), "float16")):
            yield Case("paged_attention", q, cache, table, call=paged_attention, **sinks)
        k = Input((512, kv_heads, head_dim))
        yield Case("cache_write", cache, k, k, Input((512,), "int32"), call=cache_write)


def _recurrent(length: int) -> Iterator[Case]:
    """These have the sizes of Qwen3.5-35B-A3B."""
    slots = [(0, 1, length)]
    yield recurrent.convolution(slots, length, 8192, 4, activation="silu")
    yield recurrent.delta_rule(slots, length, (16, 32), (128, 128))


def expert_calls(name: str, tokens: int, count: int, hidden: int, width: int) -> list[Case]:
    """Return the two products of a layer that sends each token to 8 of `count` experts."""
    chosen = [7 * pair % count for pair in range(8 * tokens)]
    indices, scores = Input((tokens, 8), "int32", values=chosen), Input((tokens, 8))
    x, up = Input((tokens, hidden)), _words(name, count * width, hidden)
    first = x, up, up, indices
    second = Input((tokens, 8, width)), _words(name, count * hidden, width), indices
    options: dict[str, Any] = {"round_inputs": True}
    if not name:
        options["num_experts"] = count
        return [
            Case("expert_glu", *first, **options),
            Case("expert_linear", *second, scores=scores, residual=x, **options),
        ]
    return [
        experts.quantized_glu((name, name), count, *first, **options),
        experts.quantized_linear(name, count, *second, scores=scores, residual=x, **options),
    ]


def _experts(tokens: int) -> Iterator[Case]:
    yield Case("route", Input((tokens, 256)), 8)
    yield from expert_calls("q4_k", tokens, 128, 2048, 768)  # Qwen3-30B-A3B
    yield from expert_calls("q8_0", tokens, 32, 1024, 512)  # Granite 1B-A400M
    yield from expert_calls("", tokens, 32, 1024, 512)


def quantized_backward(name: str, m: int, out: int, width: int) -> Case:
    return backward(name, Input((m, out)), _words(name, out, width), width, round_inputs=True)


def _backward_of_blocks() -> Iterator[Case]:
    """These are the kernels of a training step at 512 tokens, with the models' sizes above."""
    for name in ("q8_0", "q3_k", "q4_k", "q5_k", "q6_k", "mxfp4", "iq3_s"):
        yield quantized_backward(name, 512, 4096, 4096)
    yield quantized_backward("q6_k", 128, 32_000, 4096)  # a chunk of Llama 2's logits
    chosen, grad = experts.indices(512, 8, 128), Input((512, 8, 768))
    yield experts.input_gradient("q4_k", 128, 2048, grad, _words("q4_k", 128 * 768, 2048), chosen)
    grad, x = Input((512, 8, 512)), Input((512, 1024))
    yield experts.weight_gradient(32, grad, x, experts.indices(512, 8, 32))
    yield recurrent.scan(32, 8, 64, 128, 128)


MODEL_CALLS = [
    *_experts(1),
    *_experts(512),
    *_recurrent(1),
    *_recurrent(512),
    *_backward_of_blocks(),
    *(case for heads in [(8, 64), (8, 128), (4, 128), (16, 256)] for case in _paged(*heads)),
    *_paged(4, 64, sinks=Input((32,))),  # gpt-oss
    *_paged(4, 512),  # Gemma 4's global layers
    *_of_type("float32"),
    *_of_type("float16"),
    Case("linear", Input((4096, 1024), "bfloat16"), Input((4096, 1024), "bfloat16")),
    Case("linear", Input((512, 768)), Input((3072, 768), "float16"), round_inputs=True),
    *(quantized(name, m, 4096, 4096) for name in FORMATS for m in (1, 512)),
    *(quantized(name, 4, 4096, 4096) for name in ("q4_0", "q6_k", "iq1_m", "iq3_xxs")),
    *(quantized(name, 8, 4096, 4096) for name in ("q4_k", "q6_k")),
    _projections(1, "q4_k", "q4_k", "q6_k"),
    _projections(8, "q4_k", "q4_k"),
    _projections(4, "q8_0", "q8_0", "q8_0"),
    _projections(1, "q4_0", "q4_0"),
    _projections(2, "iq2_xs", "iq3_s"),
    _projections(2, "", ""),
    _projections(512, "q4_k", "q4_k", "q6_k"),
    _projections(512, "q4_k", "q4_k"),
]
