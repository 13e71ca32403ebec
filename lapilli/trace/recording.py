"""What the engine asks of this layer: `Engine.record`, and the environment's observers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from lapilli.base import settings
from lapilli.engine.core import Observer
from lapilli.engine.engine import Engine, core_of
from lapilli.trace.analysis.live import Checker
from lapilli.trace.analysis.replay import replaying
from lapilli.trace.record.recorder import check_values, recorded
from lapilli.trace.record.stream import StreamRecorder, stream_to
from lapilli.trace.trace import Trace

_UNCHECKED = ("0", "false", "off")


def record(engine: Engine, values: str) -> AbstractContextManager[Trace]:
    check_values(values, "record")
    return _recording(engine, values)


def observers(engine: Engine) -> Sequence[Observer]:
    """The stream comes first, so that the op at which the checker raises is in the file."""
    found: list[Observer] = []
    check = settings.choice("CHECK", (*_UNCHECKED, "1", "true", "on", "finite"))
    path = settings.text("TRACE")
    if path and not replaying.active:
        found.append(StreamRecorder(stream_to(path), core_of(engine).runtime))
    if check not in _UNCHECKED:
        found.append(Checker(core_of(engine).runtime, finite=check == "finite"))
    return found


@contextmanager
def _recording(engine: Engine, values: str) -> Iterator[Trace]:
    with recorded(engine, values) as log:
        yield Trace(log, engine)
