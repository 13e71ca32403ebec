"""The cache on the device: what each kind of layer keeps, and how much memory that takes."""

import re
from dataclasses import replace

import numpy as np
import pytest

import lapilli as lp
from lapilli import ops
from lapilli.generate import text
from lapilli.generate.cache import Cache, Stage
from lapilli.generate.memory import MemoryNeeds, choose_layout
from lapilli.generate.request import Request
from lapilli.generate.runner import Runner
from lapilli.generate.scheduler import Scheduler
from lapilli.generate.specs import CacheLayout, KeysAndValues, RecurrentState, SharedKeysAndValues
from lapilli.generate.stream import generate_all
from lapilli.models import TextGenerator
from lapilli.models.decoder import DecoderConfig
from tests.conftest import BINDINGS
from tests.engine.profiles import LEAST
from tests.models import decoders

QWEN3_8B = [KeysAndValues(8, 128)] * 36


def gemma3(layers, kv_heads):
    return [KeysAndValues(kv_heads, 256, None if i % 6 == 5 else 1024) for i in range(layers)]


@pytest.mark.parametrize(
    ("specs", "context", "dtype", "parallel", "llama_cpp_mib"),
    [
        (QWEN3_8B, 8192, "float16", 4, 1152),
        (QWEN3_8B, 8192, "q8_0", 4, 612),
        (gemma3(34, 4), 65536, "float16", None, 1454),
        (gemma3(48, 8), 8192, "float16", None, 992),
    ],
)
def test_the_cache_is_about_as_large_as_llama_cpps(specs, context, dtype, parallel, llama_cpp_mib):
    """The engine rounds each buffer up by a 64th at most, as the next test shows."""
    layout = MemoryNeeds(None, specs, None, [LEAST], dtype, parallel).layout(context)
    assert (layout.largest_buffer, layout.fits_buffers) == (2**27, True)
    assert 1 <= layout.nbytes * 65 / 64 / (llama_cpp_mib * 2**20) <= 1.1


QWEN3_5_35B = [RecurrentState(((3, 8192), (32, 128, 128)))] * 30 + [KeysAndValues(2, 256)] * 10
LFM2_1B = [RecurrentState(((2, 2048),))] * 10 + [KeysAndValues(8, 64)] * 6


@pytest.mark.parametrize(
    ("specs", "parallel", "free_mib", "rows"),
    [
        (QWEN3_5_35B, None, 8000, 16),
        (QWEN3_5_35B, 1, 8000, 7),
        (QWEN3_5_35B, 8, 8000, 28),
        (QWEN3_5_35B, 64, 80000, 64),  # a buffer holds no more
        (QWEN3_5_35B, None, 1500, 8),
        (QWEN3_5_35B, 8, 400, 4),
        (LFM2_1B, None, 1500, 196),
    ],
)
def test_recurrent_states_take_a_bounded_share_of_the_memory(specs, parallel, free_mib, rows):
    sizes = {"vocab_size": 2**16, "hidden_size": 2048, "intermediate_size": 4096, "num_layers": 1}
    config = DecoderConfig(**sizes, num_heads=16, num_kv_heads=2, head_dim=256, max_context=2**15)
    needs = MemoryNeeds(config, specs, lambda quantize: 0, [LEAST], "float16", parallel)
    for each in (needs, replace(needs, context=2048)):
        layout = choose_layout("model", each, free_mib * 2**20)
        assert layout.state_rows == rows
        assert layout.nbytes + each.work_bytes(layout.context) <= free_mib * 2**20


@pytest.mark.parametrize("dtype", ["float16", "q8_0"])
def test_a_cache_takes_the_memory_that_its_layout_says(one_engine, dtype):
    specs = [KeysAndValues(2, 64), KeysAndValues(2, 64, 100), RecurrentState(((9000,),))]
    layout = CacheLayout(specs, 2050, dtype, 1, 2**20)
    before = one_engine.memory().live_bytes
    cache = Cache([Stage(one_engine, range(len(layout.specs)))], layout)
    taken = sum(buffer.size * buffer.dtype.itemsize for layer in cache.layers for buffer in layer)
    assert taken == layout.nbytes
    assert one_engine.memory().live_bytes - before <= layout.nbytes * 65 / 64


def test_a_window_layer_is_right_after_its_pages_have_gone_round(one_engine, tmp_path):
    changes = {"max_position_embeddings": 1024, "sliding_window": 40}
    folder = decoders.tiny_decoder(tmp_path, "qwen2", **changes)
    model = TextGenerator.from_pretrained(folder, one_engine)
    prompt = np.random.default_rng(0).integers(3, 260, 700).tolist()
    assert model.generate(prompt, max_tokens=3).tokens == decoders.greedy(folder, prompt, 3)
    for length, cached in [(650, 649), (100, 0)]:  # the window of the second has been given up
        result = model.generate(prompt[:length], max_tokens=3)
        assert result.tokens == decoders.greedy(folder, prompt[:length], 3)
        assert result.cached_tokens == cached


def test_a_cache_in_q8_0_gives_nearly_the_same_logits(engine, folder):
    tokens = list(range(3, 43))
    expected = np.asarray(decoders.logits(folder, tokens))
    model = TextGenerator.from_pretrained(folder, engine, context=96, cache_dtype="q8_0")
    result = model.generate(tokens, max_tokens=1, logprobs=1)
    logprobs = expected[-1] - np.log(np.exp(expected[-1]).sum())
    assert result.logprobs[0].logprob == pytest.approx(logprobs[result.tokens[0]], abs=0.1)
    assert 1e-4 < np.std(model.logits(tokens) - expected) / np.std(expected) < 0.03


@pytest.mark.parametrize(
    ("changes", "cache_dtype", "error", "words"),
    [
        ({}, "q4_0", lp.ArgumentError, "cache_dtype is 'q4_0'"),
        ({"head_dim": 12}, "q8_0", lp.UnsupportedError, "multiple of 8"),
    ],
)
def test_a_cache_type_that_cannot_be_is_refused(
    one_engine, tmp_path, changes, cache_dtype, error, words
):
    folder = decoders.tiny_decoder(tmp_path, **changes)
    with pytest.raises(error, match=words):
        TextGenerator.from_pretrained(folder, one_engine, cache_dtype=cache_dtype)


class Hybrid:
    """Attention, a sum with the token before, and attention to the first layer's keys."""

    specs = (KeysAndValues(2, 32), RecurrentState(((1, 64),)), SharedKeysAndValues(0))
    table = np.random.default_rng(0).normal(size=(50, 64)).astype(np.float32)

    def __init__(self, engine):
        self.weight, self.taps = engine.matrix(self.table), engine.matrix(np.ones((64, 2), "f"))

    def __call__(self, step, layers, activations):
        def heads(x):
            return x.reshape(len(x), 2, 32).swapaxes(0, 1)

        x = ops.embedding(step.tokens, self.weight)
        y = step.attention(0, heads(x), heads(x), heads(x))
        y = step.causal_conv(1, y, self.taps, None, None)
        return (step.attention(2, heads(y / 8), None, None) - y / 8,)

    def logits(self, hidden):
        return ops.linear(hidden, self.weight)

    @classmethod
    def greedy(cls, tokens, count):
        def attend(q, x):
            q, x = (each.reshape(-1, 2, 32).swapaxes(0, 1) for each in (q, x))
            weights = np.tril(np.exp(q @ x.swapaxes(1, 2) / 32**0.5))
            return (weights / weights.sum(2, keepdims=True) @ x).swapaxes(0, 1).reshape(-1, 64)

        made = []
        for _ in range(count):
            x = cls.table[tokens + made].astype(np.float64)
            y = attend(x, x) / 8
            y[1:] += y[:-1].copy()
            made.append(int((cls.table @ (attend(y, x) - y)[-1]).argmax()))
        return made


def test_layers_may_keep_a_state_share_keys_or_span_several_buffers(one_engine):
    layout = CacheLayout(Hybrid.specs, 96, "float32", 2, 96 * 2 * 32 * 4, state_rows=7)
    runner = Runner([Stage(one_engine, range(3))], Hybrid(one_engine), layout, 50, 4)
    assert len(runner.cache.layers[0]) == 2
    scheduler = Scheduler(runner, text.ids_only("hybrid")[0], 4, 16)
    prompts = [list(range(20)), [7], [9, 8, 7]]
    results = generate_all(scheduler, [Request(prompt, 4) for prompt in prompts])
    assert [result.tokens for result in results] == [Hybrid.greedy(p, 4) for p in prompts]


def followed(advice):
    """The keywords of each way that an error advises."""
    ways = advice.partition("it would fit with ")[2].split(" or ")
    found = [re.findall(r"(\w+)='?(\w+)", way) for way in ways]
    return [{name: int(v) if v.isdigit() else v for name, v in way} for way in found]


@pytest.mark.turns(3)
@pytest.mark.parametrize(
    ("stored", "layers", "options", "advised"),
    [
        ("Q8_0", 16, {}, "quantize='q4_0'"),
        (None, 8, {}, "quantize='q4_0'"),
        (None, 8, {"quantize": "q4_0", "context": 1200, "parallel": 4}, "context=.*'q8_0'"),
    ],
)
def test_the_advice_for_a_model_that_cannot_fit_is_true(
    tmp_path, monkeypatch, stored, layers, options, advised
):
    path = decoders.tiny_decoder(tmp_path, max_position_embeddings=2**16, num_hidden_layers=layers)
    path = decoders.to_gguf(path, tmp_path / "m.gguf", stored) if stored else path
    monkeypatch.setenv("LAPILLI_MEMORY_LIMIT", "3")
    with lp.Engine(binding=BINDINGS[-1]) as engine:
        with pytest.raises(lp.OutOfMemoryError, match=rf"weights take \d.*{advised}") as raised:
            TextGenerator.from_pretrained(path, engine, **options)
        assert engine.memory().peak_bytes < 2**16
        for way in followed(str(raised.value)):
            model = TextGenerator.from_pretrained(path, engine, **options | way)
            assert model.context == way.get("context") or 256 <= model.context < 2**16
            # Four sequences that together want more than the whole cache.
            prompts = [[first] * (model.context // 4) for first in range(3, 7)]
            results = model.generate_batch(prompts, max_tokens=2, logit_bias={9: 99}, logprobs=1)
            assert [result.tokens for result in results] == [[9, 9]] * 4
            del model
