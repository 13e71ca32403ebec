"""Guesses, draft models and steps that run ahead, with real decoders on the device."""

import json
import math
from dataclasses import replace

import pytest

import lapilli as lp
from lapilli.generate import runner
from lapilli.models import TextGenerator
from tests.conftest import BINDINGS
from tests.interrupting import interruptions
from tests.models import decoders, scripted

ENDLESS = {2: -math.inf}
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 5, "maxItems": 5}
OPTIONS = [
    {},
    {"temperature": 1.0, "top_k": 20, "seed": 3},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"schema": SCHEMA},
]


def assert_as_plain(model, prompts, **options):
    """Return how many guesses were accepted."""
    options = {"max_tokens": 14, "logprobs": 1, "logit_bias": ENDLESS} | options
    plain = model.generate_batch(prompts, speculate=False, **options)
    results = model.generate_batch(prompts, **options)
    for result, expected in zip(results, plain, strict=True):
        assert replace(result, logprobs=None) == replace(expected, logprobs=None)
        logprobs = [[item.logprob for item in r.logprobs] for r in (result, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
        assert expected.accepted_tokens == 0
    return sum(result.accepted_tokens for result in results)


def test_a_draft_changes_no_answer(one_engine, folder):
    """The draft is the model itself, so it misses only through penalties and the schema."""
    model = TextGenerator.from_pretrained(folder, one_engine, context=96, draft=folder)
    accepted = [assert_as_plain(model, [[5, 6, 7]], **options) for options in OPTIONS]
    assert min(accepted[:2]) >= 9
    assert assert_as_plain(model, [[5, 6, 7], [9]]) >= 16


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["qwen3.5", "lfm2"])
def test_recurrent_layers_recover_from_wrong_guesses_on_a_split_model(one_engine, tmp_path, kind):
    folder = decoders.tiny_decoder(tmp_path, kind)
    with lp.Engine(binding=BINDINGS[-1]) as second:
        model = TextGenerator.from_pretrained(
            folder, [one_engine, second], context=96, draft=folder
        )
        assert assert_as_plain(model, [[5, 6, 7]]) >= 9
        # The draft knows nothing of this ban, so it guesses the fourth token wrong.
        banned = model.generate([5, 6, 7], max_tokens=3, logit_bias=ENDLESS).tokens[-1]
        options = {"logit_bias": ENDLESS | {banned: -math.inf}}
        assert assert_as_plain(model, [[5, 6, 7]], **options)
        assert assert_as_plain(model, [[5, 6, 7], [9]], repetition_penalty=3.0, **options)


def test_ngrams_are_guessed_by_default(model):
    result = model.generate([9] * 20, max_tokens=16, logit_bias={9: 99})
    assert (result.tokens, result.accepted_tokens) == ([9] * 16, 14)
    stream = model.stream([9] * 20, max_tokens=16, logit_bias={9: 99})
    assert ("".join(stream), stream.accepted_tokens) == (result.text, 14)
    assert_as_plain(model, [[5, 6, 7] * 9])  # these guesses miss
    with pytest.raises(lp.DTypeError, match="speculate must be True or False, not 'no'"):
        model.generate([9], speculate="no")


@pytest.mark.thorough
def test_guesses_change_no_tool_call_and_pass_no_stop(one_engine, tmp_path):
    call = ("weather", {"city": "Catania"})
    script = {"go": scripted.answer("hermes", "I should look.", "One moment.", [call, call])}
    folder = scripted.model(tmp_path, "hermes", script)
    model = TextGenerator.from_pretrained(folder, one_engine, context=2048, draft=folder)
    city = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    chat = [{"role": "user", "content": "go"}]
    for options, calls in [({}, 2), ({"parallel_tool_calls": False}, 1), ({"stop": "moment"}, 0)]:
        result = model.generate(chat, tools=tools, **options)
        plain = model.generate(chat, tools=tools, speculate=False, **options)
        assert (result.tokens, result.text) == (plain.tokens, plain.text)
        assert [(each.name, each.arguments) for each in result.tool_calls] == [call] * calls
        assert result.accepted_tokens > len(result.tokens) / 2


def test_a_draft_with_another_vocabulary_is_refused(one_engine, folder, tmp_path):
    other = decoders.tiny_decoder(tmp_path / "swapped", "mistral")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    first, second = (name for name, token in ids.items() if token in (100, 101))
    ids[first], ids[second] = ids[second], ids[first]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    larger = decoders.tiny_decoder(tmp_path / "larger", "mistral", vocab_size=2000)
    for draft, words in [(other, "its token 100 is"), (larger, "of 2000 tokens and not 260")]:
        with pytest.raises(lp.ArgumentError, match=f"another vocabulary.*{words}"):
            TextGenerator.from_pretrained(folder, one_engine, draft=draft)


def test_a_draft_counts_when_memory_is_planned(tmp_path, monkeypatch):
    folder = decoders.tiny_decoder(tmp_path, max_position_embeddings=2**16)

    def context(mebibytes, **options):
        monkeypatch.setenv("LAPILLI_MEMORY_LIMIT", str(mebibytes))
        with lp.Engine(binding=BINDINGS[-1]) as engine:
            return TextGenerator.from_pretrained(folder, engine, **options).context

    assert 256 < context(16, draft=folder) < context(16) / 2
    assert context(3)
    with pytest.raises(lp.OutOfMemoryError, match=r"draft model takes .* no draft model"):
        context(3, draft=folder)


@pytest.mark.skipif("direct" not in BINDINGS, reason="Kompute runs nothing in the background")
def test_steps_that_run_ahead_as_on_a_card_give_the_same_tokens(engines, folder, monkeypatch):
    engine = engines("direct")
    plain = TextGenerator.from_pretrained(folder, engine, context=96)
    monkeypatch.setattr(runner, "gains_from_running_ahead", lambda engine: True)
    model = TextGenerator.from_pretrained(folder, engine, context=96)
    prompts = [[5, 6, 7], [9]]
    favoured = {
        "logit_bias": ENDLESS | {7: 40.0, 40: 41.0, 77: 42.0}
    }  # penalties choose among them
    for sampling in (
        *OPTIONS[:3],
        favoured | {"frequency_penalty": 9.0},
        favoured | {"repetition_penalty": 1.5, "repetition_window": 2},
        favoured | OPTIONS[1] | {"presence_penalty": 15.0, "repetition_window": 1},
    ):
        options = {"max_tokens": 8, "logit_bias": ENDLESS, **sampling}
        assert model.generate_batch(prompts, **options) == plain.generate_batch(prompts, **options)

    def pooled_after(count):
        model.generate([9], max_tokens=count, speculate=False, **favoured, presence_penalty=1.0)
        return engine.core.runtime.memory_use().pooled_bytes

    assert pooled_after(6) == pooled_after(40)  # no step leaves a buffer of edits behind

    options = {"max_tokens": 8, "logit_bias": ENDLESS, "presence_penalty": 1.5}
    expected, binding = plain.generate([9], **options).tokens, engine._runtime.binding
    stream, before = model.stream([9], **options), binding.submissions
    next(stream.events())
    assert binding.submissions - before >= 2
    assert binding._running  # the second is not waited for
    list(stream)
    assert stream.tokens == expected
    for _ in interruptions(lambda: model.generate([9], **options), 8):
        assert (
            model.generate([9, *expected[:5]], **options | {"max_tokens": 3}).tokens == expected[5:]
        )
