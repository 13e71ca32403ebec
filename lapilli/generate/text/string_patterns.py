"""A string schema's `pattern` and `format` as regular expressions, for text that is not JSON.

llguidance applies these keywords only to a string in JSON's quotes.
"""

import re
from collections.abc import Mapping
from typing import Any

_ANY = "(?s:.*)"
_ATOM = re.compile(r"(?s)\\.|\[\^?(?:\\.|[^\]\\])*\]|.")  # an escape, a class or a character

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_MONTH_AND_DAY = (
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_DATE = f"([0-9]{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL_END = "([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_HOSTNAME = rf"([a-zA-Z0-9]{_LABEL_END}\.)*[a-zA-Z]{_LABEL_END}"
_MAIL_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_URI_TEXT = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _ipv6() -> str:
    """An address has eight groups, or at most seven round a `::`."""

    def groups(most: int) -> str:
        return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""

    shortened = (f"{groups(before)}::{groups(7 - before)}" for before in range(8))
    return "|".join([f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}", *shortened])


_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_MAIL_WORD}(\.{_MAIL_WORD})*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _ipv6(),
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def string_patterns(schema: Mapping[str, Any]) -> list[str] | None:
    """Return the expressions that the whole string must match, or None if they are not known."""
    patterns = []
    if "format" in schema:
        patterns.append(_FORMATS.get(str(schema["format"])))
    if "pattern" in schema:
        patterns.append(_whole_match(schema["pattern"]))
    return None if None in patterns else [pattern for pattern in patterns if pattern is not None]


def _whole_match(pattern: Any) -> str | None:
    """A schema's pattern may match anywhere, unless it is anchored. A grammar's matches all."""
    if not isinstance(pattern, str):
        return None
    alternatives: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if depth < 0:
            return None
        if atom == "|" and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    expressions = []
    for atoms in alternatives:
        before, atoms = ("", atoms[1:]) if atoms[:1] == ["^"] else (_ANY, atoms)
        after, atoms = ("", atoms[:-1]) if atoms[-1:] == ["$"] else (_ANY, atoms)
        if {"^", "$"} & set(atoms):
            return None
        expressions.append(f"{before}(?:{''.join(atoms)}){after}")
    return "|".join(expressions)
