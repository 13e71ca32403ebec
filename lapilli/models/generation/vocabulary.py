"""Between a model's token ids and texts or conversations."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import lapilli as lp
from lapilli.models.generation import templates

# A noncharacter. Inside the name of a control token it hides that token, and is then dropped.
_BREAK = "\ufdd0"


class Vocabulary:
    """`backend` is a `tokenizers.Tokenizer`, or None for a model that comes without one."""

    def __init__(
        self,
        origin: str,
        backend: Any,
        starts: Sequence[int],
        ends: Collection[int],
        template: str | None,
        specials: Mapping[str, str],
        *,
        starts_chats: bool = False,
    ) -> None:
        self.ends = frozenset(ends)
        self._origin, self._backend, self._starts = origin, backend, list(starts)
        self._template, self._specials = template, specials
        self._starts_chats = starts_chats  # llama.cpp does; transformers leaves it to the template

    @property
    def backend(self) -> Any:
        if self._backend is None:
            raise lp.UnsupportedError(
                f"{self._origin} has no tokenizer, so it takes only token ids"
            )
        return self._backend

    def encode(self, text: str) -> list[int]:
        """With one start token, if the model wants one."""
        return self._started(self._ids(self.backend, text))

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Up to where the assistant's answer begins. A message's text is never a control token."""
        if self._template is None:
            raise lp.UnsupportedError(
                f"{self._origin} has no chat template; give the prompt as text"
            )
        plain = [{key: self._defused(value) for key, value in each.items()} for each in messages]
        text = templates.render(self._template, plain, self._specials, self._origin)
        ids = self._ids(self._mending if _BREAK in text else self.backend, text)
        return self._started(ids) if self._starts_chats else ids

    def decode(self, tokens: Sequence[int]) -> str:
        """An id that the tokenizer lacks has no text. Models pad their vocabularies with such."""
        ids = [token for token in tokens if token >= 0]
        return "" if self._backend is None else str(self._backend.decode(ids))

    def _started(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._starts)] == self._starts else self._starts + ids

    def _ids(self, backend: Any, text: str) -> list[int]:
        if lone := re.search("[\ud800-\udfff]", text):
            raise lp.ArgumentError(
                f"the text has {lone[0]!r} at {lone.start()}, which is no character"
            )
        return list(backend.encode(text, add_special_tokens=False).ids)

    def _defused(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        for name in self._controls:
            value = value.replace(name, name[0] + _BREAK + name[1:])
        return value

    @functools.cached_property
    def _controls(self) -> list[str]:
        added = self.backend.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special and len(token.content) > 1]

    @functools.cached_property
    def _mending(self) -> Any:
        """A tokenizer that finds the control tokens first, and drops the breaks after that."""
        from tokenizers import AddedToken, Tokenizer, normalizers

        backend = Tokenizer.from_str(self.backend.to_str())
        added = backend.get_added_tokens_decoder().values()
        late = [token.content for token in added if token.special and token.normalized]
        backend.add_special_tokens([AddedToken(name, normalized=False) for name in late])
        steps = [normalizers.Replace(_BREAK, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return backend
