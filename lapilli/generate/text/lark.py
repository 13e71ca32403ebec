"""`Lark`: builds a grammar for llguidance, in its dialect of Lark."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from lapilli.base.errors import ArgumentError, UnsupportedError
from lapilli.base.extras import needs
from lapilli.generate.text.schemas import json_rule
from lapilli.generate.text.string_patterns import string_patterns
from lapilli.generate.text.tools import Schema, Tool
from lapilli.generate.text.vocabulary import any_of

# These keywords of a schema allow or forbid no value.
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly"}
_ANNOTATIONS |= {"writeOnly", "$schema", "$id", "$comment", "$defs", "definitions"}
_ANY_TEXT = "/(?s:.*)/"
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
STRING_KEYWORDS = {"type", "minLength", "maxLength", "pattern", "format"}
# With a least length, llguidance's lexer gives up on bare text whose bounds are far beyond these.
_MOST_MIN_LENGTH, _MOST_MAX_LENGTH = 200, 2000


class Lark:
    """Each method returns an expression. `special` has the ids of the markers that have no text."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special, self._special_name = special, re.compile(f"({any_of(special)})")
        self._lines: list[str] = []
        self._names: dict[Any, str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str) -> str:
        return self.recursive_rule(body, lambda: body)

    def recursive_rule(self, key: Any, body: Callable[[], str], head: str = "rule_{}") -> str:
        """Return the rule for a key, and make it if it is new. `body` may ask for it again."""
        if key not in self._names:
            head = head.format(len(self._names))
            self._names[key] = head.removesuffix("[lazy]")
            definition = body()
            self._lines.append(f"{head}: {definition}")
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.recursive_rule(("terminal", body), lambda: body, "TERMINAL_{}")

    def one_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def markup(self, text: str) -> str:
        """Match exactly this text, in which a special token's name stands for that token."""
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else quoted(part)
            for part in self._special_name.split(text)
            if part
        )

    def space(self) -> str:
        """Match the little whitespace that may separate the parts of an answer."""
        return self.terminal(r"/[ \n]{1,2}/") + "?"

    def text(self, not_first: Sequence[str] = ()) -> str:
        """Match any text that begins with none of `not_first`, whitespace aside."""
        return self.terminal(self._free_text(_ANY_TEXT, not_first))

    def through(
        self, closer: str, *, string: Schema | None = None, not_first: Sequence[str] = ()
    ) -> str:
        """Match a text and the first `closer`. `string` is a schema for which `is_bare_string`."""
        least, most = counts(string or {}, "Length")
        pattern = f"/(?s:.{{{least},{'' if most is None else most}}})/"
        if patterns := string_patterns(string or {}):
            without_closer = f"~({_ANY_TEXT} {quoted(closer.rstrip())} {_ANY_TEXT})"
            pattern = " & ".join([pattern, *map(_regex, patterns), without_closer])
        text = self.terminal(self._free_text(pattern, not_first))
        if closer in self._special:
            return f"{text} {self.markup(closer)}"
        body = f"{text} {quoted(closer)}"
        if least:  # a closer that comes too early must not pass for a part of the text
            early = f"/(?s:.{{0,{least - 1}}})/ {quoted(closer)} {_ANY_TEXT}"
            body = self.terminal(f"({body}) & ~({early})")
        return self.recursive_rule(("lazy", body), lambda: body, "rule_{}[lazy]")

    def json(self, schema: Any) -> str:
        return self.rule(json_rule(schema))

    def json_part(self, tool: Tool, schema: Any) -> str:
        """Match the JSON for a part of a tool's schema, which may refer to other parts."""
        if schema is False:
            raise ArgumentError(f"tools: no value fits a parameter of {tool.name!r}")
        part = _rebased({} if schema is True or schema is None else schema)
        if isinstance(part, dict) and '"$ref"' in json.dumps(part):
            root = {key: value for key, value in tool.parameters.items() if key != "$id"}
            part["$defs"] = {"root": _rebased(root)}
        return self.json(part)

    def json_arguments(self, tool: Tool) -> str:
        return self.json(arguments_schema(tool))

    def keyword_arguments(
        self, tool: Tool, argument: Callable[[str, Any], str], other_key: str, separator: str = ""
    ) -> str:
        """Match a tool's arguments one by one, for a notation that has no object round them.

        `argument` gets the expression of a key, and the value's schema. `other_key` is the pattern
        of a key that the schema does not name.
        """
        schema = tool.resolved(tool.parameters)
        if beyond := keywords(schema) - OBJECT_KEYWORDS:
            raise UnsupportedError(
                f"tools: in this model's format, the parameters of {tool.name!r} cannot be "
                f"constrained by {min(beyond)!r} at their top level"
            )
        named = members(tool, schema)
        items = [(argument(quoted(key), value), required) for key, value, required in named]
        others = schema.get("additionalProperties", "properties" not in schema)
        if others is not False:
            key = self.terminal(" & ".join([other_key, *(f"~{quoted(k)}" for k, _, _ in named)]))
            other = argument(key, others)
            items.append((f"{other} ({self.markup(separator)} {other})*", False))
        return self.sequence(items, separator)

    def sequence(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Match these expressions in order. Each comes with whether it is required."""
        first = later = self.rule('""')  # what may follow, with no item before it and with some
        for item, required in reversed(items):
            taken = f"{item} {later}"
            first = self.rule(taken if required else f"{taken} | {first}")
            separated = f"{self.markup(separator)} {taken}"
            later = self.rule(separated if required else f"{separated} | {later}")
        return first

    def _free_text(self, pattern: str, not_first: Sequence[str]) -> str:
        starts = [text for text in not_first if text not in self._special]
        return " & ".join([pattern, *(rf"~(/\s*/ {quoted(text)} {_ANY_TEXT})" for text in starts)])


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _regex(pattern: str) -> str:
    """Return a regular expression as a literal. As in a schema, `\\d` and `\\w` are ASCII."""
    with needs("models"):
        from llguidance import regex_to_lark
    return f"/{regex_to_lark(pattern, 'dw')}/"


def arguments_schema(tool: Tool) -> Schema:
    """Return the schema of a tool's arguments as an object with no keys that it does not name."""
    schema = {"type": "object", **tool.parameters}
    if "properties" not in schema or not keywords(schema) <= OBJECT_KEYWORDS:
        return schema
    declared = {key: value for key, value, _ in members(tool, schema)}
    return {"additionalProperties": False, **schema, "properties": declared}


def keywords(schema: Any) -> set[str]:
    """Return those of a schema's keywords that limit its values."""
    return set(schema) - _ANNOTATIONS if isinstance(schema, Mapping) else set()


def counts(schema: Schema, noun: str) -> tuple[int, int | None]:
    """Return a schema's least and greatest "Length" or "Items"."""
    least, most = schema.get(f"min{noun}", 0), schema.get(f"max{noun}")
    if type(least) is not int or least < 0 or not (most is None or type(most) is int):
        raise ArgumentError(f"tools: min{noun} and max{noun} must be counts: {schema!r:.80}")
    return least, most


def members(tool: Tool, schema: Schema) -> list[tuple[str, Any, bool]]:
    """Return each key that an object's schema names, its schema, and whether it is required."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    is_list = isinstance(required, list) and all(isinstance(key, str) for key in required)
    if not isinstance(properties, Mapping) or not is_list:
        raise ArgumentError(
            f"tools: in the parameters of {tool.name!r}, 'properties' must be an object and "
            "'required' a list of keys"
        )
    others = schema.get("additionalProperties", True)
    keys = dict.fromkeys([*properties, *required])
    return [(key, properties.get(key, others), key in required) for key in keys]


def branches(tool: Tool, schema: Any) -> list[Any]:
    """Split a schema at its `anyOf` or its list of types, if it has nothing beside those."""
    if keywords(schema) == {"$ref"}:
        target = tool.target(str(schema["$ref"]))
        schema = schema if target is None else target
    if keywords(schema) == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
        return [
            tool.target(str(each["$ref"])) or each if keywords(each) == {"$ref"} else each
            for each in schema["anyOf"]
        ]
    types = schema.get("type") if isinstance(schema, Mapping) else None
    if isinstance(types, list) and types and not keywords(schema) & {"enum", "const"}:
        return [{**schema, "type": kind} for kind in types]
    return [schema]


def string_choices(schema: Any) -> list[str]:
    """Return the texts of a schema that only lists some, or else none."""
    if not isinstance(schema, Mapping) or schema.get("type", "string") != "string":
        return []
    listing = keywords(schema) - {"type"}
    values = [schema["const"]] if listing == {"const"} else schema.get("enum")
    is_listed = len(listing) == 1 and isinstance(values, list)
    return list(values or ()) if is_listed and all(type(v) is str for v in values or ()) else []


def is_bare_string(schema: Any) -> bool:
    """Whether a schema asks for a string, with no limits that need it written as JSON."""
    is_string = isinstance(schema, Mapping) and schema.get("type") == "string"
    if not is_string or not keywords(schema) <= STRING_KEYWORDS or string_patterns(schema) is None:
        return False
    least, most = counts(schema, "Length")
    return least == 0 or (least <= _MOST_MIN_LENGTH and (most or 0) <= _MOST_MAX_LENGTH)


def _rebased(value: Any) -> Any:
    """Point a schema's references at a copy of its root, under `$defs`."""
    if isinstance(value, list):
        return list(map(_rebased, value))
    if not isinstance(value, Mapping):
        return value
    copy = {key: _rebased(item) for key, item in value.items()}
    if isinstance(reference := copy.get("$ref"), str) and reference.startswith("#"):
        copy["$ref"] = f"#/$defs/root{reference[1:]}"
    return copy
