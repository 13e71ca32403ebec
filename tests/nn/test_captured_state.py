"""A captured module that changes its own attributes gives the plain results, or an error."""

import operator
import re
import weakref

import numpy as np
import pytest

import lapilli as lp
from lapilli import nn


class Stateful(nn.Module):
    def __init__(self, engine, step):
        self.register_buffer("h", engine.zeros(2))
        self.other, self._states = engine.ones(2), [engine.zeros(2)]
        self.step, self.lazy, self.count, self.counts = step, None, 1, {"a": [1]}
        self.array = np.ones(2, np.float32)

    def forward(self, x):
        self.step(self, x)
        scale = self.count * self.counts["a"][0] * float(self.array[0]) * (1 + self.training)
        return (x + self.h) * scale


def add_in_place(module, x):
    module.h += x


def swap(module, x):
    module.h, module.other = module.other, module.h


STEPS = {
    "in place": add_in_place,
    "swap": swap,
    "number": lambda m, x: setattr(m, "count", m.count + 1),
    "item": lambda m, x: operator.setitem(m.counts["a"], 0, m.counts["a"][0] + 1),
    "array": lambda m, x: np.add(m.array, 1, out=m.array),
    "mode": lambda m, x: m.train(not m.training),
    "number and argument": lambda m, x: (setattr(m, "count", m.count + 1), x.assign(x + 1)),
}


@pytest.mark.parametrize("step", STEPS)
def test_state_advances_as_it_does_without_capture(one_engine, step):
    def results(wrap):
        call = wrap(nn.Sequential(Stateful(one_engine, STEPS[step])))
        return [call(one_engine.ones(4)[::2]).tolist() for _ in range(3)]

    expected = results(lambda module: module)
    assert results(lp.capture) == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("h", lambda m, x: setattr(m, "h", m.h + x)),
        ("lazy", lambda m, x: setattr(m, "lazy", x * 1)),
        ("_states[0]", lambda m, x: operator.setitem(m._states, 0, m._states[0] + x)),
        ("_states[1]", lambda m, x: m._states.append(x)),
    ],
)
def test_storing_a_computed_matrix_is_refused_and_the_state_is_kept(one_engine, name, step):
    module = Stateful(one_engine, step)
    h, (state,) = module.h, module._states
    with pytest.raises(lp.CaptureError, match=re.escape(f"write `self.{name}[...] = new`")):
        lp.capture(module)(one_engine.ones(2))
    assert (module.h is h, module.lazy, len(module._states)) == (True, None, 1)
    assert module._states[0] is state
    assert list(module.state_dict()) == ["h", "other"]


def test_a_change_that_settles_or_is_taken_back_stops_recording(one_engine):
    layer, recordings = nn.Linear(2, 2, False, one_engine), []

    @lp.capture
    def call(x):
        recordings.append(1)
        layer.eval()
        weight, layer.weight = layer.weight, x
        result = nn.Sequential(layer)(x)
        layer.weight = weight
        return result

    for value in range(4):
        assert call(one_engine.ones((2, 2)) * value).tolist() == [[2 * value**2] * 2] * 2
    assert len(recordings) == 2


def test_a_change_from_outside_to_a_childs_container_is_seen(one_engine):
    child, x = Stateful(one_engine, lambda m, x: None).eval(), one_engine.ones(2)
    captured = lp.capture(nn.Sequential(nn.Sequential(child)))
    assert captured(x).tolist() == [1, 1]
    child.counts["a"][0] = 3
    assert captured(x).tolist() == [3, 3]
    child.array[...] = 2
    assert captured(x).tolist() == [6, 6]


def test_a_captured_method_does_not_keep_the_module_that_it_changes(one_engine):
    class Captured(Stateful):
        forward = lp.capture(Stateful.forward)

    module = Captured(one_engine, STEPS["number"])
    assert [module(one_engine.ones(2)).tolist() for _ in range(2)] == [[4, 4], [6, 6]]
    alive = weakref.ref(module)
    del module
    assert alive() is None
