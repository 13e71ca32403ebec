"""Sending a signal at a chosen step of Lapilli's work, so that no test depends on a clock."""

import contextlib
import os
import signal
import sys
import weakref

import lapilli as lp

# LAPILLI_TEST_SIGNALS=100000 tries every step.
MOST_POINTS = int(os.environ.get("LAPILLI_TEST_SIGNALS", 0))
_WATCHED = (os.path.dirname(lp.__file__), contextlib.__file__, weakref.__file__)


class AlarmError(TimeoutError, RuntimeError):
    """What a handler raises. It is of the kinds that files and Kompute fail with too."""


def _raise_alarm(number, frame):
    raise AlarmError


def run_with_signal(work, point):
    """Run `work` with a signal at its nth step. Gives the steps, and the error if one came out.

    A step is where Python looks for signals: the start of a function, or the end of a call.
    """
    steps = 0

    def profile(frame, event, argument):
        nonlocal steps
        if event != "c_call" and frame.f_code.co_filename.startswith(_WATCHED):
            steps += 1
            if steps == point:
                signal.raise_signal(signal.SIGTERM)

    outer = signal.signal(signal.SIGTERM, _raise_alarm)
    try:
        sys.setprofile(profile)
        work()
    except AlarmError as error:
        return steps, error
    finally:
        sys.setprofile(None)
        assert signal.signal(signal.SIGTERM, outer) is _raise_alarm
    return steps, None


def interruptions(work, count):
    """Cut `work` short at about `count` evenly spread steps, and yield after each.

    The error stays alive meanwhile, as it does inside an `except` block. A run's length depends on
    the engine's past, since it may reclaim earlier tests' buffers or fill a cache. So the steps
    are spread over the shortest of three runs, and a run that ends before its signal is not judged.
    """
    lengths = []
    for _ in range(3):
        lengths.append(run_with_signal(work, 0)[0])
        yield None
    steps, signalled, stopped = min(lengths), 0, 0
    for point in range(1, steps, steps // (MOST_POINTS or count) + 1):
        taken, error = run_with_signal(work, point)
        signalled += taken >= point
        stopped += error is not None
        yield error
    assert stopped > signalled // 2, f"{signalled} signals stopped only {stopped} runs"
