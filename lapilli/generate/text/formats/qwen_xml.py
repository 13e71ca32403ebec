"""The XML of Qwen3-Coder, and of Qwen3.5 and later. A value is bare text, typed by its schema.

<tool_call>
<function=get_weather>
<parameter=city>
Paris
</parameter>
</function>
</tool_call>
"""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from lapilli.generate.text.answer import AnswerRules
from lapilli.generate.text.formats import base
from lapilli.generate.text.lark import (
    STRING_KEYWORDS,
    Lark,
    branches,
    counts,
    is_bare_string,
    keywords,
    quoted,
    string_choices,
)
from lapilli.generate.text.reader import MalformedError, Reader, Reading
from lapilli.generate.text.tools import Tool, bare_value, literal_value

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_CONSTRAINED_END = f"\n{_END_PARAMETER}\n"  # the only end of a value under a grammar
_VALUE_ENDS = (_END_PARAMETER, f"\n{_PARAMETER}", f"\n{_END_FUNCTION}")
# The templates write these values as Python does, and the models also as JSON does.
_WORDS = {"null": ["null", "None"], "boolean": ["true", "false", "True", "False"]}


class QwenXml(base.Format):
    name = "Qwen's XML"
    opener, closer, separator = "<tool_call>", "</tool_call>", "\n"
    inner_markers = (_FUNCTION, _END_FUNCTION, _PARAMETER, _END_PARAMETER)
    bare_openers = (_FUNCTION,)

    def matches(self, added_tokens: Collection[str]) -> bool:
        return all(marker in self.template for marker in (self.opener, _FUNCTION, _PARAMETER))

    def read_calls(self, reader: Reader, rules: AnswerRules) -> Reading[list[base.Call]]:
        calls: list[base.Call] = []
        while (yield from reader.accept_after_space(_FUNCTION)):
            name = yield from _read_name(reader)
            tool, arguments = rules.tools.get(name, Tool(name, {})), {}
            is_constrained = rules.constrains_calls and (rules.required or tool.strict)
            while (yield from reader.expect(_PARAMETER, _END_FUNCTION)) == _PARAMETER:
                key = yield from _read_name(reader)
                if is_constrained:
                    arguments[key] = yield from _read_constrained_value(reader, tool, key)
                else:
                    unread = tool.properties.keys() - {key, *arguments}
                    arguments[key] = tool.typed(key, (yield from self._read_value(reader, unread)))
            calls.append((name, arguments))
        return calls

    def _read_value(self, reader: Reader, unread: Collection[str]) -> Reading[str]:
        """A value may hold tags, and may lack its own closer. What follows a tag decides."""
        start = reader.position
        while marker := (yield from reader.until(*_VALUE_ENDS))[1]:
            after = reader.position
            end = after - len(marker)
            if marker == _END_PARAMETER:
                ends = bool((yield from reader.accept_after_space(_PARAMETER, _END_FUNCTION)))
            elif marker.endswith(_PARAMETER):
                ends = bool((yield from reader.accept(*(f"{key}>" for key in unread))))
            else:
                ends = bool((yield from reader.accept_after_space(self.closer)))
            reader.position = end if ends and marker != _END_PARAMETER else after
            if ends:
                text = reader.text[start:end].removeprefix("\n")
                return text.removesuffix("\n") if marker == _END_PARAMETER else text
        raise MalformedError

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        def other_value(schema: Any) -> str:
            words = _WORDS.get(str(schema["type"])) if _is_any_of_its_type(schema) else None
            if choices := words or string_choices(schema):
                return " | ".join(quoted(choice + _CONSTRAINED_END) for choice in choices)
            return f"{lark.json_part(tool, schema)} {quoted(_CONSTRAINED_END)}"

        def argument(key: str, schema: Any) -> str:
            strings, others = _split_branches(tool, schema)
            values = [lark.through(_CONSTRAINED_END, string=each) for each in strings]
            if not any(keywords(each) == {"type"} for each in strings):  # that takes any value
                values += map(other_value, others)
            return rf'{quoted(_PARAMETER)} {key} ">\n" {lark.one_of(values)}'

        arguments = lark.keyword_arguments(tool, argument, "/[a-zA-Z0-9_.-]+/")
        head, tail = f"\n{_FUNCTION}{tool.name}>\n", f"{_END_FUNCTION}\n"
        return f"{quoted(head)} {arguments} {quoted(tail)}"


def _read_name(reader: Reader) -> Reading[str]:
    name, marker = yield from reader.until(">", "\n")
    if marker != ">":
        raise MalformedError
    return name.strip()


def _split_branches(tool: Tool, schema: Any) -> tuple[list[Any], list[Any]]:
    """Return a value's alternatives: the strings that are written bare, and all the others."""
    if schema is not False and not keywords(schema):
        return [{"type": "string"}], [{"type": ["number", "boolean", "null", "array", "object"]}]
    options = branches(tool, schema)
    strings = [each for each in options if is_bare_string(each)]
    if any(_is_limited_json(each) for each in options if each not in strings):
        # The parser could not tell whether a text such as 123 came from the pattern or as JSON.
        strings = [each for each in strings if "pattern" not in each]
    return strings, [each for each in options if each not in strings]


def _is_any_of_its_type(schema: Any) -> bool:
    """Whether a schema takes every value of its type, which is not a string."""
    limits = keywords(schema)
    return "type" in limits and limits <= STRING_KEYWORDS and schema["type"] != "string"


def _is_limited_json(schema: Any) -> bool:
    return not _is_any_of_its_type(schema) and not string_choices(schema)


def _takes_any_text_of(length: int, schema: Any) -> bool:
    least, most = counts(schema, "Length")
    has_pattern = "pattern" in schema or "format" in schema
    return not has_pattern and least <= length and (most is None or length <= most)


def _read_constrained_value(reader: Reader, tool: Tool, key: str) -> Reading[Any]:
    """Read a value that the grammar allowed, as an alternative of its schema that it fits."""
    yield from reader.accept("\n")
    text, _ = yield from reader.until(_CONSTRAINED_END)
    strings, others = _split_branches(tool, tool.schema_of(key))
    if any(text in string_choices(each) for each in others):
        return text
    if not strings:
        return literal_value(text)
    unlimited = [tool.types(each) for each in others if _is_any_of_its_type(each)]
    value = bare_value(text, {"string"}.union(*unlimited))
    is_string = any(_takes_any_text_of(len(text), each) for each in strings)
    if isinstance(value, str) and not is_string and any(map(_is_limited_json, others)):
        with suppress(ValueError):  # it is a string with a format
            return json.loads(text)
    return value
