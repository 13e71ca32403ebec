"""Anthropic's `/v1/messages`."""

import uuid
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, field

from lapilli.serve.errors import RequestError
from lapilli.serve.fields import Fields, Json
from lapilli.serve.protocols.blocks import Block, BlocksReply, packed, unpacked
from lapilli.serve.protocols.conversation import Conversation, function_tool, named_choice, text_of
from lapilli.serve.question import Question
from lapilli.serve.replies import Count, Effort, Generating, Prepared, Stops

# Claude Code puts a line for Anthropic's accounts first in its system prompt. The line may change
# from one request to the next, and then none of the prompt would be found in the cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class Text(Fields, tag="text"):
    text: str

    ignored = ("citations", "parsed_output")


class Thinking(Fields, tag="thinking"):
    thinking: str = ""
    signature: str = ""

    def __post_init__(self) -> None:
        self.thinking = self.thinking or unpacked(self.signature)


class RedactedThinking(Fields, tag="redacted_thinking"):
    """Only the provider that made this can read it."""

    ignored = ("data",)


class ToolUse(Fields, tag="tool_use"):
    id: str
    name: str
    input: Json

    ignored = ("caller", "provider_specific_fields")


class ToolReference(Fields, tag="tool_reference"):
    """The result of a client's search among its deferred tools."""

    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is now available."


class ToolResult(Fields, tag="tool_result"):
    tool_use_id: str
    content: str | list[Text | ToolReference] = ""
    is_error: bool = False

    neutral_values = {"status": ["completed"]}


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Text | Thinking | RedactedThinking | ToolUse | ToolResult]

    def add_to(self, conversation: Conversation) -> None:
        for block in [Text(self.content)] if isinstance(self.content, str) else self.content:
            if isinstance(block, Text):
                conversation.add_text(self.role, block.text)
            elif isinstance(block, Thinking):
                conversation.add_reasoning(block.thinking)
            elif isinstance(block, ToolUse):
                conversation.add_call(block.id, block.name, block.input)
            elif isinstance(block, ToolResult):
                mark = "Error: " if block.is_error else ""  # templates have no flag for it
                conversation.add_result(block.tool_use_id, mark + text_of(block.content))

    def referenced_tools(self) -> Iterator[str]:
        for block in self.content:
            if isinstance(block, ToolResult) and not isinstance(block.content, str):
                yield from (p.tool_name for p in block.content if isinstance(p, ToolReference))


class Tool(Fields, tag="custom"):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool = False  # the model sees it only once a result has referred to it

    is_default_type = True
    ignored = ("eager_input_streaming",)
    neutral_values = {"allowed_callers": [["direct"]], "input_examples": [[]]}


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def __post_init__(self) -> None:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("`name` and the type `tool` go together")

    @property
    def for_library(self) -> str | Json:
        if self.name is not None:
            return named_choice(self.name)
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"

    ignored = ("budget_tokens",)  # the protocol makes it a target, and `max_tokens` the limit


class OutputFormat(Fields, tag="json_schema"):
    schema: Json


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class Messages(Generating, kw_only=True):
    """A request for an answer, or for the count of its prompt's tokens."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    system: str | list[Text] = ""
    tools: list[Tool] = []
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    thread: Json | None = None

    tool_form = '{"name": ..., "input_schema": ...}'
    ignored = (*Generating.ignored, "inference_geo", "speed")
    neutral_values = {
        "context_management": [
            {"edits": []},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ],
        "mcp_servers": [[]],
    }

    def __post_init__(self) -> None:
        if self.thread is not None:
            # At this code, the `anthropic` package's tool runner goes on without a thread.
            details = {"error_code": "thread_unsupported_request"}
            message = "`thread` needs stored state; send all earlier turns in `messages`"
            raise RequestError(400, message, "thread", details=details)

    def question(self) -> Question:
        referenced = {name for message in self.messages for name in message.referenced_tools()}
        tools = [
            function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in self.tools
            if not tool.defer_loading or tool.name in referenced
        ]
        config = self.output_config
        options = {
            "stop": self.stop_sequences,
            "schema": config.format.schema if config.format else None,
            "tools": tools or None,
            "tool_choice": self.tool_choice.for_library,
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self._effort(),
            "continue_final_message": self.messages[-1].role == "assistant",
        }
        names = {
            "prompt": "messages",
            "schema": "output_config.format",
            "stop": "stop_sequences",
            "reasoning_effort": "output_config.effort",
            "continue_final_message": "messages",
        }
        prompts = [self._conversation()]
        return Question(prompts, self.max_tokens, self.sampling, options, names, seed=self.seed)

    def _effort(self) -> str | None:
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"

    def _conversation(self) -> list[Json]:
        conversation = Conversation()
        for block in [Text(self.system)] if isinstance(self.system, str) else self.system:
            is_billing = block.text.startswith(_BILLING_LINE)
            conversation.add_text(
                "system", block.text.partition("\n")[2] if is_billing else block.text
            )
        for message in self.messages:
            message.add_to(conversation)
        return conversation.messages()

    def reply(self, prepared: Prepared) -> "MessagesReply":
        return MessagesReply(prepared, self)


class MessagesReply(BlocksReply):
    def __init__(self, prepared: Prepared, asked: Messages) -> None:
        super().__init__(prepared)
        self._id = f"msg_{uuid.uuid4().hex}"
        self._hides_thinking = asked.thinking is not None and asked.thinking.display == "omitted"

    def snapshot(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.prepared.model_name,
            "content": list(map(self._content, self.blocks)),
            **self._stop(),
            "usage": self._usage(),
        }

    def first_chunks(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.snapshot()}

    def block_started(self, block: Block) -> Iterator[Json]:
        empty: dict[str, Json] = {"reasoning": {"signature": ""}, "text": {}, "call": {"input": {}}}
        content = self._content(block) | empty[block.kind]
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def block_grew(self, block: Block, piece: str) -> Iterator[Json]:
        if block.kind == "text":
            yield _delta(block, "text_delta", text=piece)
        elif block.kind == "call":
            yield _delta(block, "input_json_delta", partial_json=piece)
        elif not self._hides_thinking:
            yield _delta(block, "thinking_delta", thinking=piece)

    def block_ended(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", signature=self._content(block)["signature"])
        yield {"type": "content_block_stop", "index": block.index}

    def last_chunks(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: RequestError) -> Json:
        return error.anthropic_body()

    def keep_alive(self) -> str:
        return self.encoded({"type": "ping"})

    def _content(self, block: Block) -> Json:
        if (call := block.call) is not None:
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        # Thinking that is not shown must still come back with the next turn.
        shown, hidden = ("", block.text) if self._hides_thinking else (block.text, "")
        return {"type": "thinking", "thinking": shown, "signature": packed(hidden)}

    def _stop(self) -> Json:
        event, (request,) = self.last_event, self.prepared.requests
        if event is None:
            reason = None
        elif event.finish_reason == "tool_calls":
            reason = "tool_use"
        elif event.finish_reason == "stop":
            reason = "end_turn" if event.stop_string is None else "stop_sequence"
        elif request.max_tokens == self.prepared.question.max_tokens:
            reason = "max_tokens"
        else:
            reason = "model_context_window_exceeded"
        sequence = event.stop_string if event and reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """In this protocol, `input_tokens` leaves out those that were cached."""
        usage = self.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _delta(block: Block, kind: str, **fields: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, **fields}}
