from hypothesis import given, settings
from hypothesis import strategies as st

from lapilli.models.batching import batches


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
