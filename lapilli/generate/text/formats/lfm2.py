"""LFM2's list of calls in Python's notation. It is only parsed, and never run.

<|tool_call_start|>[get_weather(city="Paris", days=3)]<|tool_call_end|>
"""

import json
from collections.abc import Collection, Sequence
from typing import Any

from lapilli.generate.text.answer import AnswerRules
from lapilli.generate.text.formats import base
from lapilli.generate.text.lark import Lark, branches, keywords
from lapilli.generate.text.reader import MalformedError, Reader, Reading
from lapilli.generate.text.tools import Tool, literal_value

_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}


class Lfm2(base.Format):
    name = "LFM2"
    opener, closer = "<|tool_call_start|>", "<|tool_call_end|>"

    def matches(self, added_tokens: Collection[str]) -> bool:
        has_opener = self.opener in self.template or self.opener in added_tokens
        return has_opener and "List of tools: " in self.template

    def read_calls(self, reader: Reader, rules: AnswerRules) -> Reading[list[base.Call]]:
        yield from reader.expect("[")
        calls = []
        while not (yield from reader.accept_after_space("]")):
            if (yield from reader.peek()) == "{":  # it writes JSON if its system message asks
                calls.append(base.json_call((yield from reader.json())))
            else:
                name = yield from self._read_name(reader, "(")
                calls.append((name, (yield from self._read_arguments(reader))))
            yield from reader.accept_after_space(",")
        return calls

    def _read_arguments(self, reader: Reader) -> Reading[dict[str, Any]]:
        arguments = {}
        while not (yield from reader.accept_after_space(")")):
            key = yield from self._read_name(reader, "=")
            arguments[key] = literal_value((yield from reader.literal()))
            if (yield from reader.peek()) != ")":
                yield from reader.expect(",")
        return arguments

    def _read_name(self, reader: Reader, follower: str) -> Reading[str]:
        name, marker = yield from reader.until(*"()=,\"'", self.closer)
        if marker != follower:
            reader.position -= len(marker)
            raise MalformedError
        return name.strip()

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        def value(schema: Any) -> str:
            kind = str(schema["type"]) if keywords(schema) == {"type"} else ""
            return _PYTHON_WORDS.get(kind) or lark.json_part(tool, schema)

        def argument(key: str, schema: Any) -> str:
            return f'{key} "=" {lark.one_of(map(value, branches(tool, schema)))}'

        arguments = lark.keyword_arguments(tool, argument, "/[a-zA-Z_][a-zA-Z0-9_]*/", ", ")
        return f'{lark.markup(tool.name + "(")} {arguments} ")"'

    def calls_grammar(self, lark: Lark, rules: AnswerRules) -> str:
        return self.list_grammar(lark, rules)

    def write_calls(self, calls: Sequence[base.Call]) -> str:
        def literal(value: Any) -> str:
            is_word = value is None or isinstance(value, bool)
            return repr(value) if is_word else json.dumps(value, ensure_ascii=False)

        written = (
            f"{name}({', '.join(f'{key}={literal(value)}' for key, value in arguments.items())})"
            for name, arguments in calls
        )
        return f"{self.opener}[{', '.join(written)}]{self.closer}"
