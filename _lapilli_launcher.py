"""The `lapilli` command's entry point.

It stands outside the package, since importing any part of that takes long enough for a user to
press Ctrl-C, which would print a traceback.
"""

import signal
import time


def launch() -> int:
    started = time.monotonic()
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # nothing needs cleaning up yet
    from lapilli.cli.main import main

    signal.signal(signal.SIGINT, handler)
    return main(started=started)
