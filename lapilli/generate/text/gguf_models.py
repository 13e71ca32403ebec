"""How llama.cpp cuts plain text into tokens.

A GGUF file names one of three models in `tokenizer.ggml.model`. For byte-level BPE it also names a
pre-tokenizer, which first cuts the text into words.
"""

import functools
import heapq
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lapilli.base.errors import ArgumentError
from lapilli.base.extras import needs
from lapilli.generate.text.vocabulary import SPACE

Model = Callable[[str], list[int]]
_LONGEST_CACHED_WORD = 64


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    add_bos: bool = False  # unless the file says otherwise


_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern, and its relatives."""
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", digits, symbols, _WHITESPACE])


def _cased_words(digits: str, ending: str = "") -> str:
    """GPT-4o's pattern, which also cuts before a capital. llama.cpp knows only ASCII's cases."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITESPACE])


# DeepSeek's first models list the cased letters of most scripts, and count a wide span as CJK.
_DEEPSEEK_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F}\x{2D00}-\x{2D2D}"
    r"\x{A790}-\x{A7FF}\x{AB30}-\x{AB6F}\x{10570}-\x{105BF}\x{10D40}-\x{10D8F}\x{16E40}-\x{1DFFF}]]+"
)
_DEEPSEEK_PUNCTUATION = (
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3001}\x{3002}]+"
)
_DEEPSEEK_CJK = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}&&\S]+"
_DEEPSEEK_3 = (
    _THREE_DIGITS,
    r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _WHITESPACE,
)
_BLOOM = r" ?[^\s()|.,!?\x{2026}\x{3001}\x{3002}\x{FF0C}\x{964}\x{6D4}\x{60C}]+"

_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion gigachat a.x-4.0 mellum exaone4 granite-docling": (
        PreTokenizer((_GPT2,))
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_DIGIT, _GPT2)
    ),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        (_words(_THREE_DIGITS),), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "glm4 glm5": PreTokenizer((_words(_THREE_DIGITS),), ignore_merges=True),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _words(r"\p{N}+")), ignore_merges=True),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open grok-2": PreTokenizer(
        (_words(_DIGIT),)
    ),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer(
        (_cased_words(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)
    ),
    "deepseek-llm": PreTokenizer(
        (
            *(r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_PUNCTUATION),
            *(r"(?<!\s)\s+\z", _DEEPSEEK_CJK, r"\p{N}+"),
        )
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_3),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
}
PRE_TOKENIZERS = {name: entry for names, entry in _BY_NAMES.items() for name in names.split()}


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
