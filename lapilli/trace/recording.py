"""What the engine asks of this layer: `Engine.record`, and the environment's observers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from lapilli.base.errors import ArgumentError
from lapilli.engine.call import Observer
from lapilli.engine.engine import Engine
from lapilli.trace.recorder import VALUES, recorded
from lapilli.trace.trace import Trace


def record(engine: Engine, values: str) -> AbstractContextManager[Trace]:
    if values not in VALUES:
        raise ArgumentError(f"record: values is {values!r}; expected one of {', '.join(VALUES)}")
    return _recording(engine, values)


def observers(engine: Engine) -> Sequence[Observer]:
    return ()


@contextmanager
def _recording(engine: Engine, values: str) -> Iterator[Trace]:
    with recorded(engine, values) as log:
        yield Trace(log)
