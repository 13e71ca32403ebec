"""generation_config.json and GGUF's sampling keys: applied as transformers does, or refused."""

import numpy as np
import pytest
import torch
import transformers

import lapilli as lp
from lapilli.generate.text import from_gguf
from tests.text.vocabularies import load, save

SIZE, END = 6, 5


def read(folder, **keys):
    return load(save(folder, files={"generation_config.json": {"eos_token_id": END} | keys}))[1]


@pytest.mark.parametrize(
    ("keys", "processor"),
    [
        (
            {"bad_words_ids": [[1], [END], [2, 3], [0, 0, 4]]},
            transformers.NoBadWordsLogitsProcessor([[1], [END], [2, 3], [0, 0, 4]], END),
        ),
        ({"suppress_tokens": [2]}, transformers.SuppressTokensLogitsProcessor([2])),
        (
            {"begin_suppress_tokens": [2]},
            transformers.SuppressTokensAtBeginLogitsProcessor([2], 3),
        ),
        ({"no_repeat_ngram_size": 1}, transformers.NoRepeatNGramLogitsProcessor(1)),
        ({"no_repeat_ngram_size": 3}, transformers.NoRepeatNGramLogitsProcessor(3)),
        ({"min_new_tokens": 4}, transformers.MinNewTokensLengthLogitsProcessor(3, 4, END)),
        ({"min_length": 5}, transformers.MinLengthLogitsProcessor(5, END)),
    ],
)
def test_it_bans_what_transformers_bans(tmp_path, keys, processor):
    config, tokens = read(tmp_path, **keys), [3, 0, 0, 2, 3, 0, 0, 1, 2, 3, 0]
    grammar = config.restrict(None, tokens[:3], SIZE)
    constraint = grammar and grammar.start()
    for length in range(3, len(tokens)):
        scores = processor(torch.tensor([tokens[:length]]), torch.zeros(1, SIZE))[0]
        mask = constraint.allowed()[0] if constraint else -1
        banned = {token for token in range(SIZE) if not mask >> token & 1} | config.banned
        assert banned == set(np.flatnonzero(scores.isinf()))
        if constraint:
            constraint.take(tokens[length])


@pytest.mark.parametrize(
    "keys", [{"num_beams": 4}, {"forced_bos_token_id": 0}, {"sequence_bias": [[[1], -1.0]]}]
)
def test_a_key_that_is_not_applied_is_refused_by_name(tmp_path, keys):
    with pytest.raises(lp.UnsupportedError, match=f"generation_config.json.*{min(keys)} ="):
        read(tmp_path, **keys)


@pytest.mark.parametrize(
    ("keys", "sampling"),
    [
        ({"num_beams": 1, "typical_p": 1.0, "bad_words_ids": None, "top_k": 0}, {}),
        ({"do_sample": True}, {"temperature": 1}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        (
            {"top_k": 20, "presence_penalty": 1},
            {"temperature": 1, "top_k": 20, "presence_penalty": 1},
        ),
    ],
)
def test_the_recommended_sampling(tmp_path, keys, sampling):
    assert read(tmp_path, **keys).recommended({"top_k": None}) == sampling


def test_a_sampler_that_we_lack_is_refused_unless_a_temperature_is_given(tmp_path):
    config = read(tmp_path, do_sample=True, typical_p=0.9, top_p=0.5)
    with pytest.raises(lp.UnsupportedError, match=r"recommends typical_p = 0\.9"):
        config.recommended({})
    assert config.recommended({"temperature": 0}) == {"temperature": 0, "top_p": 0.5}


def test_ggufs_keys():
    keys = {"temp": 0.5, "top_k": 20, "penalty_repeat": 1.5, "penalty_last_n": 64, "mirostat": 0}
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    _, config = from_gguf("m", metadata | {"tokenizer.ggml.suppress_tokens": np.array([7, -1])})
    expected = {"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.5, "repetition_window": 64}
    assert (config.recommended({}), config.banned) == (expected, {7})
    with pytest.raises(lp.UnsupportedError, match=r"general\.sampling\.mirostat = 2"):
        from_gguf("m", {"general.sampling.mirostat": 2})[1].recommended({})
