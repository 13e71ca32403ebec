import os
import subprocess
import sys
import textwrap

import pytest

from lapilli.engine.runtime import memory
from tests.conftest import own_instances
from tests.engine.fault_layer import FaultLayer


@pytest.fixture(scope="session")
def built_layer(tmp_path_factory):
    return FaultLayer(tmp_path_factory.mktemp("layer"))


@pytest.fixture
def layer(built_layer, monkeypatch):
    """The fault layer, below every engine that the test opens. They must leave no object behind."""
    for name, value in built_layer.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(memory, "_held", {})  # the shared engines do not count against its heap
    before = built_layer.objects
    with own_instances():
        yield built_layer
        built_layer.reset()
    assert built_layer.objects == before


@pytest.fixture
def python():
    """Runs a script in a new interpreter, with more variables, and gives its output."""

    def run(script, **variables):
        process = subprocess.run(
            [sys.executable, "-W", "ignore:no GPU", "-c", textwrap.dedent(script)],
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=300,
        )
        print(process.stdout)  # where the validation layer's messages are looked for
        assert (process.returncode, process.stderr) == (0, "")
        return process.stdout

    return run
