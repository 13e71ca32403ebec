"""Gemma 4's calls. They are like JSON, but keys are bare, and a token quotes a string unescaped.

<|tool_call>call:get_weather{city:<|"|>Paris<|"|>,days:3}<tool_call|>
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from lapilli.generate.text import lark as grammars
from lapilli.generate.text.answer import AnswerRules, Thinking
from lapilli.generate.text.formats import base
from lapilli.generate.text.lark import Lark, quoted
from lapilli.generate.text.reader import MalformedError, Reader, Reading
from lapilli.generate.text.tools import Tool, literal_value

_QUOTE = '<|"|>'
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_KEY_ENDS = (":", "{", "}", ",")


class Gemma4(base.Format):
    name = "Gemma 4"
    opener, closer, inner_markers = "<|tool_call>", "<tool_call|>", (_QUOTE,)
    thinking = (Thinking("<|channel>", "<channel|>", "thought\n"),)

    def matches(self, added_tokens: Collection[str]) -> bool:
        return f"{self.opener}call:" in self.template

    def read_calls(self, reader: Reader, rules: AnswerRules) -> Reading[list[base.Call]]:
        yield from reader.expect("call:")
        name, marker = yield from reader.until("{", self.closer)
        reader.position -= len(marker)
        if marker != "{":
            raise MalformedError
        return [(name.strip(), (yield from self._read_value(reader)))]

    def _read_value(self, reader: Reader) -> Reading[Any]:
        start = yield from reader.accept_after_space(_QUOTE, "{", "[")
        if start == _QUOTE:
            text, marker = yield from reader.until(_QUOTE)
            if not marker:
                raise MalformedError
            return text
        if not start:
            return literal_value((yield from reader.literal()))
        end, items = "}" if start == "{" else "]", []
        while not (yield from reader.accept_after_space(end)):
            key = (yield from self._read_key(reader)) if start == "{" else None
            items.append((key, (yield from self._read_value(reader))))
            if (yield from reader.peek()) != end:
                yield from reader.expect(",")
        return dict(items) if start == "{" else [value for _, value in items]

    def _read_key(self, reader: Reader) -> Reading[str]:
        if (yield from reader.peek()) in ('"', _QUOTE[0]):
            key = yield from self._read_value(reader)
            yield from reader.expect(":")
            return str(key)
        key, marker = yield from reader.until(*_KEY_ENDS, self.closer)
        if marker != ":":
            reader.position -= len(marker)
            raise MalformedError
        return str(key.strip())

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        schema = {"type": "object", **tool.parameters}
        return f"{quoted('call:')} {quoted(tool.name)} {_value(lark, tool, schema)}"


def _value(lark: Lark, tool: Tool, schema: Any) -> str:
    def body() -> str:
        return " | ".join(_branch(lark, tool, each) for each in grammars.branches(tool, schema))

    return lark.recursive_rule((tool.name, json.dumps(schema)), body)


def _branch(lark: Lark, tool: Tool, schema: Any) -> str:
    """What cannot be said in Gemma's notation is left to JSON, which the parser reads too."""
    quote, keywords = lark.markup(_QUOTE), grammars.keywords(schema)
    kind = schema.get("type") if isinstance(schema, Mapping) else None
    if grammars.is_bare_string(schema):
        return f"{quote} {lark.through(_QUOTE, string=schema)}"
    if choices := grammars.string_choices(schema):
        return f"{quote} {lark.one_of(map(quoted, choices))} {quote}"
    if schema is True or (schema is not False and not keywords):
        types = ["string", "number", "boolean", "null", "array", "object"]
        return _value(lark, tool, {"type": types})
    if kind == "array" and keywords <= _ARRAY_KEYWORDS:
        item = _value(lark, tool, schema.get("items", True))
        least, most = grammars.counts(schema, "Items")
        if most == 0:
            return '"[" "]"'
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        later = "" if most == 1 else f'("," {item}){more}'
        return f'"[" ({item} {later}){"" if least else "?"} "]"'
    if kind == "object" and keywords <= grammars.OBJECT_KEYWORDS:
        members = grammars.members(tool, schema)
        if not members and schema.get("additionalProperties", "properties" not in schema):
            value = _value(lark, tool, schema.get("additionalProperties", True))
            member = f'/[a-zA-Z0-9_.-]+/ ":" {value}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # The template sorts keys, so that is the order in which the model has learnt them.
        items = [
            (f"{_key(lark, key)} {_value(lark, tool, value)}", required)
            for key, value, required in sorted(members, key=lambda member: member[0].lower())
        ]
        return f'"{{" {lark.sequence(items, ",")} "}}"'
    return lark.json_part(tool, schema)


def _key(lark: Lark, key: str) -> str:
    is_bare = key == key.strip() and not set(key) & {*_KEY_ENDS, '"', _QUOTE[0]}
    return quoted(f"{key}:" if is_bare else f"{json.dumps(key)}:")
