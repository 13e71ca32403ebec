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
