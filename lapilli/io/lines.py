"""Bytes to lines, whatever the encoding and the line ends."""

import codecs
import io
import re
import warnings
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from lapilli.base.errors import ArgumentError, FormatError, LimitError
from lapilli.base.extras import needs
from lapilli.io.rows import MOST_CHARACTERS

with needs("models"):
    import chardet

_BLOCK_BYTES = 2**16
# Unicode, and a code page for each script. Those of one script cannot be told apart on short texts.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_ENCODINGS += ["cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "big5", "cp949"]
_OTHER_KINDS = {
    b"PK\x03\x04": "a workbook, document or zip archive; save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file; save it as CSV or text",
    b"\x1f\x8b": "compressed with gzip; pipe it through `gunzip`",
    b"%PDF-": "a PDF file; save it as text",
    b"{\\rtf": "a rich-text file; save it as plain text",
    b"PAR1\x15": "a Parquet file; give its path with --format parquet",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    text: str  # without its end


def read_lines(stream: BinaryIO, name: str, encoding: str | None) -> Iterator[Line]:
    number, rest = 0, ""
    for text, codec in _decoded(_blocks(stream, name), name, encoding):
        *whole, rest = (rest + text).split("\n")
        for line in whole:
            number += 1
            yield Line(number, _checked(line, f"{name}, line {number}", codec))
        if len(rest) > MOST_CHARACTERS:
            break
    if rest:
        yield Line(number + 1, _checked(rest, f"{name}, line {number + 1}", codec))


def _blocks(stream: BinaryIO, name: str) -> Iterator[bytes]:
    block = stream.read(_BLOCK_BYTES)
    for signature, kind in _OTHER_KINDS.items():
        if block.startswith(signature):
            raise FormatError(f"{name} is {kind}")
    yield block
    while len(block) == _BLOCK_BYTES:  # after a short one, a terminal would want a second Ctrl-D
        block = stream.read(_BLOCK_BYTES)
        yield block


def _decoded(blocks: Iterator[bytes], name: str, named: str | None) -> Iterator[tuple[str, str]]:
    """Pieces of text, each with its encoding. Plain ASCII says nothing, so the choice waits."""
    codec, is_settled = named or "utf-8", named is not None
    lines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder = None
    for block in blocks:
        if not is_settled and (not block.isascii() or b"\0" in block):
            block += next(blocks, b"")
            codec, is_settled, decoder = _encoding_of(block, name), True, None
        decoder = decoder or _decoder(codec, block)
        yield lines.decode(decoder.decode(block)), codec
    yield lines.decode(decoder.decode(b"", final=True) if decoder else "", final=True), codec


def _encoding_of(sample: bytes, name: str) -> str:
    found = chardet.detect(sample, include_encodings=_ENCODINGS)
    codec = found["encoding"] or "utf-8"
    sure = found["confidence"] >= chardet.MINIMUM_THRESHOLD
    if not codec.lower().startswith("utf"):
        if not sure and not sample.decode(errors="ignore").isascii():
            return "utf-8"  # it is in part, and the first line that is not will be named
        codec = codec if sure else "Windows-1252"
        text = sample.decode(codec, "replace")
        shown = next((line for line in text.splitlines() if not line.isascii()), text)
        warnings.warn(
            f"{name}: not UTF-8, so read as {codec} ({shown!r:.60}); if that looks wrong, name "
            "the --encoding",
            stacklevel=1,
        )
    return codec


def _checked(line: str, where: str, codec: str) -> str:
    if len(line) > MOST_CHARACTERS:
        raise LimitError(f"{where}: longer than {MOST_CHARACTERS:,} characters")
    if "\0" in line:
        raise FormatError(f"{where}: holds a NUL, so this is not {codec} text; name its --encoding")
    if _UNDECODED.search(line):
        raise FormatError(
            f"{where}: cut, or not valid {codec}; save the file in one encoding, or name its "
            "--encoding"
        )
    # Files joined by `cat` or `copy` keep their byte-order marks and DOS's end mark.
    return line.lstrip("\ufeff").rstrip("\x1a")


def _escape(error: UnicodeError) -> tuple[str, int]:
    """As "surrogateescape", but for any byte: a fault is reported at its line, not its block."""
    assert isinstance(error, UnicodeDecodeError)
    undecoded = error.object[error.start : error.end]
    return "".join(chr(0xDC80 | byte) for byte in undecoded), error.end


codecs.register_error("lapilli-escape", _escape)


def _decoder(encoding: str, opening: bytes) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # which refuses the codecs that are not for text, too
    except LookupError:
        raise ArgumentError(
            f"--encoding {encoding} is not a text encoding; examples are utf-8, cp1251 and cp932"
        ) from None
    codec, marks = codecs.lookup(encoding).name, (codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE)
    if codec in ("utf-16", "utf-32") and not opening.startswith(marks):
        codec += "-le"  # Python would insist on a byte-order mark
    return codecs.getincrementaldecoder(codec)("lapilli-escape")
