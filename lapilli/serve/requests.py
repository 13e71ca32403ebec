"""What a request may say. A field that is not here is refused, so that none is ignored."""

import json
import re
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import msgspec
from msgspec import Meta, Struct

from lapilli.serve.errors import RequestError

MOST_CHOICES = 64  # prompts times n
MOST_TEXTS = 2048
MOST_CONTAINERS = 2**16  # arrays and objects; no other thread runs while Python builds them
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
Stop = Annotated[str, Meta(min_length=1, max_length=256)]
Count = Annotated[int, Meta(ge=0)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
# Where a request is silent about these, the model's files speak.
SAMPLING_FIELDS = ["temperature", "top_p", "top_k", "min_p"]
SAMPLING_FIELDS += ["repetition_penalty", "frequency_penalty", "presence_penalty"]
# These change no answer.
_NOTES = {"user", "metadata", "service_tier", "safety_identifier", "parallel_tool_calls"}
_NOTES |= {"prompt_cache_key", "prompt_cache_retention"}
# What we lack, and the values that ask for none of it.
_LACKING: dict[str, list[Any]] = {
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "tool_calls": [[]],
    "annotations": [[]],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "store": [False],
    "suffix": [""],
    "best_of": [1],
}


class _Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Part(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        parts = [self.content] if isinstance(self.content, str) else [p.text for p in self.content]
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(parts)} | (
            {"name": self.name} if self.name else {}
        )


class NamedSchema(_Strict):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type `json_schema` and the field `json_schema` go together")

    @property
    def schema(self) -> dict[str, Any] | None:
        if self.json_schema is not None:
            return self.json_schema.schema
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding, which no client relies on


class Generating(_Strict, kw_only=True):
    model: str = ""
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None  # both 0 and -1 mean all
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None


class Chat(Generating, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("`max_tokens` and `max_completion_tokens` differ")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class Completion(Generating, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: Count | None = 16
    logprobs: Alternatives | None = None
    echo: bool = False

    def __post_init__(self) -> None:
        if self.echo and self.logprobs is not None:
            raise ValueError("`echo` with `logprobs` is not supported: a prompt's tokens have none")
        if len(self.prompts) * self.n > MOST_CHOICES:
            raise ValueError(f"`prompt` and `n` may ask for {MOST_CHOICES} choices in all")

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        alone = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if alone else list(self.prompt)


class Embedding(_Strict):
    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.input, str) and len(self.texts) < len(self.input):
            raise ValueError("`input` must be text: token ids are likely another tokenizer's")
        if len(self.texts) > MOST_TEXTS:
            raise ValueError(f"`input` has {len(self.texts)} texts; the limit is {MOST_TEXTS}")

    @property
    def texts(self) -> list[str]:
        given = [self.input] if isinstance(self.input, str) else self.input
        return [text for text in given if isinstance(text, str)]


Kind = TypeVar("Kind", Chat, Completion, Embedding)


def parse(body: bytes, kind: type[Kind]) -> Kind:
    try:
        text = body.decode(json.detect_encoding(body))
        _check_containers(text)
        given = _asked(json.loads(text, parse_constant=_no_number))
        if isinstance(given, dict) and isinstance(given.get("messages"), list):
            given["messages"] = list(map(_asked, given["messages"]))
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        message = str(error).replace("Object contains unknown field", "this server lacks the field")
        named = re.search(r"`\$\.([^`]+)`$", message) or re.search(r"(?:^|field )`(.+?)`", message)
        raise RequestError(400, message.replace("`$.", "`"), named and named[1]) from None
    except (ValueError, RecursionError) as error:
        raise RequestError(400, f"the body is not JSON: {error}") from None


def _check_containers(text: str) -> None:
    def count(text: str) -> int:
        return text.count("[") + text.count("{")

    if count(text) > MOST_CONTAINERS and count(_STRING.sub("", text)) > MOST_CONTAINERS:
        raise RequestError(400, f"the body has over {MOST_CONTAINERS:,} arrays and objects")


def _no_number(name: str) -> NoReturn:
    raise ValueError(f"{name} is no number")


def _asked(fields: Any) -> Any:
    """Without what asks for nothing. A null stands for the default."""
    if not isinstance(fields, dict):
        return fields
    return {
        name: value
        for name, value in fields.items()
        if value is not None and name not in _NOTES and value not in _LACKING.get(name, ())
    }
