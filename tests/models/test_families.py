"""A small random model of each kind in `decoders.KINDS`, against transformers."""

import functools

import numpy as np
import pytest
import torch

from lapilli.models import TextGenerator
from tests.models import converter, decoders
from tests.models.decoders import KINDS, TOKENS, assert_near
from tests.models.references import edit_json

OTHER_TOKENS = np.random.default_rng(1).integers(3, 260, 30).tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a kind's folder, and a function from ids to transformers' logits."""

    @functools.cache
    def save(kind):
        folder = decoders.tiny_decoder(
            tmp_path_factory.mktemp("family"), kind, sizes=decoders.DISTINCT_SIZES
        )
        model = decoders.reference(folder).requires_grad_(False)
        return folder, lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0]

    return save


def load(path, engine):
    model = TextGenerator.from_pretrained(path, engine)
    model.tokenizer.end_tokens = frozenset()
    return model


def assert_greedy(answer, prompt, count, expected_logits):
    """The log-probabilities are compared too, since a stale cache may leave the choices alone."""
    logits = expected_logits(prompt + answer.tokens)[len(prompt) - 1 : -1]
    assert len(answer.tokens) == count
    assert answer.tokens == logits.argmax(-1).tolist()
    np.testing.assert_allclose(
        [each.logprob for each in answer.logprobs],
        logits.log_softmax(-1).amax(-1),
        atol=1e-3 * float(logits.abs().max()),
    )


@pytest.mark.turns(1)
@pytest.mark.parametrize("kind", KINDS)
def test_logits_from_a_folder(one_engine, saved, kind):
    folder, expected_logits = saved(kind)
    assert_near(load(folder, one_engine).logits(TOKENS), expected_logits(TOKENS).numpy())


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.conversions])
def test_logits_from_each_form_of_gguf(one_engine, saved, tmp_path, kind):
    folder, expected_logits = saved(kind)
    if KINDS[kind].model_type == "phi3":  # without this the converter wants a SentencePiece file
        edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    paths = [
        converter.convert(folder, tmp_path / f"converted-{index}.gguf", *flags)
        for index, flags in enumerate(KINDS[kind].conversions)
    ]
    for index, change in enumerate(KINDS[kind].rewrites):
        paths.append(decoders.rewritten(paths[0], tmp_path / f"rewritten-{index}.gguf", change))
    expected = expected_logits(TOKENS).numpy()
    for path in paths:
        assert_near(load(path, one_engine).logits(TOKENS), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_text_after_a_longer_a_forked_and_a_repeated_prompt_and_in_a_batch(
    one_engine, saved, kind
):
    folder, expected_logits = saved(kind)
    model, options = load(folder, one_engine), {"max_tokens": 4, "logprobs": 0}

    def answer_to(prompt):
        answer = model.generate(prompt, **options)
        assert_greedy(answer, prompt, 4, expected_logits)
        return answer

    longer = TOKENS + answer_to(TOKENS).tokens + OTHER_TOKENS[:10]
    assert answer_to(longer).cached_tokens >= len(TOKENS)
    forked = longer[:19] + OTHER_TOKENS[10:20]
    answer_to(forked)
    answer_to(forked)
    batch = [longer, OTHER_TOKENS[20:], longer[:17] + OTHER_TOKENS[:9]]
    for prompt, answer in zip(batch, model.generate_batch(batch, **options), strict=True):
        assert_greedy(answer, prompt, 4, expected_logits)


@pytest.mark.thorough
def test_shared_keys_in_a_window_whose_old_pages_are_given_up(one_engine, tmp_path):
    """Only a long context gives the window a pool of its own, and this prompt overruns that."""
    changes = {"sliding_window": 20, "max_position_embeddings": 1024}
    folder = decoders.tiny_decoder(tmp_path, "gemma4", sizes=decoders.DISTINCT_SIZES, **changes)
    model, reference = load(folder, one_engine), decoders.reference(folder).requires_grad_(False)
    first = np.random.default_rng(2).integers(3, 260, 641).tolist()
    for prompt in (first, first[:-3] + OTHER_TOKENS[:3]):
        answer = model.generate(prompt, max_tokens=3, logprobs=0)
        assert_greedy(answer, prompt, 3, lambda ids: reference(torch.tensor([ids])).logits[0])
    assert answer.cached_tokens == 638
