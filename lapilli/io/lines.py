"""Bytes to lines, whatever the encoding and the line ends."""

import codecs
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from lapilli import ArgumentError, FormatError, LimitError
from lapilli.io.rows import MOST_CHARACTERS

_OPENING_BYTES = 4096
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, with which it begins
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_KINDS = {
    b"PK\x03\x04": "a workbook, document or zip archive; save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file; save it as CSV or text",
    b"\x1f\x8b": "compressed with gzip; pipe it through `gunzip`",
    b"%PDF-": "a PDF file; save it as text",
    b"{\\rtf": "a rich-text file; save it as plain text",
    b"PAR1\x15": "a Parquet file; give its path with --format parquet",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
# How Cyrillic, Greek, East Asian, Polish, DOS and Mac text come out when read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"\ufffd|[\xc0-\xff]{4}|[^\x00-\x7f]{6}|[a-z][\xc0-\xd6\xd8-\xde\u0160\u017d\u0178]"
    r"|[^\W\d][\u201a\u0192\u201e\u2020\u2021\u02c6\xa1-\xa8\xac\xaf\xb3\xb9\xbc-\xbf][^\W\d]"
    r"|[a-z][\u201a\u0192\u02c6]|(?:[^\x00-\x7f]{2}.?){4}"
)


class Line(NamedTuple):
    number: int
    text: str  # without its end


def read_lines(stream: BinaryIO, name: str, encoding: str | None) -> Iterator[Line]:
    opening = stream.read(_OPENING_BYTES)
    for signature, kind in _OTHER_KINDS.items():
        if opening.startswith(signature):
            raise FormatError(f"{name} is {kind}")
    marked = next((codec for mark, codec in _MARKS.items() if opening.startswith(mark)), None)
    known = marked or encoding or _wide_encoding(opening)
    reader = _text_reader(io.BufferedReader(_Rejoined(opening, stream)), known or "utf-8")
    guess = _Guess()
    number = 0
    while text := reader.readline(MOST_CHARACTERS + 1):
        number += 1
        text = text.removesuffix("\n")
        if len(text) > MOST_CHARACTERS:
            raise LimitError(f"{name}, line {number}: longer than {MOST_CHARACTERS:,} characters")
        if "\0" in text:
            raise FormatError(
                f"{name}, line {number}: holds a NUL, so this is not {known or 'UTF-8'} text; "
                "if it is text, name its --encoding"
            )
        if known is None and not text.isascii():
            text = guess.decode(text, f"{name}, line {number}")
        elif _UNDECODED.search(text):
            raise FormatError(f"{name}, line {number}: cut, or not valid {known}")
        # Files joined by `cat` or `copy` keep their byte-order marks and DOS's end mark.
        yield Line(number, text.lstrip("\ufeff").rstrip("\x1a"))


def _escape(error: UnicodeError) -> tuple[str, int]:
    """As "surrogateescape", but for any byte: a fault is reported at its line, not its block."""
    assert isinstance(error, UnicodeDecodeError)
    undecoded = error.object[error.start : error.end]
    return "".join(chr(0xDC80 | byte) for byte in undecoded), error.end


codecs.register_error("lapilli-escape", _escape)


def _text_reader(stream: BinaryIO, encoding: str) -> io.TextIOWrapper:
    try:
        # Python's "utf-16" and "utf-32" insist on a byte-order mark, and this file has none.
        codec = codecs.lookup(encoding).name
        codec += "-le" if codec in ("utf-16", "utf-32") else ""
        return io.TextIOWrapper(stream, codec, errors="lapilli-escape", newline=None)
    except LookupError:
        raise ArgumentError(
            f"--encoding {encoding} is not a text encoding; examples are utf-8, cp1251 and cp932"
        ) from None


def _wide_encoding(opening: bytes) -> str | None:
    """UTF-16 without a mark: spaces and line ends have their zero byte always on one side."""
    even, odd = opening[0::2].count(0), opening[1::2].count(0)
    if max(even, odd) * 16 < len(opening) or min(even, odd) * 4 >= max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


class _Guess:
    """UTF-8, or else Windows-1252 where the text reads well in it. One file has one encoding."""

    def __init__(self) -> None:
        self._encoding: str | None = None

    def decode(self, text: str, where: str) -> str:
        encoding = "Windows-1252" if _UNDECODED.search(text) else "UTF-8"
        if self._encoding not in (None, encoding):
            raise FormatError(
                f"{where}: {'not ' if encoding != 'UTF-8' else ''}UTF-8, though earlier lines are "
                f"{self._encoding}; save the file in one encoding, or name its --encoding"
            )
        if encoding != "UTF-8":
            text = text.encode("utf-8", "surrogateescape").decode("cp1252", "replace")
            if _NOT_WESTERN.search(text):
                raise FormatError(
                    f"{where}: neither UTF-8 nor, by its look, Windows-1252 ({text!r:.60}); name "
                    "its code page, as in --encoding cp1250, cp1251, cp932 or mac-roman"
                )
            if self._encoding is None:
                warnings.warn(
                    f"{where}: not UTF-8, so read as Windows-1252 ({text!r:.60}); if that looks "
                    "wrong, name the --encoding",
                    stacklevel=1,
                )
        self._encoding = encoding
        return text


class _Rejoined(io.RawIOBase):
    """A stream with its opening put back, as a pipe cannot be rewound."""

    def __init__(self, opening: bytes, rest: BinaryIO) -> None:
        self._opening = io.BytesIO(opening)
        self._rest = rest
        self._ended = len(opening) < _OPENING_BYTES  # a terminal would wait for a second Ctrl-D

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._opening.read(len(buffer))
        if not data and not self._ended:
            data = self._rest.read(len(buffer))
            self._ended = len(data) < len(buffer)
        buffer[: len(data)] = data
        return len(data)
