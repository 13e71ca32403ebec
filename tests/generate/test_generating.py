"""What `TextGenerator` does around its decoder: batches, streams, threads, traces and errors."""

import json
import math
import random
import signal
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import lapilli as lp
from lapilli.models import TextGenerator
from tests.models import decoders
from tests.models.references import edit_json


def in_threads(*jobs):
    results = {}
    threads = [
        threading.Thread(target=lambda i=i, job=job: results.update({i: job()}), daemon=True)
        for i, job in enumerate(jobs)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    return [results[index] for index in range(len(jobs))]


def count_of(trace, name):
    return sum(op.contract.name == name for op in trace.ops)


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


def test_a_shared_prefix_is_not_computed_again(model, folder):
    prompt = list(range(3, 40))
    first = model.generate(prompt, max_tokens=4)
    with model.engine.record("none") as trace:
        later = model.generate(prompt + first.tokens[:2], max_tokens=2)
    assert later.tokens == first.tokens[2:]
    assert count_of(trace, "paged_attention") == 2 * 2
    assert later.cached_tokens == len(prompt) + 1
    forked = model.generate([*prompt[:21], 99, 98], max_tokens=4)
    assert forked.cached_tokens == 21
    assert forked.tokens == decoders.greedy(folder, [*prompt[:21], 99, 98], 4)
    assert model.generate(prompt, max_tokens=4) == first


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
    jobs = [lambda p=p: model.generate(p, max_tokens=12).text for p in "ab"]
    assert in_threads(*jobs) == expected


def test_four_sequences_share_each_steps_dispatches(model):
    def dispatches(prompts):
        with model.engine.record("none") as trace:
            results = model.generate_batch(prompts, max_tokens=3, logit_bias={2: -math.inf})
        assert [len(result.tokens) for result in results] == [3] * len(prompts)
        return sum(len(op.dispatches) for op in trace.ops)

    assert dispatches([[5], [6], [7], [8]]) == dispatches([[5]])


def test_a_trace_holds_its_calls_ops_while_another_thread_generates(model):
    busy, done = threading.Event(), threading.Event()

    def other():
        while not done.is_set():
            model.generate([9], max_tokens=40)
            busy.set()

    def recording():
        try:
            busy.wait(60)
            with model.engine.record("none") as trace:
                result = model.generate([5], max_tokens=6)
        finally:
            done.set()
        return len(result.tokens), count_of(trace, "sample_tokens")

    assert in_threads(other, recording)[1] == (6, 6)


def test_a_closed_or_forgotten_stream_leaves_nothing_behind(model):
    expected = model.generate("ab", max_tokens=12)
    closed, forgotten, unread = (model.stream("ab", max_tokens=80) for _ in range(3))
    next(closed), next(forgotten), next(unread)
    closed.close()
    del forgotten
    assert model.generate("ab", max_tokens=12) == expected
    assert (list(closed), closed.finish_reason) == ([], None)
    assert sum(model.scheduler.counts()) == 1
    list(unread)
    assert unread.tokens[:12] == expected.tokens
    assert model.scheduler.counts() == (0, 0)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no alarms")
def test_an_exception_from_a_signals_handler_leaves_every_caller_right(model):
    prompts = [[*range(3, 20), token, 7, 8] for token in (30, 31, 32)]
    expected = model.generate_batch(prompts, max_tokens=5)
    done, draws = threading.Event(), random.Random(0)
    beside = []

    def other():
        while not done.is_set():
            beside.append(model.generate(prompts[2], max_tokens=5))

    def alarm(number, frame):
        raise TimeoutError

    thread, interrupted = threading.Thread(target=other, daemon=True), 0
    before = signal.signal(signal.SIGALRM, alarm)
    try:
        for attempt in range(30):
            if attempt == 15:
                thread.start()
            try:
                signal.setitimer(signal.ITIMER_REAL, draws.uniform(1e-4, 2e-2))
                while True:
                    model.generate(prompts[0], max_tokens=5)
            except TimeoutError:
                interrupted += 1
            assert model.generate(prompts[attempt % 2], max_tokens=5) == expected[attempt % 2]
    finally:
        signal.signal(signal.SIGALRM, before)
        done.set()
    thread.join(120)
    assert interrupted == 30
    assert beside
    assert all(result == expected[2] for result in beside)


def test_a_captured_function_cannot_generate(model):
    with pytest.raises(lp.CaptureError, match="cannot generate"):
        lp.capture(lambda: model.generate("abc" * 9))()


@pytest.mark.parametrize(
    ("tensor", "row", "layer"),
    [
        ("model.layers.1.mlp.up_proj.weight", 3, "layers.1"),
        ("model.embed_tokens.weight", 7, "embed_tokens"),
        ("lm_head.weight", 200, "lm_head"),
    ],
)
def test_nan_logits_name_the_first_layer_with_one(one_engine, tmp_path, tensor, row, layer):
    file = decoders.tiny_decoder(tmp_path, "mistral") / "model.safetensors"
    tensors = load_file(file)
    tensors[tensor][row, 0] = np.nan
    save_file(tensors, file)
    model = TextGenerator.from_pretrained(tmp_path, one_engine, context=96)
    for call in (
        lambda: model.generate([5, 7, 6], schema={"type": "boolean"}),
        lambda: list(model.stream([5, 7, 6], temperature=1)),
        lambda: model.logits([5, 7, 6]),
    ):
        with pytest.raises(lp.CheckError, match=rf"NaN.* first layer .* is {layer}\b"):
            call()
    if layer == "embed_tokens":  # only that token's sequences fail
        assert len(model.generate([5, 6], max_tokens=2).tokens) == 2


def test_a_trace_holds_each_weight_once_and_only_the_caches_new_rows(one_engine, tmp_path):
    folder = decoders.tiny_decoder(tmp_path, max_position_embeddings=2048)
    model, sizes = TextGenerator.from_pretrained(folder, one_engine), []
    # The first has only the ops and their shaders.
    for values, count in [("none", 2), ("all", 2), ("all", 12)]:
        with one_engine.record(values) as trace:
            model.generate([5], max_tokens=count)
        trace.save(path := tmp_path / "run.lptrace")
        sizes.append(path.stat().st_size)
    cache = 2 * 2 * 2048 * 64 * 4
    assert sizes[1] - sizes[0] < 1.2 * (folder / "model.safetensors").stat().st_size + cache
    assert (sizes[2] - sizes[1]) / 10 < cache / 32
    assert lp.Trace.load(path).check().ok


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
        ("a", {"logprobs": 21}, lp.ArgumentError, "logprobs.*0 to 20"),
        ("a", {"logit_bias": {260: 1}}, IndexError, "logit_bias.*260"),
        ("a", {"logit_bias": {5: math.nan}}, lp.ArgumentError, r"logit_bias\[5\]"),
        ("a", {"logit_bias": dict.fromkeys(range(260), -math.inf)}, lp.ArgumentError, "no token"),
        ("a", {"stop": [""]}, lp.ArgumentError, "stop"),
        ("a", {"schema": {"type": "lava"}}, lp.ArgumentError, "schema.*lava"),
    ],
)
def test_a_wrong_call_names_its_cause(model, prompt, options, error, words):
    with pytest.raises(error, match=words):
        model.generate(prompt, **options)
