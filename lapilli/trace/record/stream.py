"""`LAPILLI_TRACE`: every op of a process, with all values, written to a file as it runs.

An op's call is committed before it is queued, and its result after the device has finished it, so
whenever the process dies the file names the op that was running.
"""

import atexit
import fnmatch
import itertools
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from lapilli.base import settings
from lapilli.base.errors import ArgumentError, CheckError, DeviceError, LimitError
from lapilli.base.interrupts import Uninterrupted
from lapilli.engine.core import Call, Callee
from lapilli.engine.runtime.memory import StorageView
from lapilli.engine.runtime.runtime import Runtime
from lapilli.trace.format.container import MAGIC, Container, Ending, Frame, FullError
from lapilli.trace.format.records import ARRAY, NARROWED
from lapilli.trace.format.writer import Writer
from lapilli.trace.record import describe
from lapilli.trace.record.recorder import ArrayStore, Operands, record_of

DEFAULT_LIMIT = 4096 * 2**20
_ROOM_FOR_NOTE = 1024
_streams: dict[tuple[int, str], "Stream"] = {}
_streams_lock = threading.Lock()


def in_scope(scope: str, pattern: str) -> bool:
    """A pattern is the shell's, and also takes in the scopes inside those that it matches."""
    return any(fnmatch.fnmatchcase(scope, each) for each in (pattern, f"{pattern}[/.]*"))


class Narrowing:
    """Which ops are recorded. They are numbered as a trace of them all would number them."""

    def __init__(self) -> None:
        self._scope, self._numbers = settings.text("TRACE_SCOPE"), itertools.count()
        given = settings.text("TRACE_OPS")
        found = re.fullmatch(r"(\d*):(\d*)", given or ":", re.ASCII)
        self._ops = range(int(found[1] or 0), int(found[2] or sys.maxsize)) if found else range(0)
        if not self._ops:
            raise ArgumentError(
                f"LAPILLI_TRACE_OPS is {given!r}; expected START:STOP, such as 100:200 or 100:"
            )
        limits = [f"ops {given}"] * bool(given) + [f"the scope {self._scope}"] * bool(self._scope)
        self.note = f"{NARROWED} to {' and '.join(limits)}." if limits else None

    def takes_next(self, scope: str) -> bool:
        return next(self._numbers) in self._ops and in_scope(scope, self._scope or "*")


class Stream:
    """One file, which all of a process's engines and threads write to in turn."""

    def __init__(self, path: Path) -> None:
        self._limit = settings.megabytes("TRACE_LIMIT") or DEFAULT_LIMIT
        self._lock = threading.RLock()
        self.narrowing, self.took_any = Narrowing(), False
        self._owner = os.getpid()
        self._engines = 0
        self.stopped = False
        self.running: set[int] = set()  # the calls that have no result yet
        try:
            self._file = _claim(path)
            self._container = Container(self._file, str(self._file.name))
            self._container.commit(Ending.UNFINISHED)
        except OSError as error:
            raise ArgumentError(f"LAPILLI_TRACE: cannot write {path}: {error.strerror}") from None
        self._container.limit = self._limit - _ROOM_FOR_NOTE
        self._committed = self._container.length
        self._writer = Writer(self._container)
        if self.narrowing.note:
            with self.writing() as writer:
                writer.note(self.narrowing.note)
        atexit.register(self._exit)

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        """A block whose frames are committed together. Running out of room ends the recording.

        The block must write nothing if it finds the stream `stopped`.
        """
        # Signals wait, or a handler's TimeoutError would pass for the file's own OSError.
        with self._lock, Uninterrupted():
            try:
                yield self._writer
                if not self.stopped:
                    self._container.commit(Ending.UNFINISHED if self._engines else Ending.FINISHED)
                    self._committed = self._container.length
            except FullError:
                limit = f"{self._limit / 2**20:g} MiB"
                self._stop(f"it reached its limit of {limit}, which LAPILLI_TRACE_LIMIT sets")
            except (OSError, LimitError) as error:
                self._stop(f"it could not be written: {error}")

    def store(self, data: memoryview) -> Frame:
        return self._container.store(ARRAY, data)

    def count_engines(self, change: int) -> None:
        with self.writing():
            self._engines += change

    def _stop(self, reason: str) -> None:
        if self.stopped:
            return
        self.stopped, self._container.limit = True, None
        with suppress(OSError):
            self._container.rewind(self._committed)
            self._container.commit(Ending.STOPPED)
        with suppress(OSError):
            for call in self.running:
                self._writer.abandon(call)
            self._writer.note(f"The recording stopped early, because {reason[:500]}.")
            self._container.commit(Ending.STOPPED)
        warnings.warn(
            f"the trace {self._container.name} stops here, because {reason}; the program goes on",
            stacklevel=1,
        )

    def _exit(self) -> None:
        if os.getpid() == self._owner:  # a forked child inherits the handler and the file
            with self._lock:
                self.count_engines(-self._engines)
                self.stopped = True
                self._file.close()
            if self.narrowing.note and not self.took_any:
                warnings.warn(f"LAPILLI_TRACE: no op matched. {self.narrowing.note}", stacklevel=1)


class StreamRecorder:
    """Watches one engine for a stream."""

    def __init__(self, stream: Stream, runtime: Runtime) -> None:
        self._stream = stream
        self._runtime = runtime
        self._values = ArrayStore(runtime, stream.store)
        self._inputs: Operands = ()
        self._call: int | None = None
        self._open = True
        stream.count_engines(+1)
        with stream.writing() as writer:
            if not stream.stopped:
                writer.machine(describe.machine(runtime))

    def before(self, call: Call) -> None:
        if self._stream.stopped:
            return
        # Ctrl-C, or another observer's error, may have left the last call without its `after`.
        self.abandon(call)
        if not self._stream.narrowing.takes_next(call.origin.scope):
            return
        self._stream.took_any = True
        self._runtime.queue.wait()
        with self._stream.writing() as writer:
            if not self._stream.stopped:
                self._inputs = self._values.attach(describe.operands(call.inputs), call.inputs)
                outputs = describe.operands(call.outputs)
                op = record_of(call, 0, self._runtime, self._inputs, outputs)
                self._call = writer.call(op)
                self._stream.running.add(self._call)

    def after(self, call: Call) -> None:
        if self._stream.stopped or self._call is None:
            return
        try:
            self._runtime.queue.wait()  # outside the stream's lock, which other engines need
        except (DeviceError, CheckError) as error:  # the latter is an emulated card's hazard
            with self._stream.writing() as writer:
                if not self._stream.stopped:
                    writer.note(str(error))
            raise
        with self._stream.writing() as writer:
            if not self._stream.stopped:
                outputs = self._values.attach(describe.operands(call.outputs), call.outputs)
                op = record_of(call, 0, self._runtime, self._inputs, outputs)
                writer.result(self._call, op)
                self._settle(self._call)

    def returned(self, callee: Callee, results: Mapping[str, StorageView]) -> None:
        if self._stream.narrowing.note:  # The results' ops need not be in the file.
            return
        with self._stream.writing() as writer:
            if not self._stream.stopped:
                writer.returned(describe.returned(0, callee, results))

    def abandon(self, call: Call) -> None:
        if self._call is None or self._runtime.queue.lost:
            return
        with self._stream.writing() as writer:
            if not self._stream.stopped:
                writer.abandon(self._call)
                self._settle(self._call)

    def finish(self) -> None:
        if self._open:
            self._open = False
            self._stream.count_engines(-1)

    def _settle(self, call: int) -> None:
        self._stream.running.discard(call)
        self._call = None


def stream_to(name: str) -> Stream:
    """The process's stream for a value of LAPILLI_TRACE, opened on first use."""
    with _streams_lock:
        key = (os.getpid(), name)
        if key not in _streams:
            _streams[key] = Stream(Path(name).expanduser().resolve())
        return _streams[key]


def _claim(path: Path) -> IO[bytes]:
    """A new file at `path`, or beside it if another live process is recording there."""
    if path.exists() and not path.is_file():
        raise ArgumentError(f"LAPILLI_TRACE: {path} is not a regular file")
    path.touch()
    file = path.open("r+b", buffering=0)
    if not _lock(file):
        file.close()
        other = path.with_stem(f"{path.stem}.{os.getpid()}")
        warnings.warn(
            f"another process is recording {path}; this one records {other}", stacklevel=1
        )
        return _claim(other)
    if not MAGIC.startswith(file.read(len(MAGIC))):
        file.close()
        raise ArgumentError(f"LAPILLI_TRACE: {path} exists and is not a trace; name another file")
    file.truncate(0)
    return file


def _lock(file: IO[bytes]) -> bool:
    """Take a lock that lasts while the file is open. False if another process has it."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(2**40)  # Windows's locks keep readers out, so this one lies past the end
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # the file system has no locks
        pass
    file.seek(0)
    return True
