import pytest

import lapilli as lp
from lapilli.profiling import process


@pytest.fixture
def profiled(tmp_path_factory, monkeypatch):
    """Calls a function with a new engine, as `lapilli profile` would see it. Gives the profile."""

    def run(function, *arguments, device=None, binding="direct"):
        folder = tmp_path_factory.mktemp("profile")
        with monkeypatch.context() as patch:
            patch.setenv("LAPILLI_PROFILE", str(folder))
            with lp.Engine(device, binding) as engine:
                function(engine, *arguments)
        return process.load(folder)

    return run
