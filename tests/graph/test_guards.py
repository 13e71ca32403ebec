"""A captured function gives what the plain one would, after the names that it uses are rebound."""

import array
import collections
import ctypes
import functools
import gc
import math
import operator
import os
import types
import weakref

import numpy as np
import pytest

import lapilli as lp
from lapilli.engine.call import diversion

SCALE = 1.0


def scaled(x):
    return x * SCALE


class Layer:
    training = True

    def __init__(self, engine, parent):
        self.weight, self.parent = engine.ones(2), parent

    def __call__(self, x):
        return x * self.weight + (1 if self.training else 0)


class Model:
    def __init__(self, engine):
        self.layers = [Layer(engine, self), Layer(engine, self)]
        self.parameters = {"bias": engine.zeros(2)}
        self.options = {"gain": 1.0}
        self.offset, self.activation = np.zeros(2), lp.ops.relu
        self.steps = self.recordings = 0

    @property
    def gain(self):
        return self.options["gain"]

    def forward(self, x):
        if diversion.handler is not None:  # an eager call is no recording
            self.recordings += 1
        for layer in self.layers:
            x = layer(x)
        return scaled(self.activation(x * self.gain + sum(self.parameters.values()) + self.offset))

    captured = lp.capture(forward)


WAYS = {
    "method": lambda model: model.captured,
    "bound": lambda model: lp.capture(model.forward),
    "closure": lambda model: lp.capture(lambda x: model.captured(x)),
    "argument": lambda model: functools.partial(lp.capture(Model.forward), model),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_change_outside_is_seen_and_an_unrelated_one_records_nothing(
    one_engine, monkeypatch, way
):
    model, x = Model(one_engine), one_engine.matrix([1.0, 2.0])
    captured = WAYS[way](model)
    seen = [captured(x).tolist()]
    for change in (
        lambda: setattr(model.layers[1], "weight", model.layers[1].weight * 2),
        lambda: setattr(model.layers[0], "training", False),
        lambda: model.layers.append(Layer(one_engine, model)),
        lambda: model.parameters.update(bias=one_engine.ones(2)),
        lambda: model.parameters.update(more=one_engine.ones(2)),
        lambda: model.options.update(gain=3.0),
        lambda: model.offset.fill(5),
        lambda: setattr(model, "activation", lp.ops.negative),
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
    ):
        change()
        seen.append(captured(x).tolist())
        assert seen[-2] != seen[-1] == model.forward(x).tolist()
    recordings = model.recordings
    model.steps = 1
    model.layers[0].weight += 1
    result = captured(x * 2).tolist()
    assert model.recordings == recordings
    assert result == model.forward(x * 2).tolist()


class Shifted(Layer):
    def __call__(self, x):
        return super().__call__(x) + 1


class Stack:
    def __init__(self, *numbers):
        self.indexed, self.iterated = list(numbers), list(numbers)

    def __getitem__(self, index):
        return self.indexed[index]

    def __iter__(self):
        return iter(self.iterated)


def put(key):
    return lambda held: operator.setitem(held, key, 2.0)


# Each case has a value, a function that reads it, and a change to it or a value to replace it.
HELD = {
    "super": (
        lambda: Shifted(types.SimpleNamespace(ones=float), None),
        lambda x, v: v(x),
        lambda v: setattr(v, "weight", 3),
    ),
    "getitem": (lambda: Stack(1.0), lambda x, v: x * v[0], lambda v: put(0)(v.indexed)),
    "iter": (lambda: Stack(1.0), lambda x, v: sum(v, x), lambda v: put(0)(v.iterated)),
    "tuple key": (lambda: {(0, 1): 1.0}, lambda x, v: x * v[0, 1], put((0, 1))),
    "keywords": (lambda: {"eps": 1.0}, lambda x, v: lp.ops.layer_norm(x, **v), put("eps")),
    "renamed key": (lambda: {1: 0}, lambda x, v: x * min(v), lambda v: {2: 0}),
    "deque": (lambda: collections.deque([1], 1), lambda x, v: x * v[0], lambda v: v.append(2)),
    "UserDict": (lambda: collections.UserDict(w=1.0), lambda x, v: x * v["w"], put("w")),
    "set": (lambda: {1}, lambda x, v: x * max(v), lambda v: v.symmetric_difference_update({1, 2})),
    "slice": (lambda: slice(1), lambda x, v: x[v], lambda v: slice(2)),
    "range": (lambda: range(1), lambda x, v: x * len(v), lambda v: range(2)),
    "tensor": (lambda: pytest.importorskip("torch").ones(2), lambda x, v: x * float(v[0]), put(0)),
    "builtin": (lambda: math.sin, lambda x, v: x * v(1), lambda v: math.cos),
    "alias": (
        lambda: [[1.0]] * 2,
        lambda x, v: x * v[1][0],
        lambda v: operator.setitem(v, 1, [2.0]),
    ),
}


@pytest.mark.parametrize("case", HELD)
def test_a_change_is_seen_however_the_value_is_held(one_engine, case):
    make, read, change = HELD[case]
    held, x, recordings = make(), one_engine.matrix([1.0, 2.0]), []
    captured = lp.capture(lambda x: recordings.append(1) or read(x, held))
    before = captured(x).tolist()
    assert captured(x).tolist() == before
    assert len(recordings) == 1
    held = change(held) or held
    assert before != captured(x).tolist() == read(x, held).tolist()


class Point:
    __match_args__ = ("across",)

    def __init__(self):
        self.across = 1.0


def by_keyword(point):
    match point:
        case Point(across=found):
            return found


def by_position(point):
    match point:
        case Point(found):
            return found


def move(point):
    point.across = 2.0


# Each case has a value, the handle on it that the function gets, its reading, and a change.
INDIRECT = {
    "array": (lambda: array.array("f", [1]), lambda v: v, lambda h: h[0], put(0)),
    "ctypes": (lambda: (ctypes.c_float * 1)(1), lambda v: v, lambda h: h[0], put(0)),
    "values": (lambda: {0: 1.0}, dict.values, sum, put(0)),
    "items": (lambda: {0: 1.0}, dict.items, lambda h: dict(h)[0], put(0)),
    "get": (lambda: {0: 1.0}, lambda v: v.get, lambda h: h(0), put(0)),
    "slot": (lambda: [1.0], lambda v: v.__iter__, lambda h: next(h()), put(0)),
    "keyword pattern": (Point, lambda v: v, by_keyword, move),
    "positional pattern": (Point, lambda v: v, by_position, move),
    "weak reference": (Point, weakref.ref, lambda h: h().across, move),
    "proxy": (Point, weakref.proxy, lambda h: h.across, move),
}


@pytest.mark.parametrize("case", INDIRECT)
def test_a_change_is_seen_through_any_handle(one_engine, case):
    make, handle_of, read, change = INDIRECT[case]
    value, x, recordings = make(), one_engine.ones(1), []
    handle = handle_of(value)
    captured = lp.capture(lambda x: recordings.append(1) or x * read(handle))
    assert (captured(x).item(), captured(x).item(), len(recordings)) == (1, 1, 1)
    change(value)
    assert captured(x).item() == 2


@pytest.mark.parametrize("read", [lambda: os.environ["GAIN"], lambda: os.getenv("GAIN")])
def test_a_change_to_the_environment_is_seen(one_engine, monkeypatch, read):
    captured, x = lp.capture(lambda x: x * int(read())), one_engine.ones(1)
    for gain in (1, 2):
        monkeypatch.setenv("GAIN", str(gain))
        assert captured(x).item() == gain


class Lazy:
    def __init__(self):
        self.table, self.number, self.array, self.calls = {}, None, None, 0

    @functools.cached_property
    def cached(self):
        return 1.0

    def forward(self, x):
        self.calls += 1
        if self.number is None:
            self.number = 1.0
        if self.array is None:
            self.array = np.ones(1)
        return x * (self.table.setdefault("s", 1.0) * self.number * self.cached * self.array[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda lazy, value: lazy.table.update(s=value),
        lambda lazy, value: setattr(lazy, "number", value),
        lambda lazy, value: setattr(lazy, "cached", value),
        lambda lazy, value: lazy.array.fill(value),
    ],
)
def test_a_cache_that_the_function_fills_is_guarded(one_engine, change):
    lazy, x = Lazy(), one_engine.ones(1)
    captured = lp.capture(lazy.forward)
    for value in (5.0, 6.0, 7.0):
        lazy.__init__()
        vars(lazy).pop("cached", None)
        assert (captured(x).item(), captured(x).item(), lazy.calls) == (1, 1, 2)
        change(lazy, value)
        assert captured(x).item() == value


def test_a_counter_causes_no_recording_at_every_call(one_engine):
    lazy, inputs = Lazy(), [one_engine.ones(1), one_engine.ones(2)]
    lazy.forward(inputs[0])
    captured = lp.capture(lazy.forward)
    for x in inputs * 3:
        captured(x)
    assert lazy.calls == 1 + 2


def test_a_counter_that_other_code_raises_too_is_never_stale(one_engine):
    state, x = {"position": 0}, one_engine.ones(())

    @lp.capture
    def advance(x):
        state["position"] += 1
        return x * state["position"]

    for position in (10, 20, 30, 40, 0):
        state["position"] = position
        assert float(advance(x)) == position + 1


def test_a_weight_that_a_training_loop_rebinds_is_not_stale(one_engine):
    weight = one_engine.ones(())
    gradient = lp.capture(lambda: 2 * weight)
    for _ in range(3):
        weight = weight - 0.25 * gradient()
    assert float(weight) == 0.125


@pytest.mark.parametrize("starts_as_none", [False, True])
def test_state_that_the_function_rebinds_is_an_error_and_not_a_lost_update(
    one_engine, starts_as_none
):
    total = None if starts_as_none else one_engine.zeros(())

    @lp.capture
    def add(x):
        nonlocal total
        total = x * 1 if total is None else total + x
        return total

    assert float(add(one_engine.ones(()))) == 1
    with pytest.raises(lp.CaptureError, match="keep state in place"):
        add(one_engine.ones(()))


def test_a_guard_keeps_no_object_alive(one_engine):
    model = Model(one_engine)
    model.captured(one_engine.ones(2))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def chain_of(length):
    first = types.SimpleNamespace(next=None, value=1.0)
    for _ in range(length):
        first = types.SimpleNamespace(next=first)
    return first


def end_of(link):
    while link.next:
        link = link.next
    return link


def sparse():
    return pytest.importorskip("torch").ones(2).to_sparse()


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        pytest.param(lambda: [1.0] * 5000, lambda v: v[-1], put(-1), id="list"),
        pytest.param(lambda: dict.fromkeys(range(5000), 1.0), lambda v: v[9], put(9), id="dict"),
        pytest.param(
            lambda: [[1.0] for _ in range(5000)],
            lambda v: v[-1][0],
            lambda v: put(0)(v[-1]),
            id="nested",
        ),
        pytest.param(lambda: np.ones(2**17), lambda v: v[-1], put(-1), id="array"),
        pytest.param(sparse, lambda v: v.to_dense()[0], lambda v: put(0)(v.values()), id="sparse"),
        pytest.param(
            lambda: chain_of(51_000),
            lambda v: end_of(v).value,
            lambda v: setattr(end_of(v), "value", 2),
            id="objects",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_change_is_seen_however_large_its_holder(one_engine, make, read, change):
    held, x, recordings = make(), one_engine.ones(1), []
    captured = lp.capture(lambda x: recordings.append(1) or x * float(read(held)))
    assert (captured(x).item(), captured(x).item(), len(recordings)) == (1, 1, 1)
    change(held)
    assert captured(x).item() == 2


def test_a_long_list_that_the_function_changes_is_still_guarded(one_engine):
    numbers, x = [1.0] * 1000, one_engine.ones(1)
    captured = lp.capture(lambda x: numbers.append(0) or x * numbers[0])
    assert captured(x).item() == 1
    numbers[0] = 2.0
    assert captured(x).item() == 2


def test_a_count_that_the_function_raises_and_uses_moves_on(one_engine):
    holder, table, cell = types.SimpleNamespace(t=0), {"t": 0}, 0

    def by_attribute(x):
        holder.t += 1
        return x * holder.t

    def by_key(x):
        table["t"] += 1
        return x * table["t"]

    def by_cell(x):
        nonlocal cell
        cell += 1
        return x * cell

    for function in map(lp.capture, (by_attribute, by_key, by_cell)):
        assert [function(one_engine.ones(())).item() for _ in range(3)] == [1, 2, 3]


def raised(counts):
    counts[0] += 1
    return counts[0]


# Each case makes a container from an engine, and both changes and reads it.
MOVING = {
    "item": (lambda _: [0], raised),
    "append": (lambda _: [], lambda v: v.append(1) or len(v)),
    "pop": (lambda _: [1, 2, 3], lambda v: v.pop()),
    "long": (lambda _: list(range(1000)), lambda v: v.pop()),
    "key": (lambda _: {}, lambda v: v.update({len(v): 0}) or len(v)),
    "rotate": (lambda _: collections.deque([1, 2, 3]), lambda v: v.rotate() or v[0]),
    "matrices": (lambda e: [e.ones(()), e.zeros(())], lambda v: v.reverse() or v[0]),
    "functions": (lambda _: [lambda: 1, lambda: 2], lambda v: v.reverse() or v[0]()),
}


@pytest.mark.parametrize("case", MOVING)
def test_a_container_that_the_function_changes_and_uses_moves_on(one_engine, case):
    make, advance = MOVING[case]
    held, twin, x = make(one_engine), make(one_engine), one_engine.ones(())
    captured = lp.capture(lambda x: x * advance(held))
    assert [captured(x).item() for _ in range(3)] == [float(advance(twin)) for _ in range(3)]


def test_a_history_and_a_cache_cause_no_endless_recordings(one_engine):
    history, state, cache = [0] * 1000, {"seen": [], "calls": 0, "gain": 2}, {}

    @lp.capture
    def step(x):
        history.append(1)
        seen = state["seen"]
        seen.append(1)
        state["calls"] += 1
        print(len(history), state["calls"])
        if x.shape not in cache:
            cache[x.shape] = x.size
        return x * cache[x.shape] * state["gain"]

    for size in (1, 1, 2, 2, 1) * 3:
        assert step(one_engine.ones(size)).tolist() == [2 * size] * size
    assert state["calls"] == 5  # two for each shape, and one since the cache has grown


def test_a_mode_that_is_changed_and_changed_back_records_nothing(one_engine):
    dropout, x, recordings = lp.nn.Dropout(1.0), one_engine.ones(1), []
    captured = lp.capture(lambda x: recordings.append(1) or dropout(x))
    for _ in range(3):
        dropout.eval().train()
        assert (captured(x).item(), len(recordings)) == (0, 1)
    dropout.eval()
    assert captured(x).item() == 1


def test_a_branch_for_the_first_call_is_not_replayed(one_engine):
    holder, total = types.SimpleNamespace(is_ready=False, recordings=0), one_engine.ones(())

    @lp.capture
    def add(x):
        holder.recordings += 1
        if not holder.is_ready:
            total[...] = 0
            holder.is_ready = True
        total[...] += x

    for _ in range(4):
        add(one_engine.ones(()))
    assert (total.item(), holder.recordings) == (4, 2)
