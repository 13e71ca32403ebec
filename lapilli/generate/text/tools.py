"""The tools that a request offers, the calls that a model makes, and their arguments' types."""

import ast
import json
import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from lapilli.base.errors import ArgumentError, LimitError

Schema = Mapping[str, Any]
MOST_DEPTH = 100  # of objects and arrays inside one another
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_STRING = re.compile(r"""(?s)"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
_ESCAPE = re.compile(r"""(\\[\\'"abfnrtvxuUN0-7])|[\\\n\r]""")
_JSON_WORDS = {"true": True, "false": False, "null": None}
_TYPES: dict[type, str] = {type(None): "null", bool: "boolean", int: "integer", float: "number"}
_TYPES |= {str: "string", list: "array", dict: "object"}
ALL_TYPES = frozenset(_TYPES.values())


@dataclass(frozen=True)
class ToolCall:
    """A whole call of a tool, which the model may have made up. Its result names it by `id`."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False

    def resolved(self, schema: Any) -> Schema:
        """Return a part of `parameters`, or what its `$ref` points to."""
        for _ in range(MOST_DEPTH):
            if not isinstance(schema, Mapping):
                break
            if not isinstance(reference := schema.get("$ref"), str):
                return schema
            schema = self.target(reference)
        return {}

    def target(self, reference: str) -> Any:
        """Return the part of `parameters` at a JSON pointer, or None if there is none."""
        root, *keys = reference.split("/")
        schema: Any = self.parameters if root == "#" else None
        for key in keys:
            if isinstance(schema, list):
                schema = {str(index): item for index, item in enumerate(schema)}
            key = key.replace("~1", "/").replace("~0", "~")
            schema = schema.get(key) if isinstance(schema, Mapping) else None
        return schema

    @property
    def properties(self) -> Schema:
        properties = self.resolved(self.parameters).get("properties")
        return properties if isinstance(properties, Mapping) else {}

    def schema_of(self, key: str) -> Any:
        others = self.resolved(self.parameters).get("additionalProperties")
        return self.properties.get(key, others)

    def types(self, schema: Any) -> frozenset[str]:
        """Return the JSON types that a part of `parameters` allows."""
        types: set[str] = set()
        pending, seen = [schema], set()
        while pending:
            schema = self.resolved(pending.pop())
            if schema and id(schema) in seen:
                continue
            seen.add(id(schema))
            values = [schema["const"]] if "const" in schema else schema.get("enum")
            branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
            if named := schema.get("type"):
                types.update(map(str, named if isinstance(named, list) else [named]))
            elif isinstance(values, list):
                types.update(_TYPES[type(value)] for value in values)
            elif isinstance(branches, list):
                pending += branches
            else:
                return ALL_TYPES
        return frozenset(types)

    def converted(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Mend the arguments that a model wrongly quoted, such as "3", or left unquoted."""

        def convert(key: str, value: Any) -> Any:
            types = self.types(self.schema_of(key))
            if isinstance(value, str) and "string" not in types:
                return self.typed(key, value)
            return str(value) if type(value) is int and types - {"null"} == {"string"} else value

        return {key: convert(key, value) for key, value in arguments.items()}

    def typed(self, key: str, text: str) -> Any:
        """Return an argument that was written as bare text, in the type that its schema asks."""
        return bare_value(text, self.types(self.schema_of(key)))


def bare_value(text: str, types: Collection[str]) -> Any:
    """Return the value that a text spells, if it has one of these JSON types, or else the text."""
    if set(types) == {"string"}:
        return text
    try:
        value = literal_value(text)
    except ValueError:
        return text
    if "string" in types:
        if not _is_exact_spelling(text, value):
            return text
    elif "#" in text and not isinstance(value, list | dict):  # Python took words for a comment
        return text
    elif isinstance(value, float) and value.is_integer() and "number" not in types:
        value = int(value)
    kind = _TYPES.get(type(value))
    fits = kind in types or (kind == "integer" and "number" in types)
    return value if fits and kind != "string" else text


def _is_exact_spelling(text: str, value: Any) -> bool:
    """Whether a text is JSON, or just what Python prints for the value, as some templates do."""
    try:
        json.loads(text, strict=False)
    except ValueError:
        return text == repr(value)
    return text == text.strip()


def literal_value(source: str) -> Any:
    """Return the value of JSON, or of a Python literal, in which JSON's words may stand too."""

    class Words(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(_JSON_WORDS[node.id])

    try:
        try:
            value = json.loads(source, strict=False)
        except ValueError:
            tree = ast.parse(_mended_strings(source.strip()), mode="eval")
            value = ast.literal_eval(Words().visit(tree))
        return json.loads(json.dumps(value, allow_nan=False))
    except (SyntaxError, KeyError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(f"not a literal: {error}") from None


def _mended_strings(source: str) -> str:
    """Escape the line breaks and the stray backslashes, which some templates teach their models."""

    def escaped(match: re.Match[str]) -> str:
        return match[1] or match[0].encode("unicode_escape").decode()

    return _STRING.sub(lambda string: _ESCAPE.sub(escaped, string[0]), source)


def plain_json(value: Any, keyword: str) -> Any:
    """Return a copy made of JSON's types alone. `keyword` names the value in an error."""

    def copy(value: Any, depth: int) -> Any:
        if depth > MOST_DEPTH:
            raise LimitError(f"{keyword}: it is nested deeper than the limit of {MOST_DEPTH}")
        if isinstance(value, Mapping):
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        return value

    copied = copy(value, 1)
    try:
        return json.loads(json.dumps(copied, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{keyword}: it is not JSON: {error}") from None


def checked_tools(tools: Any) -> tuple[list[dict[str, Any]], dict[str, Tool]]:
    """Check the argument `tools`. Return it as a template takes it, and each tool by its name."""
    if tools is not None and not isinstance(tools, list | tuple):
        raise ArgumentError(f"tools must be a list, not {tools!r:.80}")
    for index, entry in enumerate(tools or []):
        if callable(entry):
            raise ArgumentError(
                f"tools[{index}] is a Python function, but a tool is its description in JSON, "
                "which transformers.utils.get_json_schema(function) can make"
            )
    listed, by_name = [], {}
    for index, entry in enumerate(plain_json(tools, "tools") if tools else ()):
        function = entry.get("function") if isinstance(entry, dict) else None
        if not isinstance(function, dict) or entry.get("type", "function") != "function":
            raise ArgumentError(
                f'tools[{index}] must be {{"type": "function", "function": {{"name": ...}}}}, '
                f"not {entry!r:.80}"
            )
        function = {key: value for key, value in function.items() if value is not None}
        name = function.get("name")
        parameters = function.setdefault("parameters", {"type": "object", "properties": {}})
        if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
            raise ArgumentError(
                f"tools[{index}]: a name is 1 to 128 letters, digits and _ . : / -, "
                f"not {name!r:.80}"
            )
        if name in by_name:
            raise ArgumentError(f"tools[{index}]: two tools have the name {name!r}")
        if not isinstance(function.get("description", ""), str):
            raise ArgumentError(f"tools[{index}]: the description of {name!r} must be a text")
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise ArgumentError(
                f"tools[{index}]: the parameters of {name!r} must be the JSON schema of an object, "
                f"not {parameters!r:.80}"
            )
        listed.append({"type": "function", **entry, "function": function})
        by_name[name] = Tool(name, parameters, function.get("strict") is True)
    return listed, by_name


def checked_choice(tool_choice: Any, tools: Mapping[str, Tool]) -> tuple[str, dict[str, Tool]]:
    """Return "auto", "none", "required" or "named", and the tools that may then be called."""
    if tool_choice is None or tool_choice == "auto":
        return "auto", dict(tools)
    if tool_choice == "none":
        return "none", {}
    function = tool_choice.get("function") if isinstance(tool_choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if tool_choice != "required" and not isinstance(name, str):
        raise ArgumentError(
            'tool_choice must be "auto", "none", "required" or {"type": "function", "function": '
            f'{{"name": ...}}}}, not {tool_choice!r:.80}'
        )
    if not tools:
        raise ArgumentError("tool_choice asks for a call, but there are no tools")
    if name is None:
        return "required", dict(tools)
    if name not in tools:
        raise ArgumentError(
            f"tool_choice names {name!r:.80}, but the tools are {', '.join(tools):.400}"
        )
    return "named", {name: tools[name]}
