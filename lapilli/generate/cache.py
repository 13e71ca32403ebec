"""The cache's memory on the device. `pages.py` keeps track of whose it is."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from lapilli import Engine, Matrix
from lapilli.generate.specs import CacheLayout, KeysAndValues, RecurrentState


class Stage(NamedTuple):
    """A run of layers on one engine. A decoder that is not split has one stage."""

    engine: Engine
    layers: range
    caches_on_host: Container[int] = ()  # the layers whose caches the card has no room for


class Cache:
    """Each layer has a list of buffers: its pages, split by heads if need be, or its states."""

    def __init__(self, stages: Sequence[Stage], layout: CacheLayout) -> None:
        self.layout = layout
        self.layers: list[list[Matrix]] = []
        places = [(s.engine, layer in s.caches_on_host) for s in stages for layer in s.layers]
        for spec, (engine, host) in zip(layout.specs, places, strict=True):
            shapes: list[tuple[int, ...]] = []
            dtype = "float32"
            if isinstance(spec, KeysAndValues):
                heads, dtype = layout.heads_per_buffer(spec), layout.element_type
                shapes = [layout.buffer_shape(spec, heads)] * (spec.num_kv_heads // heads)
            elif isinstance(spec, RecurrentState):
                shapes = [(layout.state_rows, *shape) for shape in spec.shapes]
            # The engine rounds an upload's size up by a 64th at most, and others by an eighth.
            self.layers.append(
                [engine.matrix(np.zeros(shape, dtype), host_memory=host) for shape in shapes]
            )

    def copy_page(self, pool: int | None, source: int, target: int) -> None:
        """Copy a page in every layer of the pool that has this window."""
        for spec, buffers in zip(self.layout.specs, self.layers, strict=True):
            if isinstance(spec, KeysAndValues) and self.layout.pool_of(spec) == pool:
                for buffer in buffers:
                    buffer[target].assign(buffer[source])
