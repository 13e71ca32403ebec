"""Bytes to lines, whatever the encoding and the line ends."""

import codecs
import io
import warnings
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, cast

from lapilli.base.errors import ArgumentError, FormatError, LimitError
from lapilli.base.extras import needs
from lapilli.io.rows import MOST_CHARACTERS

with needs("models"):
    import chardet

_BLOCK_BYTES = 2**16
# The encodings that programs save text in. Rarer ones would only win over these by chance.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("utf-32-le", "utf-32-be", "cp874", *(f"cp{page}" for page in range(1250, 1259))),
    *("cp932", "euc-jp", "iso-2022-jp", "gb18030", "big5", "cp949"),
    *("koi8-r", "cp866", "iso-8859-2", "iso-8859-5", "iso-8859-7", "mac-roman", "cp850"),
)
_LEAST_CONFIDENCE = 0.15  # two lines of English with curly quotes, as Excel saves them, score 0.18
_LEAST_BYTES = 20  # of a code page: four characters of Big5 also spell Japanese, with confidence
_TIED = 0.9  # chardet cannot tell its best answer from one with this share of its confidence
_LINE_ENDS = (b"\n", b"\n\0", b"\n\0\0\0")  # the last two are UTF-16's and UTF-32's
_CUT_REASONS = ("unexpected end of data", "truncated data", "incomplete multibyte sequence")
_PARQUET = b"PAR1\x15"
_OTHER_KINDS = {
    b"PK\x03\x04": "a workbook, document or zip archive; save it as {}",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file; save it as {}",
    b"\x1f\x8b": "compressed with gzip; unpack it with `gunzip` first",
    b"%PDF-": "a PDF file; save it as {}",
    b"{\\rtf": "a rich-text file; save it as {}",
    _PARQUET: "a Parquet file; save it as {}",
}


class Line(NamedTuple):
    number: int
    text: str  # without its end, unless that was asked for


def read_lines(
    stream: BinaryIO,
    name: str,
    encoding: str | None,
    *,
    keeps_ends: bool = False,
    is_interactive: bool = False,
    guesses_code_page: bool = True,
    expected: str = "plain text",
    parquet_advice: str = "",
) -> Iterator[Line]:
    """Yield a stream's lines. Its first block decides the encoding, unless that is given.

    The writer of an interactive stream waits for answers, so a block is the lines that have come.
    Without `guesses_code_page`, text that is not in a Unicode encoding needs its `encoding`.
    The error for another kind of file says to save it as `expected`. A caller that can read Parquet
    in some other way says how in `parquet_advice`.
    """

    def read() -> bytes:
        return _arrived_lines(stream) if is_interactive else stream.read(_BLOCK_BYTES)

    block = read()
    if parquet_advice and block.startswith(_PARQUET):
        raise FormatError(f"{name} is a Parquet file; {parquet_advice}")
    for signature, kind in _OTHER_KINDS.items():
        if block.startswith(signature):
            raise FormatError(f"{name} is {kind.format(expected)}")
    if len(block) == _BLOCK_BYTES:
        block += stream.readline(_BLOCK_BYTES)  # so that chardet does not see half a character
    codec = encoding or _detected(block, name, guesses_code_page)
    decoder = io.IncrementalNewlineDecoder(_decoder(codec), translate=True)
    number, rest, is_last = 0, "", False
    while not is_last:
        # If we read on after a short block, a terminal would want a second Ctrl-D.
        is_last = not block if is_interactive else len(block) < _BLOCK_BYTES
        try:
            *whole, rest = (rest + decoder.decode(block, final=is_last)).split("\n")
        except UnicodeError as error:
            raise _undecodable(error, name, codec, number) from None
        lines = [(line, "\n" if keeps_ends else "") for line in whole]
        if (is_last and rest) or len(rest) > MOST_CHARACTERS:
            lines.append((rest, ""))
        for line, end in lines:
            number += 1
            yield Line(number, _checked(line, f"{name}, line {number}", codec) + end)
        block = b"" if is_last else read()


def _arrived_lines(stream: BinaryIO) -> bytes:
    block = b""
    while len(block) < _BLOCK_BYTES and not block.endswith(_LINE_ENDS):
        if not (more := cast(io.BufferedIOBase, stream).read1(_BLOCK_BYTES)):
            break
        block += more
    return block


def _detected(sample: bytes, name: str, guesses_code_page: bool) -> str:
    """Return the encoding that chardet is sure of. Any other file must be valid UTF-8."""
    best, *others = chardet.detect_all(
        sample,
        ignore_threshold=True,
        include_encodings=_ENCODINGS,
        no_match_encoding=None,
        compat_names=False,
    )
    codec, confidence = best["encoding"], best["confidence"]
    # Other types mean binary data, or a `charset` in some markup that the file may only quote.
    if codec is None or codec == "ascii" or best["mime_type"] != "text/plain":
        return "utf-8"
    tied = [
        each["encoding"] or codec for each in others if each["confidence"] >= _TIED * confidence
    ]
    readings = {sample.decode(encoding, "replace") for encoding in (codec, *tied)}
    if confidence < _LEAST_CONFIDENCE or len(readings) > 1:
        return "utf-8"
    if not codec.startswith("utf"):
        if not guesses_code_page or len(sample) < _LEAST_BYTES:
            raise FormatError(
                f"{name} is not UTF-8; name its --encoding, which may be {codec}, or convert it"
            )
        warnings.warn(f"{name} is read as {codec}; --encoding names another", stacklevel=1)
    return codec


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # which refuses the codecs that are not for text, too
    except LookupError:
        raise ArgumentError(
            f"--encoding {encoding} is not a text encoding; examples are utf-8, cp1251 and cp932"
        ) from None
    return codecs.getincrementaldecoder(encoding)()


def _undecodable(error: UnicodeError, name: str, codec: str, lines_before: int) -> FormatError:
    """The error for a block that follows `lines_before` whole lines."""
    if isinstance(error, UnicodeDecodeError):
        lines_before += error.object[: error.start].count(b"\n")
        if error.reason in _CUT_REASONS:
            return FormatError(
                f"{name}, line {lines_before + 1}: cut in the middle of a {codec} character, as "
                "by `head -c`; cut it at a line's end or, if it is whole, name its --encoding"
            )
    return FormatError(
        f"{name}, line {lines_before + 1}: cut, or not valid {codec}; save the file as UTF-8, or "
        "name its --encoding, such as cp1252 for Windows in western Europe and the Americas"
    )


def _checked(line: str, where: str, codec: str) -> str:
    if len(line) > MOST_CHARACTERS:
        raise LimitError(f"{where}: longer than {MOST_CHARACTERS:,} characters")
    if "\0" in line:
        raise FormatError(f"{where}: holds a NUL, so this is not {codec} text; name its --encoding")
    # Files joined by `cat` or `copy` keep their byte-order marks and DOS's end mark.
    return line.lstrip("\ufeff").rstrip("\x1a")
