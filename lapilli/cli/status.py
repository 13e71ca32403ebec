"""A line on standard error that says what a command is doing while it has nothing else to say."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any, TextIO, cast

BUILDING = "building kernels for this device, which is slow only the first time"
_QUIET_SECONDS = 1.5  # the longest silence
_TICK_SECONDS = 0.1


class Status:
    """It stands in for standard error, to know when others write, and to get out of their way.

    A terminal gets one line that is rewritten, and a log gets a line after each silence.
    """

    def __init__(self, stream: TextIO, task: str | Callable[[], str], since: float) -> None:
        self.task = task
        self._stream, self._on_terminal = stream, stream.isatty()
        self._lock, self._ended = threading.RLock(), threading.Event()
        self._start = self._last_write = since
        self._shown = ""  # the text on the terminal's last line, if it is ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._lock:
            self._erase()
            self._last_write = time.monotonic()
            return self._stream.write(text)

    def end(self) -> None:
        """Erase the line and say no more. Call this before a result goes to standard output."""
        with self._lock:
            self._ended.set()
            self._erase()

    def watch(self) -> None:
        with suppress(OSError, ValueError):  # standard error was closed
            while not self._ended.wait(_TICK_SECONDS):
                with self._lock:
                    is_due = time.monotonic() - self._last_write >= _QUIET_SECONDS
                    if is_due and not self._ended.is_set():
                        self._speak()

    def _speak(self) -> None:
        task = self.task if isinstance(self.task, str) else self.task()
        text = f"[{time.monotonic() - self._start:.0f} s] {task}"
        if not self._on_terminal:
            self.write(f"{text}\n")
        elif (text := text[: shutil.get_terminal_size().columns - 1]) != self._shown:
            self._stream.write(f"\r{text.ljust(len(self._shown))}")
            self._shown = text
        self._stream.flush()

    def _erase(self) -> None:
        if self._shown:
            self._stream.write(f"\r{' ' * len(self._shown)}\r")
            self._stream.flush()
            self._shown = ""


@contextmanager
def status(task: str | Callable[[], str], *, since: float | None = None) -> Iterator[Status]:
    """Show `task`, or what it returns, whenever the block has been silent for a while.

    `since` is when the silence began, by `time.monotonic`, if that was before the block.
    """
    line = Status(sys.stderr, task, time.monotonic() if since is None else since)
    threading.Thread(target=line.watch, name="lapilli-status", daemon=True).start()
    try:
        with redirect_stderr(cast(TextIO, line)):
            yield line
    finally:
        line.end()
