"""From tokens to pieces of text, and where an answer stops."""

import random

import pytest

from lapilli.generate.text import TextStream
from tests.text import vocabularies
from tests.text.vocabularies import gguf_tokenizer, load, save


@pytest.fixture(scope="module")
def tokenizer():
    return gguf_tokenizer({"<|im_start|>": 3, "<|im_end|>": 3, "<pad>": 3})


def pieces(tokenizer, text, stop=()):
    stream = TextStream(tokenizer, [0], 99, stop)
    tokens = tokenizer.encode(text + "<|im_end|>")
    deltas = [stream.take(token) for token in tokens if not stream.finish_reason]
    return [delta.text for delta in deltas if delta.text]


def joined(stream, tokens):
    return "".join(stream.take(token).text for token in tokens)


def test_a_stream_gives_whole_characters(tokenizer):
    assert pieces(tokenizer, "a🌋é") == ["a", "🌋", "é"]


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("one two three", "o th", "one tw"),
        ("one two", "two!", "one two"),
        ("a<|im_start|>b", "<|im_start|>", "a"),
        ("a\n<|im_start|>x\n<|im_start|>user", "\n<|im_start|>user", "a\nx"),
        ("a<pad><|im_start|>b", "<pad><|im_start|>", "a"),
        ("a<|im_start|>b", "start", "ab"),  # a part of a control token's name is not in the text
        ("xa<pad>b", "ab", "x"),
    ],
)
def test_nothing_of_a_stop_string_is_given(tokenizer, text, stop, expected):
    assert "".join(pieces(tokenizer, text, [stop])) == expected


def test_the_pieces_of_any_tokens_join_to_the_librarys_text(tmp_path):
    backend, draw = vocabularies.byte_level_json(), random.Random(0)
    tokenizer = load(save(tmp_path, backend))[0]
    for _ in range(200):
        tokens, stream = draw.choices(range(400), k=8), TextStream(tokenizer, [0], 8)
        assert joined(stream, tokens) == stream.text == backend.decode(tokens)


def test_sentencepieces_space_is_dropped_only_at_the_start_of_a_text(tmp_path):
    tokenizer = load(save(tmp_path, vocabularies.sentencepiece_json()))[0]
    start, *tokens = tokenizer.encode("the lava")
    for prompt, expected in (([start], "the lava"), ([start, *tokens], " the lava")):
        assert joined(TextStream(tokenizer, prompt, 9), tokens) == expected
