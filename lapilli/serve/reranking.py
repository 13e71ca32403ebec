"""`/v1/rerank`, in the form that Jina, Cohere, vLLM and llama-server share."""

import math
import uuid
from typing import Annotated

from msgspec import Meta
from starlette.responses import Response

from lapilli.generate.text.tokenizer import most_characters
from lapilli.models import CrossEncoder
from lapilli.serve.embedding import MOST_TEXTS
from lapilli.serve.errors import TOO_LONG, RequestError, json_response
from lapilli.serve.fields import Fields, Json, ModelRequest
from lapilli.serve.models import Models


class Document(Fields):
    text: str


class Reranking(ModelRequest, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=MOST_TEXTS)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = True

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def compute(self, models: Models, texts: list[str]) -> list[float]:
        assert models.reranker is not None
        scores = models.reranker.predict([(self.query, text) for text in texts], progress=False)
        return [_relevance(float(score), models.reranker.activation) for score in scores]


def _relevance(score: float, activation: str) -> float:
    """Clients expect 0 to 1, whichever function the model's files put after its logit."""
    if activation == "Identity":
        return (1 + math.tanh(score / 2)) / 2  # the sigmoid, in a form that cannot overflow
    return (1 + score) / 2 if activation == "Tanh" else score


def count_tokens(asked: Reranking, reranker: CrossEncoder) -> int:
    """This refuses a document that is too long, since the score of its start may mislead."""
    total, most = 0, most_characters(reranker.max_length)
    for index, text in enumerate(asked.texts):
        is_huge = len(asked.query) + len(text) > most
        count = None if is_huge else reranker.count_tokens(asked.query, text)
        if count is None:
            limit = f"{most:,} characters" if is_huge else f"{reranker.max_length} tokens"
            message = f"the query and document {index} together are longer than {limit}"
            raise RequestError(400, message, "documents", TOO_LONG)
        total += count
    return total


def response(asked: Reranking, scores: list[float], tokens: int, name: str) -> Response:
    results: list[Json] = []
    for index, (text, score) in enumerate(zip(asked.texts, scores, strict=True)):
        document = {"document": {"text": text}} if asked.return_documents else {}
        results.append({"index": index, "relevance_score": score, **document})
    results.sort(key=lambda result: -result["relevance_score"])
    head = {"id": f"rerank-{uuid.uuid4().hex}", "object": "list", "model": name}
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({**head, "results": results[: asked.top_n], "usage": usage})
