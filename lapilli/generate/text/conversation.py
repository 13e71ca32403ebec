"""`Conversation`: messages and tools in OpenAI's form, fitted to what a model's template takes."""

import functools
import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from lapilli.base.errors import ArgumentError, LapilliError, UnsupportedError
from lapilli.generate.text.chat import ChatTemplate, Messages
from lapilli.generate.text.formats.base import Format, Message
from lapilli.generate.text.tools import plain_json

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Templates know an earlier answer's reasoning by one of these keys, or another.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TOOLS_VARIABLES = ("tools", "xml_tools", "available_tools")  # SmolLM3's and Granite's
_PROBE, _MOST_PROBE_CHARACTERS = "lapilli_probe", 2**20
_CONTINUATION = "\udc01"  # a lone surrogate, which no message can hold
_USER = {"role": "user", "content": "Hello."}


class Conversation(NamedTuple):
    """All that a template gets from a request."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    variables: dict[str, Any]
    continues: bool = False  # whether the answer goes on from the last message's text


def checked_messages(messages: Messages) -> list[Message]:
    """Return the messages with a text as each content, and an id and a dict in each call."""
    checked: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for index, given in enumerate(messages):
        message = {key: value for key, value in given.items() if value is not None}
        message.setdefault("content", "")
        if key := next((key for key in _REASONING_KEYS if key in message), None):
            message = {"thinking": message[key], **message, "reasoning_content": message[key]}
        if calls := message.pop("tool_calls", None):
            if not isinstance(calls := plain_json(calls, f"messages[{index}]"), list):
                raise ArgumentError(f"messages[{index}]: tool_calls must be a list")
            message["tool_calls"] = [_checked_call(c, index, n) for n, c in enumerate(calls)]
            unanswered = list(message["tool_calls"])
        if message["role"] == "tool":
            call_id = message.get("tool_call_id")
            if not isinstance(call_id, str | None):
                raise ArgumentError(f"messages[{index}]: tool_call_id must be a text")
            if call := next((call for call in unanswered if call_id in (None, call["id"])), None):
                unanswered.remove(call)
                message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
        checked.append(message)
    return _in_order_of_calls(checked)


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, so a model knows a result only by its place among the others."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results and ordered:
            ids = [call["id"] for call in ordered[-1].get("tool_calls", ())]
            places = {call_id: place for place, call_id in enumerate(ids)}
            ranks = [places.get(result.get("tool_call_id"), len(ids)) for result in run]
            run = [run[index] for index in sorted(range(len(run)), key=ranks.__getitem__)]
        ordered += run
    return ordered


def _checked_call(call: Any, index: int, number: int) -> dict[str, Any]:
    place = f"messages[{index}].tool_calls[{number}]"
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ArgumentError(
            f'{place} must be {{"function": {{"name": ..., "arguments": ...}}}}, not {call!r:.80}'
        )
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{place}: its arguments are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ArgumentError(f"{place}: its arguments must be an object, not {arguments!r:.80}")
    return {
        "id": str(call.get("id") or f"call_{index}_{number}"),
        "type": "function",
        "function": {"name": function["name"], "arguments": plain_json(arguments, place)},
    }


def checked_variables(template_kwargs: Any) -> dict[str, Any]:
    if template_kwargs is not None and not isinstance(template_kwargs, Mapping):
        raise ArgumentError(f"template_kwargs must be a dict, not {template_kwargs!r:.80}")
    variables: dict[str, Any] = plain_json(template_kwargs or {}, "template_kwargs")
    if taken := variables.keys() & {"messages", "tools"}:
        raise ArgumentError(
            f"template_kwargs cannot set {min(taken)!r}, which has its own argument"
        )
    return variables


class Renderer:
    """Runs a model's template. It finds what that would refuse or omit by trying small cases."""

    def __init__(self, template: ChatTemplate, answer_format: Format) -> None:
        self.template, self.format = template, answer_format
        self._efforts: dict[str, str] = {}

    def render(self, conversation: Conversation, most_characters: int) -> str:
        messages, tools, variables, continues = conversation
        if continues:
            *earlier, last = messages
            messages = [*earlier, last | {"content": last["content"] + _CONTINUATION}]
            variables = variables | {"add_generation_prompt": False}
        if tools:
            variables = {self.tools_variable or "tools": self._adapted(tools), **variables}
        messages = self._with_system_messages(messages)
        if any(len(message.get("tool_calls", ())) > 1 for message in messages):
            messages = self._with_parallel_calls(messages)
        messages = [self.format.adapt_message(self._with_calls(each)) for each in messages]
        text = self.template.render(messages, most_characters, variables)
        if not continues or len(text) > most_characters:
            return text
        if _CONTINUATION not in text:
            raise UnsupportedError(
                "continue_final_message: the model's chat template does not show that message"
            )
        return text.rpartition(_CONTINUATION)[0]

    def effort_variables(self, effort: Any) -> dict[str, Any]:
        """Return the variables that set an effort. It becomes the nearest that the model has."""
        if effort is None:
            return {}
        if effort not in EFFORTS:
            raise ArgumentError(
                f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.80}"
            )
        switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        if effort not in self._efforts:
            rank = EFFORTS.index(effort)
            nearest = sorted(
                (each for each in self.format.efforts or EFFORTS if each != "none" or rank == 0),
                key=lambda each: abs(EFFORTS.index(each) - rank - 0.25),  # a tie goes upward
            )
            taken = (e for e in nearest if self._tried([_USER], reasoning_effort=e, **switches))
            self._efforts[effort] = next(taken, effort)
        return {"reasoning_effort": self._efforts[effort], **switches}

    @functools.cached_property
    def tools_variable(self) -> str | None:
        """The variable through which tools reach the prompt, if there is one."""
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": _PROBE, "description": "Does nothing.", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        shown = (
            name for name in _TOOLS_VARIABLES if _PROBE in self._tried([_USER], **{name: tools})
        )
        return next(shown, None)

    def _adapted(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [tool | {"function": self.format.adapt_function(tool["function"])} for tool in tools]

    def _with_system_messages(self, messages: list[Message]) -> list[Message]:
        """Where a template has one system message, the first ones join and the rest are users'."""
        if "developer" not in self.template.source:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        roles = ("system", "developer")
        if not any(m["role"] in roles for m in messages[1:]) or not self._has_one_system_message:
            return messages
        count = next((i for i, m in enumerate(messages) if m["role"] not in roles), len(messages))
        joined = {"content": "\n\n".join(message["content"] for message in messages[:count])}
        later = [m | {"role": "user"} if m["role"] in roles else m for m in messages[count:]]
        return [messages[0] | joined, *later] if count else later

    def _with_parallel_calls(self, messages: list[Message]) -> list[Message]:
        """Where a template shows one call in a message, each call is followed by its result."""
        return list(_one_call_each(messages)) if self._calls_shown == 1 else messages

    def _with_calls(self, message: Message) -> Message:
        """Where a template omits earlier calls, they go into the content."""
        if not message.get("tool_calls") or self._calls_shown:
            return message
        functions = [call["function"] for call in message["tool_calls"]]
        written = self.format.write_calls([(f["name"], f["arguments"]) for f in functions])
        if written is None:
            raise UnsupportedError(
                f"messages: the chat template of {self.template.origin} cannot show tool_calls"
            )
        content = "\n".join(filter(None, [message["content"], written]))
        return {key: message[key] for key in message if key != "tool_calls"} | {"content": content}

    @functools.cached_property
    def _has_one_system_message(self) -> bool:
        system = {"role": "system", "content": _PROBE}
        takes_one = _PROBE in self._tried([system, _USER])
        return takes_one and self._tried([system, system, _USER]).count(_PROBE) < 2

    @functools.cached_property
    def _calls_shown(self) -> int:
        """The most calls that the template shows in a message: 0, 1, or 2 for any number."""
        for count in (2, 1):
            call = {"name": "probe", "arguments": {"text": _PROBE}}
            calls = [{"id": f"probe000{number}", "function": call} for number in range(count)]
            results = [{"role": "tool", "content": "Done."}] * count
            messages = checked_messages(
                [_USER, {"role": "assistant", "tool_calls": calls}, *results]
            )
            function = {"name": "probe", "description": "", "parameters": {"properties": {}}}
            tools = [{"type": "function", "function": function}]
            if self._tried(messages, tools=tools).count(_PROBE) >= count:
                return count
        return 0

    def _tried(self, messages: Messages, **variables: Any) -> str:
        """Return the template's text, or "" if it fails."""
        try:
            return self.template.render(messages, _MOST_PROBE_CHARACTERS, variables)
        except LapilliError:
            return ""


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = []
        while place < len(messages) and messages[place]["role"] == "tool":
            results.append(messages[place])
            place += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": message["role"], "content": ""}
            own = [result for result in results if result.get("tool_call_id") == call["id"]][:1]
            yield from own
            if own:
                results.remove(own[0])
        yield from results
