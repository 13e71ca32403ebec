"""Constraining an answer to a JSON schema, through llguidance.

llguidance is native code, and a schema is a program for it: a small one can overflow its stack,
or keep it busy for minutes. So a schema must pass fixed limits, and then compile in a process of
its own, before it is compiled in ours.
"""

import functools
import json
import re
import subprocess
import sys
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lapilli.base.errors import ArgumentError, LimitError, UnsupportedError
from lapilli.base.extras import needs
from lapilli.base.integers import aligned
from lapilli.generate.text import schema_trial
from lapilli.generate.text.tools import MOST_DEPTH
from lapilli.generate.text.vocabulary import Vocabulary

MOST_CHARACTERS = 2**18
_MOST_GRAMMAR_CHARACTERS = 2**22  # for all the tools of a request
MOST_REFERENCES = 512  # different targets of `$ref`
# The masks of one request may take this much processor time, and so much more for each token.
# They are computed between the steps that all requests share.
MASK_SECONDS, MASK_SECONDS_PER_TOKEN = 1.0, 0.05
_TRIAL_TIMEOUT = 60  # by the clock, should the trial never get to count its own time
_LONGEST_TOKEN = 255  # bytes; llguidance's trie has a limit, and no value needs such a token
_TOO_HARD = "schema is too complex"
Mask = NDArray[np.int32]  # a bit for each token, the lowest bit first


class Constraint(Protocol):
    """Says which tokens may come next in one answer."""

    def allowed(self) -> Mask: ...

    def take(self, token: int) -> bool:
        """Note the token that came, and return whether the answer is now whole."""

    def copy(self) -> "Constraint":
        """Return one in the same state, which can take guessed tokens and be thrown away."""


class Grammar(Protocol):
    """What all the answers to one request are constrained by."""

    def start(self) -> Constraint: ...


def mask_of(tokens: Collection[int], vocab_size: int) -> Mask:
    """Return the mask that has these tokens' bits set. Ids beyond the vocabulary are skipped."""
    flags = np.zeros(aligned(vocab_size, 32), bool)
    flags[[token for token in tokens if token < vocab_size]] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


class SchemaCompiler:
    """Holds a model's tokens as llguidance sees them, which takes a while to work out.

    `markers` are the special tokens that a grammar may name by their ids.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        ends: Collection[int],
        vocab_size: int,
        markers: Collection[int] = (),
    ) -> None:
        with needs("models"):
            import llguidance
        textless = {*vocabulary.special, *ends}.difference(markers)
        textless.update(range(vocabulary.size, vocab_size))
        pieces = [
            b"" if token in textless else vocabulary.token_bytes(token)
            for token in range(vocab_size)
        ]
        pieces = [piece if len(piece) <= _LONGEST_TOKEN else b"" for piece in pieces]
        tokens = _Tokens(pieces, [token for token in markers if token < vocab_size])
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens))
        compiled = functools.partial(llguidance.LLMatcher, self._tokenizer, log_level=0)
        self._matcher = functools.lru_cache(maxsize=4)(compiled)  # each answer gets a copy
        self._ends = mask_of(ends, vocab_size)
        self._texts = mask_of([token for token, piece in enumerate(pieces) if piece], vocab_size)

    def compile(self, rules: str) -> Grammar:
        """Check and compile a grammar in llguidance's dialect of Lark."""
        _check_length(rules, _MOST_GRAMMAR_CHARACTERS)
        # llguidance would otherwise work out all the text that must follow, however long that is.
        source = f'%llguidance {{"no_forcing": true}}\n{rules}'
        # The trial's vocabulary is the bytes, and a few special tokens after them.
        if verdict := _trial(re.sub(r"<\[\d+\]>", "<[256]>", source)):
            raise (LimitError if verdict.startswith(_TOO_HARD) else ArgumentError)(verdict)
        matcher = self._matcher(source)
        if matcher.is_error():
            raise LimitError(f"schema: {_first_line(matcher.get_error())}")
        return _SchemaGrammar(matcher, self._texts, self._ends)


class _Tokens:
    """A vocabulary in the form that llguidance reads. It forces no text, so it never tokenizes."""

    def __init__(self, pieces: list[bytes], special: list[int]) -> None:
        # It wants one end token, and gets one of its own. The model's are added to each mask.
        self.tokens, self.special_token_ids = [*pieces, b"<end>"], [*special, len(pieces)]
        self.eos_token_id, self.bos_token_id = len(pieces), None

    def __call__(self, text: str | bytes) -> list[int]:
        return []


class _SchemaGrammar:
    def __init__(self, matcher: Any, texts: Mask, ends: Mask) -> None:
        self._matcher, self._texts, self._ends = matcher, texts, ends
        self._seconds_left = MASK_SECONDS

    def start(self) -> Constraint:
        return _SchemaConstraint(self, self._matcher.deep_copy())

    def mask(self, matcher: Any) -> Mask:
        """Return the tokens that may come next. Any end token may follow a whole value."""
        if self._seconds_left < 0:
            raise LimitError(
                f"schema: it takes over {MASK_SECONDS_PER_TOKEN * 1000:g} ms a token to follow; "
                "make it simpler"
            )
        start = time.thread_time()
        bits = np.frombuffer(matcher.compute_bitmask(), np.int32, len(self._texts)) & self._texts
        spent = time.thread_time() - start
        self._seconds_left = min(self._seconds_left + MASK_SECONDS_PER_TOKEN, MASK_SECONDS) - spent
        _check(matcher)
        if matcher.is_accepting():
            bits |= self._ends
        if not bits.any():
            raise LimitError("schema: none of the model's tokens can continue the answer")
        return bits


class _SchemaConstraint:
    def __init__(self, grammar: _SchemaGrammar, matcher: Any) -> None:
        self._grammar, self._matcher = grammar, matcher

    def allowed(self) -> Mask:
        return self._grammar.mask(self._matcher)

    def take(self, token: int) -> bool:
        self._matcher.consume_token(token)
        _check(self._matcher)
        return bool(self._matcher.is_stopped())

    def copy(self) -> Constraint:
        return _SchemaConstraint(self._grammar, self._matcher.deep_copy())


def _check(matcher: Any) -> None:
    if matcher.is_error():
        raise LimitError(f"schema: {_first_line(matcher.get_error())}")


def _first_line(message: str) -> str:
    line = message.strip().partition("\n")[0]
    return line.rpartition("failed to compile JSON schema: ")[2][:300]


def json_rule(schema: Any) -> str:
    """Return llguidance's expression for a schema, or its text, that is within the fixed limits."""
    try:
        if isinstance(schema, str):
            _check_length(schema)
            schema = json.loads(schema)
        if not isinstance(schema, Mapping):
            raise ArgumentError(f"schema must be a JSON object, not {schema!r:.60}")
        _check_shape(schema)
        # With free whitespace, a model may write nothing else until it runs out of tokens.
        options = {"whitespace_pattern": " ?", **schema.get("x-guidance", {})}
        text = json.dumps(
            {**schema, "x-guidance": options},
            ensure_ascii=False,
            allow_nan=False,
            separators=(",", ":"),
        )
        _check_length(text)
        text.encode()  # a lone surrogate raises
    except RecursionError:
        raise _too_deep() from None
    except (ArgumentError, LimitError):
        raise
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"schema is not JSON: {error}") from None
    return f"%json {text}"


def _check_length(text: str, most: int = MOST_CHARACTERS) -> None:
    if len(text) > most:
        raise LimitError(f"schema has {len(text):,} characters; the limit is {most:,}")


def _check_shape(schema: Mapping[str, Any]) -> None:
    references, values = set(), 0
    pending: list[tuple[Any, int]] = [(schema, 1)]
    while pending:
        value, depth = pending.pop()
        if depth > MOST_DEPTH:
            raise _too_deep()
        # Each value takes a character or more. This also ends the walk over shared Python objects.
        if (values := values + len(value)) > MOST_CHARACTERS:
            raise LimitError(f"schema has more characters than the limit of {MOST_CHARACTERS:,}")
        if isinstance(value, Mapping) and isinstance(value.get("$ref"), str):
            references.add(value["$ref"])
        items = value.values() if isinstance(value, Mapping) else value
        pending += [(item, depth + 1) for item in items if isinstance(item, Mapping | list | tuple)]
    if len(references) > MOST_REFERENCES:
        raise LimitError(
            f"schema has {len(references):,} different targets of $ref; the limit is "
            f"{MOST_REFERENCES}"
        )


def _too_deep() -> LimitError:
    return LimitError(f"schema is nested deeper than the limit of {MOST_DEPTH}")


@functools.lru_cache(maxsize=64)
def _trial(source: str) -> str | None:
    """Compile a grammar in a process of its own, and return what is wrong with it, if anything."""
    import llguidance

    packages = str(Path(llguidance.__file__).parents[1])
    try:
        trial = subprocess.run(
            [sys.executable, "-I", "-S", schema_trial.__file__, packages],
            input=source.encode(),
            capture_output=True,
            timeout=_TRIAL_TIMEOUT,
            start_new_session=True,  # a signal to our group must not be its verdict
        )
    except subprocess.TimeoutExpired:
        raise LimitError(f"schema did not compile within {_TRIAL_TIMEOUT} seconds") from None
    said = trial.stdout.decode(errors="replace")
    if not said.startswith(schema_trial.STARTED):
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UnsupportedError(f"schema: the process that checks it did not start: {cause}")
    if trial.returncode == schema_trial.TOO_SLOW:
        return f"{_TOO_HARD}: it takes over {schema_trial.MOST_SECONDS:g} second to compile"
    if trial.returncode:
        return f"{_TOO_HARD}: compiling it needs too much stack or memory"
    problem = said.removeprefix(schema_trial.STARTED)
    return f"schema: {_first_line(problem)}" if problem else None
