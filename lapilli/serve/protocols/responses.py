"""OpenAI's `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, field

from lapilli.serve.errors import RequestError
from lapilli.serve.fields import Fields, Json
from lapilli.serve.protocols.blocks import Block, BlocksReply, packed, unpacked
from lapilli.serve.protocols.conversation import Conversation, function_tool, named_choice, text_of
from lapilli.serve.question import Question
from lapilli.serve.replies import Count, Effort, Generating, Prepared

# The first part of the names of a block's delta and done events.
_EVENT_STEMS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class TextPart(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    ignored = ("annotations", "logprobs", "parsed")


class _Item(Fields):
    ignored: ClassVar[tuple[str, ...]] = ("id", "status", "phase", "caller", "parsed_arguments")


class Message(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    is_default_type = True


class Reasoning(_Item, tag="reasoning"):
    content: list[TextPart] = []
    summary: list[TextPart] = []
    encrypted_content: str = ""

    def __post_init__(self) -> None:
        if not self.content and (text := unpacked(self.encrypted_content)):
            self.content = [TextPart("reasoning_text", text)]


class FunctionCall(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class FunctionCallOutput(_Item, tag="function_call_output"):
    call_id: str
    output: str | list[TextPart]

    ignored = (*_Item.ignored, "name", "namespace")  # its call has them


Item = Message | Reasoning | FunctionCall | FunctionCallOutput


class Function(Fields, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    ignored = ("output_schema",)
    neutral_values = {"defer_loading": [False], "async": [False], "allowed_callers": [["direct"]]}


class Namespace(Fields, tag="namespace"):
    name: str
    tools: list[Function]
    description: str = ""


class OfflineSearch(Fields, tag="web_search"):
    """Codex offers a search of the provider's own index by default. This server has no index."""

    external_web_access: bool = True

    def __post_init__(self) -> None:
        if self.external_web_access:
            raise ValueError("this server lacks the tool 'web_search'")


class NamedChoice(Fields, tag="function"):
    name: str


class ReasoningConfig(Fields):
    effort: Effort | None = None

    ignored = ("summary", "generate_summary")  # the whole reasoning is given
    neutral_values = {"context": ["auto"], "mode": ["standard"]}


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None

    ignored = ("name", "description", "strict")  # it always is strict

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.schema is not None):
            raise ValueError("`schema` and the type `json_schema` go together")


class TextConfig(Fields):
    format: TextFormat = field(default_factory=TextFormat)

    neutral_values = {"verbosity": ["medium"]}


class Responses(Generating, kw_only=True):
    input: str | Annotated[list[Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Function | Namespace | OfflineSearch] = []
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    text: TextConfig = field(default_factory=TextConfig)
    include: list[Literal["reasoning.encrypted_content"]] = []
    chat_template_kwargs: Json | None = None
    previous_response_id: Any = None
    conversation: Any = None

    ignored = (*Generating.ignored, "stream_options", "max_tool_calls")  # that is of hosted tools
    tool_form = '{"type": "function", "name": ..., "parameters": ...}'
    neutral_values = {
        "background": [False],
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "context_management": [[]],
    }

    def __post_init__(self) -> None:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name) is not None:
                raise ValueError(f"`{name}` needs stored state; send all earlier items in `input`")

    def functions(self) -> Iterator[tuple[Namespace | None, Function]]:
        for tool in self.tools:
            if isinstance(tool, Function):
                yield None, tool
            elif isinstance(tool, Namespace):
                yield from ((tool, function) for function in tool.tools)

    def question(self) -> Question:
        choice, form = self.tool_choice, self.text.format
        options = {
            "schema": {"type": "object"} if form.type == "json_object" else form.schema,
            "tools": [_flat_tool(*pair) for pair in self.functions()] or None,
            "tool_choice": choice if isinstance(choice, str) else named_choice(choice.name),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "template_kwargs": self.chat_template_kwargs,
        }
        names = {
            "prompt": "input",
            "schema": "text.format",
            "reasoning_effort": "reasoning.effort",
            "template_kwargs": "chat_template_kwargs",
        }
        prompts, max_tokens = [self._conversation()], self.max_output_tokens
        return Question(prompts, max_tokens, self.sampling, options, names, seed=self.seed)

    def reply(self, prepared: Prepared) -> "ResponsesReply":
        return ResponsesReply(prepared, self)

    def _conversation(self) -> list[Json]:
        conversation = Conversation()
        conversation.add_text("system", self.instructions or "")
        for item in [Message("user", self.input)] if isinstance(self.input, str) else self.input:
            if isinstance(item, Message):
                conversation.add_text(item.role, text_of(item.content))
            elif isinstance(item, Reasoning):
                conversation.add_reasoning(text_of(item.content or item.summary))
            elif isinstance(item, FunctionCall):
                name = _flat_name(item.namespace, item.name)
                conversation.add_call(item.call_id, name, item.arguments)
            else:
                conversation.add_result(item.call_id, text_of(item.output))
        return conversation.messages()


def _flat_name(namespace: str | None, name: str) -> str:
    """Chat templates know no namespaces, so a function's name takes its namespace as a prefix."""
    return f"{namespace}__{name}" if namespace else name


def _flat_tool(namespace: Namespace | None, function: Function) -> Json:
    name, description = function.name, function.description
    if namespace is not None:
        name = _flat_name(namespace.name, name)
        description = "\n\n".join(filter(None, (namespace.description, description)))
    return function_tool(name, description, function.parameters, function.strict)


class ResponsesReply(BlocksReply):
    def __init__(self, prepared: Prepared, asked: Responses) -> None:
        super().__init__(prepared)
        self._sequence_numbers, self._packs_reasoning = itertools.count(), bool(asked.include)
        self._namespaced = {
            _flat_name(space.name, function.name): {"namespace": space.name, "name": function.name}
            for space, function in asked.functions()
            if space is not None
        }
        repeated = ["instructions", "max_output_tokens", "temperature", "top_p", "reasoning"]
        repeated += ["tools", "tool_choice", "parallel_tool_calls"]
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": prepared.model_name,
            **{name: msgspec.to_builtins(getattr(asked, name)) for name in repeated},
        }

    def snapshot(self) -> Json:
        status = "in_progress"
        if self.last_event is not None:
            status = "incomplete" if self.last_event.finish_reason == "length" else "completed"
        return self._head | {
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": list(map(self._item, self.blocks)),
            "usage": None if self.last_event is None else self._usage(),
        }

    def first_chunks(self) -> Iterator[Json]:
        yield self._event("created", response=self.snapshot())
        yield self._event("in_progress", response=self.snapshot())

    def block_started(self, block: Block) -> Iterator[Json]:
        empty: Json = {"content": []} if block.call is None else {}
        item = self._item(block) | {"status": "in_progress", **empty}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.call is None:
            yield self._event("content_part.added", **_place(block), part=_part(block))

    def block_grew(self, block: Block, piece: str) -> Iterator[Json]:
        yield self._text_event(block, "delta", delta=piece)

    def block_ended(self, block: Block) -> Iterator[Json]:
        if block.call is None:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("content_part.done", **_place(block), part=_part(block))
        else:
            yield self._text_event(block, "done", arguments=block.text)
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def last_chunks(self) -> Iterator[Json]:
        response = self.snapshot()
        yield self._event(response["status"], response=response)

    def failure(self, error: RequestError) -> Json:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self.snapshot() | failed)

    def keep_alive(self) -> str:
        """Codex's time limit runs from the last event, and a comment is none."""
        return self.encoded(self._event("in_progress", response=self.snapshot()))

    def _event(self, name: str, **fields: Any) -> Json:
        number = next(self._sequence_numbers)
        return {"type": f"response.{name}", "sequence_number": number, **fields}

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(f"{_EVENT_STEMS[block.kind]}.{stage}", **_place(block), **fields)

    def _item(self, block: Block) -> Json:
        item: Json = {
            "id": _item_id(block),
            "status": "completed" if block.is_whole else "incomplete",
        }
        if (call := block.call) is not None:
            name = self._namespaced.get(call.name, {"name": call.name})
            fields = {"call_id": call.id, **name, "arguments": block.text}
            return item | {"type": "function_call", **fields}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if self._packs_reasoning and block.pieces:
            item["encrypted_content"] = packed(block.text)
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }


def _item_id(block: Block) -> str:
    return {"reasoning": "rs_", "text": "msg_", "call": "fc_"}[block.kind] + block.id


def _place(block: Block) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index}
    return place if block.call else place | {"content_index": 0}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
