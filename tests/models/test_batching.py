from hypothesis import given, settings
from hypothesis import strategies as st

import lapilli as lp
from lapilli.models.batching import batches, overlapped


def test_eight_texts_of_64_tokens_waste_nothing():
    [batch] = batches([64] * 8, 256)
    assert (batch.rows, batch.length) == (8, 64)


def test_one_long_text_does_not_stretch_the_others():
    shapes = [(batch.rows, batch.length) for batch in batches([10] * 16 + [200], 256)]
    assert shapes == [(1, 256), (16, 16)]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 300), max_size=400))
def test_each_text_is_in_one_batch_of_a_usual_shape(lengths):
    found = list(batches(lengths, 300))
    assert sorted(index for batch in found for index in batch.members) == list(range(len(lengths)))
    for batch in found:
        assert batch.length in (16, 32, 48, 64, 96, 128, 192, 256, 300)
        assert batch.rows in (1, 2, 4, 8, 16, 32, 64, 128)
        assert batch.rows / 2 < len(batch.members) <= batch.rows
        assert max(lengths[index] for index in batch.members) <= batch.length
        assert batch.rows * batch.length <= 4096


def test_the_next_batch_is_prepared_before_the_last_is_read(one_engine, monkeypatch):
    events, read = [], lp.Matrix.numpy

    def prepared():
        for number in range(3):
            events.append(f"prepare {number}")
            yield number, [float(number)]

    monkeypatch.setattr(lp.Matrix, "numpy", lambda matrix: events.append("read") or read(matrix))
    results = [(label, y.tolist()) for label, y in overlapped(prepared(), one_engine.matrix)]
    assert results == [(0, [0]), (1, [1]), (2, [2])]
    assert events == ["prepare 0", "prepare 1", "read", "prepare 2", "read", "read"]
