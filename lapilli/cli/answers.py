"""Printing an answer as it comes: its text on standard output, its reasoning on standard error."""

import os
import re
import sys
import time
from typing import NamedTuple, TextIO

from lapilli.cli.status import BUILDING, status
from lapilli.generate.stream import Stream

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey these
_DIM, _PLAIN = "\x1b[2m", "\x1b[22m"


class Pace(NamedTuple):
    """How fast an answer came. The rate leaves out the first token, which waits for the prompt."""

    tokens: int
    first_seconds: float
    seconds: float

    def __str__(self) -> str:
        rate = self.tokens / self.seconds
        if self.tokens > 1:
            rate = (self.tokens - 1) / (self.seconds - self.first_seconds)
        return (
            f"{self.tokens} tokens, {rate:.1f} tokens a second, the first after "
            f"{self.first_seconds:.2f} s"
        )


def show(stream: Stream, *, is_first: bool) -> Pace:
    """Print a stream to its end. A model's first answer also waits for its kernels."""

    def task() -> str:
        done, total = stream.prefilled_tokens, len(stream.prompt)
        if stream.tokens:
            return f"answering: {len(stream.tokens)} tokens"
        if is_first and (done == 0 or done >= total - 1):
            return BUILDING
        return f"reading the prompt: {done} of {total} tokens"

    start, first_seconds, is_reasoning = time.perf_counter(), 0.0, False
    try:
        with status(task) as line:
            for event in stream.events():
                first_seconds = first_seconds or time.perf_counter() - start
                if event.reasoning:
                    line.end()
                    _write(event.reasoning, sys.stderr, dim=True)
                    is_reasoning = True
                if event.text:
                    line.end()
                    if is_reasoning:
                        _write("\n\n", sys.stderr)
                        is_reasoning = False
                    _write(event.text, sys.stdout)
    finally:
        _write("\n", sys.stderr if is_reasoning else sys.stdout)
    return Pace(len(stream.tokens), first_seconds, time.perf_counter() - start)


def why_cut(stream: Stream, context: int) -> str | None:
    """Say what cut an answer short, if anything did."""
    if stream.finish_reason != "length":
        return None
    is_full = len(stream.prompt) + len(stream.tokens) >= context
    limit = f"the end of the context of {context} tokens" if is_full else "--max-tokens"
    return (
        f"cut at {limit}{', while still reasoning' if stream.reasoning and not stream.text else ''}"
    )


def _write(text: str, file: TextIO, *, dim: bool = False) -> None:
    if file.isatty():
        text = _CONTROLS.sub("", text)
        if dim and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = f"{_DIM}{text}{_PLAIN}"
    encoding = file.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=file, flush=True)
