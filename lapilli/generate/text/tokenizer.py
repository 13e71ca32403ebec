"""`Tokenizer`: between a model's token ids and texts or conversations."""

import functools
import numbers
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from lapilli.base.errors import (
    ArgumentError,
    DTypeError,
    LimitError,
    OutOfRangeError,
    UnsupportedError,
)
from lapilli.generate.text.chat import ChatTemplate, Messages
from lapilli.generate.text.conversation import Conversation, Renderer, checked_messages
from lapilli.generate.text.formats import detect
from lapilli.generate.text.guard import ControlGuard
from lapilli.generate.text.schemas import Grammar, SchemaCompiler, json_rule
from lapilli.generate.text.vocabulary import Vocabulary

# A prompt may have this many characters for each token of the context. Prose has four or five.
CHARACTERS_PER_TOKEN = 16
# A text up to this long is tokenized at once. That takes some 200 bytes for each character, so a
# longer one is first counted in slices, until it is plain that it does not fit.
_SLICE = 2**16
_TOKENS_PER_CUT = 32  # far more than a cut through a word adds
_NO_CONTEXT = 2**40
# Some files do not count the tokens that open a turn as special. They look like this.
_TURN_MARKER = re.compile(r"<[|\uff5c](.+)[|\uff5c]>|<start_of_turn>|<\|turn>|\[/?INST]")
_TAG = re.compile(r"[<\[].+[>\]]")
_ROLES = ("system", "user", "assistant")


class Tokenizer:
    """A model's tokenizer, chat template and end tokens. Threads may share it.

    `vocabulary` is None for a model that comes without one, and takes only ids. `controls` are
    tokens beyond the special ones that no message may hold. With `prefixes_chats`, a conversation
    gets the start token as in llama.cpp; transformers leaves that to the template.
    """

    def __init__(
        self,
        origin: str,
        vocabulary: Vocabulary | None,
        end_tokens: Iterable[int],
        template: ChatTemplate | None = None,
        controls: Collection[int] = (),
        *,
        prefixes_chats: bool = False,
        named_tokens: Mapping[str, str] | None = None,
    ) -> None:
        self.named_tokens = named_tokens or {}  # the tokens' names, by roles such as "eos_token"
        self.end_tokens = frozenset(end_tokens)
        self._origin, self._optional_vocabulary, self._template = origin, vocabulary, template
        self._declared_controls, self._prefixes_chats = frozenset(controls), prefixes_chats
        self.special_tokens = vocabulary.special if vocabulary else frozenset()
        self.strips_space = vocabulary is not None and vocabulary.strips_space
        self.added_tokens = vocabulary.added if vocabulary else {}
        self._format = detect(template.source if template else "", self.added_tokens)
        self._compilers: dict[int, SchemaCompiler] = {}

    def encode_prompt(
        self, prompt: Any, *, context: int, vocab_size: int, **chat_options: Any
    ) -> list[int]:
        """Return the ids of a text, a list of ids or a conversation, if they suit the model."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        is_list = isinstance(prompt, list | tuple)
        if isinstance(prompt, str):
            ids = self.encode(prompt, context)
        elif is_list and len(prompt) > context and not isinstance(prompt[0], Mapping):
            raise _too_long(f"{len(prompt)} tokens", context)
        elif is_list and all(issubclass(kind, numbers.Integral) for kind in set(map(type, prompt))):
            ids = list(map(int, prompt))
        elif is_conversation(prompt):
            ids = self.encode_chat(prompt, context, **chat_options)
        elif is_list and isinstance(prompt[0], Mapping):
            index = next(index for index, item in enumerate(prompt) if not _is_message(item))
            is_result = isinstance(prompt[index], Mapping) and prompt[index].get("role") == "tool"
            advice = "; json.dumps makes a text of a tool's result" if is_result else ""
            raise DTypeError(
                f'messages[{index}] must be {{"role": text, "content": text}}, not '
                f"{prompt[index]!r:.120}{advice}"
            )
        else:
            raise DTypeError(
                'a prompt is a text, a list of ids, or a list of {"role": text, "content": text}, '
                f"not {prompt!r:.80}"
            )
        if not ids:
            raise ArgumentError("the prompt has no tokens, and this model has no start token")
        if len(ids) > context:
            raise _too_long(f"{len(ids)} tokens", context)
        for token in (min(ids), max(ids)):
            if not 0 <= token < vocab_size:
                raise OutOfRangeError(
                    f"the prompt has the token {token}, but the vocabulary has {vocab_size}"
                )
        return ids

    def encode(self, text: str, context: int | None = None, *, framed: bool = True) -> list[int]:
        """Return a text's ids, and if `framed` any start token and end token that the model adds.

        A text far beyond `context` is refused early.
        """
        _check_characters(text)
        if context is not None:
            self._check_length(text, context)
        vocabulary = self._vocabulary
        ids = vocabulary.encode(text)
        return vocabulary.prefix + ids + vocabulary.suffix if framed else ids

    def encode_chat(
        self,
        messages: Messages,
        context: int | None = None,
        *,
        tools: Sequence[dict[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        continues: bool = False,
    ) -> list[int]:
        """Return the ids up to where the answer begins. A message never gives a control token.

        With `continues`, the answer goes on from the text of the last message.
        """
        vocabulary, renderer, limit = self._vocabulary, self.renderer, context or _NO_CONTEXT
        if len(messages) > limit:
            raise _too_long(f"{len(messages)} messages", limit)
        conversation = Conversation(
            checked_messages(messages), list(tools), dict(variables or {}), continues
        )
        if continues and (messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls")):
            raise ArgumentError(
                "continue_final_message: the last message must be the assistant's, with no calls"
            )
        texts = "".join(_texts_in([messages, tools, variables]))
        _check_characters(texts)
        _check_size(len(texts), limit)

        def render(conversation: Conversation) -> str:
            text = renderer.render(conversation, 2 * most_characters(limit))  # marks may double it
            if len(text) > 2 * most_characters(limit):
                _check_size(len(text), limit)
            return text

        text = self._guard.render(render, conversation)
        if context is not None:
            self._check_length(text, context)
        ids = vocabulary.encode(text, self._controls.keys() | self._tags.keys())
        prefix = vocabulary.prefix if self._prefixes_chats else []
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of these tokens, without the special ones."""
        shown = [token for token in tokens if token not in self.special_tokens]
        text = b"".join(map(self.token_bytes, shown)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_space else text

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes, which need not be whole characters, or a special one's name.

        An id that the tokenizer lacks has none. Models pad their vocabularies with such ids.
        """
        vocabulary = self._optional_vocabulary
        if vocabulary is None or not 0 <= token < vocabulary.size:
            return b""
        return vocabulary.token_bytes(token)

    def grammar(self, schema: Any, vocab_size: int) -> Grammar:
        """Check and compile a JSON schema, for logits of this size."""
        return self.compile(f"start: {json_rule(schema)}", vocab_size)

    def compile(self, rules: str, vocab_size: int) -> Grammar:
        """Check and compile a grammar in llguidance's Lark, which may name `special_markers`."""
        return self._compiler(vocab_size).compile(rules)

    @functools.cached_property
    def renderer(self) -> Renderer:
        if self._template is None:
            raise UnsupportedError(f"{self._origin} has no chat template; give the prompt as text")
        return Renderer(self._template, self._format)

    @functools.cached_property
    def special_markers(self) -> dict[str, int]:
        """The markers of reasoning and calls that are special tokens, and their ids."""
        added, textless = self.added_tokens, self.special_tokens - self.end_tokens
        return {name: added[name] for name in self._format.markers if added.get(name) in textless}

    def prepare_schemas(self, vocab_size: int) -> None:
        """Do now what the first schema would, which holds up all threads for about a second."""
        if self._optional_vocabulary is not None:
            self._compiler(vocab_size)

    def _compiler(self, vocab_size: int) -> SchemaCompiler:
        if vocab_size not in self._compilers:
            markers = self.special_markers.values()
            compiler = SchemaCompiler(self._vocabulary, self.end_tokens, vocab_size, markers)
            self._compilers[vocab_size] = compiler
        return self._compilers[vocab_size]

    @property
    def _vocabulary(self) -> Vocabulary:
        if self._optional_vocabulary is None:
            raise UnsupportedError(
                f"{self._origin} has no tokenizer that Lapilli reads, so it takes only token ids"
            )
        return self._optional_vocabulary

    @functools.cached_property
    def _controls(self) -> dict[int, str]:
        """The added tokens that only the template may write, and their names."""
        source = self._template.source if self._template else ""
        known = self.special_tokens | self.end_tokens | self._declared_controls

        def opens_turns(name: str) -> bool:
            marker = _TURN_MARKER.fullmatch(name)
            return marker is not None and (name in source or marker[1] in _ROLES)

        added = self._vocabulary.added
        return {token: name for name, token in added.items() if token in known or opens_turns(name)}

    @functools.cached_property
    def _tags(self) -> dict[int, str]:
        """The other added tokens that structure a conversation, such as <tool_response>."""
        source = self._template.source if self._template else ""

        def is_tag(name: str) -> bool:
            is_written = bool(_TAG.fullmatch(name)) and name in source
            return is_written or name in self._format.markers or bool(_TURN_MARKER.fullmatch(name))

        others = (item for item in self.added_tokens.items() if item[1] not in self._controls)
        return {token: name for name, token in others if is_tag(name)}

    @functools.cached_property
    def _guard(self) -> ControlGuard:
        return ControlGuard(self._controls.values(), self._tags.values())

    def _check_length(self, text: str, context: int) -> None:
        _check_size(len(text), context)
        count = 0
        for start in range(0, len(text) if len(text) > _SLICE else 0, _SLICE):
            count += len(self._vocabulary.encode(text[start : start + _SLICE])) - _TOKENS_PER_CUT
            if count > context:
                raise _too_long(f"over {count} tokens", context)


def most_characters(context: int) -> int:
    """Return the longest text that is tokenized for a model that holds so many tokens."""
    return max(CHARACTERS_PER_TOKEN * context, _SLICE)


def _check_size(characters: int, context: int) -> None:
    if characters > most_characters(context):
        raise LimitError(
            f"the prompt has at least {characters:,} characters, but the context holds {context} "
            f"tokens, and so at most {most_characters(context):,} characters"
        )


def _too_long(amount: str, context: int) -> LimitError:
    return LimitError(f"the prompt has {amount}, but the context holds {context}")


def _check_characters(text: str) -> None:
    if lone := re.search("[\ud800-\udfff]", text):
        raise ArgumentError(f"the text has the lone surrogate {lone[0]!r}, which is no character")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and all(map(_is_message, prompt))


def _is_message(item: Any) -> bool:
    """The assistant's message needs no text, since it may have only reasoning or calls."""
    if not isinstance(item, Mapping) or not isinstance(role := item.get("role"), str):
        return False
    return isinstance(item.get("content"), (str | None) if role == "assistant" else str)
