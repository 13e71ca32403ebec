"""A weight has one repack at a time, and none when memory is short."""

import numpy as np
import pytest

import lapilli as lp
from lapilli.engine.call import apply
from lapilli.engine.contract import Contract, Expected, Op
from lapilli.ops.elementwise import strided

MIB = 2**20


def lower_through_repack(b, weight, y, *, form):
    kept = b.packed(
        form, [weight], weight.shape, weight.dtype, lambda to: strided.copy(b, weight, to)
    )
    strided.copy(b, kept.narrow(0, 0, 4), y)


HEAD = Op(
    Contract("head", lambda weight, form: lp.Spec(4), lambda weight, form: Expected(weight[:4])),
    lower_through_repack,
)


@pytest.fixture(params=["eager", "captured"])
def heads(request):
    """Makes a function that gives the sum of a weight's head, through a repack of each form."""

    def of(weight):
        def function(*forms):
            return sum(apply(HEAD, (weight,), {"form": form})[0] for form in forms)

        run = lp.capture(function) if request.param == "captured" else function
        return lambda *forms: float(run(*forms)[0])

    return of


def mebibytes(engine):
    return engine.memory().live_bytes // MIB


def test_another_form_takes_the_place_of_the_last(binding, heads):
    with lp.Engine(binding=binding) as engine:
        weight = engine.matrix(np.ones(MIB // 4))
        head = heads(weight)
        for value, form in enumerate("abcaab"):
            weight.assign(value)
            assert (head(form), mebibytes(engine)) == (value, 2)
        assert [head("a", "b") for _ in range(2)] == [10, 10]


def test_none_is_kept_when_memory_is_short(binding, heads, monkeypatch):
    monkeypatch.setenv("LAPILLI_MEMORY_LIMIT", "4.5")
    with lp.Engine(binding=binding) as engine:
        weights = [engine.matrix(np.full(MIB // 4, value, np.float32)) for value in (1, 2, 3)]
        functions = [heads(weight) for weight in weights]
        assert [head("a") for head in functions * 2] == [1, 2, 3] * 2


def test_repacks_give_way_to_a_matrix_that_needs_their_room(binding, heads, monkeypatch):
    monkeypatch.setenv("LAPILLI_MEMORY_LIMIT", "4.5")
    with lp.Engine(binding=binding) as engine:
        head = heads(engine.matrix(np.full(MIB // 4, 7, np.float32)))
        assert (head("a"), mebibytes(engine)) == (7, 2)
        large = engine.zeros(3 * MIB // 4)
        assert (mebibytes(engine), float(large[-1])) == (4, 0)
        del large
        assert (head("a"), mebibytes(engine)) == (7, 2)
