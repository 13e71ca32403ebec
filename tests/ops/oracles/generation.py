"""The paged cache's ops and the sampler, from PyTorch's own attention, sort and softmax."""

import numpy as np
import torch
from torch.nn import functional

from lapilli.ops.elementwise import philox
from lapilli.ops.sampling.sample import SETTINGS
from tests.ops.oracles.products import attend


def _unpacked(rows, head_dim):
    """`[tokens, 2, kv_heads, head_dim]`."""
    if rows.dtype == torch.int32:
        elements = rows.shape[1] * 32 // 17 // head_dim * head_dim
        codes = rows[:, : elements // 2].contiguous().view(torch.int8).unflatten(1, (2, -1))
        scales = rows[:, elements // 2 :].contiguous().view(torch.float16).unflatten(1, (-1, 2))
        rows = (codes * scales.double().mT.repeat_interleave(32, 2)[..., :elements]).flatten(1)
    return rows.unflatten(1, (2, -1, head_dim))


def _paged_attention(q, cache, page_table, scale=None, window=None, sinks=None):
    results = []
    for queries, (length, *pages) in zip(q, page_table.tolist(), strict=True):
        rows = torch.cat([cache[page] * (page >= 0) for page in pages])[:length]
        k, v = _unpacked(rows, q.shape[3]).permute(1, 2, 0, 3)
        behind = torch.arange(len(rows) - q.shape[2], len(rows))[:, None] - torch.arange(len(rows))
        seen = (behind >= 0) & (behind < (window or 2**30))
        results.append(attend(queries, k, v, seen, scale, sinks))
    return torch.stack(results)


def _packed(k, v, length):
    blocks = [torch.stack(pair) for pair in zip(k.split(32), v.split(32), strict=True)]
    scales = [(b.abs().amax(1).float() * (1 / 127)).clamp(min=2**-14).half() for b in blocks]
    ratios = torch.cat([b / s[:, None] for b, s in zip(blocks, scales, strict=True)], 1)
    codes = (ratios.sign() * (ratios.abs() + 0.5).floor()).nan_to_num(0).clamp(-127, 127)
    scales = torch.cat(scales)
    bits = scales.view(torch.int16).where(scales.isfinite(), 0x7E00)
    words = torch.cat([codes.to(torch.int8).flatten().view(torch.int32), bits.view(torch.int32)])
    return functional.pad(words, (0, length - len(words)))


def _cache_write(cache, k, v, slots):
    rows = cache.flatten(0, 1)
    for key, value, slot in zip(k.flatten(1), v.flatten(1), slots.tolist(), strict=True):
        if 0 <= slot < len(rows):
            quantized = cache.dtype == torch.int32
            rows[slot] = (
                _packed(key, value, rows.shape[1]) if quantized else torch.cat([key, value])
            )
    return cache


def _edited(logits, row, edits, last):
    words = -(-len(logits) // 32)
    header, shifts = np.split(edits.numpy()[row["edits"] :], [4 * words])
    fields = header.reshape(words, 4).T[:3].copy().view(np.uint8)
    bits = np.unpackbits(fields, axis=1, count=len(logits), bitorder="little")
    allowed, repeated, shifted = torch.from_numpy(bits).bool()
    scores = logits.clone()
    values, count = torch.from_numpy(shifts.view(np.float32)), int(shifted.sum())
    scores[shifted] += values[:count]
    if row["pending"]:
        pending_shifts = torch.full(logits.shape, float(values[count]))
        pending_shifts[shifted] = values[count + 1 :][:count]
        scores[last], repeated[last] = logits[last] + pending_shifts[last], True
    factors = torch.where(scores < 0, float(row["negative_factor"]), float(row["positive_factor"]))
    return scores.where(~repeated, scores * factors).where(allowed, -torch.inf)


def _drawn(scores, row):
    scores = scores / float(row["temperature"])
    if row["top_k"]:
        scores = scores.where(scores >= scores.topk(int(row["top_k"])).values[-1], -torch.inf)
    ordered = scores.sort(descending=True).values
    last = (ordered.softmax(0).cumsum(0)[:-1] < float(row["top_p"])).sum()
    shares = scores.where(scores >= ordered[last], -torch.inf).softmax(0)
    shares = shares.where(shares >= float(row["min_p"]) * shares.max(), 0)
    uniforms = philox.words(len(scores), int(row["seed"])).ravel()[: len(scores)] / 2**32
    return (shares / -torch.log1p(-torch.from_numpy(uniforms))).argmax()


def _sample_tokens(logits, settings, edits, last_tokens):
    result = torch.zeros((len(logits), 21, 2), dtype=torch.float64)
    rows = settings.numpy().view(SETTINGS)[:, 0]
    for x, row, last, pairs in zip(logits, rows, last_tokens.tolist(), result, strict=True):
        scores = _edited(x, row, edits, last) if row["edits"] >= 0 else x
        if (x.isnan() | x.isposinf()).any():
            pairs[0, 0] = -1
        elif scores.isneginf().all():
            pairs[0, 0] = -2
        else:
            pairs[0, 0] = token = _drawn(scores, row) if row["temperature"] else scores.argmax()
            if row["logprobs"] >= 0:
                likeliest = x.argsort(descending=True, stable=True)[: row["logprobs"]]
                tokens = torch.cat([token[None], likeliest])
                pairs[: len(tokens)] = torch.stack([tokens, x.log_softmax(0)[tokens]], 1)
    return result


ORACLES = {
    "paged_attention": _paged_attention,
    "cache_write": _cache_write,
    "sample_tokens": _sample_tokens,
}
