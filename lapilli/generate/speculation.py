"""Speculative decoding: when to guess a sequence's next tokens, and guesses from its own n-grams.

A step computes the guesses as further rows. Each row draws its token as plain decoding would, with
the seed of its position, and a guess is accepted if it is the token that the row before it drew. So
guesses decide only how many tokens a step gives, and never which.
"""

import itertools
from collections.abc import Iterator

from lapilli.base.integers import power_of_two

# A step that verifies guesses has one of these numbers of rows, so it needs few programs. The
# matrix-vector kernels read each weight once for up to 8 rows.
FEW_ROWS, MOST_ROWS = 4, 8
MOST_SEQUENCES = MOST_ROWS // 2  # with more in a step, none has a row to spare
_SHORTEST_MATCH, _LONGEST_MATCH = 5, 48  # the bounds on the match that a guess needs
# Rejected rows are a debt. Each token pays off a little of it, and an accepted guess much more.
_PAID_BY_A_TOKEN, _PAID_BY_A_GUESS = 0.02, 0.5
_MATCH_PER_DEBT = 3  # tokens more that a match needs for each row of debt
_LONGEST_REST = 64  # tokens for which a draft model that keeps missing is not asked


def rows_for_each(sequences: int) -> int:
    """The most rows that each of so many sequences may have in a step."""
    return max(MOST_ROWS // power_of_two(sequences), 1)


def _ngram_hashes(tokens: list[int], length: int) -> Iterator[int]:
    return map(hash, zip(*(tokens[offset:] for offset in range(length)), strict=False))


class NgramGuesser:
    """Guesses that a sequence goes on as it did where its last tokens occurred before.

    `tokens` is the sequence's own list, which only grows. After misses, it asks for longer matches.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._seen = len(tokens)
        # A key is as long as the shortest match, so that no shorter one can hide a match.
        keys = _ngram_hashes(tokens[:-1], _SHORTEST_MATCH)
        self._ends = dict(zip(keys, itertools.count(_SHORTEST_MATCH)))  # of its last occurrence
        self._stems = set(_ngram_hashes(tokens[:-2], _SHORTEST_MATCH - 1))  # keys but for their end
        self._source = self._matched = 0  # so many tokens before `source` equal the last ones
        self._debt = 0.0
        self._look_up(len(tokens))

    def guess(self, most: int) -> list[int]:
        self._catch_up()
        if self._matched < self._needed_match():
            return []
        is_sure = self._matched >= 2 * self._needed_match()
        count = min(most, (MOST_ROWS if is_sure else FEW_ROWS) - 1)
        following = self._tokens[self._source : self._source + count]
        return list(itertools.islice(itertools.cycle(following), count))  # a short period repeats

    def may_guess_next(self) -> bool:
        """Whether one more token could complete a match."""
        self._catch_up()
        has_stem = hash(tuple(self._tokens[1 - _SHORTEST_MATCH :])) in self._stems
        matched = max(self._matched, _SHORTEST_MATCH - 1 if has_stem else 0)
        return matched + 1 >= self._needed_match()

    def note(self, accepted: int, wasted_rows: int) -> None:
        self._debt = max(self._debt + wasted_rows - _PAID_BY_A_GUESS * accepted, 0.0)

    def _needed_match(self) -> float:
        return min(_SHORTEST_MATCH + _MATCH_PER_DEBT * self._debt, _LONGEST_MATCH)

    def _catch_up(self) -> None:
        tokens = self._tokens
        while self._seen < len(tokens):
            if self._matched and tokens[self._source] == tokens[self._seen]:
                self._source, self._matched = self._source + 1, self._matched + 1
            else:
                self._matched = 0
            self._seen += 1
            self._debt = max(self._debt - _PAID_BY_A_TOKEN, 0.0)
            self._look_up(self._seen)

    def _look_up(self, end: int) -> None:
        """Index the key that ends here. If no match is being followed, start one from that key."""
        tokens = self._tokens
        ngram = tuple(tokens[max(end - _SHORTEST_MATCH, 0) : end])
        key = hash(ngram)
        self._stems.add(hash(ngram[:-1]))
        source, self._ends[key] = self._ends.get(key, 0), end
        if not self._matched:
            longest, length = min(source, 2 * _LONGEST_MATCH), 0
            while length < longest and tokens[source - 1 - length] == tokens[end - 1 - length]:
                length += 1
            self._source, self._matched = source, length


class DraftPace:
    """How many guesses to ask of a draft model for one sequence. It rests while they miss."""

    def __init__(self) -> None:
        self._streak = 0  # guesses accepted since the last that was not
        self._misses = 0  # steps in a row that accepted no guess
        self._resumes_at = 0  # a length of the sequence

    def count(self, length: int) -> int:
        if length < self._resumes_at:
            return 0
        return (MOST_ROWS if self._streak > FEW_ROWS else FEW_ROWS) - 1

    def note(self, length: int, accepted: int, guessed: int) -> None:
        self._streak = self._streak + accepted if accepted == guessed else 0
        self._misses = 0 if accepted else self._misses + 1
        if self._misses > 1:
            self._resumes_at = length + min(2**self._misses, _LONGEST_REST)
