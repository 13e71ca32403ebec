"""Loading a draft model, which guesses a larger model's next tokens."""

import functools

import lapilli as lp
from lapilli.generate.cache import Stage
from lapilli.generate.draft import Drafter
from lapilli.generate.memory import MemoryNeeds, longest_chunk
from lapilli.generate.runner import Runner
from lapilli.generate.specs import STATES_PER_SEQUENCE, CacheLayout, can_quantize
from lapilli.generate.speculation import MOST_ROWS, MOST_SEQUENCES
from lapilli.generate.text import Tokenizer
from lapilli.models.distribution import Share
from lapilli.models.loading import DecoderSource

_MOST_PADDING = 1024  # ids by which a family's models pad one vocabulary differently


def check_vocabulary(
    source: DecoderSource, tokenizer: Tokenizer, draft: DecoderSource, draft_tokenizer: Tokenizer
) -> None:
    """Refuse a draft in which an id means other text. Padding and added tokens may differ."""
    size, draft_size = source.config.vocab_size, draft.config.vocab_size
    refusal = f"draft: {draft.origin} has another vocabulary than {source.origin}"
    advice = "take a smaller model of the same family"
    if abs(size - draft_size) > _MOST_PADDING:
        raise lp.ArgumentError(f"{refusal}, of {draft_size} tokens and not {size}; {advice}")
    added = {*tokenizer.added_tokens.values(), *draft_tokenizer.added_tokens.values()}
    added |= tokenizer.special_tokens | draft_tokenizer.special_tokens
    for token in range(min(size, draft_size)):
        piece, draft_piece = tokenizer.token_bytes(token), draft_tokenizer.token_bytes(token)
        if piece != draft_piece and piece and draft_piece and token not in added:
            text, draft_text = (p.decode(errors="backslashreplace") for p in (piece, draft_piece))
            raise lp.ArgumentError(
                f"{refusal}: its token {token} is {draft_text!r} and not {text!r}; {advice}"
            )


def draft_needs(draft: DecoderSource, needs: MemoryNeeds) -> MemoryNeeds:
    """What a draft needs beside a model with these needs, whose type of cache it takes."""
    specs = draft.decoder.cache_specs()
    is_unsuited = needs.cache_dtype == "q8_0" and not can_quantize(specs)
    return MemoryNeeds(
        draft.config,
        specs,
        functools.cache(draft.weight_bytes),
        needs.devices[:1],
        "float16" if is_unsuited else needs.cache_dtype,
        min(needs.parallel or 1, MOST_SEQUENCES),
        state_rows=STATES_PER_SEQUENCE * MOST_SEQUENCES + MOST_ROWS,
    )


def load_drafter(draft: DecoderSource, engine: lp.Engine, layout: CacheLayout) -> Drafter:
    layers = range(len(layout.specs))
    decoder = draft.load([Share(engine, layers, draft.weights(), [])], layout.context)
    runner = Runner([Stage(engine, layers)], decoder, layout, draft.config.vocab_size, 1)
    return Drafter(runner, longest_chunk(draft.config))
