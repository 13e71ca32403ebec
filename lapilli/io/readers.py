"""Rows from text, CSV, TSV, JSON Lines and Parquet."""

import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from lapilli.base.errors import ArgumentError, FormatError
from lapilli.base.extras import needs
from lapilli.io.lines import Line, read_lines
from lapilli.io.rows import Columns, Row
from lapilli.io.tables import read_table

SUFFIXES = {
    ".txt": "text",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
}
FORMATS = tuple(dict.fromkeys(SUFFIXES.values()))


def read_rows(
    path: Path | None, kind: str | None, columns: Columns, encoding: str | None
) -> Iterator[Row]:
    """The rows of a file or, with no path, of standard input. Rows without ids count from 0."""
    name = "standard input" if path is None else str(path)
    count = empty = 0
    for row in _read(path, name, kind, columns, encoding):
        yield Row(count, row.text) if row.id is None else row
        count += 1
        empty += not row.text
    if not count:
        raise FormatError(f"{name} holds no texts")
    if empty:
        warnings.warn(f"{name}: {empty} of {count} rows have an empty text", stacklevel=1)


def _read(
    path: Path | None, name: str, given: str | None, columns: Columns, encoding: str | None
) -> Iterator[Row]:
    kind = given or (path and ("parquet" if path.is_dir() else SUFFIXES.get(path.suffix.lower())))
    if kind == "parquet":
        if path is None:
            raise ArgumentError("Parquet cannot be read from standard input; use --input")
        yield from _read_parquet(path, columns)
        return
    with nullcontext(sys.stdin.buffer) if path is None else path.open("rb") as stream:
        advice = "give its path to --input, with --format parquet"
        lines = read_lines(stream, name, encoding, expected="CSV or text", parquet_advice=advice)
        if kind in ("csv", "tsv"):
            yield from read_table(lines, name, columns, "," if kind == "csv" else "\t")
        elif kind == "jsonl":
            yield from _read_json_lines(lines, name, columns)
        elif columns != Columns():
            raise ArgumentError(f"{name} is read as text, which has no columns; name its --format")
        else:
            yield from _read_text(lines, name, checks_kind=given is None)


def _read_text(lines: Iterator[Line], name: str, checks_kind: bool) -> Iterator[Row]:
    skipped = waiting = 0
    for line in lines:
        text = line.text.strip()
        if not text:
            waiting += 1
            continue
        if checks_kind and (kind := _other_kind(text)):
            raise FormatError(
                f"{name}, line {line.number}: this looks like {kind}; say --format {kind}, or "
                "--format text to embed whole lines"
            )
        skipped, waiting, checks_kind = skipped + waiting, 0, False
        yield Row(None, text)
    if skipped:
        warnings.warn(f"{name}: blank lines get no vector; skipped {skipped}", stacklevel=1)


def _other_kind(first: str) -> str | None:
    if first.startswith(('{"', '["', '[{"')) and first.endswith(("}", "]")):
        return "jsonl"
    for kind, delimiter in (("tsv", "\t"), ("csv", ","), ("csv", ";")):
        names = [name.strip('"') for name in first.split(delimiter)]
        is_prose = delimiter != "\t" and f"{delimiter} " in first
        if len(names) > 1 and not is_prose and Columns().has_text(names):
            return kind
    return None


def _read_json_lines(lines: Iterator[Line], name: str, columns: Columns) -> Iterator[Row]:
    has_ids: bool | None = None
    for where, parse in json_records(lines, name):
        record = parse()
        text, identifier = columns.locate([key for key, _ in record], where)
        if has_ids not in (None, identifier is not None):
            raise FormatError(f"{where}: some rows have an id and some have none")
        has_ids = identifier is not None
        found = None if identifier is None else _as_id(record[identifier][1], where)
        yield Row(found, _as_text(record[text][1], where))


def json_records(
    lines: Iterator[Line], name: str
) -> Iterator[tuple[str, Callable[[], tuple[tuple[str, Any], ...]]]]:
    """Yield each object's place, and a function that parses it into pairs of a key and a value.

    The objects come from each line, or from one array that fills the file. Only the function raises
    for a bad one, so a caller can go on to the next. Nested objects are tuples of pairs too.
    """
    for count, line in enumerate(line for line in lines if line.text.strip()):
        where = f"{name}, line {line.number}"
        if count or not line.text.lstrip().startswith("["):
            yield where, partial(_line_pairs, line.text, where)
            continue
        whole = "\n".join([line.text, *(later.text for later in lines)])
        for number, value in enumerate(_parse_json(whole, where), 1):
            yield f"{name}, item {number}", partial(_pairs, value, f"{name}, item {number}")


def _line_pairs(text: str, where: str) -> tuple[tuple[str, Any], ...]:
    return _pairs(_parse_json(text, where), where)


def _parse_json(text: str, where: str) -> Any:
    """Objects are tuples of their pairs, so that a repeated key is seen."""
    try:
        return json.loads(text.strip(), object_pairs_hook=tuple, strict=False)
    except (ValueError, RecursionError) as error:
        cause = error.msg if isinstance(error, json.JSONDecodeError) else "too deep or too large"
        raise FormatError(
            f"{where}: not JSON ({cause}); expected one whole object on each line, or one array"
        ) from None


def _pairs(value: Any, where: str) -> tuple[tuple[str, Any], ...]:
    """A bare string stands for the text."""
    if isinstance(value, str):
        return (("text", value),)
    if not isinstance(value, tuple):
        raise FormatError(f"{where}: expected a JSON object or a text, got {value!r:.60}")
    return value


def _read_parquet(path: Path, columns: Columns) -> Iterator[Row]:
    with needs("ray"):
        import pyarrow
        from pyarrow import parquet
    parts = sorted(path.rglob("[!._]*.parquet")) if path.is_dir() else [path]
    if not parts:
        raise FormatError(f"{path} is a folder with no Parquet files")
    for part in filter(lambda part: not part.is_dir(), parts):
        with part.open("rb") as stream:
            try:
                file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                yield from _parquet_rows(file, str(part), columns)
            except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
                raise FormatError(f"{part} is cut, damaged or not Parquet: {error}") from None


def _parquet_rows(file: Any, name: str, columns: Columns) -> Iterator[Row]:
    names = file.schema_arrow.names
    text, identifier = (None if at is None else names[at] for at in columns.locate(names, name))
    wanted = list({text, identifier} - {None})
    batches = file.iter_batches(batch_size=256, columns=wanted)
    for number, record in enumerate(row for batch in batches for row in batch.to_pylist()):
        where = f"{name}, row {number + 1}"
        found = None if identifier is None else _as_id(record[identifier], where)
        yield Row(found, _as_text(record[text], where))


def _as_text(value: object, where: str) -> str:
    """A null is an empty text, like an empty cell, so that its row keeps its place."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise FormatError(f"{where}: the text is {value!r:.60}, which is not a string")
    return checked_unicode(value, where).strip()


def _as_id(value: object, where: str) -> str | int | float:
    if isinstance(value, str):
        return checked_unicode(value, where)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise FormatError(
        f"{where}: the id is {value!r:.60}; expected a string or a number, or another --id-column"
    )


def checked_unicode(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FormatError(f"{where}: {text[error.start]!r} is not a whole character") from None
    return text
