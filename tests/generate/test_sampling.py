"""The sampler's settings, against transformers' processors and OpenAI's formula."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from lapilli.generate.sampling import SamplerState, Sampling
from lapilli.graph.program import footprints
from lapilli.ops.sampling.sample import SETTINGS, sample_tokens
from tests.models import decoders

TOP_K, TOP_P, MIN_P = (
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, []),
        ({"top_k": 0}, []),
        ({"top_k": 3}, [TOP_K(3)]),
        ({"top_p": 0.7}, [TOP_P(0.7)]),
        ({"top_p": 0}, [TOP_K(1)]),
        ({"top_k": 3, "top_p": 0.8}, [TOP_K(3), TOP_P(0.8)]),
        ({"min_p": 0.3}, [MIN_P(0.3)]),
        ({"repetition_penalty": 2.0}, [transformers.RepetitionPenaltyLogitsProcessor(2.0)]),
    ],
)
def test_tokens_are_drawn_in_transformers_proportions(one_engine, options, steps):
    count, logits, seen = 600, np.float32([[0.5, 2, -1, 1.5, 0, -0.3, 1]]), [1, 2]
    state = SamplerState(Sampling(0.8, seed=0, **options), 7)
    rows = [state.row(seen + [1] * made, len(seen), None) for made in range(count)]
    settings, edits = np.concatenate([row.settings for row in rows]).view(SETTINGS), rows[0].edits
    settings["edits"] = -1 if edits is None else 0
    inputs = logits.repeat(count, 0), settings.view(np.int32).reshape(count, -1)
    inputs += [0] if edits is None else edits, np.zeros(count, np.int32)
    result = sample_tokens(*map(one_engine.matrix, inputs))
    drawn = np.bincount(result.numpy()[:, 0, 0].astype(int), minlength=7)

    scores = transformers.LogitsProcessorList(steps)(
        torch.tensor([seen]), torch.tensor(logits / 0.8)
    )
    shares = scores.double().softmax(1)[0].numpy()
    assert ((drawn > 0) == (shares > 0)).all()
    assert (np.abs(drawn - count * shares) <= 4 * np.sqrt(count * shares * (1 - shares))).all()


def test_logprobs_are_the_models_own(model, folder):
    prompt = [5, 6, 7]
    result = model.generate(prompt, max_tokens=4, logprobs=3, temperature=2, seed=1, top_k=50)
    logits = torch.as_tensor(decoders.logits(folder, prompt + result.tokens))
    rows = logits[len(prompt) - 1 : -1].log_softmax(1)
    for item, token, row in zip(result.logprobs, result.tokens, rows, strict=True):
        assert (item.token, item.logprob) == (token, pytest.approx(row[token].item(), abs=1e-3))
        tokens, logprobs = zip(*item.alternatives, strict=True)
        assert list(tokens) == row.topk(3).indices.tolist()
        assert logprobs == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    assert model.generate(prompt, max_tokens=1).logprobs is None


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 1.5, "presence_penalty": 0.5},
        {"presence_penalty": -4.0, "frequency_penalty": 1.0, "logit_bias": {9: 3.0}},
        {"repetition_penalty": 0.3, "repetition_window": 2, "logit_bias": {6: -math.inf}},
    ],
)
def test_biases_and_penalties_follow_their_formulas(model, folder, options):
    prompt = [5, 6, 7]
    made = model.generate(prompt, max_tokens=8, **options).tokens
    assert made != model.generate(prompt, max_tokens=8).tokens
    rows = np.array(decoders.logits(folder, prompt + made))[len(prompt) - 1 : -1]
    for index, scores in enumerate(rows):
        for token, bias in options.get("logit_bias", {}).items():
            scores[token] += bias
        for token, times in Counter(made[:index]).items():
            scores[token] -= times * options.get("frequency_penalty", 0)
            scores[token] -= options.get("presence_penalty", 0)
        penalty = options.get("repetition_penalty", 1)
        for token in set((prompt + made[:index])[-2:]):
            scores[token] *= penalty if scores[token] < 0 else 1 / penalty
        assert made[index] == scores.argmax()


def test_rows_of_one_step_have_their_own_settings_and_need_no_new_program(model):
    settings = [
        {"temperature": 1.0, "top_p": 0.9, "seed": 1},
        {"logit_bias": {77: 50.0}, "logprobs": 2},
        {"temperature": 2.0, "top_k": 9, "presence_penalty": 1.0, "seed": 2},
        {"schema": {"enum": ["lava"]}},
    ]
    model.generate([5], max_tokens=1)
    for rows in (2, 3, 4):
        model.generate_batch([[5]] * rows, max_tokens=1)
    programs = len(footprints(model.engine))

    alone = [model.generate([5], max_tokens=4, **each).tokens for each in settings]
    events = []
    requests = [model.request([5], max_tokens=4, **each) for each in settings]
    model.scheduler.submit(requests, events.append)
    while model.scheduler.has_work:
        model.scheduler.step()
    assert [[e.token for e in events if e.index == row] for row in range(4)] == alone
    assert alone[1] == [77] * 4
    assert len(footprints(model.engine)) <= programs
