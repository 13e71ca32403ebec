"""`lapilli profile` runs a script as Python does, and reports however the script ends."""

import json
import os
import signal
import subprocess
import sys

import pytest

from lapilli.cli.main import main
from tests.manual import ROOT, blocks

UPLOAD = "import lapilli as lp\nx = lp.Engine('emulated:amd-rdna3').matrix([1.0, 2.0])\n"
DESCRIBE = """
import sys, neighbour
print(__name__, __file__, sys.argv, sys.path, sorted(sys.modules), neighbour.VALUE)
raise OSError("mine")
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.mark.parametrize("start", [["job/run.py"], ["-m", "job.run"]])
def test_the_script_cannot_tell(tmp_path, capfd, start):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/run.py").write_text(DESCRIBE)
    (tmp_path / ("neighbour.py" if "-m" in start else "job/neighbour.py")).write_text("VALUE = 7")
    words = [*start, "--json", "-o", "--", "-h", "a b", "--version"]
    assert subprocess.run([sys.executable, *words]).returncode == 1
    plain = capfd.readouterr()
    assert main(["profile", *words]) == 1
    profiled = capfd.readouterr()
    assert profiled.out == plain.out
    assert plain.out.endswith(" 7\n")
    assert profiled.err.startswith(plain.err)
    assert "opened no engine" in profiled.err


@pytest.mark.parametrize(
    ("ending", "status", "is_whole"),
    [
        ("raise SystemExit(3)", 3, True),
        pytest.param("x[5]", 1, True, marks=pytest.mark.thorough),
        pytest.param("import os; os._exit(4)", 4, False, marks=pytest.mark.thorough),
    ],
)
def test_json_comes_however_the_script_ends(tmp_path, capfd, ending, status, is_whole):
    (tmp_path / "run.py").write_text(f"{UPLOAD}print('hello', flush=True)\n{ending}")
    assert main(["profile", "--json", "run.py"]) == status
    printed = capfd.readouterr()
    result = json.loads(printed.out)
    assert printed.err.startswith("hello")
    assert result["exit_status"] == status
    assert any("was killed" in note for note in result["notes"]) != is_whole
    if is_whole:
        (line,) = result["lines"]
        assert (line["file"], line["line"], line["uploaded_bytes"]) == (f"{tmp_path}/run.py", 2, 8)


@pytest.mark.thorough
def test_child_processes_and_exit_handlers_count(tmp_path, capfd):
    (tmp_path / "run.py").write_text(
        "import atexit, multiprocessing\n"
        "import lapilli as lp\n"
        "def work(): lp.Engine('emulated:amd-rdna3').matrix([1.0])\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=work).start()\n"
        "    atexit.register(work)\n"
    )
    assert main(["profile", "--json", "-o", "out.json", "run.py"]) == 0
    (line,) = json.loads((tmp_path / "out.json").read_text())["lines"]
    assert (line["line"], line["uploads"]) == (3, 2)
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(os.name == "nt", reason="it forks")
def test_forked_workers_count_whether_they_end_or_their_pool_kills_them(tmp_path, capfd):
    (tmp_path / "run.py").write_text(
        "import multiprocessing, lapilli as lp\n"
        "def upload(): lp.matrix([1.0])\n"
        "def read(): lp.matrix([1.0]).numpy()\n"
        "lp.Engine('emulated:amd-rdna3').close()\n"
        "context = multiprocessing.get_context('fork')\n"
        "import os; os.environ['LAPILLI_DEVICE'] = 'emulated:nvidia-ampere'\n"
        "context.Process(target=upload).start()\n"
        "os.environ['LAPILLI_DEVICE'] = 'emulated:amd-rdna3'\n"
        "with context.Pool(1) as pool: pool.apply(read)\n"
    )
    assert main(["profile", "--json", "run.py"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert {line["line"]: line["uploads"] for line in result["lines"]} == {2: 1, 3: 1}
    assert [use["unclosed_engines"] for use in result["devices"] if use["engines"] == 1] == [0]


def test_the_program_of_python_c_has_lines(tmp_path, capfd):
    (tmp_path / "run.py").write_text(
        f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {UPLOAD!r}])"
    )
    assert main(["profile", "--json", "run.py"]) == 0
    (line,) = json.loads(capfd.readouterr().out)["lines"]
    assert (line["file"], line["line"]) == ("<string>", 2)


def started(tmp_path, *options):
    """The command, in a process group of its own. Its temporary folder is `tmp_path / "temp"`."""
    (tmp_path / "temp").mkdir()
    return subprocess.Popen(
        [sys.executable, "-m", "lapilli.cli", "profile", *options, "run.py"],
        text=True,
        start_new_session=True,
        env=os.environ | {"TMPDIR": str(tmp_path / "temp")},
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    )


@pytest.fixture
def default_signals():
    """A shell's background job, or `nohup`, would hand ignored signals down to the command."""
    numbers = (signal.SIGINT, signal.SIGHUP)
    handlers = [signal.signal(number, signal.default_int_handler) for number in numbers]
    yield
    for number, handler in zip(numbers, handlers, strict=True):
        signal.signal(number, handler)


@pytest.mark.thorough
@pytest.mark.skipif(os.name == "nt", reason="it signals a process group")
@pytest.mark.parametrize(
    ("name", "send"), [("SIGINT", "kill"), ("SIGTERM", "kill"), ("SIGHUP", "killpg")]
)
def test_the_report_comes_after_a_signal(tmp_path, default_signals, name, send):
    (tmp_path / "run.py").write_text(f"{UPLOAD}print(flush=True)\ninput()")
    with started(tmp_path, "-o", "out") as process:
        process.stdout.readline()
        getattr(os, send)(process.pid, getattr(signal, name))
        assert process.wait(60) == 128 + getattr(signal, name)
    assert ("run.py:2" if name == "SIGINT" else "was killed") in (tmp_path / "out").read_text()
    assert list((tmp_path / "temp").iterdir()) == []


@pytest.mark.skipif(os.name == "nt", reason="it signals a process group")
def test_a_signal_reaches_the_script_once_whether_its_group_or_the_command_gets_it(
    tmp_path, default_signals
):
    (tmp_path / "run.py").write_text(
        "import os, signal\n"
        "numbers = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM}\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, numbers)\n"
        "signal.alarm(60)  # ends a test that would hang\n"
        "print(flush=True)\n"
        "while (number := signal.sigwait(numbers)) != signal.SIGTERM:\n"
        "    print(number.name, flush=True)\n"
    )
    with started(tmp_path) as process:

        def heard(send, number):
            send(process.pid, number)
            return process.stdout.readline().strip()

        process.stdout.readline()
        assert heard(os.kill, signal.SIGUSR1) == "SIGUSR1"
        for number in (signal.SIGINT, signal.SIGHUP):
            for send in (os.killpg, os.kill, os.killpg):
                # The command stands still until the script has taken a group's signal, so that a
                # second one could not merge with it. That would then come before SIGUSR1.
                if send is os.killpg:
                    process.send_signal(signal.SIGSTOP)
                    os.waitpid(process.pid, os.WUNTRACED)
                assert heard(send, number) == number.name
                process.send_signal(signal.SIGCONT)
                assert heard(os.kill, signal.SIGUSR1) == "SIGUSR1"
        assert heard(os.kill, signal.SIGTERM) == ""
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "absent.py: No such file"),
        (["-o", "run.py", "run.py"], "no earlier report"),
        (["-o", "run.py", "-m", "run"], "no earlier report"),
        (["-o", "__init__.py", "run.py"], "no earlier report"),
        (["-o", "data.json", "run.py"], "no earlier report"),
        (["-o", "absent/out.txt", "run.py"], "out.txt: No such file"),
    ],
)
def test_bad_usage_runs_nothing(tmp_path, capfd, words, message):
    (tmp_path / "run.py").write_text("print('ran')")
    (tmp_path / "__init__.py").touch()
    (tmp_path / "data.json").write_text('{"seconds": 1}')
    assert main(["profile", *words]) == 2
    printed = capfd.readouterr()
    assert message in printed.err
    assert not printed.out


def test_a_report_replaces_an_earlier_one_but_not_what_the_script_writes(tmp_path, capfd):
    (tmp_path / "run.py").write_text("")
    for options in ([], ["--json"], []):
        assert main(["profile", *options, "-o", "out", "run.py"]) == 0
        assert (tmp_path / "out").read_text().startswith("{" if options else "The script")
    (tmp_path / "run.py").write_text("with open('out', 'w') as file: file.write('mine')")
    assert main(["profile", "-o", "out", "run.py"]) == 2
    assert (tmp_path / "out").read_text() == "mine"
    assert "opened no engine" in capfd.readouterr().err


@pytest.mark.thorough
def test_the_manuals_example_gets_the_advice_that_it_shows(tmp_path, capfd, monkeypatch):
    page = ROOT / "docs/profiling.md"
    (tmp_path / "slow.py").write_text(blocks(page, "python")[0])
    monkeypatch.setenv("LAPILLI_BINDING", "direct")
    assert main(["profile", "slow.py"]) == 0
    printed = capfd.readouterr().err
    assert f"{printed[printed.index('Advice:') :]}```" in page.read_text()
