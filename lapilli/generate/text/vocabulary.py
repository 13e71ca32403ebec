"""What a tokenizer needs of a model's vocabulary, whichever kind of file that came from."""

import functools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby

from lapilli.base.errors import ArgumentError

# This character stands after the first character of a control token's name where that name is to
# stay plain text. It is a lone surrogate, so no valid text can hold it.
LITERAL = "\udc00"
SPACE = "\u2581"  # SentencePiece's spelling of a space
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Vocabulary(ABC):
    """A model's tokens, and the algorithm that cuts a text into them."""

    size: int
    added: Mapping[str, int]  # tokens that are found by their names before the text is cut
    special: frozenset[int]  # tokens that have no text in an answer
    prefix: list[int]  # ids that go before a text, such as a start token
    suffix: list[int]
    strips_space: bool  # whether decoding drops the space that begins a text

    @abstractmethod
    def encode(self, text: str, controls: Collection[int] = ()) -> list[int]:
        """Return a text's ids, without `prefix` and `suffix`.

        One of `controls` comes only from its exact name, and not where `LITERAL` marks that name.
        """

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes, which need not be whole characters, or a special one's name."""

    def spelled_out(self, text: str) -> list[int]:
        """Return a token for each byte of a text that would otherwise be a control token."""
        try:
            return [self._tokens_of_bytes[byte] for byte in text.encode()]
        except KeyError:
            raise ArgumentError(
                f"a message holds {text!r}, which this model can only read as a control token"
            ) from None

    @functools.cached_property
    def _tokens_of_bytes(self) -> dict[int, int]:
        pieces = ((self.token_bytes(token), token) for token in range(self.size))
        return {
            piece[0]: token
            for piece, token in pieces
            if len(piece) == 1 and token not in self.special
        }


def any_of(names: Iterable[str]) -> str:
    """Return a pattern that matches the longest of the names, or nothing if there are none.

    It is nested as a trie is, so that its time does not grow with the thousands of names that some
    vocabularies have.
    """
    ordered = sorted(set(names))
    if not ordered:
        return "(?!)"
    common = os.path.commonprefix(ordered)  # noqa: RUF071  (these are not paths)
    rests = [name[len(common) :] for name in ordered]
    branches = [any_of(group) for first, group in groupby(rests, lambda rest: rest[:1]) if first]
    if not branches:
        return re.escape(common)
    return f"{re.escape(common)}(?:{'|'.join(branches)}){'' if rests[0] else '?'}"


def fallback_byte(piece: str) -> bytes | None:
    """Return the byte of one of SentencePiece's tokens such as `<0x0A>`, or None for any other."""
    match = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else None


def byte_level_bytes(piece: str) -> bytes:
    """Return the bytes of a token in GPT-2's alphabet, which has a character for each byte."""
    try:
        return bytes(map(_BYTE_LEVEL.__getitem__, piece))
    except KeyError:
        return piece.encode()


def _byte_level_alphabet() -> dict[str, int]:
    """Visible characters of Latin-1 stand for themselves, and the rest count up from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {
        chr(256 + rank): byte for rank, byte in enumerate(others)
    }


_BYTE_LEVEL = _byte_level_alphabet()
