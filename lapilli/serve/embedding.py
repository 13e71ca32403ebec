"""From a request for vectors to its job, and to its response."""

import base64
from typing import Annotated, Any, Literal

from msgspec import Meta
from starlette.responses import Response

from lapilli.generate.text.tokenizer import most_characters
from lapilli.models import TextEncoder
from lapilli.serve.errors import TOO_LONG, RequestError, json_response
from lapilli.serve.fields import ModelRequest
from lapilli.serve.models import Models

MOST_TEXTS = 2048


class Embedding(ModelRequest, kw_only=True):
    input: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.input, str) and len(self.texts) < len(self.input):
            raise ValueError(
                "`input` must be text: token ids are likely another tokenizer's; in LangChain, set "
                "check_embedding_ctx_length=False"
            )
        if len(self.texts) > MOST_TEXTS:
            raise ValueError(f"`input` has {len(self.texts)} texts; the limit is {MOST_TEXTS}")

    @property
    def texts(self) -> list[str]:
        given = [self.input] if isinstance(self.input, str) else self.input
        return [text for text in given if isinstance(text, str)]

    def compute(self, models: Models, texts: list[str]) -> list[Any]:
        assert models.encoder is not None
        is_cut = self.dimensions is not None
        return list(
            models.encoder.encode(
                texts, progress=False, truncate_dim=self.dimensions, normalize_embeddings=is_cut
            )
        )


def count_tokens(asked: Embedding, encoder: TextEncoder) -> int:
    """As OpenAI does, this refuses a text that is too long, and does not cut it."""
    if (asked.dimensions or 0) > encoder.dimension:
        message = f"dimensions is {asked.dimensions}, but the model has {encoder.dimension}"
        raise RequestError(400, message, "dimensions")
    total, most = 0, most_characters(encoder.max_length)
    for index, text in enumerate(asked.texts):
        (count,) = [None] if len(text) > most else encoder.token_counts([text])
        if count is None:
            limit = f"{most:,} characters" if len(text) > most else f"{encoder.max_length} tokens"
            message = f"input {index} is longer than {limit}"
            raise RequestError(400, message, "input", TOO_LONG)
        total += count
    return total


def response(asked: Embedding, vectors: list[Any], tokens: int, name: str) -> Response:
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(row, asked.encoding_format)}
        for index, row in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "data": data, "model": name, "usage": usage})


def _encoded(vector: Any, form: str) -> Any:
    return vector.tolist() if form == "float" else base64.b64encode(vector.astype("<f4")).decode()
