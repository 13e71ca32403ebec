"""A large op is checked in pieces, and gets the verdict that it would get whole."""

import numpy as np
import pytest

from lapilli import ops
from lapilli.conformance import runner
from lapilli.conformance.table import all_cases
from lapilli.engine.layout import Spec
from lapilli.trace.analysis import axes, judge
from tests.trace.faults import broken, dropped_tail
from tests.trace.programs import random


def whole_of(case):
    arrays = []
    case.fill(lambda wanted, array: arrays.append(array))
    request = runner.request_of(None, case)
    given = [
        m and next((a for a in arrays if a.shape == m.shape and a.dtype == m.dtype), None)
        for m in map(spec_of, request.inputs)
    ]
    if any(a is None for a, m in zip(given, request.inputs, strict=True) if m is not None):
        return None
    attributes, contract = {**request.attributes, **request.scalars}, request.op.contract
    specs = contract.outputs(axes.specs_of(given), attributes)
    return axes.Piece(contract, attributes, {}, given, [s and np.zeros(s.shape) for s in specs])


def spec_of(matrix):
    return None if matrix is None else Spec(matrix.shape, matrix.dtype)


def assert_cuts_are_sound(whole):
    known, signature, count = whole.expect(), whole.signature, 0
    for axis in signature.independent():
        if axes._may_cut(signature, axis):
            count += 1
            for window in ((0, axis.size // 3 + 1), (axis.size // 2, axis.size)):
                assert axes.confirmed_cut(whole, known, axis, *window), (whole.contract.name, axis)
    return count


def test_every_cut_that_is_allowed_keeps_the_reference():
    wholes = [whole for whole in map(whole_of, all_cases()) if whole and 0 < whole.size < 20_000]
    assert sum(map(assert_cuts_are_sound, wholes)) > len(wholes) / 2


@pytest.mark.parametrize(
    ("call", "cuts"),
    [
        (ops.relu, 2),
        (ops.softmax, 1),
        (lambda x: ops.cumsum(x, 0), 1),
        (lambda x: ops.rope(x, x.engine.arange(200)), 1),
        (lambda x: ops.dropout(x, 0.5, seed=1), 0),
        (lambda x: ops.attention(x, x, x, window=100), 1),
    ],
)
def test_an_axis_is_not_cut_where_an_elements_place_matters(one_engine, call, cuts):
    x = one_engine.matrix(random(200, 160))
    with one_engine.record() as trace:
        call(x)
    assert assert_cuts_are_sound(judge.piece_of(trace.ops[-1])) <= cuts


def test_pieces_find_what_the_whole_finds(one_engine, monkeypatch):
    values = random(6, 50, 70)
    values[1, 40, 3] = 1e30
    x = one_engine.matrix(values)
    with one_engine.record() as trace, broken(one_engine, dropped_tail, contract="multiply"):
        x * x
    whole = judge.judge(trace.ops[0])
    monkeypatch.setattr(axes, "MOST_ELEMENTS", 2000)
    sizes = [piece.size for piece in axes.pieces(judge.piece_of(trace.ops[0]))]
    assert (max(sizes) <= 2000, sum(sizes)) == (True, 3 * values.size)
    cut = judge.judge(trace.ops[0])
    assert (cut.worst.ratio, cut.worst.broken) == (whole.worst.ratio, whole.worst.broken)
    assert cut.worst.expected == float(values[cut.worst.element]) ** 2
    assert cut.beginning == whole.beginning
    assert (whole.breaks_bound, whole.beginning.element) == (True, (1, 40, 3))
    assert np.array_equal(cut.cells[0], whole.cells[0])


def test_an_op_that_does_not_fit_in_memory_is_unchecked_and_no_fault(healthy, monkeypatch):
    def exhausted(*arguments):
        raise MemoryError

    monkeypatch.setattr(judge, "excess", exhausted)
    report = healthy.check()
    assert (report.failures, len(report.unchecked)) == ([], 4)
    assert "does not fit in memory" in str(report)
