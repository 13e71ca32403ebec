"""Holds a converted model's tokenizer and chat template to transformers' for the original."""

import re
from collections.abc import Iterator
from typing import Any

import lapilli as lp
from lapilli.generate.pages import common_length
from lapilli.generate.text import Tokenizer
from lapilli.models.conversion.report import Finding

# These are in Unicode's composed form, because GGUF has no place for a normaliser.
_TEXTS = (
    "It's 3.14159, or 1,000,000?! We'll see\tthen:\n\n  12345 x   y",
    "def f(x):\r\n    return x**2  # I'LL __init__ camelCase\n",
    "Größe, naïve café; Привет, мир! 日本語のテキスト、中文。한국어 🌋",
)
_CONVERSATIONS = (
    [("user", "Name three volcanoes.")],
    [("system", "Be brief."), ("user", "Hello")],
    [("user", "Hello"), ("assistant", "Hello! How can I help?"), ("user", "What is 2 + 2?")],
)
_WORD = re.compile(rb" ?([A-Za-z]{2,})")
_SHOWN = 4  # tokens


def compare_tokens(
    ours: Tokenizer, original: Tokenizer, reference: Any, prompt: str, vocab_size: int
) -> Iterator[Finding]:
    """`reference` is transformers' tokenizer, and `original` is ours from the same files."""
    try:
        ours.encode("")
    except lp.UnsupportedError as error:
        yield Finding("tokenizer", "", f"{error}.")
        return
    causes = [_vocabulary(ours, original, vocab_size)]
    causes.append(_start_token(ours, reference))
    causes.append(_ids(ours, reference, [prompt, *_TEXTS, _words_of(original, vocab_size)]))
    causes.append(_end_tokens(ours, original, reference))
    yield from (Finding("tokenizer", "", cause) for cause in causes if cause)
    if reference.chat_template and (cause := _chat(ours, reference, ids_differ=any(causes))):
        yield Finding("template", "", cause)


def _vocabulary(ours: Tokenizer, original: Tokenizer, vocab_size: int) -> str:
    pairs = ((i, ours.token_bytes(i), original.token_bytes(i)) for i in range(vocab_size))
    changed = [(token, own, theirs) for token, own, theirs in pairs if theirs and own != theirs]
    if not changed:
        return ""
    token, *names = changed[0]
    own, theirs = (name.decode(errors="backslashreplace") for name in names)
    return (
        f"The vocabulary differs at {len(changed):,} of its ids: the first, {token}, is {own!r} in "
        f"the file and {theirs!r} in the original."
    )


def _start_token(ours: Tokenizer, reference: Any) -> str:
    own, theirs = ours.encode(""), reference.encode("")
    if own == theirs:
        return ""
    # A file cannot say that its start token comes from the template alone, as Gemma 4's does.
    if not theirs and own == [reference.bos_token_id] and _starts_chats(reference):
        return ""
    return f"The file adds the ids {own} to a text, and the original adds {theirs}."


def _end_tokens(ours: Tokenizer, original: Tokenizer, reference: Any) -> str:
    """A file may end an answer at more of the added tokens, as llama.cpp does by their names."""
    if reference.eos_token_id is not None and reference.eos_token_id not in ours.end_tokens:
        return f"The original ends an answer at {reference.eos_token!r}, and the file does not."
    if plain := ours.end_tokens - original.end_tokens - set(original.added_tokens.values()):
        return f"The file ends an answer at the id {min(plain)}, which is text in the original."
    return ""


def _starts_chats(reference: Any) -> bool:
    text = reference.chat_template and _rendered(reference, _messages(_CONVERSATIONS[0]))
    return bool(text) and str(text).startswith(reference.bos_token)


def _words_of(tokenizer: Tokenizer, vocab_size: int) -> str:
    """A text of all the vocabulary's plain words, which needs most of its merges."""
    matches = (_WORD.fullmatch(tokenizer.token_bytes(token)) for token in range(vocab_size))
    return " ".join(match[1].decode() for match in matches if match)


def _ids(ours: Tokenizer, reference: Any, texts: list[str]) -> str:
    for text in texts:
        own = ours.encode(text, framed=False)
        theirs = reference.encode(text, add_special_tokens=False, verbose=False)
        if own != theirs:
            parting = _parting(ours, reference, own, theirs)
            return f"A text gets other ids, as from a wrong pre-tokenizer or merges: {parting}"
    return ""


def _chat(ours: Tokenizer, reference: Any, *, ids_differ: bool) -> str:
    for messages in map(_messages, _CONVERSATIONS):
        if (text := _rendered(reference, messages)) is None:
            continue
        theirs = reference.encode(text, add_special_tokens=False)
        try:
            own = ours.encode_chat(messages)
        except lp.LapilliError as error:
            return (
                f"The original's chat template takes a conversation that the file's cannot: {error}"
            )
        is_same_text = b"".join(map(ours.token_bytes, own)).decode(errors="replace") == text
        if own != theirs and not (ids_differ and is_same_text):
            return (
                f"The chat template gives another prompt: {_parting(ours, reference, own, theirs)}"
            )
    return ""


def _messages(turns: list[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in turns]


def _rendered(reference: Any, messages: list[dict[str, str]]) -> str | None:
    from jinja2 import TemplateError

    try:
        return str(
            reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        )
    except TemplateError:  # Some templates refuse a system message.
        return None


def _parting(ours: Tokenizer, reference: Any, own: list[int], theirs: list[int]) -> str:
    same = common_length(own, theirs)
    own, theirs = own[same : same + _SHOWN], theirs[same : same + _SHOWN]
    pieces = [ours.token_bytes(token).decode(errors="replace") for token in own]
    return (
        f"after {same:,} tokens the file has {own} {pieces}, and the original has {theirs} "
        f"{[reference.decode([token]) for token in theirs]}."
    )
