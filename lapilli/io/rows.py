"""What every reader gives, and how columns are found by name."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lapilli.base.errors import FormatError

MOST_CHARACTERS = 2**22  # in one row
_CHUNK_ROWS = 1024


class Row(NamedTuple):
    id: str | int | float | None  # None where the file has no ids
    text: str


@dataclass(frozen=True)
class Columns:
    """The names that the user gave, if any. They match in any case."""

    text: str | None = None
    id: str | None = None

    @property
    def text_names(self) -> tuple[str, ...]:
        return ("text", "sentence") if self.text is None else (self.text,)

    def has_text(self, names: Sequence[str]) -> bool:
        return any(_matches(names, wanted) for wanted in self.text_names)

    def locate(self, names: Sequence[str], where: str) -> tuple[int, int | None]:
        """The places of the text and of the id among `names`."""
        places = (_find(names, wanted, where) for wanted in self.text_names)
        text = next((place for place in places if place is not None), None)
        if text is None:
            raise _no_column(where, self.text_names[0], names, "--column")
        identifier = _find(names, "id" if self.id is None else self.id, where)
        if identifier is None and self.id is not None:
            raise _no_column(where, self.id, names, "--id-column")
        return text, identifier


def _matches(names: Sequence[str], wanted: str) -> list[int]:
    folded = wanted.strip().casefold()
    return [place for place, name in enumerate(names) if name.strip().casefold() == folded]


def _find(names: Sequence[str], wanted: str, where: str) -> int | None:
    places = _matches(names, wanted)
    if len(places) > 1:
        exact = [place for place in places if names[place].strip() == wanted]
        if len(exact) != 1:
            raise FormatError(f"{where}: {len(places)} columns are named {wanted!r}; rename one")
        places = exact
    return places[0] if places else None


def _no_column(where: str, wanted: str, names: Sequence[str], option: str) -> FormatError:
    listed = ", ".join(f"{name!r:.40}" for name in names[:20]) or "none"
    return FormatError(
        f"{where}: no column is named {wanted!r} (found {listed}); name one with {option}"
    )


def chunks(rows: Iterable[Row], most: int = _CHUNK_ROWS) -> Iterator[list[Row]]:
    """Enough rows to sort into full batches, and few enough to bound the memory."""
    chunk: list[Row] = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += len(row.text)
        if len(chunk) == most or characters >= MOST_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
