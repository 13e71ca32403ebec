"""The log-probabilities of a prompt's own tokens, which transformers judges."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import lapilli as lp
from lapilli.models import TextGenerator
from tests.models import decoders


def scoring(model, prompt, max_tokens=0):
    return replace(model.request(prompt, max_tokens=max_tokens, logprobs=3), scores_prompt=True)


def events_of(model, *requests):
    events = [[] for _ in requests]
    model.scheduler.submit(requests, lambda event: events[event.index].append(event))
    while model.scheduler.has_work:
        model.scheduler.step()
    return events


def assert_transformers_scores(folder, prompt, scored):
    expected = torch.tensor(decoders.logits(folder, prompt))[:-1].log_softmax(1)
    assert [each.token for each in scored] == prompt[1:]
    own = expected[range(len(prompt) - 1), prompt[1:]]
    np.testing.assert_allclose([each.logprob for each in scored], own, atol=1e-3)
    likeliest = np.array([each.alternatives for each in scored])
    np.testing.assert_allclose(likeliest[..., 1], expected.topk(3).values, atol=1e-3)
    named = expected.gather(1, torch.tensor(likeliest[..., 0]).long())
    np.testing.assert_allclose(likeliest[..., 1], named, atol=1e-3)


def test_a_prompt_of_two_chunks_is_scored_also_when_it_is_cached(model, folder):
    prompt = list(range(180, 105, -1))
    ((first,),) = events_of(model, scoring(model, prompt))
    assert_transformers_scores(folder, prompt, first.prompt_logprobs)
    answer = model.generate(prompt, max_tokens=2)
    assert answer.cached_tokens == len(prompt) - 1
    ((again, second),) = events_of(model, scoring(model, prompt, 2))
    assert_transformers_scores(folder, prompt, again.prompt_logprobs)
    assert [again.token, second.token] == answer.tokens
    assert (again.cached_tokens, second.prompt_logprobs) == (0, ())


def test_prompts_that_begin_alike_are_each_scored_beside_an_answer(model, folder):
    prompts = [[*range(50, 60), last] for last in (7, 8)]
    requests = [model.request("ab", max_tokens=4), *(scoring(model, each) for each in prompts)]
    answer, *scored = events_of(model, *requests)
    assert [event.token for event in answer] == model.generate("ab", max_tokens=4).tokens
    for prompt, (event,) in zip(prompts, scored, strict=True):
        assert_transformers_scores(folder, prompt, event.prompt_logprobs)


def test_the_likeliest_token_has_exactly_the_best_score(model):
    """lm-evaluation-harness compares the two for equality, to tell a greedy continuation."""
    prompt = [5, 6, *model.generate([5, 6], max_tokens=5).tokens]
    (event,), (lone,) = events_of(model, scoring(model, prompt), scoring(model, [5]))
    assert [each[:2] for each in event.prompt_logprobs[1:]] == [
        each.alternatives[0] for each in event.prompt_logprobs[1:]
    ]
    assert (lone.prompt_logprobs, lone.finish_reason) == ((), "length")


@pytest.mark.thorough
def test_nan_in_a_scored_prompt_names_its_layer(model, folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "damaged") / "model.safetensors"
    weights = load_file(path)
    weights["model.layers.1.mlp.down_proj.weight"][0, 0] = np.nan
    save_file(weights, path)
    damaged = TextGenerator.from_pretrained(path.parent, model.engine, context=96)
    ((event,),) = events_of(damaged, scoring(damaged, [5, 6, 7]))
    assert isinstance(event.error, lp.CheckError)
    assert "layers.1" in str(event.error)
