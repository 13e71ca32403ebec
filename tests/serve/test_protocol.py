"""The real `openai` client against a real process. transformers says what the answers are."""

import json
import math

import numpy as np
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.manual import example
from tests.models import decoders
from tests.serve.calls import CONTEXT, KEY, NO_END, call, complete
from tests.text import schemas

TOKENIZER = decoders.byte_tokenizer()
HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = {str(TOKENIZER.token_to_id(letter)): 100 for letter in "uvwxyz"}  # so, whole characters


def chat(server, messages=HELLO, **options):
    options = {"temperature": 0, "max_completion_tokens": 12} | options
    return server.client.chat.completions.create(model="tiny", messages=messages, **options)


def test_a_completion_is_transformers_text(server, decoder):
    prompts = ["The first", "and a second, which is longer"]
    ids = [TOKENIZER.encode(prompt).ids for prompt in prompts]
    expected = [TOKENIZER.decode(decoders.greedy(decoder, each, 12)) for each in ids]
    for given in (prompts, ids):
        answer = complete(server, given)
        assert [(c.text, c.finish_reason) for c in answer.choices] == [
            (text, "length") for text in expected
        ]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
            sum(map(len, ids)),
            24,
        )
    assert complete(server, prompts[0], echo=True).choices[0].text == prompts[0] + expected[0]


def test_a_chat_is_the_same_whole_streamed_and_in_parts(server, decoder):
    ids = TOKENIZER.encode("user: Hello</s>assistant:").ids
    expected, whole = TOKENIZER.decode(decoders.greedy(decoder, ids, 12)), chat(server)
    assert (whole.choices[0].message.content, whole.usage.total_tokens) == (expected, len(ids) + 12)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    *chunks, last = chat(server, parts, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(ids), 12)


def test_usage_counts_the_guesses_that_were_taken(server):
    usage = complete(server, [9] * 20, max_tokens=8, logit_bias={"9": 100}).usage
    assert usage.completion_tokens_details.accepted_prediction_tokens == 7


def test_usage_counts_the_prompts_cached_tokens(server):
    prompt = list(range(200, 100, -1))
    first, again = (complete(server, prompt, n=2, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert (again.prompt_tokens, again.prompt_tokens_details.cached_tokens) == (100, 99)


def test_a_control_tokens_text_stops_it(server):
    (choice,) = complete(server, logit_bias={"1": 100}, stop="<s>").choices
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_logprobs_are_the_models(server, decoder):
    ids = TOKENIZER.encode("user: Hello</s>assistant:").ids
    logits = decoders.logits(decoder, ids + decoders.greedy(decoder, ids, 12))[len(ids) - 1 : -1]
    expected = torch.tensor(logits).log_softmax(1).topk(3).values.numpy()
    content = chat(server, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    found = [[other.logprob for other in each.top_logprobs] for each in content]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    plain = complete(server, ids, logprobs=0).choices[0].logprobs
    np.testing.assert_allclose(plain.token_logprobs, expected[:, 0], atol=1e-3)
    assert plain.tokens == [each.token for each in content]


def test_an_echo_has_the_prompts_logprobs_also_when_it_is_cached(server, decoder):
    ids = TOKENIZER.encode("A prompt to score").ids
    whole = ids + decoders.greedy(decoder, ids, 1)
    expected = torch.tensor(decoders.logits(decoder, ids)).log_softmax(1)
    complete(server, ids, max_tokens=1)
    # This is the request that lm-evaluation-harness makes.
    asked = {"prompt": [ids, ids[:5]], "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    long, short = (choice.logprobs for choice in complete(server, **asked).choices)
    assert (long.token_logprobs[0], long.top_logprobs[0], len(short.tokens)) == (None, None, 6)
    own = expected[range(len(ids)), whole[1:]]
    np.testing.assert_allclose(long.token_logprobs[1:], own, atol=1e-3)
    best = [max(each.values()) for each in long.top_logprobs[1:]]
    np.testing.assert_allclose(best, expected.max(1).values, atol=1e-3)
    chunks = complete(server, ids, max_tokens=0, logprobs=0, echo=True, stream=True)
    (first,), (last,) = (chunk.choices for chunk in chunks)
    assert (first.text, last.finish_reason) == ("A prompt to score", "length")
    np.testing.assert_allclose(first.logprobs.token_logprobs[1:], own[:-1], atol=1e-3)


def test_an_echo_has_an_entry_for_an_end_token(server):
    """lm-evaluation-harness drops the last entry, which must not be the prompt's."""
    (choice,) = complete(server, "xy", echo=True, logprobs=1, logit_bias={"2": 100}).choices
    assert (choice.text, choice.logprobs.tokens) == ("xy", ["<s>", "x", "y", "</s>"])


def test_offsets_are_places_in_the_text(server):
    (echo,) = complete(server, "x€y</s>ab", echo=True, logprobs=0, max_tokens=1).choices
    assert echo.logprobs.text_offset == [0, 0, 1, 1, 1, 2, 3, 7, 9]
    # The penalty makes it write each of these tokens once, in the order of their biases.
    tokens = TOKENIZER.encode("x€y", add_special_tokens=False).ids
    bias = {str(token): 100 - 15 * rank for rank, token in enumerate(tokens)}
    options = {"logit_bias": bias, "extra_body": {"repetition_penalty": 100}, "logprobs": 0}
    (choice,) = complete(server, max_tokens=5, **options).choices
    assert (choice.text, choice.logprobs.text_offset) == ("x€y", [0, 1, 1, 1, 2])


def test_tokenizing_takes_both_dialects_and_is_undone(server):
    text = "ab é</s>"
    ids = TOKENIZER.encode(text, add_special_tokens=False).ids
    for asked, expected in [
        ({"content": text}, ids),
        ({"content": text, "add_special": True}, [1, *ids]),
        ({"prompt": text}, [1, *ids]),
        ({"prompt": text, "add_special_tokens": False}, ids),
    ]:
        assert call(server, "/tokenize", asked)[1]["tokens"] == expected
    pieces = call(server, "/tokenize", {"content": text, "with_pieces": True})[1]["tokens"]
    assert [each["piece"] for each in pieces] == ["ab", " ", [0xC3], [0xA9], "</s>"]
    assert call(server, "/detokenize", {"tokens": ids})[1] == {"content": text, "prompt": text}
    assert call(server, "/tokenizer_info")[1] == {"bos_token": "<s>", "eos_token": "</s>"}
    assert (
        call(server, "/tokenize", {})[0] == call(server, "/detokenize", {"tokens": [260]})[0] == 400
    )


def test_reranking_is_the_sigmoid_of_sentence_transformers_logits(server, reranker):
    texts = ["a cat", "", *(f"{c} {d}" for c in "abcdef" for d in "uvwxyz")]
    logits = CrossEncoder(reranker, device="cpu").predict([("a dog", text) for text in texts])
    expected = 1 / (1 + np.exp(-logits))
    asked = {"query": "a dog", "documents": [{"text": texts[0]}, *texts[1:]]}
    results = call(server, "/v1/rerank", asked)[1]["results"]
    order, scores = ([each[key] for each in results] for key in ("index", "relevance_score"))
    assert [each["document"]["text"] for each in results] == [texts[index] for index in order]
    assert (sorted(order), scores) == (list(range(len(texts))), sorted(scores, reverse=True))
    np.testing.assert_allclose(scores, expected[order], atol=1e-5)
    best = call(server, "/v1/rerank", asked | {"top_n": 1, "return_documents": False})[1]
    assert best["results"] == [{"index": order[0], "relevance_score": scores[0]}]
    for path in ("/rerank", "/v2/rerank"):
        assert call(server, path, asked)[1]["results"] == results


def test_a_stop_string_ends_the_answer_and_is_never_streamed(server):
    options = {"logit_bias": LETTERS, "temperature": 2, "seed": 1}
    text = complete(server, **options).choices[0].text
    chunks = list(complete(server, stop=[text[6:9]], stream=True, **options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[6:9])]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_seed_repeats_and_the_choices_differ(server):
    first, again, other = (
        [c.text for c in complete(server, temperature=1.5, top_p=0.95, seed=seed, n=4).choices]
        for seed in (5, 5, 50)
    )
    assert first == again
    assert len({*first, *other}) == 8


def test_the_penalties_are_openais(server, decoder):
    ids, bias = TOKENIZER.encode("ab").ids, np.zeros(260)
    bias[list(map(int, LETTERS))], made = 100, []
    model = decoders.reference(decoder)
    for _ in range(12):
        counts = np.bincount(made, minlength=260) if made else np.zeros(260)
        logits = model(torch.tensor([ids + made])).logits[0, -1].detach().numpy()
        made.append(int(np.argmax(logits + bias - 1.5 * counts - 0.5 * (counts > 0))))
    text = complete(server, logit_bias=LETTERS, frequency_penalty=1.5, presence_penalty=0.5)
    assert text.choices[0].text == TOKENIZER.decode(made)
    assert text.choices[0].text != complete(server, logit_bias=LETTERS).choices[0].text


def test_an_answer_fits_its_schema(server):
    fields = {"hot": {"type": "boolean"}, "rock": {"enum": ["basalt", "tuff"]}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": False}
    form = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": schema | {"type": "object"}},
    }
    (choice,) = chat(server, response_format=form, max_completion_tokens=200).choices
    assert json.loads(choice.message.content) in [
        {"hot": hot, "rock": rock} for hot in (True, False) for rock in ("basalt", "tuff")
    ]
    assert choice.finish_reason == "stop"


def test_no_tokens_is_an_empty_answer(server):
    assert complete(server, max_tokens=0, logit_bias=NO_END).choices[0].text == ""


def test_embeddings_are_sentence_transformers(server, encoder):
    texts, create = (
        ["a cat", "", *(f"text {c * 3}" for c in "abcd" * 10)],
        server.client.embeddings.create,
    )
    expected = SentenceTransformer(encoder, device="cpu").encode(texts)
    for form in (openai.omit, "float"):  # left to itself, the client asks for base64
        answer = create(model="encoder", input=texts, encoding_format=form)
        np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)
    short = create(model=encoder, input=texts[0], dimensions=8)
    cut = expected[0, :8] / np.linalg.norm(expected[0, :8])
    np.testing.assert_allclose(short.data[0].embedding, cut, atol=1e-5)
    assert short.usage.prompt_tokens == 6


def test_the_models_are_listed(server, decoder, encoder, reranker):
    assert [model.id for model in server.client.models.list()] == [decoder, encoder, reranker]
    assert server.client.models.retrieve("tiny").id == decoder
    with pytest.raises(openai.NotFoundError, match="no model 'gpt-4o'"):
        server.client.completions.create(model="gpt-4o", prompt="a")


TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
BAD_SCHEMA, CHAIN = (
    {"type": "json_schema", "json_schema": {"schema": schema}}
    for schema in ({"type": "rock"}, schemas.chain(1000))
)


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("chat/completions", {"messages": HELLO, "tools": [TOOL]}, "tools: the chat template"),
        ("chat/completions", {"messages": HELLO, "mirostat": 2}, "lacks the field `mirostat`"),
        ("chat/completions", {"messages": HELLO, "tools": [{"name": "f"}]}, '"function": {"name"'),
        ("responses", {"input": "a", "tools": [TOOL]}, 'tool is {"type": "function", "name"'),
        ("chat/completions", {"messages": [IMAGE]}, "image_url"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": HELLO, "temperature": -1}, "temperature"),
        ("chat/completions", {"messages": HELLO, "response_format": BAD_SCHEMA}, "rock"),
        ("completions", {"prompt": "a", "response_format": CHAIN}, "response_format's schema has"),
        ("chat/completions", {"messages": HELLO, "model": "encoder"}, "cannot generate"),
        ("completions", {"prompt": "a", "suffix": "b"}, "`suffix`"),
        ("completions", {"prompt": "a", "top_p": math.nan}, "NaN"),
        ("completions", {"prompt": "a", "logit_bias": {"260": 1}}, "vocabulary has 260"),
        ("completions", {"prompt": [999]}, "vocabulary has 260"),
        ("completions", {"prompt": "x" * CONTEXT}, "the context holds"),
        ("completions", {"prompt": "\ud800"}, "no character"),
        ("completions", b"{", "not JSON"),
        ("completions", b"[" * 50000, "not JSON"),
        ("completions", b"[" * 70000, "over 65,536 arrays and objects"),
        ("completions", {"prompt": '"' + "[" * 70000}, "the context holds"),
        ("completions", b"\xff", "not JSON"),
        ("embeddings", {"input": "a " * 99}, "longer than 32 tokens"),
        ("embeddings", {"input": "a" * 70000}, "longer than 65,536 characters"),
        ("embeddings", {"input": [[1, 2]]}, "must be text"),
        ("embeddings", {"input": "\ud800"}, "lone surrogate"),
        ("rerank", {"query": "a", "documents": ["b", "c " * 99]}, "document 1 together are longer"),
        ("rerank", {"query": "a", "documents": ["\ud800"]}, "lone surrogate"),
        ("rerank", {"query": "a", "documents": []}, "documents"),
        ("rerank", {"query": "a", "documents": ["b"], "model": "tiny"}, "cannot rerank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_the_cause(server, path, body, said):
    status, answer = call(server, f"/v1/{path}", body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert said in answer["error"]["message"]


def test_fields_that_ask_for_nothing_are_taken(server):
    idle = {"tools": [], "user": "me", "stop": None, "store": False}
    idle["extra_body"] = {"cache_prompt": True, "keep_alive": "5m"}
    assert chat(server, **idle).choices == chat(server).choices


def test_an_unknown_path_has_openais_form_too(server):
    status, answer = call(server, "/v1/images", {})
    assert (status, answer["error"].keys()) == (404, {"message", "type", "param", "code"})


def test_the_manuals_example(server):
    names = {"SmolLM2-135M-Instruct": "tiny", "all-MiniLM-L6-v2": "encoder", "none": KEY}
    exec(example("serve.md", names | {"http://127.0.0.1:8000": server.url}), made := {})
    assert (made["answer"].object, len(made["vector"].embedding)) == ("chat.completion", 32)
    assert made["message"].usage.output_tokens <= 20
