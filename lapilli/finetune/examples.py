"""From the lines of a training file to tokens.

Each prompt gets exactly the tokens that generation gives it. What is learnt follows those, and
closes with the token that ends generation.
"""

import codecs
import itertools
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lapilli.base.errors import FormatError, LapilliError, LimitError, UnsupportedError
from lapilli.finetune.padding import Padding
from lapilli.finetune.records import (
    Chat,
    Record,
    Text,
    parse_record,
    unknown_keys,
    without_reasoning,
)
from lapilli.finetune.sources import Data, data_name, read_objects
from lapilli.generate.text import PromptBuilder, Tokenizer
from lapilli.generate.text.formats.base import Message

_MOST_FAULTS, _MOST_KEYS = 10, 20  # that are listed
_LONGEST_LINE = 2**20  # tokens; a line up to this long is counted, and can be truncated
# SentencePiece tokenizers, such as Llama 2's, put a space before the start of a text. So a text
# that continues another is encoded after an anchor, whose tokens are then removed. There are
# several because an anchor may merge with the text, as two line breaks do in Qwen's tokenizer.
_ANCHORS = ("\n", "=", "a")


class Example(NamedTuple):
    """One sequence to train on."""

    tokens: NDArray[np.int32]
    is_learnt: NDArray[np.bool_]  # for each token, whether its prediction counts in the loss

    @property
    def target_count(self) -> int:
        return int(self.is_learnt[1:].sum())

    @property
    def answer_count(self) -> int:
        """The number of unbroken stretches of learnt tokens."""
        return int((np.diff(self.is_learnt, prepend=False) & self.is_learnt).sum())


class Line(NamedTuple):
    place: str
    examples: list[Example]  # several, if the template rewrites a conversation's earlier turns


class _Omissions:
    """Counts what the lines hold and training leaves out, to warn of each kind once."""

    def __init__(self) -> None:
        self.keys = Counter[str]()
        self.message_keys = Counter[str]()
        self.cut_places: list[str] = []
        self.lost_answers = 0
        self.reasoning_places: list[str] = []

    def count_cut(self, place: str, whole: list[Example], kept: list[Example]) -> None:
        if sum(len(each.tokens) for each in kept) < sum(len(each.tokens) for each in whole):
            self.cut_places.append(place)
            self.lost_answers += sum(each.answer_count for each in whole)
            self.lost_answers -= sum(each.answer_count for each in kept)

    def warn(self, line_count: int, max_length: int) -> None:
        messages = []
        if self.keys:
            messages.append(f"these keys of the data are ignored: {_commonest(self.keys)}")
        if self.message_keys:
            messages.append(
                "these keys of messages are ignored, unless the chat template reads them: "
                f"{_commonest(self.message_keys)}"
            )
        if places := self.cut_places:
            messages.append(
                f"{len(places)} of {line_count} lines are cut to {max_length} tokens, so their "
                f"ends are not learnt; whole answers lost: {self.lost_answers}; the first such "
                f"line is {places[0]}"
            )
        if places := self.reasoning_places:
            messages.append(
                f"the model's chat template drops the reasoning in {len(places)} of {line_count} "
                f"lines, so it is not learnt; the first such line is {places[0]}"
            )
        for message in messages:
            warnings.warn(message, stacklevel=4)  # at the call of `finetune`


def _commonest(keys: Counter[str]) -> str:
    names = ", ".join(f"{key!r:.40}" for key, _ in keys.most_common(_MOST_KEYS))
    return f"{names} and others" if len(keys) > _MOST_KEYS else names


def tokenize_data(
    data: Data, encoding: str | None, encoder: "Encoder", max_length: int, *, truncates: bool
) -> list[Line]:
    """Read and tokenize all lines, or raise one error that lists the first bad ones."""
    lines, faults, omissions = [], list[LapilliError](), _Omissions()
    objects, ahead = itertools.tee(read_objects(data, encoding))
    padding = Padding(fields for _, fields in ahead)
    for place, fields in objects:
        if len(faults) == _MOST_FAULTS:
            faults.append(FormatError("the lines after that were not checked"))
            break
        if isinstance(fields, LapilliError):
            faults.append(fields)
            continue
        try:
            record, ignored = parse_record(fields)
            if isinstance(record, Chat):
                record = padding.removed(record)
                omissions.message_keys.update(k for m in record.messages for k in unknown_keys(m))
            whole = encoder.examples(record)
            kept = _within(whole, max_length, truncates=truncates)
            lines.append(Line(place, kept))
            omissions.keys.update(ignored)
            omissions.count_cut(place, whole, kept)
            if isinstance(record, Chat) and encoder.drops_reasoning(record):
                omissions.reasoning_places.append(place)
        except UnsupportedError as error:  # this is the model's lack, and not the line's fault
            raise UnsupportedError(f"{place}: {error}") from None
        except LapilliError as error:
            kind = LimitError if isinstance(error, LimitError) else FormatError
            faults.append(kind(f"{place}: {error}"))
        except RecursionError:
            faults.append(FormatError(f"{place}: its values are nested too deeply"))
    if faults:
        raise type(faults[0])("\n".join(map(str, faults)))
    if not lines:
        raise FormatError(f"{data_name(data)} holds no examples")
    omissions.warn(len(lines), max_length)
    return lines


def _within(examples: list[Example], max_length: int, *, truncates: bool) -> list[Example]:
    longest = max(len(example.tokens) for example in examples)
    if longest > max_length and not truncates:
        raise LimitError(
            f"it has {longest} tokens, which is over max_length={max_length}; shorten it, raise "
            "that limit, or cut its end off with truncate=True"
        )
    cut = [Example(tokens[:max_length], is_learnt[:max_length]) for tokens, is_learnt in examples]
    if not (kept := [example for example in cut if example.target_count]):
        raise LimitError(f"its first {max_length} tokens hold nothing to learn")
    return kept


class Encoder:
    """Turns a line's record into examples, with a model's tokenizer and chat template."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        named = tokenizer.added_tokens.get(tokenizer.named_tokens.get("eos_token", ""))
        ends = sorted(token for token in tokenizer.end_tokens if token < vocab_size)
        self._end = [named] if named in ends else ends[:1]

    def examples(self, record: Record) -> list[Example]:
        examples = self._of_chat(record) if isinstance(record, Chat) else [self._of_text(record)]
        if (token := max(int(each.tokens.max()) for each in examples)) >= self._vocab_size:
            raise FormatError(f"it has the token {token}, but the model has {self._vocab_size}")
        return examples

    def drops_reasoning(self, chat: Chat) -> bool:
        """Whether an answer that has reasoning gives the same tokens as it would without."""
        for index in chat.learnt:
            earlier, message = chat.messages[:index], chat.messages[index]
            if (bare := without_reasoning(message)) != message:
                builder = self._builder(chat)
                prompt = builder.conversation_ids(earlier)
                full, plain = (self._answer(builder, earlier, prompt, m) for m in (message, bare))
                if full == plain:
                    return True
        return False

    def _builder(self, chat: Chat) -> PromptBuilder:
        variables = chat.template_kwargs
        reasons = any(without_reasoning(chat.messages[i]) != chat.messages[i] for i in chat.learnt)
        # A model reasons only when it is asked to, and by default Gemma 4 is not.
        if reasons and isinstance(variables, Mapping | None):
            variables = {"enable_thinking": True, **(variables or {})}
        options = {"tools": chat.tools, "template_kwargs": variables}
        return PromptBuilder(self._tokenizer, _LONGEST_LINE, self._vocab_size, **options)

    def _of_text(self, record: Text) -> Example:
        """The completion's tokens are those of the whole text, unless one would span the join."""
        whole = self._tokenizer.encode(record.prompt + record.completion, _LONGEST_LINE)
        prompt = self._tokenizer.encode(record.prompt) if record.prompt else []
        if whole[: len(prompt)] == prompt:
            completion = whole[len(prompt) :]
        else:
            completion = self._continuation(record.completion)
        if not self._tokenizer.end_tokens.intersection(completion[-1:]):
            completion += self._end
        return _example(prompt, completion)

    def _of_chat(self, chat: Chat) -> list[Example]:
        """Answers share a sequence for as long as each prompt begins with the sequence so far."""
        builder = self._builder(chat)
        examples: list[Example] = []
        for index in chat.learnt:
            earlier, message = chat.messages[:index], chat.messages[index]
            prompt = builder.conversation_ids(earlier)
            example = _example(prompt, self._answer(builder, earlier, prompt, message))
            if examples and examples[-1].tokens.tolist() == prompt[: len(examples[-1].tokens)]:
                shorter = examples.pop()
                example.is_learnt[: len(shorter.tokens)] = shorter.is_learnt
            examples.append(example)
        return examples

    def _answer(
        self, builder: PromptBuilder, earlier: list[Message], prompt: list[int], message: Message
    ) -> list[int]:
        """Return the tokens with which the model would write this message after the prompt."""
        answer = self._shown_answer(builder, earlier, prompt, message)
        ends = [index for index, token in enumerate(answer) if token in self._tokenizer.end_tokens]
        answer = answer[: ends[0] + 1] if ends else answer + self._end
        block = builder.open_reasoning(prompt)
        if block is None or block.closer.encode() in self._bytes(answer):
            return answer
        # DeepSeek-R1's template ends a prompt with <think>, but shows an answer with no reasoning
        # and no </think>. Both are put back, or the answer would be learnt as reasoning.
        written = message["content"].rpartition(block.closer)[0].strip().removeprefix(block.opener)
        reasoning = str(message.get("reasoning_content") or written).strip()
        return self._continuation(f"{reasoning}\n{block.closer}\n\n") + answer

    def _shown_answer(
        self, builder: PromptBuilder, earlier: list[Message], prompt: list[int], message: Message
    ) -> list[int]:
        """Render the conversation with the message, and return the tokens that the message adds."""
        whole = builder.conversation_ids([*earlier, message], add_generation_prompt=False)
        shared = _common_length(prompt, whole)
        answer = self._without_prefix(whole[shared:], self._bytes(prompt[shared:]))
        if answer is not None:
            return answer
        # Gemma 4's template ends a prompt with an empty block of thought that a finished answer
        # lacks. The answer then starts where the text differs from that with an empty answer.
        empty = {"role": "assistant", "content": ""}
        opening = builder.conversation_ids([*earlier, empty], add_generation_prompt=False)
        return whole[_common_length(opening, whole) :]

    def _without_prefix(self, tokens: list[int], opening: bytes) -> list[int] | None:
        """Remove the text `opening` from the tokens' start, or return None if it is not there.

        The opening is empty unless a token spans the end of the prompt. Qwen3.5's prompt ends with
        "<think>\\n", and an answer with no reasoning goes on with "\\n</think>", so the two line
        breaks become one token. Such a token is split, and its second part is encoded again.
        """
        if not self._bytes(tokens).startswith(opening):
            return None
        count, decoder, text = 0, codecs.getincrementaldecoder("utf-8")("replace"), ""
        opening_length = len(opening.decode(errors="replace"))
        while count < len(tokens) and (len(text) < opening_length or decoder.getstate()[0]):
            text += decoder.decode(self._tokenizer.token_bytes(tokens[count]))
            count += 1
        return self._continuation(text[opening_length:]) + tokens[count:]

    def _continuation(self, text: str) -> list[int]:
        """Return the tokens of a text that follows other tokens."""
        for anchor in _ANCHORS:
            before = self._tokenizer.encode(anchor, framed=False)
            both = self._tokenizer.encode(anchor + text, framed=False)
            if both[: len(before)] == before:
                return both[len(before) :]
        return self._tokenizer.encode(text, framed=False)

    def _bytes(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._tokenizer.token_bytes, tokens))


def _example(prompt: list[int], completion: list[int]) -> Example:
    tokens = np.array(prompt + completion, np.int32)
    return Example(tokens, np.arange(len(tokens)) >= len(prompt))


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
