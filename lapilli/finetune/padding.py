"""Removing the nulls with which a table pads tool calls and the tools' schemas.

Hugging Face datasets and Parquet keep their rows in Arrow, where all the objects at one place in a
column have the same keys. A key that only another row has is filled with null, so the arguments
`{"city": "Rome"}` come back as `{"city": "Rome", "zone": null}`.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from lapilli.base.errors import FormatError
from lapilli.finetune.records import MESSAGE_LIST_KEYS, Chat
from lapilli.generate.text.formats.base import Message

_Place = tuple[str, ...]  # the keys that lead to a value, without the indices of lists
_TOOLS, _MESSAGES = "tools", "messages"
_MAY_BE_NULL = ("default", "const")  # JSON Schema allows null for no other keyword


class _Survey(NamedTuple):
    tables: set[str]  # which of the tools and the messages have the same keys at each place
    filled: set[_Place]  # the places at which some line has a value


class Padding:
    """Tells padding from the nulls that were meant, by the shape of all the lines.

    The lines are read only when a record has a null that calls for it.
    """

    def __init__(self, lines: Iterable[Any]) -> None:
        self._lines = lines

    def removed(self, chat: Chat) -> Chat:
        """Return a conversation without padding. A null that may also be meant is an error."""
        calls = [message.get("tool_calls") for message in chat.messages]
        if not any(None in each.values() for _, each in _objects([chat.tools, calls], ())):
            return chat
        # Only padding makes a property's schema null. This shows it in files that were joined, too.
        is_padded = any(
            place[-1:] == ("properties",) and None in each.values()
            for place, each in _objects(chat.tools, ())
        )
        doubtful: list[str] = []
        if is_padded or _TOOLS in self._survey.tables:
            chat = chat._replace(tools=self._schema(chat.tools, (_TOOLS,), doubtful))
        if is_padded or _MESSAGES in self._survey.tables:
            messages = [_message(each, chat.tools, doubtful) for each in chat.messages]
            chat = chat._replace(messages=messages)
        if doubtful:
            raise FormatError(
                f"the null of {doubtful[0]!r:.40} in its tool calls or tools may be a table's "
                "padding, or may be meant; give `arguments` and `tools` as JSON texts, with only "
                "the nulls that are meant"
            )
        return chat

    @cached_property
    def _survey(self) -> _Survey:
        keys: dict[_Place, frozenset[str]] = {}
        irregular, filled = set[str](), set[_Place]()
        for line in self._lines:
            for written, value in line.items() if isinstance(line, dict) else ():
                if (column := str(written).strip().lower()) not in (_TOOLS, *MESSAGE_LIST_KEYS):
                    continue
                for place, each in _objects(value, (column,)):
                    if keys.setdefault(place, frozenset(each)) != each.keys():
                        irregular.add(_kind(place))
                    filled.update((*place, key) for key in each if each[key] is not None)
        return _Survey(set(map(_kind, keys)) - irregular, filled)

    def _schema(self, value: Any, place: _Place, doubtful: list[str]) -> Any:
        """A null default can be padding only if another schema has a default at the same place."""
        if isinstance(value, list):
            return [self._schema(item, place, doubtful) for item in value]
        if not isinstance(value, dict):
            return value
        cleaned = {}
        for key, item in value.items():
            if item is not None:
                cleaned[key] = self._schema(item, (*place, key), doubtful)
            elif key in _MAY_BE_NULL and place[-1] != "properties":
                # The file may give bare functions, without the key "function" above them.
                if self._survey.filled & {(*place, key), (_TOOLS, *place[2:], key)}:
                    doubtful.append(key)
                else:
                    cleaned[key] = None
        return cleaned


def _kind(place: _Place) -> str:
    return _TOOLS if place[0] == _TOOLS else _MESSAGES


def _objects(value: Any, place: _Place) -> Iterator[tuple[_Place, dict[str, Any]]]:
    """Yield each object within a value, and its place. A text of JSON is not looked into."""
    if isinstance(value, list):
        for item in value:
            yield from _objects(item, place)
    elif isinstance(value, dict):
        yield place, value
        for key, item in value.items():
            yield from _objects(item, (*place, key))


def _message(message: Message, tools: Any, doubtful: list[str]) -> Message:
    """Return a message without the padding of its calls. A malformed call is refused later."""
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    functions = [_get(tool, "function") for tool in tools] if isinstance(tools, list) else []
    cleaned = []
    for call in calls:
        if not isinstance(function := _get(call, "function"), dict):
            return message
        named = (each for each in functions if _get(each, "name") == function.get("name"))
        schema = _get(next(named, None), "parameters")
        function = {
            key: _argument(item, schema, doubtful)
            for key, item in function.items()
            if item is not None
        }
        cleaned.append(call | {"function": function})
    return message | {"tool_calls": cleaned}


def _argument(value: Any, schema: Any, doubtful: list[str]) -> Any:
    """Keep the nulls that a schema requires. One that it allows, or is silent on, is doubtful."""
    if isinstance(value, list):
        return [_argument(item, _get(schema, "items"), doubtful) for item in value]
    if isinstance(value, float) and value.is_integer() and _get(schema, "type") == "integer":
        return int(value)  # a table has one type for a key, and pandas pads integers as floats
    if not isinstance(value, dict):
        return value
    properties, required, cleaned = _get(schema, "properties"), _get(schema, "required"), {}
    for key, item in value.items():
        own = _get(properties, key)
        if item is not None or (isinstance(required, list) and key in required):
            cleaned[key] = _argument(item, own, doubtful)
        elif properties is None or (own is not None and _allows_null(own)):
            doubtful.append(key)
    return cleaned


def _allows_null(schema: Any) -> bool:
    """Whether a schema may allow null, as any does that does not name one other type."""
    kind = _get(schema, "type")
    return not isinstance(kind, str) or kind == "null" or _get(schema, "nullable") is True


def _get(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
