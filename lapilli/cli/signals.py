"""Running a child process that gets each signal once, while the command outlives the signal.

A terminal sends Ctrl-C and a hang-up to the whole process group, which includes the child. `kill`
sends a signal to the command alone, which must then pass it on. A handler cannot tell these apart,
so a third process in the group serves as a witness: a signal that it has too went to the group.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

# These end a process that does not handle them. Windows has only some.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_END = b"\0"  # ends the relaying, since no signal has this number
# The witness starts with the signals blocked, so they stay pending. For each signal's number that
# it reads, it answers whether that one is pending, and clears it.
_WITNESS = """
import os, signal
while question := os.read(0, 1):
    is_pending = question[0] in signal.sigpending()
    if is_pending:
        signal.sigwait(question)
    os.write(1, b"y" if is_pending else b"n")
"""


class SignalRelay:
    """Runs a child. From then until the `with` block ends, no such signal ends the command."""

    def __init__(self) -> None:
        self._handlers = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._handlers.close()

    def run(self, start: Callable[[], "subprocess.Popen[bytes]"]) -> int:
        """Start a child, wait for its end, and return its `returncode`."""
        for number in _SIGNALS:
            # A signal that is ignored, as under `nohup`, must stay so for the child to inherit.
            if signal.getsignal(number) is not signal.SIG_IGN:
                handler = signal.signal(number, lambda *_: None)
                self._handlers.callback(signal.signal, number, handler)
        if sys.platform == "win32":  # where a console's events reach all of its processes
            return start().wait()
        # Any thread may take a signal, and Python's handler would then not run until the child has
        # ended. But Python writes the signal's number to the wakeup pipe at once.
        with ExitStack() as stack:
            reader, writer = os.pipe()
            stack.callback(os.close, reader)
            stack.callback(os.close, writer)
            os.set_blocking(writer, False)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
            child = start()
            witness = stack.enter_context(_start_witness())
            relay = threading.Thread(target=_relay, args=(reader, child, witness), daemon=True)
            relay.start()
            stack.callback(relay.join)
            stack.callback(os.write, writer, _END)
            return child.wait()


def _relay(pipe: int, child: "subprocess.Popen[bytes]", witness: "subprocess.Popen[bytes]") -> None:
    while (byte := os.read(pipe, 1)) != _END:
        number = ord(byte)
        if number in _SIGNALS and not _has_received(witness, number):
            child.send_signal(number)


def _start_witness() -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-I", "-S", "-c", _WITNESS]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        return subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _has_received(witness: "subprocess.Popen[bytes]", number: int) -> bool:
    assert witness.stdin is not None
    assert witness.stdout is not None
    with suppress(BrokenPipeError):  # someone has killed the witness
        witness.stdin.write(bytes([number]))
        return witness.stdout.read(1) == b"y"
    return False
