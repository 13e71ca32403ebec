"""The `lapilli` command: picks a subcommand, and turns errors into messages and exit statuses.

Each subcommand is a module of this package with `configure(parser)` and `run(arguments) -> int`.
Only the one that is asked for is imported.
"""

import argparse
import importlib
import os
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

from lapilli import CheckError, LapilliError, __version__
from lapilli.cli.common import BAD_INPUT, FAULT, FINE, say
from lapilli.cli.status import status

COMMANDS = {
    "devices": "list the Vulkan devices",
    "doctor": "check the loader, driver, compiler and binding",
    "chat": "talk with a language model",
    "generate": "continue a text with a language model",
    "serve": "serve models through the protocols of OpenAI and Anthropic",
    "finetune": "teach a language model with LoRA",
    "compare": "check a GGUF file against the model that it was converted from",
    "embed": "turn texts into vectors",
    "classify": "name what is in photos",
    "run": "run an ONNX model",
    "bench": "measure ops against the device's limits",
    "tune": "find the fastest kernels for this device",
    "profile": "run a script, and say which of its lines cost what on the device",
    "trace": "show, check, replay, compare, reduce, export or view traces",
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None, *, started: float | None = None) -> int:
    """Run a command. `started` is when its user began to wait, by `time.monotonic`."""
    started = time.monotonic() if started is None else started
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="lapilli", description="Neural-network inference on any Vulkan GPU."
    )
    parser.add_argument("--version", action="version", version=f"lapilli {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=summary, description=summary)
        for name, summary in COMMANDS.items()
    }
    parser.set_defaults(started=started)
    exit_status: int = FINE
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"lapilli: warning: {message}")
        try:
            if not words or words[0] not in COMMANDS:
                parser.parse_args(words)
            with status("starting", since=started) if os.isatty(2) else nullcontext():
                module = importlib.import_module(f"lapilli.cli.{words[0]}")
            module.configure(parsers[words[0]])
            exit_status = module.run(parser.parse_args(words))
            sys.stdout.flush()
        except BrokenPipeError:  # the reader, such as `head`, has had enough
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (LapilliError, OSError) as error:
            say(f"lapilli: error: {_describe(error)}")
            return FAULT if isinstance(error, CheckError) else BAD_INPUT
        except MemoryError:
            say("lapilli: error: this computer ran out of memory")
            return BAD_INPUT
        except KeyboardInterrupt:
            say("lapilli: interrupted")
            return _INTERRUPTED
    return exit_status


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
