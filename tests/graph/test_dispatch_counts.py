"""The dispatches of a decoder's layer on the emulated cards. These tests plan, and run nothing."""

from dataclasses import replace

import pytest

import lapilli as lp
from lapilli.bench.card.decoder import LLAMA_8B, in_q4_k_m
from lapilli.engine.bindings.emulated import cards
from lapilli.graph import function
from lapilli.models import TextGenerator
from tests.engine.profiles import CARD
from tests.ops.lowerings import MAIN_CARDS

FOR_A_TOKEN, FOR_A_PROMPT = 7, 14
ALWAYS = (MAIN_CARDS[0], "amd-rdna2")  # with matrix hardware, and with only integer dots


class Recorded(Exception):  # noqa: N818
    """This carries a graph out of the call that would run it."""


@pytest.fixture(scope="module")
def two_layers():
    """A prompt needs only the keys and values of the last layer, so the first one is counted."""
    return in_q4_k_m(replace(LLAMA_8B, num_layers=2, vocab_size=256))


def kernels_in_a_layer(model, prompt):
    with pytest.raises(Recorded) as caught:
        model.generate(prompt, max_tokens=1)
    (graph,) = caught.value.args
    nodes = [node for node in graph.nodes if node.scope.startswith("layers.0")]
    dispatches = [each for node in nodes for each in node.recipe(model.engine).dispatches]
    # On a slow card a long dispatch is cut into runs of workgroups, which count as one.
    firsts = [each for each in dispatches if each.packs is None and not any(each.push[:4])]
    return [each.variant.kernel.name for each in firsts]


@pytest.mark.parametrize(
    "card", [pytest.param(c, marks=() if c in ALWAYS else pytest.mark.thorough) for c in CARD]
)
def test_a_layer_of_llama_8b_takes_few_dispatches_and_splits_no_product(
    two_layers, monkeypatch, card
):
    def stop(name, graph):
        raise Recorded(graph)

    monkeypatch.setattr(function, "Program", stop)
    with lp.Engine(cards.emulate(CARD[card], card)) as engine:  # a shared one would keep the memory
        model = TextGenerator(two_layers, engine, context=4096, parallel=1)
        token, prompt = (kernels_in_a_layer(model, [1] * length) for length in (1, 513))
    assert 5 <= len(token) <= FOR_A_TOKEN, token
    assert "gemm/merge" not in token
    assert 9 <= len(prompt) <= FOR_A_PROMPT, prompt
    if {"cooperative_matrix", "integer_dot"} & CARD[card].features:
        assert "gemm/merge" not in prompt
