import pytest

import lapilli as lp
from tests.conftest import BINDINGS
from tests.engine.conftest import built_layer, layer  # noqa: F401
from tests.trace import programs


@pytest.fixture(scope="session")
def healthy(engines):
    return programs.recorded(engines(BINDINGS[-1]))


@pytest.fixture(scope="session")
def faulty(engines):
    return programs.faulty(engines(BINDINGS[-1]))


@pytest.fixture
def reloaded(tmp_path):
    """Gives a trace as someone who was sent its file has it."""

    def through_a_file(trace, **options):
        trace.save(tmp_path / "sent.lptrace", **options)
        return lp.Trace.load((tmp_path / "sent.lptrace").read_bytes())

    return through_a_file
