"""OpenAI's `/v1/chat/completions`."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta

from lapilli.generate.request import Event, TokenLogprob, ToolCall
from lapilli.serve.fields import Fields, Json
from lapilli.serve.protocols.choices import (
    Alternatives,
    ChoicesReply,
    ChoicesRequest,
    MaxTokens,
    finite,
)
from lapilli.serve.protocols.conversation import (
    call_message,
    function_tool,
    named_choice,
    text_of,
)
from lapilli.serve.question import Question
from lapilli.serve.replies import Effort, Prepared


class TextPart(Fields, tag="text"):
    text: str


class CalledFunction(Fields):
    name: str
    arguments: str | Json = "{}"

    ignored = ("parsed_arguments",)  # the `openai` package's `parse()` adds it


class Call(Fields, tag="function"):
    function: CalledFunction
    id: str | None = None

    is_default_type = True
    ignored = ("index", "provider_specific_fields")


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's and Ollama's name for it
    refusal: str | None = None
    tool_calls: list[Call] = []
    tool_call_id: str | None = None

    # Clients send an answer back with all that they have added to it.
    ignored = (
        *("parsed", "annotations", "id", "provider_specific_fields"),
        *("reasoning_details", "thinking_blocks"),
    )
    neutral_values = {"images": [[]]}

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"`content` is missing from a message of the role {self.role}")

    def for_template(self) -> Json:
        fields = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [
                call_message(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls
            ],
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": self.role, "content": text_of(self.content or self.refusal or "")}
        return message | {name: value for name, value in fields.items() if value}


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Fields, tag="function"):
    function: Function

    is_default_type = True


class FunctionName(Fields):
    name: str


class NamedChoice(Fields, tag="function"):
    function: FunctionName


class Chat(ChoicesRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json | None = None

    tool_form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
    neutral_values = {
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "verbosity": ["medium"],
    }

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("`max_tokens` and `max_completion_tokens` differ")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens

    def question(self) -> Question:
        choice, functions = self.tool_choice, (tool.function for tool in self.tools)
        tools = [function_tool(f.name, f.description, f.parameters, f.strict) for f in functions]
        options = self.options | {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": tools or None,
            "tool_choice": choice
            if isinstance(choice, str)
            else named_choice(choice.function.name),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort,
            "template_kwargs": self.chat_template_kwargs,
        }
        names = {
            "prompt": "messages",
            "schema": "response_format",
            "template_kwargs": "chat_template_kwargs",
        }
        conversation = [message.for_template() for message in self.messages]
        max_tokens = None if self.max_tokens == -1 else self.max_tokens
        return Question(
            [conversation], max_tokens, self.sampling, options, names, self.n, self.seed
        )

    def reply(self, prepared: Prepared) -> "ChatReply":
        return ChatReply(prepared, self)


class ChatReply(ChoicesReply):
    id_prefix, whole_name, chunk_name = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, prepared: Prepared, asked: Chat) -> None:
        super().__init__(prepared, asked)
        self._calls_sent = Counter[int]()  # by choice

    def whole_choice(self, index: int, events: Sequence[Event]) -> Json:
        text = "".join(event.text for event in events)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := "".join(event.reasoning for event in events):
            message["reasoning_content"] = reasoning
        if calls := [_call(call) for event in events for call in event.tool_calls]:
            message |= {"content": text or None, "tool_calls": calls}
        return {"message": message, "logprobs": self._logprobs(events)}

    def first_chunks(self) -> Iterator[Json]:
        for index in range(len(self.prepared.requests)):
            yield self.chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def chunks(self, event: Event) -> Iterator[Json]:
        calls = [
            {"index": place, **_call(call)}
            for place, call in enumerate(event.tool_calls, self._calls_sent[event.index])
        ]
        self._calls_sent[event.index] += len(calls)
        fields = {"reasoning_content": event.reasoning, "content": event.text, "tool_calls": calls}
        delta = {name: value for name, value in fields.items() if value}
        if delta or event.logprob is not None:
            yield self.chunk(event.index, {"delta": delta, "logprobs": self._logprobs([event])})
        if event.finish_reason:
            yield self.chunk(event.index, {"delta": {}}, event.finish_reason)

    def _logprobs(self, events: Sequence[Event]) -> Json | None:
        if not self.has_logprobs:
            return None
        scored = [event.logprob for event in events if event.logprob and not event.is_reasoning]
        return {"content": list(map(self._with_alternatives, scored)), "refusal": None}

    def _with_alternatives(self, chosen: TokenLogprob) -> Json:
        others = [self._entry(*each) for each in chosen.alternatives]
        return self._entry(chosen.token, chosen.logprob) | {"top_logprobs": others}

    def _entry(self, token: int, logprob: float) -> Json:
        raw = list(self.prepared.tokenizer.token_bytes(token))
        return {"token": self.token_name(token), "logprob": finite(logprob), "bytes": raw}


def _call(call: ToolCall) -> Json:
    return call_message(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
