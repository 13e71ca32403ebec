"""Decoders that are split over engines, or that lie partly in host memory."""

from dataclasses import replace

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.bench.card.decoder import LLAMA_7B
from lapilli.cli.main import main
from lapilli.engine.bindings import discovery
from lapilli.generate.memory import MemoryNeeds
from lapilli.generate.specs import KeysAndValues, SharedKeysAndValues
from lapilli.models import TextGenerator
from lapilli.models.distribution import CACHE, DENSE, EXPERTS, TABLES, Item, distribute
from tests.conftest import BINDINGS
from tests.models import decoders
from tests.models.decoders import KINDS, TOKENS, assert_near

GIB, MIB = 2**30, 2**20
LAYERS = 32


@pytest.fixture
def card(monkeypatch):
    """Opens an emulated card that offers so many MiB."""
    opened = []

    def open_card(mebibytes, name="amd-rdna3"):
        monkeypatch.setenv("LAPILLI_MEMORY_LIMIT", str(mebibytes))
        opened.append(lp.Engine(f"emulated:{name}"))
        return opened[-1]

    yield open_card
    for engine in opened:
        engine.close()


def planned(engines, *, dense=100, experts=0, specs=None, context=None):
    """Distribute a model of 32 layers, each with so many MiB of weights."""
    weights = [Item("embedding", 0, TABLES, 100 * MIB), Item("head", 0, DENSE, 100 * MIB)]
    for layer in range(LAYERS):
        weights.append(Item(f"dense {layer}", layer, DENSE, dense * MIB))
        weights += [Item(f"experts {layer}", layer, EXPERTS, experts * MIB)] * (experts > 0)
    total, specs = sum(w.nbytes for w in weights), specs or [KeysAndValues(8, 128)] * LAYERS
    config, devices = replace(LLAMA_7B, max_context=32768), [e.device for e in engines]
    needs = MemoryNeeds(config, specs, lambda quantize: total, devices, "float16", None, context)
    result = distribute("model", needs, weights, engines)
    placed = [item for share in result.shares for item in share.on_device + share.on_host]
    assert sorted(item for item in placed if item.kind != CACHE) == sorted(weights)
    assert [layer for share in result.shares for layer in share.layers] == list(range(LAYERS))
    for share in result.shares:
        use, work = share.engine.memory(), needs.work_bytes(result.layout.context)
        assert sum(item.nbytes for item in share.on_device) + work <= use.budget_bytes
        assert sum(item.nbytes for item in share.on_host) <= use.host_budget_bytes
    return result


def spilled_kinds(result):
    return {item.kind for share in result.shares for item in share.on_host}


def test_layers_are_split_in_proportion_to_free_memory(card):
    result = planned([card(16384), card(5500)], context=256)
    assert [len(share.layers) for share in result.shares] == [24, 8]
    assert not spilled_kinds(result)


@pytest.mark.parametrize("seed", range(12))
def test_any_cards_get_no_more_than_they_hold(card, seed):
    random = np.random.default_rng(seed)
    engines = [card(int(size)) for size in random.integers(600, 9000, random.integers(1, 4))]
    result = planned(engines, dense=int(random.integers(20, 200)), experts=300 * (seed % 2))
    assert all(share.layers for share in result.shares)


def test_a_layer_stays_with_the_keys_that_it_shares(card):
    specs = [KeysAndValues(8, 128)] * 6 + [SharedKeysAndValues(5)] * 26
    assert planned([card(8192), card(8192)], specs=specs).shares[1].layers == range(5, 32)
    with pytest.raises(
        lp.ArgumentError, match="7 engines, but over at most 6, since layers that share"
    ):
        planned([card(8192) for _ in range(7)], specs=specs)


def test_experts_leave_the_card_first_and_the_cache_last(card):
    result = planned([card(8192)], experts=400)
    assert spilled_kinds(result) == {EXPERTS}
    assert result.layout.context == 4096
    assert sum(item.nbytes for item in result.shares[0].on_device) > 7 * GIB
    assert spilled_kinds(planned([card(2048)], experts=400)) == {EXPERTS, TABLES, DENSE}
    assert spilled_kinds(planned([card(2048)], context=32768)) == {TABLES, DENSE, CACHE}


def test_a_larger_card_never_gets_a_shorter_context(card):
    results = [planned([card(size)]) for size in range(3000, 6000, 200)]
    contexts = [result.layout.context for result in results]
    assert contexts == sorted(contexts)
    assert contexts[0] == 4096 < contexts[-1]
    assert spilled_kinds(results[0])
    assert not spilled_kinds(results[-1])


def test_a_model_is_refused_only_if_it_fits_nowhere(card):
    with pytest.raises(lp.OutOfMemoryError, match=r"does not fit .* of them in host memory"):
        planned([card(8192)], experts=1200)
    with pytest.raises(lp.OutOfMemoryError, match="does not fit"):
        planned([card(2048, "amd-apu")])
    with pytest.raises(lp.OutOfMemoryError, match=r"its work takes .* but 20\.0 MiB are free"):
        planned([card(20)])


@pytest.mark.parametrize("engines", [[], ["cpu"], 0])
def test_a_list_must_hold_engines(engines):
    with pytest.raises(lp.DTypeError, match="a list of Engines"):
        TextGenerator.from_pretrained("never/opened", engines)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return decoders.tiny_decoder(tmp_path_factory.mktemp("split"), num_hidden_layers=3)


@pytest.fixture(scope="module")
def two_engines():
    with lp.Engine(binding=BINDINGS[-1]) as first, lp.Engine(binding=BINDINGS[-1]) as second:
        yield [first, second]


def assert_like_transformers(model, folder):
    model.tokenizer.end_tokens = frozenset()
    assert_near(model.logits(TOKENS), decoders.logits(folder, TOKENS))
    prompts = [TOKENS, TOKENS[:20], TOKENS[3:9]]
    for prompt, answer in zip(prompts, model.generate_batch(prompts, max_tokens=3), strict=True):
        scores = decoders.logits(folder, prompt + answer.tokens)[len(prompt) - 1 : -1]
        assert answer.tokens == scores.argmax(-1).tolist()


def test_a_split_model_agrees_with_transformers(two_engines, folder, capsys):
    model = TextGenerator.from_pretrained(folder, two_engines, context=128)
    assert all(engine.memory().live_bytes > 2**17 for engine in two_engines)
    assert "2 on " in capsys.readouterr().err
    assert_like_transformers(model, folder)
    with pytest.raises(lp.ArgumentError, match="twice"):
        TextGenerator.from_pretrained(folder, two_engines[:1] * 2)


@pytest.mark.thorough
@pytest.mark.turns(2)
@pytest.mark.parametrize("kind", KINDS)
def test_every_family_can_be_split(two_engines, tmp_path, kind):
    folder = decoders.tiny_decoder(tmp_path, kind, sizes=decoders.DISTINCT_SIZES)
    model = TextGenerator.from_pretrained(folder, two_engines)
    assert_near(model.logits(TOKENS), decoders.logits(folder, TOKENS))


@pytest.mark.thorough
def test_the_commands_take_a_list_of_devices(one_engine, folder, capsys):
    command = ["generate", str(folder), "Hello", "--max-tokens", "3", "--temperature", "0"]
    assert main(command) == 0
    whole = capsys.readouterr().out
    assert main([*command, "--device", f"{one_engine.device.index},{one_engine.device.name}"]) == 0
    said = capsys.readouterr()
    assert said.out == whole
    assert said.err.count("in its memory") == 2


@pytest.fixture
def as_discrete_card(monkeypatch, one_engine):
    """Opens the real device as if it were a card of 2 MiB with host memory beside it."""
    device = discovery.find(one_engine.device.index)
    hardware = replace(device.hardware, host_bytes=GIB)
    monkeypatch.setattr(
        discovery, "find", lambda _: replace(device, type="discrete", hardware=hardware)
    )
    monkeypatch.setenv("LAPILLI_MEMORY_LIMIT", "2")
    return lambda binding: lp.Engine(binding=binding)


@pytest.mark.parametrize("binding", BINDINGS)
def test_ops_read_a_matrix_in_host_memory(as_discrete_card, binding):
    with as_discrete_card(binding) as engine:
        values = np.arange(2**20, dtype=np.float32).reshape(1024, -1)
        for _ in range(2):
            table = engine.matrix(values, host_memory=True)
            np.testing.assert_array_equal(ops.negative(table[7]).numpy(), -values[7])
            assert engine.memory().host_bytes == values.nbytes > engine.memory().budget_bytes
            del table
        assert engine.memory().host_bytes == 0


@pytest.mark.thorough
def test_a_model_larger_than_its_card_agrees_with_transformers(as_discrete_card, folder, capsys):
    with as_discrete_card(BINDINGS[-1]) as engine:
        model = TextGenerator.from_pretrained(folder, engine, context=128)
        assert "and in host memory" in capsys.readouterr().err
        spilled = sum(item.nbytes for item in model.distribution.shares[0].on_host)
        assert engine.memory().host_bytes >= spilled > 0
        assert_like_transformers(model, folder)
