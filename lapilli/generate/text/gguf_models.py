"""The three ways in which llama.cpp cuts plain text into tokens, by `tokenizer.ggml.model`."""

import functools
import heapq
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lapilli.base.errors import ArgumentError
from lapilli.base.extras import needs
from lapilli.generate.text.pre_tokenizers import PreTokenizer
from lapilli.generate.text.vocabulary import SPACE

Model = Callable[[str], list[int]]
_LONGEST_CACHED_WORD = 64


def byte_level_bpe(ids: Mapping[str, int], merges: Sequence[str], pre: PreTokenizer) -> Model:
    """Return the model "gpt2", which merges the bytes of each word."""
    with needs("models"):
        from tokenizers import Regex, pre_tokenizers
    # A byte that has no token is left out of the ids, but it still keeps its neighbours apart.
    size = max(ids.values(), default=0) + 1
    lacking = {byte: size for byte in pre_tokenizers.ByteLevel.alphabet() if byte not in ids}
    backend = _bpe({**ids, **lacking}, merges, ignore_merges=pre.ignore_merges)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    # Unlike `encode`, `encode_batch` lets other threads run meanwhile.
    return lambda text: [token for token in backend.encode_batch([text])[0].ids if token < size]


def line_bpe(ids: Mapping[str, int], merges: Sequence[str]) -> Model:
    """Return the model "gemma4", which merges the characters of each line."""
    backend = _bpe(ids, merges, byte_fallback=True)

    def encode(text: str) -> list[int]:
        parts = re.findall(r"[^\n]+|\n+", text.replace(" ", SPACE))
        tokens: list[int] = []
        for part, encoding in zip(parts, backend.encode_batch(parts), strict=True):
            tokens += [ids[part]] if part[0] == "\n" and part in ids else encoding.ids
        return tokens

    return encode


def _bpe(ids: Mapping[str, int], merges: Sequence[str], **options: bool) -> Any:
    with needs("models"):
        import tokenizers
    pairs = []
    for merge in dict.fromkeys(merges):  # of two equal merges, the first has its say
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut > 0 and left in ids and right in ids and left + right in ids:
            pairs.append((left, right))
    model: Any = tokenizers.models.BPE
    return tokenizers.Tokenizer(model(dict(ids), pairs, **options))


class SentencePiece:
    """The model "llama", which joins whichever neighbours make the piece of the highest score.

    Among equal scores it takes the leftmost pair. No list of merges can say that, and some files
    give all their pieces one score, so this does not use the `tokenizers` package.
    """

    def __init__(self, ids: Mapping[str, int], scores: Sequence[float]) -> None:
        self._ids, self._scores = ids, scores
        self._cached_word = functools.lru_cache(2**15)(self._word)
        # A text can be cut before a space, unless some piece has that space after that character.
        joiners = {SPACE} | set(re.findall(f"(.)(?={SPACE})", "".join(_inner_spaces(ids)), re.S))
        self._boundary = re.compile(f"(?<=[^{re.escape(''.join(joiners))}])(?={SPACE})")

    def __call__(self, text: str) -> list[int]:
        tokens: list[int] = []
        for word in self._boundary.split(text.replace(" ", SPACE)):
            tokens += (self._word if len(word) > _LONGEST_CACHED_WORD else self._cached_word)(word)
        return tokens

    def _word(self, word: str) -> list[int]:
        ids, length = self._ids, len(word)
        ends = list(range(1, length + 1))  # of the symbol that starts at each place; 0 once merged
        previous = list(range(-1, length - 1))
        pairs: list[tuple[float, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and ends[start] < length:
                end = ends[ends[start]]
                if (token := ids.get(word[start:end])) is not None:
                    heapq.heappush(pairs, (-self._scores[token], start, end))

        for start in range(length):
            offer(start)
        while pairs:
            _, start, end = heapq.heappop(pairs)
            middle = ends[start]
            if 0 < middle < length and ends[middle] == end:  # neither has changed since the offer
                ends[start], ends[middle] = end, 0
                if end < length:
                    previous[end] = start
                offer(previous[start])
                offer(start)
        symbols = [word[start:end] for start, end in enumerate(ends) if end]
        return [token for symbol in symbols for token in self._tokens(symbol)]

    def _tokens(self, symbol: str) -> list[int]:
        if symbol in self._ids:
            return [self._ids[symbol]]
        try:
            return [self._ids[f"<0x{byte:02X}>"] for byte in symbol.encode()]
        except KeyError:
            raise ArgumentError(f"the model's vocabulary has no token for {symbol!r}") from None


def _inner_spaces(ids: Mapping[str, int]) -> list[str]:
    """Return the pieces with a space after their first character, each behind a space."""
    return [SPACE + piece for piece in ids if SPACE in piece[1:]]
