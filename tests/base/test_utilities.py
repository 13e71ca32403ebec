import pickle
import signal

import pytest

import lapilli as lp
from lapilli.base import settings
from lapilli.base.extras import needs
from lapilli.base.interrupts import Uninterrupted
from lapilli.base.lru import Lru
from lapilli.base.tables import table

BUILT_INS = {
    ValueError: "ShapeError LimitError EngineMismatchError FormatError ArgumentError",
    TypeError: "DTypeError",
    NotImplementedError: "UnsupportedError",
    RuntimeError: "CompileError DeviceError OutOfMemoryError CaptureError CheckError",
    MemoryError: "OutOfMemoryError",
    IndexError: "OutOfRangeError",
}


@pytest.mark.parametrize("built_in", BUILT_INS)
def test_each_error_is_also_the_built_in_that_users_catch(built_in):
    for name in BUILT_INS[built_in].split():
        error = pickle.loads(pickle.dumps(getattr(lp, name)("why")))  # as a worker would send it
        assert isinstance(error, built_in)
        assert isinstance(error, lp.LapilliError)
        assert (type(error).__name__, str(error)) == (name, "why")


def test_a_missing_extra_says_what_to_install():
    with pytest.raises(ImportError, match=r"'no_such_package'.*\[models\]"), needs("models"):
        import no_such_package  # noqa: F401


def test_a_blank_setting_is_unset_and_case_does_not_matter(monkeypatch):
    for value, expected in ((" ", False), ("ON", True), ("0", False)):
        monkeypatch.setenv("LAPILLI_CHECK", value)
        assert settings.flag("CHECK") is expected


def test_the_cache_folder_may_start_at_home(monkeypatch):
    monkeypatch.setenv("LAPILLI_CACHE_DIR", "~/shaders")
    assert settings.cache_dir() == settings.cache_dir().home() / "shaders"


def test_the_least_recently_used_entry_goes_first():
    cache = Lru(2)
    cache.put("a", 1)
    cache.put("b", 2)
    cache.get("a")
    cache.put("c", 3)
    assert [cache.get(key) for key in "abc"] == [1, None, 3]


def test_a_signal_waits_for_the_outermost_block():
    events = []
    outer = signal.signal(signal.SIGINT, lambda *_: events.append("signal"))
    try:
        with Uninterrupted():
            with Uninterrupted():
                signal.raise_signal(signal.SIGINT)
            events.append("work")
    finally:
        signal.signal(signal.SIGINT, outer)
    assert events == ["work", "signal"]


def test_each_signal_that_waited_is_handled_though_another_raises():
    handled = []

    def handler(number, frame):
        handled.append(number)
        raise TimeoutError

    def work():
        with Uninterrupted():
            for number in numbers:
                signal.raise_signal(number)
            handled.append("work")

    numbers = [signal.SIGTERM, signal.SIGINT]
    outer = [signal.signal(number, handler) for number in numbers]
    try:
        with pytest.raises(TimeoutError):
            work()
    finally:
        restored = list(map(signal.signal, numbers, outer))
    assert handled == ["work", *numbers]
    assert restored == [handler, handler]


def test_a_table_aligns_its_columns():
    text = table(["op", "ms"], [["linear", 1], ["add", 250]], right=[1])
    assert text.splitlines() == ["op       ms", "linear    1", "add     250"]
