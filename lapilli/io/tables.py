"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from lapilli.base.errors import FormatError, LimitError
from lapilli.io.lines import Line
from lapilli.io.rows import MOST_CHARACTERS, Columns, Row

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # lines


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]  # up to the last one that is not empty


def read_table(lines: Iterator[Line], name: str, columns: Columns, usual: str) -> Iterator[Row]:
    """`usual` is the delimiter that the file's name suggests; the header has the last word."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    opening = list(islice(lines, _HEADER_WITHIN))
    header = _find_header(opening, columns, usual)
    if header is None:
        return
    text, identifier = columns.locate(header.names, f"{name}, line {header.line}")
    if any(line.text.strip() for line in opening[: header.line - 1]):
        warnings.warn(f"{name}: skipped what is above the header, line {header.line}", stacklevel=1)
    records = _Records(chain(opening[header.line :], lines), name, header)
    width = len(header.names)
    for (number, line), cells in records:
        filled = _trimmed(cells)
        # In a single column, an empty cell is quoted, so that it is no blank line.
        if not (filled or (width == 1 and '"' in line)) or (width > 1 and filled == header.names):
            continue  # joined files repeat the header
        if len(filled) > width or len(cells) < width:
            raise FormatError(
                f"{name}, line {number}: the header has {width} fields and this row has "
                f"{len(cells)}; a text that holds {header.delimiter!r} or a line end must be in "
                "double quotes"
            )
        yield Row(None if identifier is None else cells[identifier].strip(), cells[text].strip())


def _find_header(opening: list[Line], columns: Columns, usual: str) -> _Header | None:
    """The first line that names the text's column; failing that, the likeliest, for the error."""
    readings = [_readings(line, usual) for line in opening if line.text.strip()]
    named = [[each for each in ways if columns.has_text(each.names)] for ways in readings]
    for place, (ways, following) in enumerate(zip(named, [*named[1:], []], strict=False)):
        if ways:
            header = _widest(ways)
            above = (each for earlier in readings[:place] for each in earlier)
            if real := next((each for each in above if _heads(each, header, opening)), None):
                return real  # and that line is a row, with a cell that happens to read "text"
            is_title = len(header.names) == 1 and any(len(each.names) > 1 for each in following)
            if not is_title:
                return header
    return _widest(list(chain(*readings[:5]))) if readings else None


def _heads(above: _Header, row: _Header, opening: list[Line]) -> bool:
    """Whether a line is a table's header and no title: as wide, all names, and no prose."""
    alike = above.delimiter == row.delimiter and len(above.names) == len(row.names) > 1
    is_prose = f"{above.delimiter} " in opening[above.line - 1].text
    return alike and not is_prose and all(name[:1].isalpha() for name in above.names[1:])


def _readings(line: Line, usual: str) -> list[_Header]:
    # In a single column, a delimiter that ends the header is the file's; else it is the usual one.
    last = line.text.rstrip(" ")[-1]
    delimiters = (last if last in _DELIMITERS else "") + usual + _DELIMITERS
    rows = (next(csv.reader([line.text], delimiter=d, skipinitialspace=True)) for d in delimiters)
    return [
        _Header(line.number, d, _trimmed(cells)) for d, cells in zip(delimiters, rows, strict=True)
    ]


def _widest(headers: list[_Header]) -> _Header:
    return max(headers, key=lambda header: len(header.names))


def _trimmed(cells: list[str]) -> list[str]:
    stripped = [cell.strip() for cell in cells]
    while stripped and not stripped[-1]:
        stripped.pop()
    return stripped


class _Records:
    """Each record's first line and its cells. A quoted cell may span lines."""

    def __init__(self, lines: Iterator[Line], name: str, header: _Header) -> None:
        self._lines = lines
        self._name = name
        self._header = header
        self._next = next(lines, None)

    def __iter__(self) -> Iterator[tuple[Line, list[str]]]:
        while (first := self._take()) is not None:
            yield first, self._parse(first)

    def _take(self) -> Line | None:
        line, self._next = self._next, next(self._lines, None)
        return line

    def _parse(self, first: Line) -> list[str]:
        delimiter = self._header.delimiter
        if '"' not in first.text:
            return first.text.split(delimiter)
        lines = self._lines_from(first)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            return next(reader)
        except csv.Error as error:
            # Spreadsheets quote TSV as they do CSV; in other programs' TSV a quote is just text.
            if delimiter == "\t" and reader.line_num == 1:
                return first.text.split(delimiter)
            raise FormatError(
                f"{self._name}, line {first.number}: a quote is not closed, or has text after it "
                f'({error}); inside a quoted text, write a quote as ""'
            ) from None

    def _lines_from(self, first: Line) -> Iterator[str]:
        """The parser asks for a further line only while a quote is open."""
        yield first.text + "\n"
        if self._is_whole_tsv_row(first) and self._is_whole_tsv_row(self._next):
            return
        characters = len(first.text)
        while (line := self._take()) is not None:
            characters += len(line.text) + 1
            if characters > MOST_CHARACTERS:
                raise LimitError(
                    f"{self._name}, line {first.number}: a quote is still open after "
                    f"{MOST_CHARACTERS:,} characters"
                )
            yield line.text + "\n"

    def _is_whole_tsv_row(self, line: Line | None) -> bool:
        tabs = len(self._header.names) - 1
        is_tsv = self._header.delimiter == "\t" and tabs > 0
        return is_tsv and line is not None and line.text.count("\t") >= tabs
