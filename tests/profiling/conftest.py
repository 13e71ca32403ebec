import shutil

import pytest

import lapilli as lp
from lapilli.profiling import process


@pytest.fixture
def profiled(tmp_path_factory, monkeypatch):
    """Calls a function with a new engine, as `lapilli profile` would see it. Gives the profile.

    With `processes`, it is the profile of so many processes that have each done the same.
    """

    def run(function, *arguments, device=None, binding="direct", processes=1):
        folder = tmp_path_factory.mktemp("profile")
        with monkeypatch.context() as patch:
            patch.setenv("LAPILLI_PROFILE", str(folder))
            with lp.Engine(device, binding) as engine:
                function(engine, *arguments)
        (saved,) = folder.iterdir()
        for number in range(1, processes):
            shutil.copy(saved, folder / f"{number}.json")
        return process.load(folder)

    return run
