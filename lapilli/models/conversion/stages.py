"""Runs a decoder on a prompt one stage at a time, with only one layer on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import lapilli as lp
from lapilli import Matrix, nn
from lapilli.base.integers import ceil_div
from lapilli.engine.dtypes import Array
from lapilli.generate.cache import Cache, Stage
from lapilli.generate.pages import Entry, Pool
from lapilli.generate.specs import PAGE_SIZE, CacheLayout
from lapilli.generate.states import StatePool
from lapilli.generate.step import CachedStep, Step, StepShape, Work, pack_step
from lapilli.models.decoder import Decoder
from lapilli.models.loading import DecoderSource
from lapilli.models.placement import fill


def run_stages(
    source: DecoderSource,
    engine: lp.Engine,
    ids: list[int],
    inputs: Sequence[Array],
    *,
    also_whole: bool = False,
) -> Iterator[list[Array]]:
    """Yield the results of the embedding, of each layer and of the head.

    A stage's first result is from its own entry of `inputs`, which begin with the first layer's.
    With `also_whole`, its second is from the stage before it, as when the model runs as a whole.
    """
    decoder = replace(source, config=replace(source.config, context=len(ids))).decoder
    steps = [_step(decoder, engine, ids) for _ in range(1 + also_whole)]
    layers, decoder.layers = list(decoder.layers), nn.ModuleList([])
    fill(decoder, source.tensors.without(r"^layers\."), engine, source.precision)
    tokens = steps[0].tokens
    states: list[Matrix] = [decoder.embed(tokens)] * len(steps)
    yield [state.numpy() for state in states]
    more = [decoder.layer_inputs(tokens, x) for x in (engine.matrix(inputs[0]), *states[1:])]
    for index, given in enumerate(inputs[:-1]):
        layer, prefix = layers.pop(0), rf"^layers\.{index}\."
        tensors = source.tensors.without(rf"^(?!{prefix})").renamed({prefix: ""})
        fill(layer, tensors, engine, source.precision)
        states[0] = engine.matrix(given)
        states = [layer(x, step, *rest) for x, step, rest in zip(states, steps, more, strict=True)]
        yield [state.numpy() for state in states]
    states[0] = engine.matrix(inputs[-1])
    yield [decoder.logits(state).numpy() for state in states]


def _step(decoder: Decoder, engine: lp.Engine, ids: list[int]) -> Step:
    """The one chunk of prefill that holds the prompt, with a float32 cache of its own."""
    specs, device = decoder.cache_specs(), engine.device
    largest = min(device.limits.storage_range, device.largest_buffer)
    layout = CacheLayout(specs, len(ids), "float32", 1, largest)
    pools = [Pool(window, size) for window, size in layout.pools.items()]
    entry = Entry(pools, StatePool(layout.state_rows) if layout.is_recurrent else None)
    for pages in entry.lists:
        pages.pages = list(range(ceil_div(len(ids), PAGE_SIZE)))
    if entry.states is not None:
        entry.states.target = 0
    shape = StepShape(0, 1, len(ids))
    data = engine.matrix(pack_step(shape, layout, (), [Work(entry, ids)], {}))
    return CachedStep(data, shape, Cache([Stage(engine, range(len(specs)))], layout))
