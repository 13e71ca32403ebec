from contextlib import ExitStack

import pytest
import transformers

from scripts.serving import Server
from tests.models import decoders, references
from tests.models.test_as_saved import bare
from tests.serve.calls import CONTEXT, KEY


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "tiny"
    return str(decoders.tiny_decoder(folder, max_position_embeddings=CONTEXT))


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return str(references.tiny_encoder(tmp_path_factory.mktemp("served") / "encoder"))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "reranker"
    bare(folder, "bert", transformers.AutoModelForSequenceClassification, num_labels=1)
    references.edit_json(
        folder / "config.json", sbert_ce_default_activation_function="torch.nn.Identity"
    )
    return str(folder)


@pytest.fixture(scope="session")
def shared_server(decoder, encoder, reranker):
    models = [decoder, "--embeddings", encoder, "--reranker", reranker]
    access = ["--api-key", KEY, "--allow-origin", "HTTPS://Chat.example:443/"]
    limits = ["--parallel", "3", "--queue", "2", "--max-bytes", "100000"]
    with Server(*models, *access, *limits, key=KEY) as server:
        yield server


@pytest.fixture
def server(shared_server):
    before = len(shared_server.said())
    yield shared_server
    said = shared_server.said()[before:]
    print(said)  # where the validation layer's messages are looked for
    assert "Traceback" not in said


@pytest.fixture
def start():
    """Starts a server of the test's own."""
    with ExitStack() as stack:

        def started(*arguments, **options):
            server = Server(*arguments, **options)
            stack.callback(lambda: print(server.said()))
            return stack.enter_context(server)

        yield started
