"""Cases of `attention`, its backward pass, `rope` and the paged cache's ops."""

import functools
from math import inf, nan
from typing import Any

import numpy as np

from lapilli.ops.attention import pages
from lapilli.ops.attention.backward import attention_backward
from lapilli.ops.attention.cache_write import cache_write
from lapilli.ops.attention.paged import paged_attention
from lapilli.ops.case import Case, Input

_case = functools.partial(Case, "attention")
_ADDED = [0, -inf, 1.5, -1e4, -inf] + [-inf] * 5 + [0.5, -2, 0, -inf, -3.4e38]
_PADDED = [1] * 70 + [0] * 60
_BANDED = [0 if 0 <= key - 2 * query < 40 else -inf for query in range(40) for key in range(130)]


def _half(*shape: int) -> Input:
    return Input(shape, "float16")


def _lengths(*values: int) -> Input:
    return Input((len(values),), "int32", values=values)


def _sinks(heads: int, dtype: str = "float32") -> Input:
    """Return logits from far below the scores to above them all."""
    return Input((heads,), dtype, values=np.linspace(7, -3, heads).tolist())


def _as_in_models(head_dim: int) -> list[Case]:
    """Return a prefill that overhangs the largest tile of queries, and a step of decoding."""
    prompt, cache = _half(1, 1, 133, head_dim), _half(2, 1, 300, head_dim)
    return [
        _case(prompt, prompt, prompt, causal=True),
        _case(Input((2, 4, 1, head_dim)), cache, cache, key_lengths=_lengths(257, 3)),
    ]


def _backward(
    rows: tuple[int, ...], q: Input, k: Input, v: Input, *mask: Input, **keywords: Any
) -> Case:
    result = Input((*rows, v.shape[-1]), q.dtype)
    operands = (result, result, q, k, v, *mask)
    return Case("attention_backward", *operands, call=attention_backward, **keywords)


def _cache(dtype: str, page_count: int, page_size: int, elements: int) -> Input:
    if dtype != "q8_0":
        return Input((page_count, page_size, 2 * elements), dtype)
    tokens = np.random.default_rng(0).uniform(-2, 2, (page_count * page_size, 2, elements))
    rows = pages.quantized_rows(tokens)
    return Input((page_count, page_size, rows.shape[1]), "int32", values=rows.ravel().tolist())


def _paged(q: Input, dtype: str, kv_heads: int, lengths: list[int], **keywords: Any) -> Case:
    """Scatter the sequences over a cache's pages. Under a window, their first page is gone."""
    page_count, page_size = 23, 16
    table = np.random.default_rng(0).integers(0, page_count, (len(lengths), 1 + 19))
    table[:, 0] = lengths
    table[:, 1] = -1 if "window" in keywords else table[:, 1]
    cache = _cache(dtype, page_count, page_size, kv_heads * q.shape[3])
    page_table = Input(table.shape, "int32", values=table.ravel().tolist())
    return Case("paged_attention", q, cache, page_table, call=paged_attention, **keywords)


def _write(dtype: str, k: Input, slots: list[int]) -> Case:
    cache = _cache(dtype, 3, 4, k.shape[1] * k.shape[2])
    return Case("cache_write", cache, k, Input(k.shape), _lengths(*slots), call=cache_write)


# Blocks of q8_0 with ties, with nothing, with little, with too much, and with what is no number.
_HARD_BLOCKS = [127, 0.5, -0.5, 1.5, -2.5, 126.5, 0, 3, *[0] * 8, *[1e-4, -3e-5] * 4]
_HARD_BLOCKS += [*[1e7] * 8, *[1, inf] * 4, *[nan, 2] * 4]
PAGED = [
    _paged(Input((3, 4, 1, 64)), "float16", 2, [300, 0, 17]),
    _paged(Input((2, 6, 1, 40)), "q8_0", 3, [257, 3], scale=0.3),
    _paged(Input((2, 2, 2, 6), view="transposed"), "float32", 1, [140, 20], window=50),
    _paged(Input((2, 4, 1, 128)), "q8_0", 1, [999, 30], window=140),
    # Real models decode with so many heads to a key, at these widths.
    _paged(Input((1, 4, 1, 64)), "q8_0", 1, [150]),
    _paged(Input((1, 4, 1, 128)), "float16", 1, [150]),
    _paged(Input((1, 8, 1, 128)), "q8_0", 1, [150]),
    _paged(Input((1, 2, 1, 256)), "float16", 1, [150]),
    _paged(_half(1, 2, 133, 64), "float16", 1, [290]),
    _paged(_half(2, 2, 40, 32), "float16", 2, [50, 25], window=33),
    _paged(_half(1, 2, 70, 128), "q8_0", 1, [200]),
    _paged(_half(2, 3, 20, 24), "q8_0", 3, [130, 19], window=70),
    # Heads that share their keys are folded into queries, with and without a merge of splits.
    _paged(Input((3, 16, 1, 64)), "float16", 2, [300, 0, 17], sinks=_sinks(16)),
    _paged(Input((2, 4, 1, 16)), "q8_0", 2, [200, 3], window=20, sinks=_sinks(4, "bfloat16")),
    _paged(_half(2, 2, 35, 32), "float16", 1, [280, 20], sinks=_sinks(2)),
    # A few queries of one sequence, as when guessed tokens are verified.
    _paged(Input((1, 4, 8, 128)), "float16", 2, [135], sinks=_sinks(4)),
    _paged(Input((1, 4, 3, 72)), "q8_0", 1, [200], window=70),
    # These have the head width of Gemma 4's global layers.
    _paged(Input((1, 8, 1, 512)), "float16", 1, [150]),
    _paged(_half(1, 1, 70, 512), "q8_0", 1, [90]),
    _write("float16", Input((4, 2, 8)), [11, -1, 0, 5]),
    _write("float16", Input((3, 3, 5), view="transposed"), [1, 12, 2]),
    _write("float32", Input((2, 1, 6), "bfloat16", "offset"), [7, 3]),
    _write("q8_0", Input((5, 3, 24)), [4, 9, -1, 0, 11]),
    _write("q8_0", Input((6, 1, 8), values=_HARD_BLOCKS), [0, 1, 2, 3, 4, 5]),
]

_ALL = (True, True, True, True, False)  # the mask's gradient too
BACKWARD = [
    _backward((1, 2, 70), Input((1, 2, 70, 64)), *[Input((1, 1, 70, 64))] * 2, causal=True),
    _backward((1, 35), _half(1, 35, 128), *[_half(1, 40, 128)] * 2),
    _backward((1, 9), Input((1, 9, 136)), Input((1, 6, 136)), Input((1, 6, 262)), causal=True),
    _backward(
        (2, 3, 2, 9),
        Input((2, 3, 2, 9, 7), "float16", "transposed"),
        Input((3, 1, 11, 7), "bfloat16", "sliced"),
        Input((2, 1, 1, 11, 3), "float16", "offset"),
        Input((2, 1, 1, 9, 1)),
        sinks=_sinks(2, "float16"),
        output_mask=(True,) * 5,
    ),
    # One query sees no key, and in the next case the mask hides whole blocks.
    _backward(
        (2, 2, 3),
        *[Input((2, 2, n, 4)) for n in (3, 5, 5)],
        Input((3, 5), values=_ADDED),
        output_mask=_ALL,
    ),
    _backward(
        (40,),
        *[Input((n, 8)) for n in (40, 130, 130)],
        Input((40, 130), values=_BANDED),
        output_mask=_ALL,
    ),
    _backward((70,), *[Input((70, 8))] * 3, Input((70,), "bool"), window=9, scale=0.7),
    _backward(
        (2, 1, 140),
        *[Input((2, 1, 140, 4))] * 3,
        Input((2, 1, 1, 140)),
        causal=True,
        window=40,
        key_lengths=_lengths(140, 37),
        output_mask=(False, False, True, True, False),
    ),
    _backward((2, 3), Input((2, 3, 4)), *[Input((2, 0, 4))] * 2),
]

CASES = [
    *PAGED,
    *BACKWARD,
    _case(Input((2, 2, 37, 8)), Input((2, 2, 45, 8)), Input((2, 2, 45, 12))),
    _case(*[Input((2, 2, 70, 32))] * 3, Input((2, 1, 1, 70), "bool"), causal=True),
    _case(Input((1, 4, 19, 5)), Input((1, 2, 9, 5)), Input((1, 2, 9, 3)), causal=True, scale=0.7),
    _case(Input((3, 4)), Input((5, 4)), Input((5, 4)), Input((3, 5), values=_ADDED)),
    _case(Input((1, 1, 4)), Input((1, 300, 4)), Input((1, 300, 4)), Input((300,), "bool")),
    _case(Input((2, 33, 20)), Input((2, 48, 20), view="offset"), Input((2, 48, 132)), causal=True),
    _case(Input((2, 4)), Input((3, 4)), Input((3, 4), values=[1] * 8 + [inf, -inf, 0, 2])),
    _case(Input((1, 5, 133)), Input((1, 6, 133)), Input((1, 6, 141))),
    _case(
        Input((2, 3, 2, 9, 7), "float16", "transposed"),
        Input((3, 1, 11, 7), "bfloat16", "sliced"),
        Input((2, 1, 1, 11, 3), "float16", "offset"),
        Input((2, 1, 1, 9, 1), "bool"),
    ),
    _case(*[_half(1, 2, 130, 32)] * 3, Input((130,), "bool", values=_PADDED)),
    _case(_half(1, 2, 45, 20), _half(1, 1, 100, 20), _half(1, 1, 100, 136), causal=True),
    _case(_half(1, 40, 8), _half(1, 130, 8), _half(1, 130, 8), Input((40, 130), values=_BANDED)),
    _case(
        _half(2, 6, 1, 32),
        *[_half(2, 2, 300, 32)] * 2,
        Input((300,), "bool", values=[1] * 90 + [0] * 210),
    ),
    _case(
        Input((4, 2, 18)), _half(1, 140, 18), Input((2, 140, 6)), Input((4, 2, 140)), causal=True
    ),
    _case(*[_half(2, 1, 200, 16)] * 3, key_lengths=_lengths(200, 77), causal=True, window=70),
    _case(Input((3, 4, 2, 8)), *[_half(3, 2, 400, 8)] * 2, key_lengths=_lengths(300, 0, 1)),
    # The merge takes 8 splits at once. These sequences use nine, three and one.
    _case(Input((3, 2, 1, 8)), *[_half(3, 1, 1152, 8)] * 2, key_lengths=_lengths(1152, 130, 0)),
    _case(Input((2, 40, 8)), *[Input((2, 130, 8))] * 2, Input((130,), "bool"), window=9),
    _case(_half(2, 4, 37, 16), *[_half(2, 2, 30, 16)] * 2, causal=True, sinks=_sinks(4, "float16")),
    _case(
        Input((2, 3, 2, 5)),
        *[Input((2, 1, 300, 5))] * 2,
        key_lengths=_lengths(300, 0),
        sinks=_sinks(3),
    ),
    _case(*[Input((4, 3, 8))] * 3, sinks=Input((4,), view="sliced", values=[-inf, 100, -100, 0])),
    *(case for head_dim in (64, 80, 96, 128, 256) for case in _as_in_models(head_dim)),
    _case(*[_half(1, 140, 32)] * 3, causal=True, choices={"attention": "cooperative-128"}),
    Case("rope", Input((2, 3, 9, 64)), Input((9,), "int32", low=0, high=900)),
    Case("rope", Input((3, 5, 32)), Input((5,), low=0, high=9), frequencies=Input((4,))),
    Case("rope", _half(2, 5, 15), Input((5,), low=0, high=9), frequencies=Input((3,))),
    Case("rope", _half(2, 5, 12), Input((2, 5), "int32", low=0, high=9), base=500000),
    Case(
        "rope",
        *(Input((40, 7, 15), "bfloat16", "transposed"), Input((7,), low=0, high=900)),
        frequencies=Input((5,), low=0, high=1),
        interleaved=True,
    ),
    Case("rotate", Input((2, 3, 9, 64)), Input((2, 1, 9, 32)), Input((2, 1, 9, 32))),
    Case("rotate", _half(2, 5, 3, 15), _half(5, 1, 5), Input((5, 1, 5)), interleaved=True),
    Case("rotate", Input((7, 12), view="transposed"), Input((7, 6), view="sliced"), Input((7, 6))),
    _case(Input((0, 2, 3, 4)), Input((0, 2, 3, 4)), Input((0, 2, 3, 4))),
    _case(Input((2, 3, 4)), Input((2, 0, 4)), Input((2, 0, 4))),
]
