"""`TextGenerator`: prompts to text, with a decoder from safetensors or GGUF files."""

import functools
import math
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike, NDArray

import lapilli as lp
from lapilli.generate import text
from lapilli.generate.cache import Stage
from lapilli.generate.memory import DEFAULT_PARALLEL, MemoryNeeds, longest_chunk
from lapilli.generate.request import Generation, Request
from lapilli.generate.runner import Runner
from lapilli.generate.sampling import Sampling, check_number, checked_logit_bias
from lapilli.generate.scheduler import Scheduler
from lapilli.generate.specs import checked_cache_dtype
from lapilli.generate.stream import Stream, generate_all
from lapilli.models.distribution import Distribution, checked_engines, distribute
from lapilli.models.draft import check_vocabulary, draft_needs, load_drafter
from lapilli.models.loading import DecoderSource, open_decoder

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
_PROMPT_OPTIONS = (
    *("schema", "tools", "tool_choice", "parallel_tool_calls"),
    *("reasoning_effort", "template_kwargs", "continue_final_message"),
)
_LONGEST_CONTEXT, _MOST_PARALLEL = 2**24, 1024


class Options(TypedDict, total=False):
    """`generate`'s keywords."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_window: int | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    seed: int | None
    stop: str | Sequence[str]
    schema: Mapping[str, Any] | str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    speculate: bool


class TextGenerator:
    """A language model with its tokenizer and chat template. Any number of threads may share one.

    model = TextGenerator.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(model.generate([{"role": "user", "content": "Name three volcanoes."}]).text)
    """

    engine: lp.Engine  # the first, if the layers are split
    distribution: Distribution  # its text says what lies where
    context: int  # the tokens that the cache holds; one prompt and its answer may take them all
    vocab_size: int
    tokenizer: text.Tokenizer
    generation_config: text.GenerationConfig
    scheduler: Scheduler

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: str | os.PathLike[str],
        engine: lp.Engine | Sequence[lp.Engine] | None = None,
        dtype: DTypeLike | None = None,
        *,
        quantize: str | None = None,
        filename: str | None = None,
        context: int | None = None,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        cache_dtype: DTypeLike | None = None,
        parallel: int | None = None,
        draft: str | os.PathLike[str] | None = None,
    ) -> "TextGenerator":
        """Load a model from the Hugging Face Hub, a folder or a GGUF file.

        The weights keep their types, unless `dtype` or `quantize` ("q4_0" or "q8_0") gives another.
        `filename` picks a GGUF file on the hub or in the folder, and `adapter` a LoRA adapter.
        `cache_dtype` is "float32", "float16" or "q8_0". `parallel` is the most sequences in a step.
        A list of engines splits the layers. What a discrete card cannot hold stays in host memory.
        `draft` names a small model with the same vocabulary, which guesses the next tokens.
        """
        checked_engines(engine)
        if context is not None:
            check_number(context, "context", 2, _LONGEST_CONTEXT, whole=True)
        if parallel is not None:
            check_number(parallel, "parallel", 1, _MOST_PARALLEL, whole=True)
        if not isinstance(draft, str | os.PathLike | None):
            raise lp.DTypeError(f"draft must be a name or a path, not {draft!r:.60}")
        source = open_decoder(
            name_or_path,
            dtype=dtype,
            quantize=quantize,
            filename=filename,
            revision=revision,
            adapter=adapter,
        )
        return cls(
            source,
            engine,
            context=context and int(context),
            cache_dtype=cache_dtype,
            parallel=parallel and int(parallel),
            draft=None if draft is None else open_decoder(draft),
        )

    def __init__(
        self,
        source: DecoderSource,
        engine: lp.Engine | Sequence[lp.Engine] | None,
        *,
        context: int | None = None,
        cache_dtype: DTypeLike | None = None,
        parallel: int | None = None,
        draft: DecoderSource | None = None,
    ) -> None:
        engines = checked_engines(engine) or [lp.default_engine()]
        config, specs = source.config, source.decoder.cache_specs()
        if context is not None and context > config.max_context:
            raise lp.LimitError(
                f"context is {context}, but {source.origin} was trained for {config.max_context} "
                "tokens"
            )
        if cache_dtype is None:
            cache_dtype = "float32" if source.is_float32 else "float16"
        needs = MemoryNeeds(
            config,
            specs,
            functools.cache(source.weight_bytes),
            [each.device for each in engines],
            checked_cache_dtype(cache_dtype, specs),
            parallel,
            context,
        )
        self.tokenizer, self.generation_config = source.text_side()
        if draft is not None:
            check_vocabulary(source, self.tokenizer, draft, draft.text_side()[0])
            needs = replace(needs, draft=draft_needs(draft, needs))
        self.distribution = distribute(source.origin, needs, source.weights(), engines)
        layout, shares = self.distribution.layout, self.distribution.shares
        if not self.distribution.is_on_one_device:
            heading = f"{source.origin}, with a context of {layout.context}"
            print(f"{heading}:\n{self.distribution}", file=sys.stderr)
        self.engine, self.context, self.vocab_size = engines[0], layout.context, config.vocab_size
        rows = parallel or DEFAULT_PARALLEL
        stages = [Stage(share.engine, share.layers, share.caches_on_host) for share in shares]
        runner = Runner(stages, source.load(shares, self.context), layout, self.vocab_size, rows)
        drafter, draft_layout = None, needs.draft_layout(self.context)
        if draft is not None and draft_layout is not None:
            drafter = load_drafter(draft, self.engine, draft_layout)
        self.scheduler = Scheduler(runner, self.tokenizer, rows, longest_chunk(config), drafter)

    def tokenize(self, text: str) -> list[int]:
        """A text's ids, after the model's start token if it has one."""
        if not isinstance(text, str):
            raise lp.DTypeError(f"tokenize: expected text, got {type(text).__name__}")
        return self.tokenizer.encode(text)

    def logits(self, tokens: Prompt) -> NDArray[np.float32]:
        """`[len(tokens), vocab_size]`: after each token, the scores of the next."""
        return self.scheduler.logits(self._ids(tokens))

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continue a text, token ids, or a conversation of `{"role", "content"}` messages.

        It makes up to `max_tokens=256`, each the likeliest unless `temperature` is above 0; then
        `top_k`, `top_p` and `min_p` narrow the choice, and a `seed` repeats it. It ends before
        any of the texts in `stop`. With `schema`, the answer is JSON that fits it.

        A conversation may come with `tools` and a `tool_choice`, in OpenAI's form. Its answer has
        `reasoning` and `tool_calls` apart from its `text`.

        A step may verify guesses of the next tokens, which changes none of them, unless
        `speculate` is False.
        """
        return self.generate_batch([prompt], **options)[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """`generate`, as pieces of text that come as soon as they are certain.

        The stream's `events()` gives the reasoning and the calls too.
        """
        return Stream(self.scheduler, self.request(prompt, **options))

    def generate_batch(
        self, prompts: Sequence[Prompt], **options: Unpack[Options]
    ) -> list[Generation]:
        """`generate` for each prompt. As many as the cache has room for share each step."""
        if not isinstance(prompts, list | tuple):
            raise lp.DTypeError(f"generate_batch: expected a list, got {type(prompts).__name__}")
        return generate_all(self.scheduler, self._requests(prompts, **options))

    def request(self, prompt: Prompt, **options: Unpack[Options]) -> Request:
        """Check and tokenize `generate`'s arguments for `scheduler.submit`. It uses no device."""
        return self._requests([prompt], **options)[0]

    def _requests(
        self,
        prompts: Sequence[Prompt],
        /,
        max_tokens: int = 256,
        stop: Any = (),
        logit_bias: Any = None,
        speculate: Any = True,
        **settings: Any,
    ) -> list[Request]:
        if unknown := settings.keys() - Options.__annotations__:
            known = ", ".join(Options.__annotations__)
            raise lp.DTypeError(f"generate: has no argument {min(unknown)}; it takes {known}")
        check_number(max_tokens, "max_tokens", 0, math.inf, whole=True)
        if not isinstance(speculate, bool | np.bool_):
            raise lp.DTypeError(f"speculate must be True or False, not {speculate!r:.60}")
        config, size = self.generation_config, self.vocab_size
        banned = {token: -math.inf for token in config.banned if token < size}
        prompt_options = {key: settings.pop(key, None) for key in _PROMPT_OPTIONS}
        sampling = Sampling(logit_bias=checked_logit_bias(logit_bias, size) | banned, **settings)
        stop = (*text.stop_strings(stop), *config.stop)
        builder = text.PromptBuilder(self.tokenizer, self.context, size, **prompt_options)
        return [
            Request(
                prompt.ids,
                min(int(max_tokens), self.context - len(prompt.ids)),
                _without(prompt.banned, sampling),
                stop,
                config.restrict(prompt.grammar, prompt.ids, size),
                answer_format=prompt.answer_format,
                speculate=bool(speculate),
            )
            for prompt in map(builder.build, prompts)
        ]

    def _ids(self, prompt: Prompt) -> list[int]:
        return self.tokenizer.encode_prompt(
            prompt, context=self.context, vocab_size=self.vocab_size
        )


def _without(tokens: Collection[int], sampling: Sampling) -> Sampling:
    if not tokens:
        return sampling
    return replace(sampling, logit_bias={**sampling.logit_bias, **dict.fromkeys(tokens, -math.inf)})
