"""The pool: reuse, accounting and bounds."""

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops

MIB = 2**20


@pytest.fixture
def own_engine(binding):
    with lp.Engine(binding=binding) as engine:
        yield engine


def test_memory_follows_matrices_and_their_views(own_engine):
    x = own_engine.empty(MIB // 4)
    view, y = x[5:], x + 1
    assert own_engine.memory().live_bytes == 2 * MIB
    del x, y
    assert own_engine.memory().live_bytes == MIB
    del view
    use = own_engine.memory()
    assert (use.live_bytes, use.peak_bytes, use.pooled_bytes) == (0, 2 * MIB, 2 * MIB)


def test_a_chain_of_ops_lives_in_two_buffers(own_engine):
    x = own_engine.zeros(1024)
    for _ in range(600):
        x = x + 1
    assert (x.numpy() == 600).all()
    use = own_engine.memory()
    assert use.live_bytes + use.pooled_bytes == 2 * 4096


def test_an_upload_never_lands_in_a_buffer_that_queued_work_uses(engine):
    results = [engine.matrix(np.full(1024, step, np.float32)) + 1 for step in range(20)]
    assert [set(result.numpy()) for result in results] == [{step + 1} for step in range(20)]


def test_idle_buffers_are_bounded_when_nothing_is_ever_read(binding):
    with lp.Engine(binding=binding) as engine:
        pending = engine.zeros(1)
        for _ in range(1200):
            engine.matrix([1.0])
        assert engine.memory().pooled_bytes <= 520 * 64
        assert pending.numpy() == 0


def test_a_memory_limit_is_kept_by_giving_back_idle_buffers(binding, monkeypatch):
    monkeypatch.setenv("LAPILLI_MEMORY_LIMIT", "2")
    with lp.Engine(binding=binding) as engine:
        for size in range(100_000, 240_000, 20_000):
            last = (engine.zeros(size) + 1)[-1:] + 1
            use = engine.memory()
            assert use.live_bytes + use.pooled_bytes <= 2 * MIB
        with pytest.raises(lp.OutOfMemoryError, match=r"zeros: .*LAPILLI_MEMORY_LIMIT"):
            engine.zeros(MIB)
        assert last.numpy() == 2


def test_repacked_weights_are_counted_renewed_and_freed(own_engine):
    x, weight = own_engine.matrix(np.ones((1, 8, 6, 6))), own_engine.matrix(np.ones((8, 8, 3, 3)))
    before = own_engine.memory().live_bytes
    assert (ops.conv2d(x, weight).numpy() == 72).all()
    assert own_engine.memory().live_bytes >= before + weight.size * 4
    weight[:, 0].assign(0)
    assert (ops.conv2d(x, weight).numpy() == 63).all()
    del x, weight
    assert own_engine.memory().live_bytes == 0
