import pytest

from lapilli.models import TextGenerator
from tests.conftest import BINDINGS
from tests.models import decoders


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return decoders.tiny_decoder(tmp_path_factory.mktemp("decoder"), "mistral")


@pytest.fixture(scope="session")
def model(engines, folder):
    return TextGenerator.from_pretrained(folder, engines(BINDINGS[-1]), context=96)
