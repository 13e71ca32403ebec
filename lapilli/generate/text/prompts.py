"""From a conversation and its options to a prompt, and to its answer's parser and grammar."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from lapilli.base.errors import ArgumentError, LapilliError, UnsupportedError
from lapilli.generate.text.answer import AnswerRules, Thinking
from lapilli.generate.text.conversation import Renderer, checked_variables
from lapilli.generate.text.formats import FORMATS, Format
from lapilli.generate.text.lark import Lark
from lapilli.generate.text.parser import AnswerFormat
from lapilli.generate.text.schemas import Grammar
from lapilli.generate.text.tokenizer import Tokenizer, is_conversation
from lapilli.generate.text.tools import checked_choice, checked_tools

_TAIL_TOKENS = 32  # enough for any opener of reasoning, a byte at a time


class Prompt(NamedTuple):
    ids: list[int]
    grammar: Grammar | None = None
    answer_format: AnswerFormat | None = None
    banned: Collection[int] = ()


class PromptBuilder:
    """Checks the options that shape a prompt and its answer, once for all the prompts of a call."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: int,
        vocab_size: int,
        *,
        schema: Any = None,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: Any = None,
        reasoning_effort: Any = None,
        template_kwargs: Any = None,
        continue_final_message: Any = None,
    ) -> None:
        self._tokenizer, self._context, self._vocab_size = tokenizer, context, vocab_size
        self._tools, by_name = checked_tools(tools)
        self._choice, callable_tools = checked_choice(tool_choice, by_name)
        _check_switch(parallel_tool_calls, "parallel_tool_calls")
        _check_switch(continue_final_message, "continue_final_message")
        self._effort, self._variables = reasoning_effort, checked_variables(template_kwargs)
        if callable_tools:
            choice = {"tool_choice": tool_choice or "auto"}
            self._variables = checked_variables(choice) | self._variables
        self._rules = AnswerRules(
            continues=bool(continue_final_message),
            finds_calls=bool(by_name),
            tools=callable_tools,
            required=self._choice in ("required", "named"),
            parallel=parallel_tool_calls is not False and self._choice != "named",
            schema=schema,
        )
        if self._rules.continues and (schema is not None or self._rules.required):
            raise ArgumentError(
                "continue_final_message cannot go with a schema or a required call, which "
                "constrain an answer from its start"
            )
        self._grammars: dict[Any, Grammar | None] = {}

    def build(self, prompt: Any) -> Prompt:
        if not is_conversation(prompt):
            return self._plain(prompt)
        tokenizer, ids = self._tokenizer, self.conversation_ids(prompt)
        answer_format, special = tokenizer.renderer.format, tokenizer.special_markers
        rules = self._after(ids, answer_format)
        if not answer_format.name and not rules.thinking:
            return Prompt(ids, self._schema_grammar())
        key = (rules.starts_in_block, rules.starts_after_block)
        if key not in self._grammars:
            self._grammars[key] = self._grammar(answer_format, rules)
        opener = tokenizer.added_tokens.get(answer_format.opener)
        banned = [opener] if opener is not None and rules.finds_calls and not rules.tools else []
        return Prompt(ids, self._grammars[key], AnswerFormat(answer_format, rules, special), banned)

    def conversation_ids(self, messages: Any, **variables: Any) -> list[int]:
        """Return a conversation's ids. The `variables` go to the template after the options'."""
        rules, renderer = self._rules, self._tokenizer.renderer
        if rules.tools:
            _check_takes_tools(renderer)
        return self._tokenizer.encode_prompt(
            messages,
            context=self._context,
            vocab_size=self._vocab_size,
            tools=self._tools if rules.tools else [],
            variables=renderer.effort_variables(self._effort) | self._variables | variables,
            continues=rules.continues,
        )

    def open_reasoning(self, ids: list[int]) -> Thinking | None:
        """Return the block of reasoning that the template has begun at the end of these ids."""
        return self._after(ids, self._tokenizer.renderer.format).starts_in_block

    def _plain(self, prompt: Any) -> Prompt:
        ids = self._tokenizer.encode_prompt(
            prompt, context=self._context, vocab_size=self._vocab_size
        )
        options: dict[str, Any] = {"tools": self._tools, "template_kwargs": self._variables}
        options |= {"reasoning_effort": self._effort}
        options |= {"continue_final_message": self._rules.continues}
        for keyword, value in options.items():
            if value:
                raise ArgumentError(
                    f"{keyword}: this goes to the chat template, so the prompt must be a list of "
                    "messages"
                )
        return Prompt(ids, self._schema_grammar())

    def _after(self, ids: list[int], answer_format: Format) -> AnswerRules:
        """Return the rules for this prompt, at whose end the template may have begun reasoning."""
        tokenizer = self._tokenizer

        def is_known(block: Thinking) -> bool:
            return block.closer in answer_format.template or block.closer in tokenizer.added_tokens

        blocks = tuple(filter(is_known, answer_format.thinking))
        pieces = map(tokenizer.token_bytes, ids[-_TAIL_TOKENS:])
        tail = b"".join(pieces).decode(errors="ignore").rstrip()
        opened = (each for each in blocks if tail.endswith((each.opener + each.label).rstrip()))
        return replace(
            self._rules,
            thinking=blocks,
            starts_in_block=next(opened, None),
            starts_after_block=any(tail.endswith(block.closer) for block in blocks),
            finds_calls=self._rules.finds_calls and bool(answer_format.name),
        )

    def _schema_grammar(self) -> Grammar | None:
        schema = self._rules.schema
        if schema is not None and "schema" not in self._grammars:
            self._grammars["schema"] = self._tokenizer.grammar(schema, self._vocab_size)
        return self._grammars.get("schema")

    def _grammar(self, answer_format: Format, rules: AnswerRules) -> Grammar | None:
        if rules.schema is None and not rules.constrains_calls:
            return None
        if rules.tools:
            self._schema_grammar()  # so that what fails below is the fault of the tools
        lark = Lark(self._tokenizer.special_markers)
        try:
            source = lark.source(answer_format.grammar(lark, rules))
            return self._tokenizer.compile(source, self._vocab_size)
        except RecursionError:
            raise ArgumentError("tools: a schema refers to others too deeply") from None
        except LapilliError as error:
            if rules.tools and str(error).startswith("schema"):
                raise type(error)(f"tools: their {error}") from None
            raise


def _check_switch(value: Any, keyword: str) -> None:
    if not isinstance(value, bool | None):
        raise ArgumentError(f"{keyword} must be True or False, not {value!r:.80}")


def _check_takes_tools(renderer: Renderer) -> None:
    origin = renderer.template.origin
    if not renderer.format.name:
        raise UnsupportedError(
            f"tools: the chat template of {origin} shows none of the formats of calls that Lapilli "
            f"reads, which are {', '.join(kind.name for kind in FORMATS)}"
        )
    if renderer.tools_variable is None:
        raise UnsupportedError(f"tools: the chat template of {origin} does not show them")
