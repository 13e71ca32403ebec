"""Building the library's messages and tools, which have the form of OpenAI's chat completions."""

from collections.abc import Sequence
from typing import Protocol

from lapilli.serve.fields import Json


class HasText(Protocol):
    @property
    def text(self) -> str: ...


def text_of(content: str | Sequence[HasText]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None
) -> Json:
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    function = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": function}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def call_message(call_id: str | None, name: str, arguments: str | Json) -> Json:
    identity = {"id": call_id} if call_id else {}
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


class Conversation:
    """Joins a flat run of blocks or items into turns that every chat template takes.

    Templates want one system message, and at the start: some refuse a later one, and some drop it.
    So a later one becomes part of the user's turn. Neighbours of one role are one turn.
    """

    def __init__(self) -> None:
        self._turns: list[Json] = []

    def add_text(self, role: str, text: str) -> None:
        if role in ("system", "developer"):
            if not text:
                return
            is_opening = all(turn["role"] == "system" for turn in self._turns)
            role = "system" if is_opening else "user"
        self._turn(role)["content"].append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        calls = self._turn("assistant").setdefault("tool_calls", [])
        calls.append(call_message(call_id, name, arguments))

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append({"role": "tool", "tool_call_id": call_id, "content": [text]})

    def messages(self) -> list[Json]:
        texts = ("content", "reasoning_content")
        return [
            turn | {key: "\n\n".join(filter(None, turn[key])) for key in texts if key in turn}
            for turn in self._turns
        ]

    def _turn(self, role: str) -> Json:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]
