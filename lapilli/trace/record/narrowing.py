"""Which of a process's ops `LAPILLI_TRACE` records."""

import fnmatch
import itertools
import re
import sys

from lapilli.base import settings
from lapilli.base.errors import ArgumentError


def in_scope(scope: str, pattern: str) -> bool:
    """A pattern is the shell's, and also takes in the scopes inside those that it matches."""
    return any(fnmatch.fnmatchcase(scope, each) for each in (pattern, f"{pattern}[/.]*"))


class Narrowing:
    """Ops are numbered as a trace of them all would number them."""

    def __init__(self) -> None:
        self._scope, self._numbers = settings.text("TRACE_SCOPE"), itertools.count()
        given = settings.text("TRACE_OPS")
        found = re.fullmatch(r"(\d*):(\d*)", given or ":", re.ASCII)
        self._ops = range(int(found[1] or 0), int(found[2] or sys.maxsize)) if found else range(0)
        if not self._ops:
            raise ArgumentError(
                f"LAPILLI_TRACE_OPS is {given!r}; expected START:STOP, such as 100:200 or 100:"
            )
        limits = [f"ops {given}"] * bool(given) + [f"the scope {self._scope}"] * bool(self._scope)
        self.note = f"The recording was narrowed to {' and '.join(limits)}." if limits else None

    def takes_next(self, scope: str) -> bool:
        return next(self._numbers) in self._ops and in_scope(scope, self._scope or "*")
