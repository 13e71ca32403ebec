"""Training data from a file, a list or a table, as one plain JSON value for each line."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lapilli.base.errors import DTypeError, FormatError, LimitError

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

AS_JSON_LINES = 'JSON lines, as pandas does with to_json(path, orient="records", lines=True)'


def data_name(data: Data) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "data"


def read_objects(data: Data, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Yield each line's place, such as "data.jsonl, line 3", and its object.

    A bad line gives an error in the object's place, and reading goes on. If a file cannot be read
    any further, the error that says so comes last.
    """
    try:
        if isinstance(data, str | os.PathLike):
            lines = _file_lines(data_name(data), encoding)
        else:
            lines = ((f"data[{i}]", partial(_plain, row)) for i, row in enumerate(_rows(data)))
        for place, read in lines:
            try:
                yield place, read()
            except FormatError as error:
                yield place, error
            except RecursionError:
                yield place, FormatError(f"{place}: its values are nested too deeply")
    except FormatError as error:
        yield data_name(data), error
    except LimitError as error:  # pandas writes a whole table on one line unless it is told not to
        yield data_name(data), LimitError(f"{error}; save it as {AS_JSON_LINES}")


def _file_lines(name: str, encoding: str | None) -> Iterator[tuple[str, Callable[[], Any]]]:
    from lapilli.io.lines import read_lines
    from lapilli.io.readers import json_records

    def read(parse: Callable[[], Any], place: str) -> Any:
        return _plain(_pairs_to_dicts(parse(), place))

    with Path(name).expanduser().open("rb") as stream:
        lines = read_lines(stream, name, encoding, expected=AS_JSON_LINES)
        for place, parse in json_records(lines, name):
            yield place, partial(read, parse, place)


def _rows(data: Any) -> Iterable[Any]:
    pandas = sys.modules.get("pandas")  # whoever has a DataFrame has imported it
    if pandas is not None and isinstance(data, pandas.DataFrame):
        return list(data.to_dict("records"))
    # Other libraries' tables have `columns` too, and iterate over those and not over their rows.
    is_by_column = isinstance(data, Mapping) or hasattr(data, "columns")
    if is_by_column or isinstance(data, bytes) or not isinstance(data, Iterable):
        raise DTypeError(
            "data must be a file's path, a list with a dict for each example, a pandas DataFrame "
            f"or one split of a data set, not this {type(data).__name__}: {data!r:.60}"
        )
    return data


def _plain(value: Any) -> Any:
    """Undo what pandas does to values: it gives arrays for lists, and NaN for a missing value."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _pairs_to_dicts(value: Any, place: str) -> Any:
    """Turn each JSON object, which `json_records` gives as a tuple of pairs, into a dict.

    A key that comes twice is refused, since a dict would silently keep only its last value.
    """
    if isinstance(value, list):
        return [_pairs_to_dicts(item, place) for item in value]
    if not isinstance(value, tuple):
        return value
    fields: dict[str, Any] = {}
    for key, item in value:
        if key in fields:
            raise FormatError(f"{place}: the key {key!r:.40} comes twice")
        fields[key] = _pairs_to_dicts(item, place)
    return fields
