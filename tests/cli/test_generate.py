import io
import json
import re
import shutil

import pytest

from lapilli.base.flags import with_flags
from lapilli.cli.main import main
from lapilli.generate.stream import Stream
from lapilli.models import TextGenerator
from tests.models import decoders
from tests.models.references import edit_json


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


def test_generate_takes_a_draft_and_can_do_without_guesses(saved, capsys, monkeypatch):
    streams, stream = [], TextGenerator.stream

    def noted(*arguments, **options):
        streams.append(stream(*arguments, **options))
        return streams[-1]

    monkeypatch.setattr(TextGenerator, "stream", noted)
    for more in ([], ["--no-speculate"]):
        assert main(["generate", saved, "ab", "--max-tokens", "4", "--draft", saved, *more]) == 0
    assert [each.accepted_tokens for each in streams] == [3, 0]
    assert streams[0].tokens == streams[1].tokens


def test_a_missing_file_is_named(capsys):
    assert main(["generate", "gone.gguf", "a"]) == 2
    assert "gone.gguf is missing" in capsys.readouterr().err


def test_chat_keeps_the_conversation_and_outlives_ctrl_c(saved, capsys, monkeypatch):
    prompts, take = [], Stream._next_event

    def interrupted(stream):
        if not stream.tokens:
            prompts.append(decoders.byte_tokenizer().decode(stream.prompt))
        elif len(prompts) == 1:
            raise KeyboardInterrupt
        return take(stream)

    monkeypatch.setattr(Stream, "_next_event", interrupted)
    lines = ["one", "", "x" * 300, "two", "y" * 200, "z" * 200]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
    assert main(["chat", saved, "--max-tokens", "3", "--system", "be brief"]) == 0
    said = capsys.readouterr().err
    assert re.search(r"\(stopped\).*the context holds 256.*cut at --max-tokens", said, re.DOTALL)
    assert re.fullmatch(
        "system: be briefuser: oneassistant: .{0,3}user: twoassistant:", prompts[1], re.DOTALL
    )
    assert said.count("oldest turns are forgotten") == 2
    assert prompts[-1] == f"system: be briefuser: {lines[-1]}assistant:"


def test_chat_samples_as_the_files_recommend_and_generate_does_not(
    one_engine, tmp_path, capsys, monkeypatch
):
    folder, sampling = decoders.tiny_decoder(tmp_path, "mistral"), {"temperature": 5.0, "top_k": 9}
    edit_json(folder / "generation_config.json", do_sample=True, **sampling)
    model = TextGenerator.from_pretrained(folder, one_engine)
    drawn, greedy = (
        model.generate([{"role": "user", "content": "a"}], max_tokens=8, seed=1, **options).text
        for options in (sampling, {})
    )
    assert drawn != greedy
    for command, expected in {
        ("chat",): drawn,
        ("chat", "--temperature", "0"): greedy,
        ("generate", "a", "--chat"): greedy,
    }.items():
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a\n")))
        assert main([command[0], str(folder), *command[1:], "--max-tokens=8", "--seed=1"]) == 0
        assert capsys.readouterr().out == expected + "\n"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--context", "999"], "error: --context is 999"),
        (["--top-p", "2"], "error: --top-p must be from 0 to 1"),
        (["--adapter", "./gone.gguf"], "gone.gguf"),
    ],
)
def test_an_error_speaks_of_the_commands_options(saved, capsys, options, said):
    assert main(["generate", saved, "a", "--cache-dtype", "q8_0", *options]) == 2
    assert said in capsys.readouterr().err


def test_advice_is_respelled_and_a_path_is_not():
    message = "a/context=1 would fit with context=512 (cache_dtype='q8_0'), or give filename=."
    assert with_flags("with adapter='my lora'", ["adapter"]) == "with --adapter 'my lora'"
    assert with_flags(message, ["context", "cache_dtype", "dtype", "filename"]) == (
        "a/context=1 would fit with --context 512 (--cache-dtype q8_0), or give --filename."
    )


def test_a_tag_or_a_folders_only_gguf_file_names_the_model(saved, tmp_path, capsys):
    shutil.copy(saved, tmp_path / "tiny-Q8_0.gguf")
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    for name in (saved, str(tmp_path), f"{tmp_path}:q8_0", f"{tmp_path}:latest"):
        assert main(["generate", name, "ab", "--max-tokens", "5"]) == 0
    (tmp_path / "tiny-Q8_0.gguf").rename(tmp_path / "tiny-Q4_K_M.gguf")
    (tmp_path / "tiny-F16.gguf").touch()
    assert main(["generate", f"{tmp_path}:latest", "ab", "--max-tokens", "5"]) == 0
    printed = capsys.readouterr().out
    assert printed == printed[: len(printed) // 5] * 5


@pytest.mark.parametrize(
    ("piped", "words", "expected"),
    [
        (b"Zed: Oslo\r\n", ["Where?"], "Zed: Oslo\n\nWhere?"),
        ("Zo\u00eb".encode("utf-16"), [], "Zo\u00eb"),
        (b"def f():\n", [], "def f():\n"),
        (b"def f():\n", ["-"], "def f():"),
        (b"caf\xe9", ["--encoding", "cp1252"], "caf\u00e9"),
        (b"", ["--seed", "1", "Where?"], "Where?"),
    ],
)
def test_piped_input_joins_the_prompt(saved, monkeypatch, piped, words, expected):
    prompts, stream = [], TextGenerator.stream
    monkeypatch.setattr(
        TextGenerator,
        "stream",
        lambda m, p, **options: prompts.append(p) or stream(m, p, **options),
    )
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
    assert main(["generate", saved, *words, "--max-tokens", "1"]) == 0
    assert prompts == [expected]


def test_input_that_is_cut_inside_a_character_is_called_so(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("Всё хорошо".encode()[:-1])))
    assert main(["generate", "unused.gguf"]) == 2
    assert "cut in the middle of a utf-8 character" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_prompts_code_page_is_never_guessed(saved, monkeypatch, capsys, command):
    text = "Съешь же ещё этих мягких французских булок, да выпей чаю.\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode("cp1251") * 3)))
    assert main([command, saved, "--max-tokens", "1"]) == 2
    assert "is not UTF-8; name its --encoding" in capsys.readouterr().err
