"""After an exception from a signal's handler, a model's next answer is right."""

import numpy as np
import pytest

from lapilli import nn
from lapilli.models import TextEncoder, TextGenerator
from lapilli.onnx import InferenceSession
from tests.interrupting import interruptions
from tests.models import decoders, references
from tests.onnx import models

# Python drops an exception that lands in a generator which is being collected.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def test_a_generator(engine, tmp_path):
    folder = decoders.tiny_decoder(tmp_path, "mistral")
    model = TextGenerator.from_pretrained(folder, engine, context=96)
    first, other = [1, 70, 71, 72], [1, 70, 90, 91]
    longer = first + model.generate(first, max_tokens=3).tokens  # it reuses what was cut short
    expected = [decoders.greedy(folder, prompt, 2) for prompt in (longer, other)]
    assert model.generate(other, max_tokens=2).tokens == expected[1]
    for _ in interruptions(lambda: model.generate(first, max_tokens=3), 12):
        assert engine.core.scope == ""
        assert [model.generate(p, max_tokens=2).tokens for p in (longer, other)] == expected


def test_an_encoder(engine, tmp_path):
    folder, texts = references.tiny_encoder(tmp_path), ["a cat", "sleeps"]
    encoder, expected = (
        TextEncoder.from_pretrained(folder, engine),
        references.embeddings(folder, texts),
    )
    encoder.encode(texts)
    for _ in interruptions(lambda: encoder.encode(["other", "words"]), 20):
        assert engine.core.scope == ""
        np.testing.assert_allclose(encoder.encode(texts), expected, atol=1e-5)


@pytest.mark.parametrize("stage", ["first run", "later run"])
def test_an_onnx_session(engine, stage):
    weight, indices = models.normal(4, 4), np.array([2, 0])
    graph = "(int64[n] i) => (float[n, 4] y) { rows = Gather(w, i) y = MatMul(rows, w) }"
    model = models.parse(graph, w=weight).SerializeToString()
    session = InferenceSession(model, engine=engine)
    session.run(None, {"i": indices})
    if stage == "first run":
        session = InferenceSession(model, engine=engine)

    def work():
        session.run(None, {"i": indices[::-1]})

    for _ in interruptions(work, 20):
        assert engine.core.scope == ""
        (y,) = session.run(None, {"i": indices})
        np.testing.assert_allclose(y, weight[indices] @ weight, atol=1e-5)
        if stage == "first run":
            session = InferenceSession(model, engine=engine)


def test_no_signal_leaves_a_modules_scope_open(one_engine):
    model, x = nn.Sequential(nn.Sequential(nn.Identity())), one_engine.ones(2)
    for _ in interruptions(lambda: model(x), 1000):
        assert one_engine.core.scope == ""


def test_a_scope_whose_exit_was_skipped_does_not_come_back(one_engine):
    with one_engine.scope("outer"):
        inner = one_engine.scope("inner")
        inner.__enter__()  # A handler raises before its exit, and the traceback keeps it alive.
    del inner
    assert one_engine.core.scope == ""
