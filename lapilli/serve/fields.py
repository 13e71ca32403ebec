"""Reading a request's JSON. A field that no class declares is refused, so that none is ignored."""

import functools
import json
import re
from typing import Any, ClassVar, NoReturn, TypeVar

import msgspec
from msgspec import inspect

from lapilli.serve.errors import RequestError

Json = dict[str, Any]
MOST_CONTAINERS = 2**16  # arrays and objects; no other thread runs while Python builds them
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# Clients put these hints about caching on requests, messages, parts and tools alike.
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")


class Fields(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A JSON object of a request. A null in it stands for the field's default."""

    ignored: ClassVar[tuple[str, ...]] = ()  # fields that change no answer
    # These fields are unsupported, and accepted only with one of the values that ask for nothing.
    neutral_values: ClassVar[dict[str, list[Any]]] = {}
    is_default_type: ClassVar[bool] = False  # whether an object with no `type` is of this class


class ModelRequest(Fields, kw_only=True):
    """The whole body of a request."""

    model: str = ""
    tool_form: ClassVar[str] = ""  # for a client that sends the tools of another protocol
    ignored: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "client_metadata", "safety_identifier", "service_tier", "store"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
        *("cache_prompt", "id_slot", "keep_alive"),  # these are llama-server's and Ollama's
    )


Kind = TypeVar("Kind", bound=ModelRequest)


def parse(body: bytes, kind: type[Kind]) -> Kind:
    try:
        text = body.decode(json.detect_encoding(body))
        _check_containers(text)
        given = json.loads(text, parse_constant=_no_number)
        return msgspec.convert(_pruned(given, _type_info(kind)), kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _refusal(str(error), kind.tool_form) from None
    except (ValueError, RecursionError) as error:
        raise RequestError(400, f"the body is not JSON: {error}") from None


def _refusal(message: str, tool_form: str) -> RequestError:
    """Reword one of msgspec's messages, and find the path of the field that it faults."""
    message = message.replace("Object contains unknown field", "this server lacks the field")
    message = re.sub(r"^Invalid (enum )?value", "this server does not take the value", message)
    place = re.search(r"`\$\.([^`]+)`$", message)
    field = re.search(r"(?:^|field )`(.+?)`", message)
    path = ".".join(match[1] for match in (place, field) if match)
    if tool_form and re.match(r"tools\[\d+\]", path):
        message += f"; at this path, a function tool is {tool_form}"
    return RequestError(400, message.replace("`$.", "`"), path or None)


def _check_containers(text: str) -> None:
    def count(text: str) -> int:
        return text.count("[") + text.count("{")

    if count(text) > MOST_CONTAINERS and count(_STRING.sub("", text)) > MOST_CONTAINERS:
        raise RequestError(400, f"the body has over {MOST_CONTAINERS:,} arrays and objects")


def _no_number(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number")


_type_info = functools.cache(inspect.type_info)


def _pruned(value: Any, expected: inspect.Type) -> Any:
    """Drop the fields that ask for nothing. Schemas and a call's arguments stay as they are."""
    options = expected.types if isinstance(expected, inspect.UnionType) else (expected,)
    for option in options:
        if isinstance(value, list) and isinstance(option, inspect.ListType):
            if _holds_objects(option.item_type):
                return [_pruned(item, option.item_type) for item in value]
        elif isinstance(value, dict) and isinstance(option, inspect.StructType):
            assert issubclass(option.cls, Fields)
            if option.cls.is_default_type and value.get("type") is None:
                value = value | {"type": option.tag}
            if option.tag in (None, value.get("type")):
                return _pruned_object(value, option, option.cls)
    return value


def _holds_objects(expected: inspect.Type) -> bool:
    options = expected.types if isinstance(expected, inspect.UnionType) else (expected,)
    return any(isinstance(option, inspect.StructType) for option in options)


def _pruned_object(given: Json, expected: inspect.StructType, kind: type[Fields]) -> Json:
    types = {field.encode_name: field.type for field in expected.fields}
    return {
        name: _pruned(value, types[name]) if name in types else value
        for name, value in given.items()
        if value is not None
        and name not in (*kind.ignored, *_CACHE_HINTS)
        and value not in kind.neutral_values.get(name, ())
    }
