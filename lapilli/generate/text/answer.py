"""`Answer`: the reasoning, the text and the calls that a parser has found so far."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lapilli.generate.text.reader import MalformedError
from lapilli.generate.text.tools import TOOL_NAME, Tool, ToolCall, plain_json

_SEPARATOR = re.compile(r"\s*\n|\s*")  # it leaves the indentation of a first line


class Delta(NamedTuple):
    """What a token adds to an answer. A call comes whole, with the token that completes it."""

    reasoning: str = ""
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class Thinking(NamedTuple):
    """The markers round a model's reasoning. `label` is a word that follows the opener."""

    opener: str
    closer: str
    label: str = ""


@dataclass(frozen=True)
class AnswerRules:
    """What one request's answer may hold, after its prompt."""

    thinking: tuple[Thinking, ...] = ()  # the kinds of block that the model knows
    starts_in_block: Thinking | None = None  # the block that the prompt leaves open
    starts_after_block: bool = False  # whether the prompt ends with a block's closer
    continues: bool = False  # whether it ends in the middle of the answer's text
    finds_calls: bool = False  # without this, a call's markers are text like any other
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called
    required: bool = False
    parallel: bool = True
    schema: Any = None  # for the text

    @property
    def constrains_calls(self) -> bool:
        """Whether a grammar constrains the calls to their schemas."""
        is_strict = any(tool.strict for tool in self.tools.values())
        return bool(self.tools) and (self.required or is_strict or self.schema is not None)


class Answer:
    """Collects the parts of an answer, without the whitespace that only separates them."""

    def __init__(self, rules: AnswerRules) -> None:
        self.rules = rules
        self.is_reasoning = rules.starts_in_block is not None
        self.call_count = 0
        self._delta = Delta()
        self._has_reasoning, self._has_text = False, rules.continues
        self._follows_block = rules.starts_after_block
        self._reasoning_space = self._text_space = ""  # withheld until more follows
        self.undecided_reasoning: list[str] = []  # this may yet turn out to be calls

    @property
    def is_complete(self) -> bool:
        return self.call_count > 0 and not self.rules.parallel

    def add_reasoning(self, text: str) -> None:
        text = self._reasoning_space + text if self._has_reasoning else text.lstrip()
        certain = text.rstrip()
        self._reasoning_space = text[len(certain) :]
        self._has_reasoning |= bool(certain)
        self._delta = self._delta._replace(reasoning=self._delta.reasoning + certain)

    def end_reasoning(self) -> None:
        self._add_undecided_reasoning()
        self.is_reasoning, self._follows_block = False, True
        self._reasoning_space = self._reasoning_space or "\n"  # should another block follow

    def _add_undecided_reasoning(self) -> None:
        if self.undecided_reasoning:
            self.add_reasoning("".join(self.undecided_reasoning))
            self.undecided_reasoning.clear()

    def add_text(self, text: str) -> None:
        if self.is_complete:
            return
        text = self._text_space + text
        if text.strip() and self._follows_block and not self._has_text:
            text = _SEPARATOR.sub("", text, count=1)
        may_be_separator = self.rules.finds_calls or (self._follows_block and not text.strip())
        certain = text.rstrip() if may_be_separator else text
        self._text_space = text[len(certain) :]
        self._has_text |= bool(certain)
        self._delta = self._delta._replace(text=self._delta.text + certain)

    def add_calls(self, calls: Iterable[tuple[Any, Any]], *, has_opener: bool = True) -> None:
        """Add these names and arguments as calls, or none of them if one is malformed.

        A call of a tool that was not offered counts, so that the client can answer it with an
        error. With neither an opener nor arguments it does not, since `{"name": "Ann"}` is text.
        """
        checked, tools = [], self.rules.tools
        may_invent = bool(tools) and not self.rules.constrains_calls
        for name, arguments in calls:
            if not isinstance(name, str) or not isinstance(arguments, dict):
                raise MalformedError
            is_invented = may_invent and TOOL_NAME.fullmatch(name) and (has_opener or arguments)
            if name not in tools and not is_invented:
                raise MalformedError
            typed = tools[name].converted(arguments) if name in tools else arguments
            checked.append(ToolCall(name, plain_json(typed, "arguments")))
        if not checked:
            raise MalformedError
        if not self.rules.parallel:
            checked = checked[: 1 - self.call_count]
        self.call_count += len(checked)
        self._follows_block = True
        self._delta = self._delta._replace(tool_calls=(*self._delta.tool_calls, *checked))

    def end(self) -> None:
        self._add_undecided_reasoning()
        if not self.call_count and (self._has_text or not self._follows_block):
            self._delta = self._delta._replace(text=self._delta.text + self._text_space)

    def take_delta(self) -> Delta:
        delta, self._delta = self._delta, Delta()
        return delta
