import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def compiled(one_engine):
    def compile_on_the_engine(model, dynamic=None, **options):
        options = {"engine": one_engine} | options
        return torch.compile(model, backend="lapilli", dynamic=dynamic, options=options)

    return compile_on_the_engine


@pytest.fixture
def uploads(monkeypatch):
    """The shapes of all that goes to the device."""
    from lapilli.torch import tensors

    seen, values_of = [], tensors.values_of
    monkeypatch.setattr(
        tensors, "values_of", lambda t, *a: seen.append(t.shape) or values_of(t, *a)
    )
    return seen
