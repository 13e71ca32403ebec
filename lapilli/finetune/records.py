"""The lines of a training file, in the forms that TRL, OpenAI, ShareGPT and Alpaca give them."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from lapilli.base.errors import FormatError
from lapilli.finetune.sources import AS_JSON_LINES
from lapilli.generate.text.formats.base import Message

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLE_NAMES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_OTHER_ROLE_NAMES |= {"function": "tool", "ipython": "tool", "observation": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
MESSAGE_LIST_KEYS = (*_CONVERSATION_KEYS, "prompt", "completion")
_SYSTEM_KEYS = ("system", "system_prompt")
_TEMPLATE_KEYS = ("tools", "chat_template_kwargs")
_QUESTION_KEYS = ("prompt", "instruction", "input", "inputs", "context", "question", "query")
_ANSWER_KEYS = ("completion", "output", "outputs", "response", "answer", "target", "solution")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Data sets use these keys to say what is to be learnt, so none of them is ever dropped.
_MEANINGFUL_KEYS = {
    *(*_CONVERSATION_KEYS, *_SYSTEM_KEYS, *_TEMPLATE_KEYS, *_QUESTION_KEYS, *_ANSWER_KEYS),
    *(*_REASONING_KEYS, "text", "history", "functions", "choices", "answers", "completions"),
    *("chosen", "rejected", "label", "labels", "kto_tag", "weight"),
    *("image", "images", "audio", "audios", "video", "videos"),
}
_MESSAGE_KEYS = {
    *("role", "content", "weight", "name", *_REASONING_KEYS),
    *("tool_calls", "tool_call_id", "function_call"),
}
_SWITCH_WORDS = ("true", "false", "yes", "no", "0", "1")


class Text(NamedTuple):
    """A completion to learn, and the prompt that it follows. A whole text has no prompt."""

    prompt: str
    completion: str


class Chat(NamedTuple):
    messages: list[Message]
    learnt: list[int]  # the indices of the assistant's messages that count
    tools: Any
    template_kwargs: Any


Record = Text | Chat


def parse_record(line: Any) -> tuple[Record, list[str]]:
    """Return what a line says, and the keys that were ignored.

    A key that bears on what is learnt must be read, or must only repeat what was read.
    """
    if not isinstance(line, Mapping):
        raise FormatError(f"expected a dict, not {line!r:.60}")
    if _is_whole_table(line):
        raise FormatError(f"it holds a whole table and not one example; save it as {AS_JSON_LINES}")
    fields = _fields(line, _MEANINGFUL_KEYS)
    record, read = _record(fields)
    unread = {key: value for key, value in fields.items() if key not in read}
    if unread.get("label") is False:
        raise FormatError(
            "its 'label' is false, which marks an example that must not be learnt; remove the line"
        )
    unread = {key: value for key, value in unread.items() if not _is_blank(value)}
    meaningful = (key for key in unread if key in _MEANINGFUL_KEYS)
    if lost := [key for key in meaningful if not _is_redundant(key, unread[key], record)]:
        raise FormatError(
            f"it is read by {_listed(read)}, which would drop {_listed(lost)}; put what is to be "
            "learnt into one form, and remove the other keys"
        )
    return record, list(unread)


def unknown_keys(message: Message) -> list[str]:
    """Return the keys of a message that only a chat template could give a meaning."""
    return [key for key in message if key not in _MESSAGE_KEYS and not _is_blank(message[key])]


def without_reasoning(message: Message) -> Message:
    """Return a message without the reasoning that it has under a key or in a <think> block."""
    bare = {k: v for k, v in message.items() if k not in _REASONING_KEYS or _is_blank(v)}
    reasoning, _, rest = message["content"].rpartition("</think>")
    return bare | {"content": rest} if reasoning.replace("<think>", "").strip() else bare


def _is_whole_table(line: Mapping[str, Any]) -> bool:
    """Whether pandas wrote this object with an `orient` other than "records"."""
    if "data" in line and ("columns" in line or "schema" in line):
        return not _MEANINGFUL_KEYS.intersection(str(key).strip().lower() for key in line)
    return bool(line) and all(
        isinstance(value, dict) and "role" not in value for value in line.values()
    )


def _fields(line: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Return a line or a message without its nulls, and with the known keys in lower case."""
    fields: dict[str, Any] = {}
    for written, value in line.items():
        if value is None:  # a table that is saved as JSON has null in each unused column
            continue
        plain = str(written).strip().lower()  # a spreadsheet's headings have capitals and spaces
        if (key := plain if plain in known else str(written)) in fields:
            raise FormatError(f"the key {key!r:.40} comes twice")
        fields[key] = value
    return fields


def _record(fields: Mapping[str, Any]) -> tuple[Record, list[str]]:
    """Read the first form that the line has. Return it, and the keys that it was read from."""
    if key := next((key for key in _CONVERSATION_KEYS if key in fields), None):
        return _chat([], _messages(fields[key], key), fields, [key])
    if "prompt" in fields and "completion" in fields:
        prompt, completion, keys = fields["prompt"], fields["completion"], ["prompt", "completion"]
        if isinstance(prompt, list) or isinstance(completion, list):
            earlier = _as_messages(prompt, "prompt", "user")
            return _chat(earlier, _as_messages(completion, "completion", "assistant"), fields, keys)
        return Text(_text(prompt, "prompt"), _learnt_text(completion, "completion")), keys
    if "instruction" in fields and "output" in fields:
        keys = [key for key in ("instruction", "input") if key in fields]
        parts = [_text(fields[key], key) for key in keys if not _is_blank(fields[key])]
        question = {"role": "user", "content": "\n\n".join(parts)}
        answer = {"role": "assistant", "content": _learnt_text(fields["output"], "output")}
        return _chat([question], [answer], fields, [*keys, "output"])
    if "text" in fields:
        return Text("", _learnt_text(fields["text"], "text")), ["text"]
    raise FormatError(
        'expected "text", or "prompt" and "completion", or "instruction" and "output", or '
        f'"messages", but it has {_listed(list(fields)) or "no values"}'
    )


def _is_redundant(key: str, value: Any, record: Record) -> bool:
    """Whether a key that was not read adds nothing to what the record says."""
    if key in ("label", "kto_tag"):
        return value is True
    if key == "weight":
        return bool(value == 1)
    if not isinstance(value, str | int):
        return False
    text = str(value).strip()
    questions, answers = _exchange(record)
    if not answers:
        return key in _QUESTION_KEYS and text in questions
    if key in _ANSWER_KEYS:
        return text == answers[-1]
    if key in _QUESTION_KEYS and text in questions:
        return True
    # Many data sets add the same example, written out in one text.
    paragraphs = (part.strip() for each in questions + answers for part in each.split("\n\n"))
    return key in ("text", "prompt") and all(paragraph in text for paragraph in paragraphs)


def _exchange(record: Record) -> tuple[list[str], list[str]]:
    """Return the questions and answers that a line's other keys may repeat.

    A whole text has neither. A conversation that does not end with a learnt answer gives no
    answers, since another key would then hold the next one, even if it equals an earlier one.
    """
    if isinstance(record, Text):
        return ([record.prompt.strip()], [record.completion.strip()]) if record.prompt else ([], [])
    questions, answers = (
        [each["content"].strip() for each in record.messages if each["role"] == role]
        for role in ("user", "assistant")
    )
    return questions, answers if record.learnt[-1] == len(record.messages) - 1 else []


def _is_blank(value: Any) -> bool:
    return (
        not value.strip()
        if isinstance(value, str)
        else isinstance(value, list | dict) and not value
    )


def _listed(keys: list[str]) -> str:
    return ", ".join(f"{key!r:.40}" for key in keys[:8])


def _text(value: Any, name: str) -> str:
    """A whole number counts as its digits, since tables save an answer such as 42 that way."""
    if not isinstance(value, str | int) or isinstance(value, bool):
        raise FormatError(f"{name} must be a text, not {value!r:.60}")
    return str(value)


def _learnt_text(value: Any, name: str) -> str:
    if not (text := _text(value, name)).strip():
        raise FormatError(f"{name} is empty, so there is nothing to learn")
    return text


def _parsed(value: Any, name: str) -> Any:
    """Tables often hold a nested value as a text of JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise FormatError(f"{name} is a text that is not JSON: {value!r:.60}") from None


def _chat(
    prompt: list[Message], completion: list[Message], fields: Mapping[str, Any], keys: list[str]
) -> tuple[Chat, list[str]]:
    """Return a conversation, and `keys` with those of the line's other keys that it takes.

    An answer counts if it is in the completion, follows a user's turn and has no weight of 0.
    """
    for key in _SYSTEM_KEYS:
        if not _is_blank(fields.get(key, "")):
            prompt = [*_system_message(fields[key], key, [*prompt, *completion]), *prompt]
    messages, learnt, is_asked = [*prompt, *completion], [], False
    for index, message in enumerate(messages):
        is_asked = is_asked or message["role"] == "user"
        if (weight := message.pop("weight", 1)) not in (0, 1):
            raise FormatError(f"a message's weight must be 0 or 1, not {weight!r:.40}")
        if message["role"] == "assistant" and is_asked and weight and index >= len(prompt):
            if not message["content"].strip() and not message.get("tool_calls"):
                raise FormatError(f"message {index + 1}, which is the assistant's, is empty")
            learnt.append(index)
    if not learnt:
        raise FormatError("no assistant's message answers a user's, so there is nothing to learn")
    tools, variables = (_parsed(fields.get(key), key) for key in _TEMPLATE_KEYS)
    if isinstance(tools, list):
        tools = [_as_function(tool) for tool in tools]
    if isinstance(variables, dict):
        variables = _fields(variables, ())
    others = [key for key in (*_SYSTEM_KEYS, *_TEMPLATE_KEYS) if key in fields]
    return Chat(messages, learnt, tools, variables), keys + others


def _as_function(value: Any) -> Any:
    """Put a tool or a call into OpenAI's form. ShareGPT gives only the function itself."""
    if not isinstance(value, dict):
        return value
    fields = _fields(value, ())
    if "function" in fields or "name" not in fields:
        return fields
    outer = {key: fields.pop(key) for key in ("id", "type") if key in fields}
    return {"type": "function", **outer, "function": fields}


def _system_message(value: Any, key: str, messages: list[Message]) -> list[Message]:
    """Return the message that a line's key puts first, or none if the messages begin with it."""
    text = _text(value, key)
    if not messages or messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}]
    if messages[0]["content"].strip() != text.strip():
        raise FormatError(f"its {key!r} differs from its system message; keep one of the two")
    return []


def _as_messages(value: Any, name: str, role: str) -> list[Message]:
    if isinstance(value, list):
        return _messages(value, name)
    return [{"role": role, "content": _text(value, name)}]


def _messages(value: Any, name: str) -> list[Message]:
    if not isinstance(value := _parsed(value, name), list):
        raise FormatError(f"{name} must be a list of messages, not {value!r:.60}")
    return [_message(item, f"{name}[{index}]") for index, item in enumerate(value)]


def _message(item: Any, name: str) -> Message:
    if not isinstance(item, Mapping):
        raise FormatError(f'{name} must be {{"role": ..., "content": ...}}, not {item!r:.60}')
    message = _fields(item, _MESSAGE_KEYS | {"from", "value"})
    written = message.pop("role" if "role" in message else "from", None)
    role = str(written).strip().lower()
    content = message.pop("content" if "content" in message else "value", None)
    if role == "function_call":  # ShareGPT's turn whose value is one call, or a list of them
        calls = _parsed(content, f"{name}, a function_call,")
        role, content = "assistant", None
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if (role := _OTHER_ROLE_NAMES.get(role, role)) not in _ROLES:
        raise FormatError(f"{name} has the role {written!r:.40}; expected {', '.join(_ROLES)}")
    if content is None and role != "assistant":
        raise FormatError(f"{name} has no content")
    if "function_call" in message:
        raise FormatError(
            f"{name} has 'function_call', which is not read; write it as 'tool_calls'"
        )
    _refuse_switches(message, _MESSAGE_KEYS, name)
    if calls := _parsed(message.pop("tool_calls", None), f"{name}.tool_calls"):
        message["tool_calls"] = list(map(_as_function, calls)) if isinstance(calls, list) else calls
    return message | {"role": role, "content": _content(content, f"{name}.content")}


def _refuse_switches(fields: Mapping[str, Any], known: Collection[str], name: str) -> None:
    """Each trainer has its own key to say what is learnt, so such a key is told by its value."""
    for key, value in fields.items():
        if key not in known and _holds_switch(value):
            raise FormatError(
                f"{name} has {key!r:.40}: {value!r:.40}, which is not read but may say what is to "
                "be learnt; remove it: only the assistant's messages are learnt, and 'weight': 0 "
                "on a message leaves it out"
            )


def _holds_switch(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_switch, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return value.strip().lower() in _SWITCH_WORDS
    return isinstance(value, int | float) and 0 <= value <= 1


def _content(content: Any, name: str) -> str:
    """Parts are joined by line breaks, as the server joins them."""
    if not isinstance(content, list):
        return "" if content is None else _text(content, name)
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, Mapping):
            if (kind := part.get("type") or "text") not in _TEXT_PARTS:
                raise FormatError(f"{name}[{index}] has the type {kind!r:.40}; only text is read")
            _refuse_switches(part, ("text",), f"{name}[{index}]")
            part = part.get("text")
        texts.append(_text(part, f"{name}[{index}]"))
    return "\n".join(texts)
