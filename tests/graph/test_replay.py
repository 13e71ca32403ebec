"""What a captured function promises its caller."""

import collections
import copy
import dataclasses
import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lapilli as lp
from lapilli import ops
from lapilli.graph.function import KEPT_PROGRAMS
from lapilli.graph.program import footprints

ROW = np.arange(4, dtype=np.float32)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    rows: lp.Matrix
    factor: float


def counted(function):
    """The captured function, and a list that grows each time it is recorded."""
    recordings = []

    def recorded(*arguments, **keywords):
        recordings.append(None)
        return function(*arguments, **keywords)

    return lp.capture(recorded), recordings


def values(matrix):
    return matrix.numpy().tolist()


def test_fifty_chained_linears_replay_on_new_data(engine):
    identity = engine.matrix(np.eye(64))

    def chain(x):
        for _ in range(50):
            x = ops.linear(x, identity)
        return x

    fast, recordings = counted(chain)
    inputs = np.random.default_rng(0).normal(size=(100, 64, 64)).astype(np.float32)
    results = [fast(engine.matrix(array)) for array in inputs]
    np.testing.assert_array_equal([result.numpy() for result in results], inputs)
    assert len(recordings) == 1


def test_a_replay_is_one_submission_and_records_no_commands(engines, monkeypatch):
    engine = engines("direct")
    weight, x = engine.matrix(np.eye(4)), engine.matrix(np.ones((4, 4)))
    fast = lp.capture(lambda x: ops.softmax(ops.linear(ops.linear(x, weight), weight)))
    for _ in range(2):
        fast(x)
        engine.synchronize()
    binding = engine._runtime.binding
    before = binding.submissions
    monkeypatch.setattr(binding, "prepare", None)
    fast(x)
    engine.synchronize()
    assert binding.submissions == before + 1


def test_it_records_once_for_each_set_of_specs_and_not_for_each_view(engine):
    fast, recordings = counted(lambda x: x + 1)
    square = np.arange(16, dtype=np.float32).reshape(4, 4)
    x = engine.matrix(square)
    for view in (lambda a: a[0], lambda a: a[2], lambda a: a[:, 1], lambda a: a[3, ::-1]):
        assert values(fast(view(x))) == (view(square) + 1).tolist()
    assert len(recordings) == 1
    assert fast(x).shape == (4, 4)
    assert fast(x.astype("int32")).dtype == np.int32
    assert len(recordings) == 3


def test_values_that_are_equal_but_not_alike_get_their_own_programs(one_engine):
    fast, recordings = counted(lambda x, options: (x * 1, repr(options)))
    x = one_engine.matrix(ROW)
    options = [1, 1.0, True, 0.0, -0.0, np.float32(1), (1,), (1.0,), [1], {1: 0}, {True: 0}, {1}]
    options += [{1.0}, slice(1), slice(True), None, float("nan")]
    for option in options * 2:
        assert fast(x, copy.deepcopy(option))[1] == repr(option)
    assert len(recordings) == len(options)


def test_arguments_and_results_may_be_nested(engine):
    @lp.capture
    def function(batch, *, extra):
        y = batch.rows * batch.factor + extra["terms"][0].second
        return {"pair": Pair(y, [y[::-1], None]), "batch": Batch(y, 3.0), "label": "text"}

    for shift in (0, 10):
        x = engine.matrix(ROW + shift)
        result = function(Batch(x, 2.0), extra={"terms": [Pair("unused", x)]})
        expected = (3 * (ROW + shift)).tolist()
        assert values(result["pair"].first) == values(result["batch"].rows) == expected
        assert values(result["pair"].second[0]) == expected[::-1]
        assert (result["pair"].second[1], result["label"]) == (None, "text")
        result["pair"].second.clear()  # the containers are the caller's own


@pytest.mark.parametrize("traced", [False, True])
def test_results_share_no_memory_with_arguments_weights_or_each_other(engine, traced):
    weight, x = engine.matrix(ROW), engine.matrix(ROW)

    @lp.capture
    def function(x):
        y = x + 0
        return x, weight, y, y.reshape(2, 2)

    with engine.record("none") if traced else engine.scope("plain"):
        results = function(x)
    for index, result in enumerate(results):
        assert result.numpy().ravel().tolist() == ROW.tolist()
        result.assign(-index)
    assert values(x) == values(weight) == ROW.tolist()


def test_empty_matrices_and_functions_without_matrices_work(engine):
    weight = engine.matrix(np.ones((3, 4)))
    fast = lp.capture(lambda x: (ops.relu(ops.linear(x, weight)), ops.sum(x)))
    y, total = fast(engine.zeros((0, 4)))
    assert (y.numpy().shape, float(total)) == ((0, 3), 0)
    assert values(lp.capture(lambda: weight[0] + 1)()) == [2] * 4
    assert lp.capture(lambda number: number + 1)(2) == 3


def test_changed_weights_and_statistics_are_seen(engine):
    random = np.random.default_rng(0)
    shapes = [(1, 3, 4, 4), (4, 3, 3, 3), (4,), (4,), (4,), (4,)]
    arrays = [random.uniform(0.5, 1.5, shape).astype(np.float32) for shape in shapes]
    x, *weights = map(engine.matrix, arrays)
    fast = lp.capture(lambda x: ops.batch_norm(ops.conv2d(x, weights[0]), *weights[1:]))
    fast(x)
    for weight, array in zip(weights, arrays[1:], strict=True):
        array[1:] *= 2
        weight[1:].assign(array[1:])
        image, filters, *statistics = map(torch.from_numpy, arrays)
        theirs = torch.nn.functional.batch_norm(torch.conv2d(image, filters), *statistics)
        np.testing.assert_allclose(fast(x).numpy(), theirs, rtol=1e-5)


def test_eager_repacks_see_what_a_program_wrote(engine):
    x, filters = engine.matrix(np.ones((1, 3, 4, 4))), engine.matrix(np.ones((4, 3, 3, 3)))
    doubles = lp.capture(lambda: filters.assign(filters * 2)), lp.capture(lambda w: w.assign(w * 2))
    assert ops.conv2d(x, filters).numpy().max() == 27
    doubles[0]()
    assert ops.conv2d(x, filters).numpy().max() == 54
    doubles[1](filters)
    assert ops.conv2d(x, filters).numpy().max() == 108


def test_dropout_draws_a_new_mask_unless_it_has_a_seed(engine):
    fast = lp.capture(lambda x: [ops.dropout(x + 1, 0.5, seed=s) + 1 for s in (None, None, 7)])
    x = engine.zeros(256)
    first, second = ([tuple(values(y)) for y in fast(x)] for _ in range(2))
    assert len({*first[:2], *second[:2]}) == 4
    assert all(set(mask) == {1, 3} for mask in first + second)
    assert first[2] == second[2] == tuple(values(ops.dropout(x + 1, 0.5, seed=7) + 1))


def test_a_bad_index_is_reported_after_any_replay(engine):
    table = engine.matrix(np.ones((4, 4)))
    fast = lp.capture(lambda indices: ops.embedding(indices, table))
    fast(engine.matrix([0, 3])).numpy()
    with pytest.raises(IndexError, match="index 9"):
        fast(engine.matrix([0, 9])).numpy()
    assert fast(engine.matrix([1, 2])).numpy().min() == 1


def test_the_number_of_kept_programs_is_bounded():
    with lp.Engine(binding="direct") as engine:
        fast, recordings = counted(lambda x, number: x + number)
        x = engine.matrix(ROW)
        for number in [*range(KEPT_PROGRAMS + 1), KEPT_PROGRAMS, 0]:
            assert values(fast(x, number)) == (ROW + number).tolist()
        assert len(recordings) == KEPT_PROGRAMS + 2
        assert len(footprints(engine)) == KEPT_PROGRAMS


def test_a_captured_function_may_call_another(one_engine):
    inner = lp.capture(lambda x: x * 2)
    outer = lp.capture(lambda x: inner(inner(x)) + 1)
    x = one_engine.matrix(ROW)
    assert values(inner(x)) == (2 * ROW).tolist()
    assert values(outer(x)) == (4 * ROW + 1).tolist()


def test_a_method_keeps_programs_for_each_object_and_only_while_it_lives(one_engine):
    @dataclasses.dataclass
    class Layer:
        weight: lp.Matrix

        @lp.capture
        def __call__(self, x):
            """Scales."""
            return x * self.weight

    x = one_engine.matrix(ROW)
    layers = [Layer(one_engine.matrix(ROW * 0 + factor)) for factor in (2, 3)]
    assert [values(layer(x))[1] for layer in layers * 2] == [2, 3, 2, 3]
    assert list(inspect.signature(layers[0].__call__).parameters) == ["x"]
    assert layers[0].__call__.__doc__ == "Scales."
    gc.collect()
    layer, before = weakref.ref(layers[0]), one_engine.memory().live_bytes
    del layers[0]
    assert layer() is None
    assert one_engine.memory().live_bytes < before


def test_threads_share_a_function_from_cold(engine):
    ones = engine.matrix(np.ones((4, 4)))
    fast, recordings = counted(lambda x: ops.linear(ops.linear(x, ones), ones))
    start = threading.Barrier(8)

    def work(number):
        x = engine.matrix(np.full((4, 4), number), "float32")
        start.wait()
        return {float(y) for _ in range(20) for y in fast(x).numpy().ravel()}

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(8))) == [{16.0 * number} for number in range(8)]
    assert len(recordings) == 1


def test_a_function_serves_one_engine_after_another(binding):
    fast = lp.capture(lambda x: x + 1)
    for _ in range(2):
        with lp.Engine(binding=binding) as engine:
            x = engine.matrix(ROW)
            assert values(fast(x)) == (ROW + 1).tolist()
        with pytest.raises(lp.DeviceError, match="closed"):
            fast(x)


def test_a_trace_has_the_scopes_of_the_call_and_the_lines_of_the_function(one_engine):
    @lp.capture
    def function(x):
        with one_engine.scope("inner"):
            return ops.softmax(x)

    line = inspect.getsourcelines(function)[1] + 3
    x = one_engine.matrix(ROW)
    with one_engine.record() as trace:
        for scope in ("first", "second"):
            with one_engine.scope(scope):
                function(x)
        function(x)
    assert [op.scope for op in trace.ops] == ["first/inner", "second/inner", "inner"]
    assert {op.source for op in trace.ops} == {f"{__file__}:{line}"}
