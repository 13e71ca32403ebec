"""Cases of `sample_tokens`. Each row of a case has settings of its own."""

from math import inf, nan
from typing import Any

import numpy as np

from lapilli.ops.case import Case, Input
from lapilli.ops.sampling import sample

_USUAL_SHIFT = 20.0  # enough to make any token the likeliest


def _case(logits: Input, *rows: dict[str, Any]) -> Case:
    """Give random edits to each row that has `allowed`, the share of tokens that its mask keeps.

    A row that has `last` is pending, and follows that token. The token has the row's `shift` or
    none, and its pending shift is `last_shift` or the usual one.
    """
    random, vocabulary = np.random.default_rng(0), logits.shape[1]
    settings = np.zeros(len(rows), sample.SETTINGS)
    edits, last_tokens = [0], [0] * len(rows)
    for index, row in enumerate(rows):
        fields = {"top_p": 1, "logprobs": -1, "edits": -1, "seed": 2**63 + index} | row
        if "allowed" in fields:
            draws = random.random((3, vocabulary))
            shifts = np.where(draws[2] < 0.3, random.normal(size=vocabulary), 0)
            fields = {"negative_factor": 1.25, "positive_factor": 0.8} | fields
            fields["edits"] = len(edits)
            allowed = draws[0] < fields.pop("allowed")
            repeated, pending_shifts = draws[1] < 0.4, None
            if "last" in fields:
                last = last_tokens[index] = fields.pop("last")
                fields["pending"] = 1
                pending_shifts = np.where(shifts != 0, shifts - 9, _USUAL_SHIFT)
                pending_shifts[last] = fields.pop("last_shift", _USUAL_SHIFT)
                repeated[last], shifts[last] = False, fields.pop("shift", 0)
            packed = sample.pack_edits(allowed, repeated, shifts, pending_shifts, _USUAL_SHIFT)
            edits += packed.tolist()
        for name, value in fields.items():
            settings[name][index] = value
    words = settings.view(np.int32).tolist()
    return Case(
        "sample_tokens",
        logits,
        Input((len(rows), sample.SETTINGS_WORDS), "int32", values=words),
        Input((len(edits),), "int32", values=edits),
        Input((len(rows),), "int32", values=last_tokens),
        call=sample.sample_tokens,
    )


_SETTINGS: list[dict[str, Any]] = [
    {},
    {"logprobs": 20, "allowed": 0.5},
    {"temperature": 1, "logprobs": 0},
    {"temperature": 3, "top_k": 7},
    {"temperature": 2, "top_p": 0.2, "logprobs": 2},
    {"temperature": 4, "min_p": 0.7},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.6, "min_p": 0.05, "allowed": 0.9},
    {"temperature": 0.5, "top_p": 0},
]
_PENDING: list[dict[str, Any]] = [
    {"allowed": 1, "last": 76},
    {"allowed": 1, "last": 41, "last_shift": -1},
    {"allowed": 1, "last": 70, "shift": 30, "last_shift": 0},
    {"allowed": 1, "last": 2, "last_shift": 8, "negative_factor": 0.01},
    {"allowed": 1, "last": 33, "shift": -30, "temperature": 1, "top_k": 5, "top_p": 0.9},
    {"allowed": 0, "last": 5},
]
_ODD_ROWS = [
    *[1, nan, 0, 2, 3],
    *[1, 2, inf, 0, 0],
    *[-inf] * 5,
    *[-inf, -0.0, 0, -7, -inf],
    *[2, 5, 5, 1, 5],
    *[3e38, -3e38, 0, 1, 2],
    *[1, 2, 3, 4, 5],
]

CASES = [
    _case(Input((8, 2500), low=-6, high=6), *_SETTINGS),
    _case(Input((8, 77), view="sliced", low=-9, high=-1), *_SETTINGS),
    _case(Input((6, 77), low=-9, high=-8.5), *_PENDING),
    _case(
        Input((7, 5), values=_ODD_ROWS),
        *({"temperature": 1}, {"logprobs": 1}, {}, {"logprobs": 9}),
        *({"temperature": 9, "top_k": 2}, {"temperature": 1e-6}, {"allowed": 0}),
    ),
]
