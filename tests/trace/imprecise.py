"""Traces whose outputs come from a card that is less precise than it says."""

import numpy as np
import torch

import lapilli as lp
from lapilli.trace.analysis.reduce import _rebuilt
from lapilli.trace.format.records import Log


def tf32(x, *, nearest=True):
    bits = x.view(np.uint32) + np.uint32(0x1000 * nearest)
    return (bits & np.uint32(0xFFFFE000)).view(np.float32)


ROUNDINGS = {
    "rounded to float16": lambda x: x.astype(np.float16).astype(np.float32),
    "TF32": tf32,
    "truncated to float16 or TF32": lambda x: tf32(x, nearest=False),
    "bfloat16": lambda x: torch.tensor(x).bfloat16().float().numpy(),
}


def recorded(engine, function, *arrays):
    matrices = [engine.matrix(array) for array in arrays]
    with engine.record() as trace:
        function(*matrices)
    return trace


def with_values(trace, inputs, result):
    (op,) = trace.ops
    inputs = [*inputs, *[None] * (len(op.inputs) - len(inputs))]
    output = np.asarray(result, op.outputs[0].dtype).reshape(op.outputs[0].shape)
    return lp.Trace(Log(trace.machines, [_rebuilt(op, inputs, [output])]))


def in_float16_lanes(a, b):
    """`a @ b.T`, in 32 float16 sums that are then added in float32."""
    terms = (np.float32(a)[:, None] * np.float32(b)).reshape(len(a), len(b), -1, 32)
    sums = np.zeros((len(a), len(b), 32), np.float16)
    for step in terms.transpose(2, 0, 1, 3):
        sums = (sums + step).astype(np.float16)
    return sums.sum(-1, np.float32)
