"""Mistral's calls. Its older models write the second form, a JSON list.

[TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}
[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "Paris"}}]
"""

import hashlib
import re
from collections.abc import Collection

from lapilli.generate.text.answer import AnswerRules, Thinking
from lapilli.generate.text.formats import base
from lapilli.generate.text.lark import Lark
from lapilli.generate.text.reader import MalformedError, Reader, Reading
from lapilli.generate.text.tools import Tool

_ARGS, _CALL_ID = "[ARGS]", "[CALL_ID]"
_ID = "[a-zA-Z0-9]{9}"


class Mistral(base.Format):
    name = "Mistral"
    opener, inner_markers = "[TOOL_CALLS]", (_ARGS, _CALL_ID)
    thinking = (Thinking("[THINK]", "[/THINK]"), base.THINK)

    def matches(self, added_tokens: Collection[str]) -> bool:
        return self.opener in self.template

    def read_calls(self, reader: Reader, rules: AnswerRules) -> Reading[list[base.Call]]:
        if (yield from reader.peek()) == "[":
            return base.json_calls((yield from reader.json()))
        name, marker = yield from reader.until(*self.call_markers)
        if marker == _CALL_ID:
            _, marker = yield from reader.until(*self.call_markers)
        if marker != _ARGS:
            reader.position -= len(marker)
            raise MalformedError
        return [(name.strip(), (yield from reader.json()))]

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        if _ARGS not in self.template:
            return base.json_call_grammar(lark, tool)
        call_id = f"({lark.markup(_CALL_ID)} /{_ID}/)?" if _CALL_ID in self.template else ""
        return (
            f"{lark.markup(tool.name)} {call_id} {lark.markup(_ARGS)} {lark.json_arguments(tool)}"
        )

    def calls_grammar(self, lark: Lark, rules: AnswerRules) -> str:
        if _ARGS in self.template:
            return super().calls_grammar(lark, rules)
        return f'" "? {self.list_grammar(lark, rules)}'

    def adapt_message(self, message: base.Message) -> base.Message:
        message = dict(message)
        if "tool_call_id" in message:
            message["tool_call_id"] = _short_id(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in calls]
        # Some templates take reasoning only as a block of the content.
        takes_blocks = "[THINK]" in self.template and "reasoning_content" not in self.template
        if takes_blocks and message.get("reasoning_content"):
            message["content"] = [
                {"type": "thinking", "thinking": message["reasoning_content"]},
                {"type": "text", "text": message["content"]},
            ]
        return message


def _short_id(call_id: str) -> str:
    """Mistral's templates refuse any id but one of nine letters and digits."""
    if re.fullmatch(_ID, call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="ignore")).hexdigest()[:9]
