"""JSON schemas: what they allow, and the limits that keep one from harming the process."""

import json

import numpy as np
import pytest

import lapilli as lp
from lapilli.generate.text import schemas as limits
from tests.text import schemas
from tests.text.vocabularies import gguf_tokenizer, pieces

SIZE = 300  # padded, as a model's logits are


@pytest.fixture(scope="module")
def tokenizer():
    return gguf_tokenizer({"<|im_end|>": 3, "<eos>": 3, "<pad>": 3, "[PAD]x": 5, "<think>": 4})


def allowed_after(tokenizer, schema, text):
    constraint = tokenizer.grammar(schema, SIZE).start()
    for token in tokenizer.encode(text):
        constraint.take(token)
    bits = np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")
    return set(pieces(tokenizer, np.flatnonzero(bits).tolist()))


def test_any_end_token_may_follow_a_whole_value_and_no_token_without_text_comes_inside(tokenizer):
    schema = {"anyOf": [{"type": "string"}, {"enum": [1, 12]}]}
    assert allowed_after(tokenizer, schema, "1") == {"2", "<|im_end|>", "<eos>"}
    inside = allowed_after(tokenizer, json.dumps(schema), '"')
    assert {name for name in inside if len(name) != 1} == {"<think>"}


def test_large_and_recursive_schemas_within_the_limits_work(tokenizer):
    assert allowed_after(tokenizer, schemas.chain(200), "") == {"t", "f"}
    tree = {"type": "array", "items": {"$ref": "#"}}
    assert allowed_after(tokenizer, tree, "[[[") == {"[", "]", " "}
    endless = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
    assert allowed_after(tokenizer, endless, '"a') == {"a"}


def circular():
    schema = {}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("schema", "error", "words"),
    [
        (schemas.chain(1000), lp.LimitError, r"1,001 different targets of \$ref; the limit is 512"),
        (schemas.nested(2000), lp.LimitError, "nested deeper"),
        ('{"items":' * 5000, lp.LimitError, "nested deeper"),
        (circular(), lp.LimitError, "nested deeper"),
        ({"const": "a" * 2**18}, lp.LimitError, "characters; the limit is 262,144"),
        (schemas.chain(300, lambda link: schemas.nested(60, link)), lp.LimitError, "too complex"),
        (schemas.slow(), lp.LimitError, "too complex: it takes over 1 second"),
        ({"$ref": "#"}, lp.ArgumentError, "no value fits"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, lp.ArgumentError, "uniqueItems"),
        ({"const": "\ud800"}, lp.ArgumentError, "not JSON"),
        ([], lp.ArgumentError, "must be a JSON object"),
    ],
    ids=lambda value: "",
)
def test_a_schema_past_a_limit_is_an_error(tokenizer, schema, error, words):
    with pytest.raises(error, match=words):
        tokenizer.grammar(schema, SIZE)


def test_a_schema_whose_masks_take_too_long_fails_all_its_answers(tokenizer, monkeypatch):
    grammar = tokenizer.grammar(schemas.chain(200), SIZE)
    monkeypatch.setattr(limits, "MASK_SECONDS", -1)
    grammar.start().allowed()
    with pytest.raises(lp.LimitError, match="50 ms a token"):
        grammar.start().allowed()
