"""The work that `bench --card` gives a decoder: a prompt, or a step of generation."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from lapilli import Engine
from lapilli.generate.request import Event
from lapilli.generate.specs import KeysAndValues, RecurrentState
from lapilli.models import TextGenerator
from lapilli.models.experts import expert_weights
from lapilli.models.loading import DecoderSource

_TOKENS = 128  # that a sequence generates before it starts again


class Load(NamedTuple):
    """A step of `rows` sequences that each have `depth` tokens, or else a prompt of that length."""

    name: str
    depth: int = 1
    rows: int = 1
    is_prompt: bool = False

    @property
    def context(self) -> int:
        return self.depth + _TOKENS

    def cost(self, source: DecoderSource) -> tuple[float, int]:
        """Return the products' operations and the bytes that must be read, for one run.

        A token reads its chosen experts, the other weights and the cache, and reads and writes each
        state. Only the last token of a prompt needs the last layer and the head.
        """
        tokens = self.depth if self.is_prompt else self.rows
        routed, experts = expert_weights(source.decoder), getattr(source.config, "experts", None)
        last = ("lm_head", "norm", f"layers.{source.config.num_layers - 1}.")
        flops, nbytes = 0.0, 0
        for name, tensor in source.tensors.items():
            if "embed" not in name:
                share = experts.top_k / experts.num_experts if experts and name in routed else 1.0
                rows = 1 if self.is_prompt and name.startswith(last) else tokens
                flops += 2.0 * rows * share * math.prod(tensor.shape)
                nbytes += int(min(share * rows, 1.0) * tensor.nbytes)
        for spec in source.decoder.cache_specs():
            if isinstance(spec, RecurrentState):
                nbytes += self.rows * 2 * 4 * sum(map(math.prod, spec.shapes))
            elif isinstance(spec, KeysAndValues):  # both, in float16
                keys = min(self.depth, spec.window or self.depth)
                nbytes += self.rows * keys * 2 * 2 * spec.num_kv_heads * spec.head_dim
        return flops, nbytes

    def setup_flops(self, source: DecoderSource) -> float:
        """Return the operations that fill the context before the first step."""
        return 0.0 if self.is_prompt else self._replace(is_prompt=True).cost(source)[0]

    def work(self, source: DecoderSource, engine: Engine) -> Callable[[], object]:
        """Load the model, and return a function that does this work once at each call."""
        model = TextGenerator(source, engine, context=self.rows * self.context, parallel=self.rows)
        model.tokenizer.end_tokens = frozenset()  # llama-bench does not stop early either
        firsts = itertools.cycle(range(model.vocab_size))

        def new_prompt() -> list[int]:
            """Each begins with another token, so that none is found in the cache."""
            return [next(firsts), *(place % model.vocab_size for place in range(1, self.depth))]

        if self.is_prompt:
            return lambda: model.generate(new_prompt(), max_tokens=1, speculate=False)
        prompts, scheduler = [new_prompt() for _ in range(self.rows)], model.scheduler
        requests = [model.request(each, max_tokens=_TOKENS, speculate=False) for each in prompts]
        model.generate_batch(prompts, max_tokens=1, speculate=False)  # the cache keeps them

        def check(event: Event) -> None:
            if event.error:
                raise event.error

        def step() -> None:
            if not scheduler.has_work:
                scheduler.submit(requests, check)
            scheduler.step()

        return step


TOKEN = Load("a token")
PROMPT = Load("a prompt of 512", depth=512, is_prompt=True)
BATCH = Load("a token of 8 rows", rows=8)
LONG = Load("a token after 4,096", depth=4096)
