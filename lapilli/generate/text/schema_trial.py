"""A program that compiles the grammar on its standard input, and prints what is wrong with it.

It runs as a process of its own, where a crash harms nothing. Its one argument is the folder that
holds llguidance. It imports nothing of Lapilli, so that it starts quickly.
"""

import os
import sys
import threading
import time

STARTED = "started:"  # it prints this first, and then the problem if there is one
TOO_SLOW = 3  # its exit status when it runs out of time
MOST_SECONDS = 1.0  # of processor time, which also bounds the memory that it can fill
_STACK_BYTES = 2**20  # no more than any thread that will compile the same grammar


def _compile(source: str) -> None:
    import llguidance

    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), source, log_level=0)
    matcher.compute_bitmask()
    if matcher.get_error().startswith("NoExtensionBias"):
        problem = "no value fits it"
    else:  # a warning says that a keyword would not be enforced
        problem = matcher.get_error() or "".join(matcher.get_grammar_warnings())
    sys.stdout.buffer.write(problem.encode())
    sys.stdout.flush()
    os._exit(0)


def _main() -> None:
    sys.path.append(sys.argv[1])
    import llguidance  # noqa: F401  (its import does not count against the time)

    source = sys.stdin.buffer.read().decode()
    print(STARTED, end="", flush=True)
    threading.stack_size(_STACK_BYTES)
    compiling = threading.Thread(target=_compile, args=[source])
    deadline = time.process_time() + MOST_SECONDS
    compiling.start()
    while compiling.is_alive() and time.process_time() < deadline:
        compiling.join(0.02)
    os._exit(TOO_SLOW if compiling.is_alive() else 1)


if __name__ == "__main__":
    _main()
