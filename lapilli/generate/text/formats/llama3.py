"""The JSON of Llama 3.1 to 3.3. A call that begins the answer needs no marker.

<|python_tag|>{"name": "get_weather", "parameters": {"city": "Paris"}}
"""

from collections.abc import Collection

from lapilli.generate.text.answer import Answer, AnswerRules
from lapilli.generate.text.formats import base
from lapilli.generate.text.lark import Lark, arguments_schema
from lapilli.generate.text.reader import Reader, Reading
from lapilli.generate.text.tools import Tool

_FIRST_KEYS = ('"name"', '"type"')


class Llama3(base.Format):
    name = "Llama 3"
    opener = "<|python_tag|>"

    def matches(self, added_tokens: Collection[str]) -> bool:
        return "<|start_header_id|>ipython" in self.template and '"parameters": ' in self.template

    def read_first_calls(self, reader: Reader, answer: Answer) -> Reading[None]:
        """The answer may also be JSON that is no call. It is then read again as text."""
        start = reader.position
        brace = yield from reader.accept_after_space("{")
        if brace and (yield from reader.accept_after_space(*_FIRST_KEYS)):
            reader.position = start
            try:
                calls = yield from self.read_calls(reader, answer.rules)
                answer.add_calls(calls, has_opener=False)
                return
            except base.CALL_ERRORS:
                if reader.is_stopped:
                    reader.give_up(start)
                    return
        reader.position = start

    def read_calls(self, reader: Reader, rules: AnswerRules) -> Reading[list[base.Call]]:
        calls = [base.json_call((yield from reader.json()))]
        while (yield from reader.accept_after_space(";")) and (yield from reader.peek()):
            calls.append(base.json_call((yield from reader.json())))
        return calls

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        """The call is one JSON value, so that an answer may begin as both it and other JSON."""
        properties = {"name": {"const": tool.name}, "parameters": arguments_schema(tool)}
        call = {"type": "object", "properties": properties, "required": list(properties)}
        return lark.json_part(tool, call | {"additionalProperties": False})

    def first_opener_grammar(self, lark: Lark) -> str:
        return f"({lark.markup(self.opener)})?"

    def text_grammars(self, lark: Lark, rules: AnswerRules, calls: str) -> list[str]:
        text = lark.text(not_first=["{"])
        return [text, f"({lark.through(self.opener, not_first=['{'])})? {calls}"]

    def calls_grammar(self, lark: Lark, rules: AnswerRules) -> str:
        return self.any_call_grammar(lark, rules)  # its template takes one call in a turn
