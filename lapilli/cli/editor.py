"""Reading a user's messages: with line editing and history at a terminal, and else by lines."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from lapilli.base.extras import needs
from lapilli.cli import common


def history_path() -> Path:
    return platformdirs.user_state_path("lapilli", appauthor=False) / "chat_history"


def messages(
    commands: Iterable[str], *, keeps_history: bool, encoding: str | None = None
) -> Iterator[str]:
    """Yield each message that is not blank, until the input ends."""
    texts = _typed(commands, keeps_history) if sys.stdin.isatty() else _piped(encoding)
    return (text.rstrip() for text in texts if text.strip())


def _piped(encoding: str | None) -> Iterator[str]:
    from lapilli.io.lines import read_lines

    lines = read_lines(
        sys.stdin.buffer, "standard input", encoding, is_interactive=True, guesses_code_page=False
    )
    return (line.text for line in lines)


def _typed(commands: Iterable[str], keeps_history: bool) -> Iterator[str]:
    """A pasted block is one message, since the terminal marks where it begins and ends."""
    with needs("models"):
        from prompt_toolkit import PromptSession
        from prompt_toolkit.completion import WordCompleter
        from prompt_toolkit.history import FileHistory
        from prompt_toolkit.key_binding import KeyBindings
        from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    path = _private_history() if keeps_history else None
    session = PromptSession[str](
        "> ",
        history=FileHistory(path) if path else None,
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        key_bindings=keys,
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            common.say("(Ctrl-D ends the conversation)")
        except EOFError:
            return


def _private_history() -> Path | None:
    """Make the history's file so that only its owner can read it."""
    path = history_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        common.say(f"lapilli: warning: the history will not be kept: {error}")
        return None
    return path
