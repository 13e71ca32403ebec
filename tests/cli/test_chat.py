"""`lapilli chat`'s commands, its line editor on a terminal, and the line that shows progress."""

import io
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from lapilli.cli import answers, editor, status
from lapilli.cli.main import main
from lapilli.generate.stream import Stream
from lapilli.models import TextGenerator
from tests.manual import ROOT
from tests.models import scripted


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    script = {"lava": scripted.answer("hermes", reasoning="Hmm.", text="Hot."), "snow": "Cold."}
    return str(scripted.model(tmp_path_factory.mktemp("chat") / "model", "hermes", script))


@pytest.fixture
def chat(folder, monkeypatch):
    """Runs a chat on these lines, and gives the messages and options of each answer."""
    calls, stream = [], TextGenerator.stream

    def noted(model, messages, **options):
        calls.append(([(m["role"], m["content"]) for m in messages], options))
        return stream(model, messages, **options)

    def run(*lines, options=()):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
        assert main(["chat", folder, *options]) == 0
        return calls

    monkeypatch.setattr(TextGenerator, "stream", noted)
    return run


def test_the_commands_change_the_conversation(chat, capsys):
    lines = [
        "/retry",
        "lava",
        "/system Be brief",
        "/think",
        "snow",
        "/retry",
        "/Clear",
        "/tmp",
    ]
    calls = chat(*lines, "/tmp snow", "/help", "/Exit", "lava")
    system = ("system", "Be brief")
    second = [system, ("user", "lava"), ("assistant", "Hot."), ("user", "snow")]
    expected = [[("user", "lava")], second, second, [system, ("user", "/tmp snow")]]
    assert [messages for messages, _ in calls] == expected
    assert [options.get("reasoning_effort") for _, options in calls] == [None, *["none"] * 3]
    assert [options.get("temperature") for _, options in calls] == [None, None, 0.7, None]
    printed = capsys.readouterr()
    assert printed.out == "Hot.\nCold.\nCold.\nCold.\n"
    for said in ("no message to answer again", "Hmm.", "/tmp is no command", "/retry   answer"):
        assert said in printed.err


def test_reasoning_is_dimmed_and_a_cut_is_told(chat, monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    chat("lava", options=["--max-tokens", "4"])
    assert "\x1b[2mH" in terminal.getvalue()
    assert "(cut at --max-tokens, while still reasoning)" in terminal.getvalue()


def test_a_pasted_block_is_one_message_and_history_is_private(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.stdin", Terminal())
    monkeypatch.setattr(editor, "history_path", lambda: tmp_path / "state" / "history")
    monkeypatch.setattr("prompt_toolkit.output.create_output", lambda **_: DummyOutput())
    keys = "\x1b[200~one\r\ntwo\x1b[201~\r" + "ac\x1b[Db\x1b\r\r" + "dropped\x03" + "\x04"
    with create_pipe_input() as pipe, create_app_session(pipe, DummyOutput()):
        pipe.send_text(keys)
        assert list(editor.messages([], keeps_history=True)) == ["one\ntwo", "ab\nc"]
    assert "+one\n+two" in editor.history_path().read_text()
    assert os.name == "nt" or editor.history_path().stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
def test_a_silence_is_broken_and_others_lines_stay_whole(monkeypatch, stream):
    monkeypatch.setattr("sys.stderr", written := stream())
    monkeypatch.setattr(status, "_QUIET_SECONDS", 0)
    asked, counter = threading.Event(), itertools.count()

    def task():
        if next(counter):
            asked.set()
        return "working"

    with status.status(task):
        assert asked.wait(30)
        print("a warning", end="\n", file=sys.stderr)
    before = written.getvalue().partition("a warning")[0]
    assert "s] working" in before
    assert before.endswith("\r" if stream is Terminal else "\n")
    assert sys.stderr is written


def test_a_silence_before_the_block_counts(monkeypatch):
    monkeypatch.setattr("sys.stderr", io.StringIO())
    monkeypatch.setattr(status, "_QUIET_SECONDS", 1000)
    asked = threading.Event()
    with status.status(lambda: asked.set() or "loading", since=time.monotonic() - 1000):
        assert asked.wait(30)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_piped_line_is_decoded_as_it_arrives(monkeypatch, encoding):
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w", encoding=encoding, newline="") as pipe:
        monkeypatch.setattr("sys.stdin", stdin)
        messages = editor.messages([], keeps_history=False, encoding=None)
        pipe.buffer.write(b"\xff\xfe" if encoding == "utf-16" else b"")  # a pipe gets no mark
        for line in ("Zoë", "/clear", "日本"):
            print(line, end="\r\n", file=pipe, flush=True)
            assert next(messages) == line


def test_kernels_are_awaited_until_an_answer_has_begun(chat, monkeypatch):
    waits, show, events = [], answers.show, Stream.events

    def interrupted(stream):
        if len(waits) == 1:
            raise KeyboardInterrupt
        return events(stream)

    monkeypatch.setattr(Stream, "events", interrupted)
    monkeypatch.setattr(answers, "show", lambda s, **k: waits.append(k["is_first"]) or show(s, **k))
    chat("snow", "snow", "snow")
    assert waits == [True, True, False]


@pytest.mark.skipif(os.name == "nt", reason="Windows reports no signal")
def test_ctrl_c_during_the_first_import_prints_nothing():
    script = (
        "import signal, sys; from _lapilli_launcher import launch; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        "sys.addaudithook(lambda event, given: event == 'import' and given[0] == 'numpy' "
        "and signal.raise_signal(signal.SIGINT)); launch()"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=ROOT)
    assert (run.returncode, run.stderr) == (-signal.SIGINT, b"")
