import pytest


@pytest.fixture(scope="session")
def device(engines):
    """An engine for Hypothesis's tests, which cannot take a fixture of narrower scope."""
    return engines("direct")
