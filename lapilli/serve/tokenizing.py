"""`/tokenize` and `/detokenize`. Each takes the field names of llama-server and those of vLLM."""

from typing import Annotated

from msgspec import Meta

from lapilli.models import TextGenerator
from lapilli.serve.errors import RequestError
from lapilli.serve.fields import Json, ModelRequest

MOST_CHARACTERS = 2**19  # tokenizing takes some 200 bytes for each
Text = Annotated[str, Meta(max_length=MOST_CHARACTERS)]


class Tokenize(ModelRequest, kw_only=True):
    content: Text | None = None  # llama-server's, which gets no start token unless it asks
    add_special: bool | None = None
    with_pieces: bool = False
    prompt: Text | None = None  # vLLM's, which gets one unless it declines
    add_special_tokens: bool | None = None

    neutral_values = {"parse_special": [True], "return_token_strs": [False]}

    def __post_init__(self) -> None:
        if (self.content is None) == (self.prompt is None):
            raise ValueError("`content` or `prompt` must hold the text, and only one of them")

    def answer(self, model: TextGenerator) -> Json:
        choices = (self.add_special, self.add_special_tokens, self.prompt is not None)
        is_framed = next(choice for choice in choices if choice is not None)
        ids = model.tokenizer.encode(self.content or self.prompt or "", framed=is_framed)
        tokens: list[int] | list[Json] = ids
        if self.with_pieces:
            tokens = [{"id": id_, "piece": _piece(model.tokenizer.token_bytes(id_))} for id_ in ids]
        return {"tokens": tokens, "count": len(ids), "max_model_len": model.context}


class Detokenize(ModelRequest, kw_only=True):
    tokens: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=MOST_CHARACTERS)]

    def answer(self, model: TextGenerator) -> Json:
        """Special tokens are spelled by their names, so that this undoes `/tokenize`."""
        if (token := max(self.tokens, default=0)) >= model.vocab_size:
            message = f"tokens has the token {token}, but the vocabulary has {model.vocab_size}"
            raise RequestError(400, message, "tokens")
        text = b"".join(map(model.tokenizer.token_bytes, self.tokens)).decode(errors="replace")
        text = text.removeprefix(" ") if model.tokenizer.strips_space else text
        return {"content": text, "prompt": text}


def _piece(raw: bytes) -> str | list[int]:
    """Return a token's text, or its bytes if they are not whole characters."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return list(raw)
