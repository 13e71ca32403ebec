"""Hermes' JSON, which Qwen2.5, Qwen3, Granite 4 and SmolLM3 also write.

<tool_call>
{"name": "get_weather", "arguments": {"city": "Paris"}}
</tool_call>
"""

import re
from collections.abc import Collection, Sequence

from lapilli.generate.text.answer import AnswerRules
from lapilli.generate.text.formats import base
from lapilli.generate.text.lark import Lark
from lapilli.generate.text.reader import Reader, Reading
from lapilli.generate.text.tools import Tool


class Hermes(base.Format):
    name = "Hermes' JSON"
    opener, closer, separator = "<tool_call>", "</tool_call>", "\n"

    def matches(self, added_tokens: Collection[str]) -> bool:
        return bool(re.search(r'(?s)<tool_call>.{0,80}\{\\?"name\\?":', self.template))

    def read_calls(self, reader: Reader, rules: AnswerRules) -> Reading[list[base.Call]]:
        return base.json_calls((yield from reader.json()))

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        return rf'"\n"? {base.json_call_grammar(lark, tool)} "\n"?'

    def write_calls(self, calls: Sequence[base.Call]) -> str:
        return "\n".join(f"{self.opener}\n{base.json_call_text(c)}\n{self.closer}" for c in calls)
