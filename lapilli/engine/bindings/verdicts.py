"""What trying things on a device has shown, kept in the cache folder for later processes.

A trial may kill the process. So a mark is written before it and removed after it, under a file
lock. The system frees a dead process's lock, so a mark that is found under the lock is of a trial
that never ended, and not of one that another process is running.
"""

import hashlib
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lapilli.base import settings
from lapilli.base.files import BlobCache, replacing
from lapilli.base.version import __version__

_PASSED = b"passed"
_TERMINATIONS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
_said: set[str] = set()


class Verdicts:
    """The verdicts on one device and driver. Without a usable cache folder, none is kept."""

    def __init__(self, name: str, driver: str) -> None:
        self.folder = settings.cache_dir() / "verdicts" / digest(name, driver, __version__)
        self._kernels = BlobCache(self.folder / "kernels", capacity=8192)

    def has_passed(self, key: str) -> bool:
        return self._kernels.get(key) == _PASSED

    def fault(self, key: str) -> str | None:
        """How a trial failed, if it did."""
        verdict = self._kernels.get(key)
        return None if verdict in (None, _PASSED) else verdict.decode()

    def store(self, key: str, fault: str | None) -> None:
        self._kernels.put(key, _PASSED if fault is None else fault.encode(errors="replace"))

    def faults(self) -> list[str]:
        """Every stored fault."""
        return sorted(filter(None, (self.fault(f.name) for f in self.folder.glob("kernels/*"))))

    def fatal(self, subject: str) -> str | None:
        """Why a feature or a kernel is not tried again, and the remedy, if a trial was fatal."""
        mark = self._mark(subject)
        if _read(mark) is None:
            return None
        with self._locked(subject):
            reason = _read(mark)
        return reason and f"{reason}; to try it again, delete {mark}"

    @contextmanager
    def risking(self, subject: str, trial: str) -> Iterator[None]:
        """A block after which `subject` is fatal, should the process die inside it."""
        mark = self._mark(subject)
        with self._locked(subject):
            earlier = _read(mark)

            def unmark() -> None:
                if earlier is None:
                    with suppress(OSError):
                        mark.unlink()

            with _before_termination(unmark):
                try:
                    _write(mark, earlier or f"an earlier process died during {trial}")
                    yield
                finally:
                    unmark()

    def condemn(self, subject: str, reason: str) -> None:
        """Make a feature or a kernel fatal, as if a process had died of it."""
        with self._locked(subject):
            _write(self._mark(subject), reason)

    def _mark(self, subject: str) -> Path:
        return self.folder / f"{subject}.fatal"

    @contextmanager
    def _locked(self, subject: str) -> Iterator[None]:
        from filelock import FileLock  # it imports asyncio, and most starts need no lock

        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(FileLock(self.folder / f"{subject}.lock"))
            yield


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def warn_once(message: str) -> None:
    """Warn once in a process, however many engines it opens."""
    if message not in _said:
        _said.add(message)
        warnings.warn(message, stacklevel=2)


@contextmanager
def _before_termination(action: Callable[[], None]) -> Iterator[None]:
    """Run `action` if the process is asked to end in this block, which is no fault of a driver's.

    A signal that the program handles itself is left alone, and only the main thread can handle one.
    """

    def terminate(number: int, frame: object) -> None:
        action()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for number in _TERMINATIONS:
            if is_main and signal.getsignal(number) is signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, terminate)
        yield


def _read(mark: Path) -> str | None:
    try:
        return mark.read_text("utf-8", errors="replace")
    except OSError:
        return None


def _write(mark: Path, text: str) -> None:
    with suppress(OSError), replacing(mark) as file:
        file.write(text.encode(errors="replace"))
