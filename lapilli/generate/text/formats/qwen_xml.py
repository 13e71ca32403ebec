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
from typing import Any

from lapilli.generate.text.answer import AnswerRules
from lapilli.generate.text.formats import base
from lapilli.generate.text.lark import (
    Lark,
    branches,
    is_free_string,
    keywords,
    quoted,
    string_choices,
)
from lapilli.generate.text.reader import MalformedError, Reader, Reading
from lapilli.generate.text.tools import Tool

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_HELD_END = f"\n{_END_PARAMETER}\n"  # the only end of a value under a grammar
_VALUE_ENDS = (_END_PARAMETER, f"\n{_PARAMETER}", f"\n{_END_FUNCTION}")


class QwenXml(base.Format):
    name = "Qwen's XML"
    opener, closer, separator = "<tool_call>", "</tool_call>", "\n"
    inner_markers = (_FUNCTION, _END_FUNCTION, _PARAMETER, _END_PARAMETER)
    lax_openers = (_FUNCTION,)

    def matches(self, added_tokens: Collection[str]) -> bool:
        return all(marker in self.template for marker in (self.opener, _FUNCTION, _PARAMETER))

    def read_calls(self, reader: Reader, rules: AnswerRules) -> Reading[list[base.Call]]:
        calls: list[base.Call] = []
        while (yield from reader.accept_after_space(_FUNCTION)):
            name = yield from _read_name(reader)
            tool, arguments = rules.tools.get(name, Tool(name, {})), {}
            is_held = rules.constrains_calls and (rules.required or tool.strict)
            while (yield from reader.expect(_PARAMETER, _END_FUNCTION)) == _PARAMETER:
                key = yield from _read_name(reader)
                if is_held:
                    arguments[key] = yield from _read_held_value(reader, tool, key)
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
        def value(schema: Any) -> str:
            if is_free_string(schema):
                return lark.through(_HELD_END, lengths=schema)
            if choices := string_choices(schema):
                return " | ".join(quoted(choice + _HELD_END) for choice in choices)
            return f"{lark.json_part(tool, schema)} {quoted(_HELD_END)}"

        def argument(key: str, schema: Any) -> str:
            values = [*map(value, _writable_branches(tool, schema))]
            return rf'{quoted(_PARAMETER)} {key} ">\n" {lark.one_of(values)}'

        arguments = lark.keyword_arguments(tool, argument, "/[a-zA-Z0-9_.-]+/")
        head, tail = f"\n{_FUNCTION}{tool.name}>\n", f"{_END_FUNCTION}\n"
        return f"{quoted(head)} {arguments} {quoted(tail)}"


def _read_name(reader: Reader) -> Reading[str]:
    name, marker = yield from reader.until(">", "\n")
    if marker != ">":
        raise MalformedError
    return name.strip()


def _writable_branches(tool: Tool, schema: Any) -> list[Any]:
    """Return the alternatives for a value. Where one is any text, that covers all the others."""
    if schema is not False and not keywords(schema):
        return [{"type": "string"}]
    options = branches(tool, schema)
    texts = [each for each in options if is_free_string(each)]
    return texts[:1] or options


def _read_held_value(reader: Reader, tool: Tool, key: str) -> Reading[Any]:
    """Read a value as the grammar wrote it. A string with a pattern or a format is in JSON."""
    yield from reader.accept("\n")
    text, _ = yield from reader.until(_HELD_END)
    options = _writable_branches(tool, tool.schema_of(key))
    if any(text in string_choices(each) for each in options):
        return text
    if not is_free_string(options[0]):
        return json.loads(text)
    others = [each for each in branches(tool, tool.schema_of(key)) if not is_free_string(each)]
    # The grammar took any text, so that may pass for another type only if that has no limits.
    return tool.typed(key, text) if all(keywords(each) <= {"type"} for each in others) else text
