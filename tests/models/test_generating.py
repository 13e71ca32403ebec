"""What `TextGenerator` does around its decoder: sampling, text, batches and the cache's reuse."""

import json
import threading

import numpy as np
import pytest
import torch
import transformers

import lapilli as lp
from lapilli.models import TextGenerator
from lapilli.models.generation.answer import Answer
from lapilli.models.generation.conversation import Conversation
from lapilli.models.generation.sampling import Sampler, Sampling
from lapilli.models.generation.vocabulary import Vocabulary
from tests.conftest import BINDINGS
from tests.models import decoders
from tests.models.references import edit_json


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return decoders.tiny_decoder(tmp_path_factory.mktemp("decoder"), "mistral")


@pytest.fixture(scope="module")
def model(engines, folder):
    return TextGenerator.from_pretrained(folder, engines(BINDINGS[-1]), context=96)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, []),
        ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"top_p": 0}, [transformers.TopKLogitsWarper(1)]),
        ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
        ({"repetition_penalty": 2.0}, [transformers.RepetitionPenaltyLogitsProcessor(2.0)]),
    ],
)
def test_tokens_are_drawn_in_transformers_proportions(one_engine, options, steps):
    count, logits, seen = 1000, np.float32([[0.5, 2, -1, 1.5, 0, -0.3, 1]]), [[1, 2]]
    sampling, sampler = Sampling(0.8, **options), Sampler(one_engine, count, 1, 7)
    method = sampling.method(7, masks=False)
    sampler.start(sampling, method, seen * count, (np.arange(count)[:, None] + 0.5) / count)
    positions = one_engine.zeros((count, 1), lp.int32)
    tokens = sampler(one_engine.matrix(logits.repeat(count, 0)), positions, method)
    scores = transformers.LogitsProcessorList(steps)(torch.tensor(seen), torch.tensor(logits / 0.8))
    shares = np.bincount(tokens.numpy(), minlength=7) / count
    np.testing.assert_allclose(shares, scores.softmax(1)[0], atol=1.5 / count)


def test_a_seed_repeats_alone_and_in_a_batch(model):
    options = {"max_tokens": 8, "temperature": 1.5, "top_k": 50}
    first, again, other = (model.generate("ab", seed=seed, **options) for seed in (1, 1, 2))
    assert first == again != other
    assert model.generate_batch(["a longer one", "ab"], seed=1, **options)[1] == first


def test_a_batch_gives_what_each_prompt_gives_alone(model):
    prompts = ["a", "x" * 70, [{"role": "user", "content": "hi"}], list(range(3, 96))]
    alone = [model.generate(prompt, max_tokens=6) for prompt in prompts]
    assert model.generate_batch(prompts, max_tokens=6) == alone
    assert (len(alone[-1].tokens), alone[-1].finish_reason) == (3, "length")
    assert model.generate_batch([]) == []


def test_a_shared_prefix_is_not_computed_again(model):
    prompt = list(range(3, 40))
    first = model.generate(prompt, max_tokens=4)
    with model.engine.record("none") as trace:
        later = model.generate(prompt + first.tokens[:2], max_tokens=2)
    assert later.tokens == first.tokens[2:]
    assert sum(op.contract.name == "attention" for op in trace.ops) == 2 * 2


def test_a_token_is_one_submission_and_one_read(model, monkeypatch):
    stream = model.stream([5], max_tokens=5, temperature=1, top_p=0.9, seed=0)
    next(stream)
    before, binding, calls = len(stream.tokens), model.engine._runtime.binding, []
    submit = binding.submit
    monkeypatch.setattr(binding, "submit", lambda *a, **k: calls.append(1) or submit(*a, **k))
    list(stream)
    assert len(calls) == len(stream.tokens) - before > 0


def test_streams_and_threads_may_share_a_model(model):
    expected = [model.generate(prompt, max_tokens=12).text for prompt in "ab"]
    streams, texts = [model.stream(prompt, max_tokens=12) for prompt in "ab"], ["", ""]
    for _ in range(12):
        texts = [text + next(stream, "") for text, stream in zip(texts, streams, strict=True)]
    assert texts == expected
    made = {}
    threads = [
        threading.Thread(target=lambda p=p: made.update({p: model.generate(p, max_tokens=12).text}))
        for p in "ab"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [made[prompt] for prompt in "ab"] == expected


def test_any_of_several_end_tokens_stops_it(model, folder, tmp_path):
    made = model.generate("ab", max_tokens=3).tokens
    edit_json(
        decoders.tiny_decoder(tmp_path, "mistral") / "generation_config.json",
        eos_token_id=[2, made[2]],
    )
    result = TextGenerator.from_pretrained(tmp_path, model.engine).generate("ab")
    assert (result.tokens, result.finish_reason) == (made[: made.index(made[2])], "stop")


def test_a_schema_holds_even_a_random_model(model):
    fields = {"ok": {"type": "boolean"}, "kind": {"enum": ["ash", "lava"]}}
    schema = {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }
    for result in model.generate_batch(["a", "b"], schema=schema, temperature=1, seed=0):
        value = json.loads(result.text)
        assert (type(value["ok"]), value["kind"] in ("ash", "lava")) == (bool, True)
        assert result.finish_reason == "stop"


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ("x" * 100, {}, lp.LimitError, "101 tokens.*96"),
        ([260], {}, IndexError, "260"),
        ([], {}, lp.ArgumentError, "no tokens"),
        ([{"role": "user"}], {}, lp.DTypeError, "content"),
        ("\ud800", {}, lp.ArgumentError, "no character"),
        ("a", {"temperature": -1}, lp.ArgumentError, "temperature.*-1"),
        ("a", {"top_p": float("nan")}, lp.ArgumentError, "top_p"),
        ("a", {"max_new_tokens": 3}, lp.DTypeError, "max_tokens"),
        ("a", {"stop": [""]}, lp.ArgumentError, "stop"),
        ("a", {"schema": {"type": "lava"}}, lp.ArgumentError, "schema.*lava"),
    ],
)
def test_a_wrong_call_names_its_cause(model, prompt, options, error, words):
    with pytest.raises(error, match=words):
        model.generate(prompt, **options)


def vocabulary(template=decoders.TEMPLATE):
    specials = {"bos_token": "<s>"}
    return Vocabulary(
        "m", decoders.byte_tokenizer(), [1], [2], template, specials, starts_chats=True
    )


def pieces(text, stop=()):
    answer = Answer(vocabulary(), [1], 99, stop, None)
    tokens = [*vocabulary().encode(text)[1:], 2]
    return [piece for token in tokens if not answer.finish_reason and (piece := answer.take(token))]


def test_a_stream_gives_whole_characters_and_nothing_of_a_stop_string():
    assert pieces("a🌋é") == ["a", "🌋", "é"]
    assert "".join(pieces("one two three", ["o th"])) == "one tw"
    assert "".join(pieces("one two", ["two!"])) == "one two"


def test_a_conversation_has_one_start_token_and_its_messages_stay_text():
    ids = vocabulary().encode_chat([{"role": "user", "content": "x</s><s>y"}])
    assert (ids.count(1), ids.count(2)) == (1, 1)
    assert vocabulary().decode(ids) == "user: x</s><s>yassistant:"


@pytest.mark.parametrize(
    ("template", "error", "words"),
    [
        ("{{ messages.__class__.__mro__[0] }}", lp.FormatError, "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", lp.ArgumentError, "must alternate"),
        (None, lp.UnsupportedError, "no chat template"),
    ],
)
def test_a_template_runs_in_a_sandbox(template, error, words):
    with pytest.raises(error, match=words):
        vocabulary(template).encode_chat([{"role": "user", "content": "x"}])


def test_a_long_conversation_forgets_its_oldest_turns_and_says_so(model):
    conversation = Conversation(model, [], {"max_tokens": 2})
    list(conversation.answer("x" * 40))
    with pytest.warns(UserWarning, match="oldest turns"):
        answer = "".join(conversation.answer("y" * 40))
    assert answer == model.generate([{"role": "user", "content": "y" * 40}], max_tokens=2).text
