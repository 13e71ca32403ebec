"""`Format`: how a family of models writes an answer. Most differ only in how they write a call."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from lapilli.base.errors import LapilliError
from lapilli.generate.text.answer import Answer, AnswerRules, Thinking
from lapilli.generate.text.lark import Lark, quoted
from lapilli.generate.text.reader import MalformedError, Reader, Reading
from lapilli.generate.text.tools import Tool

Call = tuple[Any, Any]  # a name and arguments, as the model wrote them
Message = dict[str, Any]
THINK = Thinking("<think>", "</think>")
# These are what reading a call can raise, when the model has written it wrongly.
CALL_ERRORS = (ValueError, RecursionError, LapilliError)


class Format:
    """An answer is an optional block of reasoning, and then text and calls in any order.

    This class itself is the format of a model whose calls Lapilli does not know.
    """

    name = ""
    opener = closer = ""  # round a call, or a list of calls
    other_openers: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()
    bare_openers: tuple[
        str, ...
    ] = ()  # inner markers that begin a call if the model omits the opener
    separator = ""  # between one call's closer and the next one's opener
    thinking: tuple[Thinking, ...] = (THINK,)
    text_wrappers: tuple[str, ...] = ()  # round the text that follows reasoning
    efforts: Collection[str] | None = None  # if the model knows fewer than its template takes

    def __init__(self, template: str = "") -> None:
        self.template = template

    def matches(self, added_tokens: Collection[str]) -> bool:
        """Whether a model with this template and these tokens writes this format."""
        raise NotImplementedError

    def read_calls(self, reader: Reader, rules: AnswerRules) -> Reading[list[Call]]:
        """Read what stands between the opener and the closer."""
        raise NotImplementedError

    def call_grammar(self, lark: Lark, tool: Tool) -> str:
        """Return the expression for one call of a tool, without the opener and the closer."""
        raise NotImplementedError

    def write_calls(self, calls: Sequence[Call]) -> str | None:
        """Return earlier calls as the model writes them, if some of its templates omit them."""
        return None

    def adapt_message(self, message: Message) -> Message:
        """Return a message in the form that the family's templates need."""
        return message

    def adapt_function(self, function: dict[str, Any]) -> dict[str, Any]:
        return function

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, *self.other_openers)

    @property
    def call_markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.openers, self.closer, *self.inner_markers)))

    @property
    def markers(self) -> tuple[str, ...]:
        pairs = (marker for block in self.thinking for marker in (block.opener, block.closer))
        return (*self.call_markers, *pairs, *self.text_wrappers)

    def read(self, reader: Reader, answer: Answer) -> Reading[None]:
        """Parse a whole answer. If that is cut short, the generator is closed where it waits."""
        rules = answer.rules
        blocks = {block.opener: block for block in rules.thinking}
        block = rules.starts_in_block or blocks.get((yield from reader.accept_after_space(*blocks)))
        wrappers = self.text_wrappers if block else ()
        if block:
            yield from self._read_reasoning(reader, answer, block)
        if rules.finds_calls:
            yield from self.read_first_calls(reader, answer)
        if rules.schema is not None:  # a string in the JSON may hold anything
            openers = self._recognised_openers(rules)
            while openers and (opener := (yield from reader.accept_after_space(*openers))):
                yield from self._read_calls(reader, answer, opener)
            yield from reader.until(sink=answer.add_text)
            return
        # Prose may speak of a marker such as <think>, but a special token is never prose.
        late_openers = [opener for opener in blocks if opener in reader.special]
        markers = (*self._recognised_openers(rules), *late_openers, *wrappers)
        while marker := (yield from reader.until(*markers, sink=answer.add_text))[1]:
            if marker in blocks:
                yield from self._read_reasoning(reader, answer, blocks[marker])
            elif marker not in wrappers:
                yield from self._read_calls(reader, answer, marker)

    def read_first_calls(self, reader: Reader, answer: Answer) -> Reading[None]:
        """Read the calls that need no opener, because they begin the answer."""
        yield from ()

    def _recognised_openers(self, rules: AnswerRules) -> tuple[str, ...]:
        if not rules.finds_calls:
            return ()
        return self.openers if rules.constrains_calls else (*self.openers, *self.bare_openers)

    def _read_reasoning(self, reader: Reader, answer: Answer, block: Thinking) -> Reading[None]:
        """A call in the reasoning is only a thought, unless the model never closes the block."""
        answer.is_reasoning = True
        if reader.position:  # otherwise the prompt has the label
            yield from reader.accept(block.label)
        may_call = answer.rules.finds_calls and not answer.rules.constrains_calls
        ends = (block.closer, self.opener) if may_call else (block.closer,)
        _, marker = yield from reader.until(*ends, sink=answer.add_reasoning)
        if marker and marker != block.closer:
            call_start = reader.position = reader.position - len(marker)
            _, closer = yield from reader.until(
                block.closer, sink=answer.undecided_reasoning.append
            )
            if not closer:  # the rest is read again, as calls
                answer.undecided_reasoning.clear()
                reader.position = call_start
        answer.end_reasoning()

    def _read_calls(self, reader: Reader, answer: Answer, opener: str) -> Reading[None]:
        """Read on from an opener. What turns out to be no call is text, as the model wrote it."""
        start, is_bare = reader.position - len(opener), opener in self.bare_openers
        if is_bare:
            reader.position = start
        else:
            while (yield from reader.accept_after_space(opener)):  # the model repeated it
                pass
            if not (yield from reader.peek()):
                return
        try:
            calls = yield from self.read_calls(reader, answer.rules)
            is_closed = not self.closer or (yield from reader.accept_after_space(self.closer))
            if not is_closed and (yield from reader.peek()):
                raise MalformedError
            answer.add_calls(calls, has_opener=not is_bare)
        except CALL_ERRORS:
            # A string in the call may hold markers, so the search goes on from where it failed.
            answer.add_text(reader.give_up(start))
        else:
            while self.closer and (yield from reader.accept_after_space(self.closer)):  # repeated
                pass

    def grammar(self, lark: Lark, rules: AnswerRules) -> str:
        """Return the expression for a whole answer, whose reasoning is free."""
        bodies = []
        if rules.tools:
            calls = self.calls_grammar(lark, rules)
            if rules.required or rules.schema is not None:
                bodies.append(f"{self.first_opener_grammar(lark)} {calls}")
            else:
                bodies += self.text_grammars(lark, rules, calls)
        if rules.schema is not None and not rules.required:
            bodies.append(lark.json(rules.schema))
        body = lark.one_of(bodies)
        is_free = rules.schema is None and not rules.required
        after_block = body if is_free else f"{lark.space()} {body}"
        if rules.starts_in_block:
            return f"{lark.through(rules.starts_in_block.closer)} {after_block}"
        blocks = [
            f"{lark.markup(block.opener)} {lark.through(block.closer)} {after_block}"
            for block in (() if rules.starts_after_block else rules.thinking)
        ]
        return lark.one_of([body, *blocks])

    def first_opener_grammar(self, lark: Lark) -> str:
        return lark.one_of(map(lark.markup, self.openers))

    def text_grammars(self, lark: Lark, rules: AnswerRules, calls: str) -> list[str]:
        """Return the expressions for free text, and for free text that leads to `calls`."""
        blocks = [block.opener for block in rules.thinking]
        return [
            lark.text(not_first=blocks),
            *(f"{lark.through(opener, not_first=blocks)} {calls}" for opener in self.openers),
        ]

    def calls_grammar(self, lark: Lark, rules: AnswerRules) -> str:
        """Return the expression for all the calls, from after the first opener."""
        call = f"{self.any_call_grammar(lark, rules)} {lark.markup(self.closer)}"
        if not rules.parallel:
            return call
        return f"{call} ({lark.markup(self.separator + self.opener)} {call})*"

    def any_call_grammar(self, lark: Lark, rules: AnswerRules) -> str:
        """A tool that is neither required nor strict takes any arguments."""
        return lark.one_of(
            self.call_grammar(lark, tool if rules.required or tool.strict else Tool(tool.name, {}))
            for tool in rules.tools.values()
        )

    def list_grammar(self, lark: Lark, rules: AnswerRules) -> str:
        """Return the expression for calls that stand in one list, in square brackets."""
        call = self.any_call_grammar(lark, rules)
        more = f'(", " {call})*' if rules.parallel else ""
        return f'"[" {call} {more} "]" {lark.markup(self.closer)}'


def json_call(value: Any) -> Call:
    """Return the call in an object such as `{"name": ..., "arguments": {...}}`."""
    if not isinstance(value, dict):
        raise MalformedError
    if not value.keys() & {"arguments", "parameters"} and value.keys() - {"name", "type", "id"}:
        raise MalformedError  # its arguments are under some other key, and would be lost
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):  # as OpenAI's protocol has them
        arguments = json.loads(arguments)
    return value.get("name"), {} if arguments is None else arguments


def json_calls(value: Any) -> list[Call]:
    return list(map(json_call, value if isinstance(value, list) else [value]))


def json_call_grammar(lark: Lark, tool: Tool) -> str:
    head = f'{{"name": "{tool.name}", "arguments": '
    return f'{quoted(head)} {lark.json_arguments(tool)} "}}"'


def json_call_text(call: Call) -> str:
    return json.dumps({"name": call[0], "arguments": call[1]}, ensure_ascii=False)
