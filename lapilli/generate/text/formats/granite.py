"""The JSON list of Granite 3.1 to 3.3.

<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Paris"}}]
"""

from collections.abc import Collection, Sequence

from lapilli.generate.text.answer import AnswerRules, Thinking
from lapilli.generate.text.formats import base
from lapilli.generate.text.lark import Lark
from lapilli.generate.text.reader import Reader, Reading
from lapilli.generate.text.tools import Tool


class Granite(base.Format):
    name = "Granite 3"
    opener = "<|tool_call|>"
    other_openers = ("<tool_call>",)  # Granite 3.1 writes this, in ordinary tokens
    thinking = (base.THINK, Thinking("Here is my thought process:", "Here is my response:"))
    text_wrappers = ("<response>", "</response>")

    def matches(self, added_tokens: Collection[str]) -> bool:
        return self.opener in self.template and "<|start_of_role|>" in self.template

    def read_calls(self, reader: Reader, rules: AnswerRules) -> Reading[list[base.Call]]:
        return base.json_calls((yield from reader.json()))

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        return base.json_call_grammar(lark, tool)

    def calls_grammar(self, lark: Lark, rules: AnswerRules) -> str:
        return self.list_grammar(lark, rules)

    def write_calls(self, calls: Sequence[base.Call]) -> str:
        return f"{self.opener}[{', '.join(map(base.json_call_text, calls))}]"
