"""The `gguf` package unpacks the blocks, and PyTorch does the rest."""

import functools

import gguf
import numpy as np
import torch
import torch.nn.functional as functional

from lapilli.ops.fused.cases import FORMAT_GROUPS
from lapilli.ops.quantized.formats import FORMATS
from tests.ops.oracles import gather, generation, products


def dequantized(blocks, format):
    """A format with a float32 scale is its GGUF relative with a scale of 1, times that scale."""
    if not format.endswith("_f32"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()])
    each = blocks.reshape(-1, FORMATS[format].nbytes)
    ones = np.ones((len(each), 1), np.float16).view(np.uint8)
    quants = dequantized(np.hstack([ones, each[:, 4:]]), format.replace("f32", "0"))
    return (quants * each[:, :4].copy().view(np.float32)).reshape(len(blocks), -1)


def _unpacked(format, words, width):
    blocks = FORMATS[format].blocks(words.numpy(), width).reshape(len(words), -1)
    return torch.from_numpy(dequantized(blocks, format)).double()


def _linear(format, x, words, *bias, **keywords):
    return products.ORACLES["linear"](x, _unpacked(format, words, x.shape[-1]), *bias, **keywords)


def _three(x, norm, first, second, third, first_bias, third_bias):
    x = functional.rms_norm(x, norm.shape, norm, 1e-5)
    return (
        _linear("q5_1", x, first, first_bias),
        x @ second.T,
        _linear("q8_0", x, third, third_bias),
    )


def _three_rounded(x, norm, first, second, third, bias):
    x = functional.rms_norm(x, norm.shape, norm, 1e-5)
    return _linear("q4_k", x, first, bias), _linear("q5_0", x, second), _linear("q6_k", x, third)


def _gated_rounded(x, norm, gate, up):
    x = functional.rms_norm(x, norm.shape, norm, 1e-5)
    return functional.silu(_linear("q4_0", x, gate)) * _linear("q4_0", x, up)


def _projections(formats, x, *weights):
    return [_linear(format, x, words) for format, words in zip(formats, weights, strict=True)]


def _keys(cache, x, positions, slots):
    return gather.ORACLES["scatter"](cache, products.ORACLES["rope"](x, positions), [slots])


def _three_linears(x, norm, first, second, third, bias):
    x = functional.rms_norm(x, norm.shape, norm, 1e-5)
    return _linear("q5_1", x, first, bias), _linear("q8_0", x, second), _linear("q8_0", x, third)


def _gated_linears(x, gate, up):
    x = functional.rms_norm(x, x.shape[-1:], None, 1e-5)
    return functional.silu(x @ gate.T) * (x @ up.T)


def _rope_write(cache, k, positions, v, slots, q, frequencies=None, interleaved=False):
    k, q = (
        products.ORACLES["rope"](x, positions, frequencies=frequencies, interleaved=interleaved)
        for x in (k, q)
    )
    return generation.ORACLES["cache_write"](cache, k, v, slots), q


ORACLES = {
    "fused_linears_three": _three_linears,
    "fused_linears_gated": _gated_linears,
    "fused_quantized_linear_widened": lambda x, words, term: _linear("q8_0", x, words) + term,
    "fused_rope_write_keys": lambda cache, k, *rest: _rope_write(cache, k, *rest, k)[0],
    "fused_rope_write_rounded": _rope_write,
    "fused_rope_write_partial": _rope_write,
    "fused_rope_write_interleaved": functools.partial(_rope_write, interleaved=True),
    "dequantize": _unpacked,
    "quantized_embedding": lambda format, at, words, width: _unpacked(format, words, width)[at],
    "quantized_linear": _linear,
    "quantized_linear_backward": lambda format, grad, words, width, **_: (
        grad @ _unpacked(format, words, width)
    ),
    "fused_projections_three": _three,
    "fused_projections_three_rounded": _three_rounded,
    "fused_projections_gated_rounded": _gated_rounded,
    "fused_projections_gated": lambda x, gate, up: functional.silu(x @ gate.T) * (x @ up.T),
    **{
        "_".join(["fused_projections", *formats]): functools.partial(_projections, formats)
        for formats in FORMAT_GROUPS
    },
    "fused_rope_scatter_keys": _keys,
}
