"""Imports of optional packages."""

from collections.abc import Iterator
from contextlib import contextmanager

from lapilli.base.errors import MissingExtraError


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into advice on which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"the package {error.name!r} is not installed; it comes with Lapilli's {extra!r} "
            f"extra: run `pip install '.[{extra}]'` in a clone of Lapilli"
        ) from error
