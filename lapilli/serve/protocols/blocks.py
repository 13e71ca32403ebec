"""What Responses and Messages share: an answer as blocks, each opened, filled and closed."""

import base64
import json
import uuid
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lapilli.generate.request import Event, ToolCall
from lapilli.serve.fields import Json
from lapilli.serve.replies import Prepared, Reply

BlockKind = Literal["reasoning", "text", "call"]
_PACKED = "lapilli:"


@dataclass
class Block:
    kind: BlockKind
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)  # of its text, or of its call's JSON
    is_whole: bool = False  # whether it has ended, and not at the limit on tokens
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksReply(Reply):
    """The whole reply is the stream's final state, so the two cannot differ."""

    def __init__(self, prepared: Prepared) -> None:
        super().__init__(prepared)
        self.blocks: list[Block] = []
        self.last_event: Event | None = None
        self._open: Block | None = None

    @abstractmethod
    def block_started(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def block_grew(self, block: Block, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def block_ended(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def snapshot(self) -> Json:
        """Return the reply as far as it has come."""

    def whole(self, events: Sequence[Event]) -> Json:
        for event in events:
            deque(self.chunks(event), maxlen=0)
        return self.snapshot()

    def chunks(self, event: Event) -> Iterator[Json]:
        if event.reasoning:
            yield from self._add("reasoning", event.reasoning)
        if event.text:
            yield from self._add("text", event.text)
        for call in event.tool_calls:
            yield from self._add("call", json.dumps(call.arguments, ensure_ascii=False), call)
            yield from self._close(is_whole=True)
        if event.finish_reason:
            self.last_event = event
            yield from self._close(is_whole=event.finish_reason != "length")

    def encoded(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\n{super().encoded(chunk)}"

    def _add(self, kind: BlockKind, piece: str, call: ToolCall | None = None) -> Iterator[Json]:
        if self._open is None or self._open.kind != kind:
            yield from self._close(is_whole=True)
            self._open = Block(kind, len(self.blocks), call)
            self.blocks.append(self._open)
            yield from self.block_started(self._open)
        self._open.pieces.append(piece)
        yield from self.block_grew(self._open, piece)

    def _close(self, *, is_whole: bool) -> Iterator[Json]:
        if self._open is not None:
            block, self._open = self._open, None
            block.is_whole = is_whole
            yield from self.block_ended(block)


def packed(reasoning: str) -> str:
    """Put reasoning in the opaque field that a client sends back. It is encoded, not encrypted."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def unpacked(opaque: str) -> str:
    """Return the reasoning in an opaque field, or nothing if another provider has made it."""
    if not opaque.startswith(_PACKED):
        return ""
    return base64.b64decode(opaque.removeprefix(_PACKED), validate=True).decode()
