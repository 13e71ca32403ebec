"""The lines of a training file, in the forms that TRL, OpenAI, ShareGPT and Alpaca give them."""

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
_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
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
# With these keys, other trainers say whether a message is learnt.
_MESSAGE_SWITCHES = ("train", "training", "loss", "loss_mask", "label")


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
    """Yield each line's place, such as "data.jsonl, line 3", and its object.

    A line that holds no object gives a `FormatError` in the object's place, and reading goes on.
    """
    from lapilli.io.lines import read_lines
    from lapilli.io.readers import json_records

    if isinstance(data, str | os.PathLike):
        name = data_name(data)
        with Path(data).expanduser().open("rb") as stream:
            for place, parse in json_records(read_lines(stream, name, encoding), name):
                try:
                    yield place, _pairs_to_dicts(parse(), place)
                except FormatError as error:
                    yield place, error
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        yield from ((f"data[{index}]", item) for index, item in enumerate(data))
    else:
        raise DTypeError(f"data must be a file's path or a list of dicts, not {data!r:.60}")


def parse_record(line: Any) -> tuple[Record, list[str]]:
    """Return what a line says, and the keys that were ignored.

    A key that bears on what is learnt must be read, or must only repeat what was read.
    """
    fields = _fields(line)
    record, read = _record(fields)
    unread = {key: value for key, value in fields.items() if key not in read}
    if unread.get("label") is False:
        raise FormatError(
            "its 'label' is false, which marks an example that must not be learnt; remove the line"
        )
    if lost := [key for key in unread if _changes_meaning(key, fields, record)]:
        raise FormatError(
            f"it is read by {_listed(read)}, which would drop {_listed(lost)}; put what is to be "
            "learnt into one form, and remove the other keys"
        )
    return record, [key for key, value in unread.items() if not _is_blank(value)]


def without_reasoning(message: Message) -> Message:
    """Return a message without the reasoning that it has under a key or in a <think> block."""
    bare = {k: v for k, v in message.items() if k not in _REASONING_KEYS or _is_blank(v)}
    reasoning, _, rest = message["content"].rpartition("</think>")
    return bare | {"content": rest} if reasoning.replace("<think>", "").strip() else bare


def _fields(line: Any) -> dict[str, Any]:
    if not isinstance(line, Mapping):
        raise FormatError(f"expected a dict, not {line!r:.60}")
    fields: dict[str, Any] = {}
    for written, value in line.items():
        if value is None:  # a table that is saved as JSON has null in each unused column
            continue
        plain = str(written).strip().lower()  # a spreadsheet's headings have capitals and spaces
        if (key := plain if plain in _MEANINGFUL_KEYS else str(written)) in fields:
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


def _changes_meaning(key: str, fields: Mapping[str, Any], record: Record) -> bool:
    """Whether a key that was not read says something about what to learn that the record lacks."""
    value = fields[key]
    if key not in _MEANINGFUL_KEYS or _is_blank(value):
        return False
    if (key in ("label", "kto_tag") and value is True) or (key == "weight" and value == 1):
        return False
    if isinstance(record, Chat):
        questions, answers = (
            [each["content"].strip() for each in record.messages if each["role"] == role]
            for role in ("user", "assistant")
        )
    elif record.prompt:
        questions, answers = [record.prompt.strip()], [record.completion.strip()]
    else:  # a whole text does not tell its question from its answer
        return True
    if not isinstance(value, str | int):
        return True
    text = str(value).strip()
    if key in ("text", "prompt"):  # many data sets add the same example, written out in one text
        paragraphs = (part for each in questions + answers for part in each.split("\n\n"))
        if all(paragraph.strip() in text for paragraph in paragraphs):
            return False
    if key in _QUESTION_KEYS:
        return text not in questions
    return key not in _ANSWER_KEYS or text not in answers


def _is_blank(value: Any) -> bool:
    return (
        not value.strip()
        if isinstance(value, str)
        else isinstance(value, list | dict) and not value
    )


def _listed(keys: list[str]) -> str:
    return ", ".join(f"{key!r:.40}" for key in keys[:8])


def _pairs_to_dicts(value: Any, place: str) -> Any:
    """Turn each JSON object, which `json_records` gives as a tuple of pairs, into a dict.

    A key that comes twice is refused, since a dict would silently keep only its last value.
    """
    if isinstance(value, list):
        return [_pairs_to_dicts(item, place) for item in value]
    if not isinstance(value, tuple):
        return value
    fields: dict[str, Any] = {}
    for key, item in value:
        if key in fields:
            raise FormatError(f"{place}: the key {key!r:.40} comes twice")
        fields[key] = _pairs_to_dicts(item, place)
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
    options = (_parsed(fields.get(key), key) for key in _TEMPLATE_KEYS)
    others = [key for key in (*_SYSTEM_KEYS, *_TEMPLATE_KEYS) if key in fields]
    return Chat(messages, learnt, *options), keys + others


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
    message = {key: value for key, value in item.items() if value is not None}
    written = message.pop("role" if "role" in message else "from", None)
    role = str(written).strip().lower()
    if (role := _OTHER_ROLE_NAMES.get(role, role)) not in _ROLES:
        raise FormatError(f"{name} has the role {written!r:.40}; expected {', '.join(_ROLES)}")
    content = message.pop("content" if "content" in message else "value", None)
    if content is None and role != "assistant":
        raise FormatError(f"{name} has no content")
    if "function_call" in message:
        raise FormatError(
            f"{name} has 'function_call', which is not read; write it as 'tool_calls'"
        )
    for key in _MESSAGE_SWITCHES:
        if key in message and message[key] != (role == "assistant"):
            raise FormatError(
                f"{name} has {key!r}: {message[key]!r:.40}, which is not read; only the "
                "assistant's messages are learnt, and 'weight': 0 leaves one out"
            )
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
