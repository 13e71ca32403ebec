"""Holding an answer to a JSON schema, through llguidance."""

import json
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lapilli as lp
from lapilli.base.extras import needs
from lapilli.base.integers import ceil_div
from lapilli.models.generation.vocabulary import Vocabulary


class Guide:
    """A model's tokens as llguidance sees them, which takes a while to work out."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        with needs("models"):
            import llguidance
        self._matcher: Any = llguidance.LLMatcher
        self._words, end = ceil_div(size, 32), min(vocabulary.ends, default=None)
        size = max(size, vocabulary.backend.get_vocab_size())
        try:
            self._tokens = llguidance.LLTokenizer(vocabulary.backend.to_str(), size, end)
        except ValueError as error:
            raise lp.UnsupportedError(
                f"schema: llguidance cannot use this tokenizer: {error}"
            ) from None
        self._ends = [token for token in vocabulary.ends if token < size]

    def bytes_of(self, token: int) -> bytes:
        """They need not be whole characters."""
        return bytes(self._tokens.decode_bytes([token]))

    def constraint(self, schema: Any) -> "Constraint":
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema)
            # With free whitespace, a model may write nothing else until it runs out of tokens.
            grammar = self._matcher.grammar_from_json_schema(text, {"whitespace_pattern": " ?"})
            wrong, said = self._matcher.validate_grammar_with_warnings(grammar, self._tokens)
        except (TypeError, ValueError) as error:
            wrong, said = True, [str(error)]
        if wrong:
            raise lp.ArgumentError(f"schema: {said[0].strip().splitlines()[0]}")
        for message in said:
            warnings.warn(f"schema: {message}", stacklevel=1)
        return Constraint(
            self._matcher(self._tokens, grammar, log_level=0), self._words, self._ends
        )


class Constraint:
    """Which tokens may come next in one answer."""

    def __init__(self, matcher: Any, words: int, ends: list[int]) -> None:
        self._matcher, self._words, self._ends = matcher, words, ends

    def allowed(self) -> NDArray[np.int32]:
        """A bit for each token. Any of the model's end tokens may follow a whole value."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
        self._check()
        for token in self._ends:
            bit = np.uint32(1 << token % 32)
            bits[token // 32] = bits[token // 32] & ~bit | bit * self._matcher.is_accepting()
        return bits[: self._words].astype(np.uint32).view(np.int32)

    def take(self, token: int) -> bool:
        """Whether the value is now whole, and nothing can follow."""
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise lp.LimitError(f"schema: {self._matcher.get_error().strip().splitlines()[0]}")
