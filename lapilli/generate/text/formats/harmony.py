"""Harmony, the format of gpt-oss. An answer is several messages, each on a channel.

<|channel|>analysis<|message|>I need the weather.<|end|><|start|>assistant
<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city": "Paris"}
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from lapilli.generate.text.answer import Answer, AnswerRules
from lapilli.generate.text.formats import base
from lapilli.generate.text.lark import Lark, quoted
from lapilli.generate.text.reader import Reader, Reading
from lapilli.generate.text.tools import Tool

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_CONSTRAIN = "<|constrain|>"
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_HEADER_WORDS = re.compile(
    r"^(?:\s|<\|\w+\|>|to=[^\s<]+|assistant|analysis|commentary|final|json\b)*"
)


class Harmony(base.Format):
    name = "Harmony"
    inner_markers = (_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END)
    thinking = ()
    efforts = ("low", "medium", "high")

    def matches(self, added_tokens: Collection[str]) -> bool:
        return f"{_CHANNEL}analysis{_MESSAGE}" in self.template and "functions." in self.template

    def read(self, reader: Reader, answer: Answer) -> Reading[None]:
        if answer.rules.continues:
            yield from reader.until(_END, sink=answer.add_text)
        while (yield from reader.peek()):
            header, marker = yield from reader.until(_MESSAGE, _END)
            if not marker and reader.is_stopped:
                return
            if marker != _MESSAGE:  # the model ran its words into the header
                self._sink(header, answer)(re.sub(r"<\|\w+\|>", "", _HEADER_WORDS.sub("", header)))
                continue
            recipient = _RECIPIENT.search(header)
            if recipient and recipient[1] != "assistant":
                yield from self._read_call(reader, answer, recipient[1])
                continue
            answer.is_reasoning = _is_analysis(header)
            is_json = answer.rules.schema is not None and not answer.is_reasoning
            yield from reader.until("" if is_json else _END, sink=self._sink(header, answer))
            if answer.is_reasoning:
                answer.end_reasoning()

    def _sink(self, header: str, answer: Answer) -> Callable[[str], None]:
        return answer.add_reasoning if _is_analysis(header) else answer.add_text

    def _read_call(self, reader: Reader, answer: Answer, recipient: str) -> Reading[None]:
        start, name = reader.position, recipient.removeprefix("functions.")
        if name == recipient and name not in answer.rules.tools:
            yield from reader.until(_END)  # it is a tool of OpenAI's, such as its browser
            return
        try:
            answer.add_calls([(name, (yield from reader.json()))])
        except base.CALL_ERRORS:
            answer.add_text(reader.give_up(start))
            yield from reader.until(_END, sink=answer.add_text)
        else:
            yield from reader.until(_END, _START)

    def grammar(self, lark: Lark, rules: AnswerRules) -> str:
        def message(channel: str) -> str:
            head, next_head = f"{_CHANNEL}{channel}{_MESSAGE}", f"{_START}assistant"
            return f"({_parts(lark, head)} {lark.through(_END)} {_parts(lark, next_head)})?"

        bodies = [self.any_call_grammar(lark, rules)] if rules.tools else []
        final = _parts(lark, f"{_CHANNEL}final")
        if rules.schema is not None and not rules.required:
            bodies.append(f"{final} {_json_header(lark)} {lark.json(rules.schema)}")
        elif not rules.required:
            bodies.append(f"{final} {lark.markup(_MESSAGE)} {lark.text()}")
        preamble = message("commentary") if rules.schema is None else ""
        return f"{message('analysis')} {preamble} {lark.one_of(bodies)}"

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        recipient = f'" " "to=functions." {quoted(tool.name)}'
        channel = _parts(lark, f"{_CHANNEL}commentary")
        header = f"({channel} {recipient} | {recipient} {channel})"
        return f"{header} {_json_header(lark)} {lark.json_arguments(tool)}"

    def adapt_message(self, message: base.Message) -> base.Message:
        """The template refuses a call that has both text and reasoning before it."""
        if message.get("tool_calls") and message["content"] and message.get("thinking"):
            thinking = f"{message['thinking']}\n\n{message['content']}"
            return message | {"content": "", "thinking": thinking}
        return message

    def adapt_function(self, function: dict[str, Any]) -> dict[str, Any]:
        return {"description": "", **function}


def _is_analysis(header: str) -> bool:
    return header.rpartition(_CHANNEL)[2].lstrip().startswith("analysis")


def _parts(lark: Lark, header: str) -> str:
    """Match a header as its markers and words. The lexer cannot choose among longer pieces."""
    return " ".join(map(lark.markup, re.split(r"(<\|\w+\|>)", header)))


def _json_header(lark: Lark) -> str:
    return f'(" "? {lark.markup(_CONSTRAIN)} "json" | " " "json")? {lark.markup(_MESSAGE)}'
