"""The one request onto which every protocol maps, and its way to the scheduler's requests."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import lapilli as lp
from lapilli.generate.request import Request
from lapilli.generate.text import PromptBuilder
from lapilli.models import TextGenerator
from lapilli.serve.errors import TOO_LONG, RequestError, explained

MOST_COUNTED_TOKENS = 2**18  # unless the context is longer


@dataclass(frozen=True)
class Question:
    """What a client asks, in the library's words."""

    prompts: list[Any]  # each is a text, a list of ids or a conversation
    max_tokens: int | None  # None allows all that the context has room for
    sampling: Mapping[str, Any]  # where one is None, the model's files speak
    options: Mapping[str, Any]  # `generate`'s other keywords
    # The protocol's own names for the prompt and for those keywords, where they differ.
    field_names: Mapping[str, str] = field(default_factory=dict)
    choices: int = 1  # for each prompt
    seed: int | None = None
    scores_prompt: bool = False

    def requests(self, model: TextGenerator) -> list[Request]:
        """Tokenize the prompts and compile the schemas. This is too slow for the event loop."""
        options, requests = self._keywords(model), []
        for prompt in self.prompts:
            try:
                request = model.request(prompt, **options)
            except lp.LapilliError as error:
                raise self.reworded(error) from None
            request = replace(request, scores_prompt=self.scores_prompt)
            for choice in range(self.choices):
                seed = None if self.seed is None else (self.seed + choice) % 2**64
                requests.append(request.with_seed(seed))
        return requests

    def count_tokens(self, model: TextGenerator) -> int:
        """Count the prompts' tokens, also past the context: a client asks to see if they fit."""
        options = {keyword: value for keyword, value in self.options.items() if keyword != "stop"}
        limit = max(model.context, MOST_COUNTED_TOKENS)
        try:
            builder = PromptBuilder(model.tokenizer, limit, model.vocab_size, **options)
            return sum(len(builder.build(prompt).ids) for prompt in self.prompts)
        except lp.LapilliError as error:
            raise self.reworded(error) from None

    def reworded(self, error: Exception) -> RequestError:
        """Put a library's error, which begins with its keyword, in the protocol's words."""
        refusal, message = explained(error), str(error)
        if refusal is error or refusal.status != 400:
            return refusal
        keyword = re.split(r"\W", message, maxsplit=1)[0]
        if keyword not in self.options:
            is_too_long = isinstance(error, lp.LimitError) and message.startswith("the prompt has")
            param = self.field_names.get("prompt", "prompt")
            return RequestError(400, message, param, TOO_LONG if is_too_long else None)
        name = self.field_names.get(keyword, keyword)
        if keyword == "schema":
            return RequestError(400, f"{name}'s {message}", name)
        return RequestError(400, name + message.removeprefix(keyword), name)

    def _keywords(self, model: TextGenerator) -> dict[str, Any]:
        try:
            sampling = {"temperature": 1.0} | model.generation_config.recommended(self.sampling)
        except lp.UnsupportedError as error:
            message = str(error).replace("temperature=", "`temperature`")
            raise RequestError(400, message, "temperature") from None
        if sampling.get("top_k", 1) < 1:
            del sampling["top_k"]
        given = {keyword: value for keyword, value in self.options.items() if value is not None}
        max_tokens = model.context if self.max_tokens is None else self.max_tokens
        return sampling | given | {"max_tokens": max_tokens}
