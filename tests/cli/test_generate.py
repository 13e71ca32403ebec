import io
import json
import re

import pytest

from lapilli.cli.main import main
from lapilli.models import TextGenerator
from lapilli.models.generation.answer import Answer
from tests.models import decoders


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = decoders.tiny_decoder(tmp_path_factory.mktemp("decoder"), "mistral")
    return str(decoders.to_gguf(folder, folder / "model.gguf", "Q8_0"))


def test_generate_prints_the_text_and_then_its_rate(one_engine, saved, capsys):
    expected = TextGenerator.from_pretrained(saved, one_engine).generate("ab", max_tokens=5)
    assert main(["generate", saved, "ab", "--max-tokens", "5"]) == 0
    printed = capsys.readouterr()
    assert printed.out == expected.text + "\n"
    assert re.search(r"5 tokens, [\d.]+ tokens a second", printed.err)


def test_generate_takes_a_schema_file_and_standard_input(saved, tmp_path, capsys, monkeypatch):
    (tmp_path / "schema.json").write_text('{"enum": ["ash"]}', "utf-8-sig")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("é\n".encode())))
    assert main(["generate", saved, "-", "--chat", "--schema", str(tmp_path / "schema.json")]) == 0
    assert json.loads(capsys.readouterr().out) == "ash"


def test_a_missing_file_is_named(capsys):
    assert main(["generate", "gone.gguf", "a"]) == 2
    assert "gone.gguf is missing" in capsys.readouterr().err


def test_chat_keeps_the_conversation_and_outlives_ctrl_c(saved, capsys, monkeypatch):
    prompts, take = [], Answer.take

    def interrupted(answer, token):
        if not answer.tokens:
            prompts.append(decoders.byte_tokenizer().decode(answer.prompt))
        elif len(prompts) == 1:
            raise KeyboardInterrupt
        return take(answer, token)

    monkeypatch.setattr(Answer, "take", interrupted)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"one\n\n{'x' * 300}\ntwo\n"))
    assert main(["chat", saved, "--max-tokens", "3", "--system", "be brief"]) == 0
    assert re.search(r"\(stopped\).*the context holds 256", capsys.readouterr().err, re.DOTALL)
    assert re.fullmatch(
        "system: be briefuser: oneassistant: .?user: twoassistant:", prompts[1], re.DOTALL
    )
