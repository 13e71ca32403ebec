"""The lines of a training file, in the forms that TRL, OpenAI and ShareGPT give them."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lapilli.base.errors import DTypeError, FormatError
from lapilli.generate.text.formats.base import Message

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLE_NAMES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_OTHER_ROLE_NAMES |= {"function": "tool", "ipython": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_KEYS = ("text", "prompt", "completion", "messages", "conversations")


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


def data_name(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "data"


def read_objects(data: Data, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Yield each line's place, such as "data.jsonl, line 3", and its object."""
    from lapilli.io.lines import read_lines
    from lapilli.io.readers import json_records

    if isinstance(data, str | os.PathLike):
        name = data_name(data)
        with Path(data).expanduser().open("rb") as stream:
            for place, pairs in json_records(read_lines(stream, name, encoding), name):
                yield place, _with_dicts(pairs, place)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        yield from ((f"data[{index}]", item) for index, item in enumerate(data))
    else:
        raise DTypeError(f"data must be a file's path or a list of dicts, not {data!r:.60}")


def parse_record(line: Any) -> Record:
    """Read one line. Of its forms, messages go before a completion, and that before a text."""
    if not isinstance(line, Mapping):
        raise FormatError(f"expected a dict, not {line!r:.60}")
    # A table that is saved as JSON has null for each column that a line does not use.
    fields = {_key(key): value for key, value in line.items() if value is not None}
    if key := next((key for key in ("messages", "conversations") if key in fields), None):
        return _chat([], _messages(fields[key], key), fields)
    if "prompt" in fields and "completion" in fields:
        prompt, completion = fields["prompt"], fields["completion"]
        if isinstance(prompt, list) or isinstance(completion, list):
            earlier = _as_messages(prompt, "prompt", "user")
            return _chat(earlier, _as_messages(completion, "completion", "assistant"), fields)
        return Text(_text(prompt, "prompt"), _learnt_text(completion, "completion"))
    if "text" in fields:
        return Text("", _learnt_text(fields["text"], "text"))
    found = ", ".join(f"{key!r:.40}" for key in list(fields)[:8]) or "no values"
    raise FormatError(
        f'expected "text", or "prompt" and "completion", or "messages", but it has {found}'
    )


def _key(key: Any) -> Any:
    """A spreadsheet's headings may have capitals and spaces."""
    plain = str(key).strip().lower()
    return plain if plain in _KEYS else key


def _with_dicts(value: Any, place: str) -> Any:
    if isinstance(value, list):
        return [_with_dicts(item, place) for item in value]
    if not isinstance(value, tuple):
        return value
    fields: dict[str, Any] = {}
    for key, item in value:
        if key in fields:
            raise FormatError(f"{place}: the key {key!r:.40} comes twice")
        fields[key] = _with_dicts(item, place)
    return fields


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


def _chat(prompt: list[Message], completion: list[Message], fields: Mapping[str, Any]) -> Chat:
    """An answer counts if it is in the completion, follows a user's turn and has no weight of 0."""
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
    options = (_parsed(fields.get(key), key) for key in ("tools", "chat_template_kwargs"))
    return Chat(messages, learnt, *options)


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
    message = {key: value for key, value in item.items() if value is not None}
    written = message.pop("role" if "role" in message else "from", None)
    role = str(written).strip().lower()
    if (role := _OTHER_ROLE_NAMES.get(role, role)) not in _ROLES:
        raise FormatError(f"{name} has the role {written!r:.40}; expected {', '.join(_ROLES)}")
    content = message.pop("content" if "content" in message else "value", None)
    if content is None and role != "assistant":
        raise FormatError(f"{name} has no content")
    if "tool_calls" in message:
        message["tool_calls"] = _parsed(message["tool_calls"], f"{name}.tool_calls")
    return message | {"role": role, "content": _content(content, f"{name}.content")}


def _content(content: Any, name: str) -> str:
    """Parts are joined by line breaks, as the server joins them."""
    if not isinstance(content, list):
        return "" if content is None else _text(content, name)
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, Mapping):
            if (kind := part.get("type", "text")) not in _TEXT_PARTS:
                raise FormatError(f"{name}[{index}] has the type {kind!r:.40}; only text is read")
            part = part.get("text")
        texts.append(_text(part, f"{name}[{index}]"))
    return "\n".join(texts)
