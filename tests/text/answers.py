"""The text side of a model with a family's real template, without the model."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

from lapilli.generate.text import PromptBuilder, TextStream
from lapilli.generate.text.parser import AnswerParser
from tests.models import scripted

FORMS = list(scripted.FAMILIES)
ONE_CALL = ("harmony", "llama3")  # these models make one call in an answer
GRANITE = scripted.Family("", "<|end_of_text|> <|start_of_role|> <|end_of_role|> <|tool_call|>")
QUESTION = [{"role": "user", "content": "What is the weather?"}]
VOCAB_SIZE = 288


def tool(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": f"Runs {name}.", "parameters": parameters | more}
    return {"type": "function", "function": function}


def named(name):
    return {"type": "function", "function": {"name": name}}


WEATHER = tool("get_weather", {"city": {"type": "string"}, "days": {"type": "integer"}}, ["city"])
CLOCK = tool("get_time", {})
TOOLS = [WEATHER, CLOCK]


class Parsed(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: list = []  # noqa: RUF012


@functools.cache
def tokenizer(form, template=None, source=None):
    source = scripted.template(template) if template else source
    with tempfile.TemporaryDirectory() as folder:
        return scripted.tokenizer(Path(folder), form, source)


def build(tokenizer, messages=QUESTION, **options):
    return PromptBuilder(tokenizer, 2**16, VOCAB_SIZE, **options).build(messages)


def prompt_text(tokenizer, messages=QUESTION, **options):
    return b"".join(map(tokenizer.token_bytes, build(tokenizer, messages, **options).ids)).decode()


def joined(deltas):
    return Parsed(
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.text for delta in deltas),
        [(call.name, call.arguments) for delta in deltas for call in delta.tool_calls],
    )


def parse_pieces(answer_format, pieces, is_cut=False):
    """A piece that is the name of a special marker stands for that token."""
    parser, deltas = AnswerParser(answer_format), []
    for piece in pieces:
        parser.feed(piece, is_special=piece in answer_format.special)
        deltas.append(parser.answer.take_delta())
    parser.finish(is_cut=is_cut)
    return joined([*deltas, parser.answer.take_delta()])


def parse_tokens(tokenizer, prompt, tokens, max_tokens=2**20, stop=()):
    """Return the answer and its finish reason. An end token follows the tokens."""
    stream = TextStream(tokenizer, prompt.ids, max_tokens, stop, None, prompt.answer_format)
    tokens = [*tokens, min(tokenizer.end_tokens)]
    deltas = [stream.take(token) for token in tokens if not stream.finish_reason]
    return joined(deltas), stream.finish_reason


def parse(form, written, **options):
    ours = tokenizer(form)
    return parse_tokens(ours, build(ours, **{"tools": TOOLS} | options), ours.encode(written))[0]
