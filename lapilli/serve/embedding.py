"""From a request for vectors to its job, and to its response."""

import base64
from typing import Any

from starlette.responses import Response

from lapilli.generate.text.tokenizer import most_characters
from lapilli.models import TextEncoder
from lapilli.serve.errors import RequestError, json_response
from lapilli.serve.requests import Embedding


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
            raise RequestError(400, message, "input", "context_length_exceeded")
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
