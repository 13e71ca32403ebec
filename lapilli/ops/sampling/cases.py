"""Cases of `sample_tokens`. Each row of a case has settings of its own."""

from math import inf, nan
from typing import Any

import numpy as np

from lapilli.ops.case import Case, Input
from lapilli.ops.sampling import sample


def _case(logits: Input, *rows: dict[str, Any]) -> Case:
    """Give random edits to each row that has `allowed`, the share of tokens that its mask keeps."""
    random, vocabulary = np.random.default_rng(0), logits.shape[1]
    settings = np.zeros(len(rows), sample.SETTINGS)
    edits = [0]
    for index, row in enumerate(rows):
        fields = {"top_p": 1, "logprobs": -1, "edits": -1, "seed": 2**63 + index} | row
        if "allowed" in fields:
            draws = random.random((3, vocabulary))
            shifts = np.where(draws[2] < 0.3, random.normal(size=vocabulary), 0)
            fields |= {"edits": len(edits), "negative_factor": 1.25, "positive_factor": 0.8}
            allowed = draws[0] < fields.pop("allowed")
            edits += sample.pack_edits(allowed, draws[1] < 0.4, shifts).tolist()
        for name, value in fields.items():
            settings[name][index] = value
    words = settings.view(np.int32).tolist()
    return Case(
        "sample_tokens",
        logits,
        Input((len(rows), sample.SETTINGS_WORDS), "int32", values=words),
        Input((len(edits),), "int32", values=edits),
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
    _case(
        Input((7, 5), values=_ODD_ROWS),
        *({"temperature": 1}, {"logprobs": 1}, {}, {"logprobs": 9}),
        *({"temperature": 9, "top_k": 2}, {"temperature": 1e-6}, {"allowed": 0}),
    ),
]
