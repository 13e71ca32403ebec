"""What Kompute records: an algorithm for each kernel and set of buffers, and a sequence of those.

Every algorithm has a pipeline of its own. So they are made only when they are about to run, and
only a bounded number are kept.
"""

from typing import Any

import numpy as np

from lapilli.base.errors import DeviceError
from lapilli.base.lru import Lru
from lapilli.engine.bindings.protocol import BoundDispatch, Buffer, PipelineSource, Region

LONGEST_STAGE = 32
_KEPT_SEQUENCES = 1024
Stage = tuple[BoundDispatch, ...]
_Key = tuple["Pipeline", tuple[Region, ...], tuple[int, int, int]]


class Pipeline:
    """What an algorithm is made from."""

    def __init__(self, source: PipelineSource) -> None:
        self.spirv = source.spirv
        self.constants = np.array(source.constants, np.uint32)


class Sequences:
    def __init__(self, kp: Any, manager: Any, kept_algorithms: int) -> None:
        self._kp = kp
        self._manager = manager
        self._algorithms: Lru[_Key, Any] = Lru(kept_algorithms, evicted=self._evicted)
        self._sequences: Lru[Stage, Any] = Lru(_KEPT_SEQUENCES)
        self.algorithms_built = 0

    def of(self, stage: Stage) -> Any:
        """A sequence cannot be recorded twice, so each distinct stage has its own."""
        try:
            algorithms = [self._algorithm(dispatch) for dispatch in stage]
            sequence = self._sequences.get(stage)
            if sequence is None:
                sequence = self._manager.sequence()
                for algorithm, dispatch in zip(algorithms, stage, strict=True):
                    sequence.record(self._kp.OpAlgoDispatch(algorithm, _push(dispatch)))
                self._sequences.put(stage, sequence)
        except RuntimeError as error:
            raise DeviceError(f"Kompute could not build a pipeline: {error}") from error
        return sequence

    def forget(self, buffers: set[Buffer]) -> None:
        def is_stale(regions: tuple[Region, ...]) -> bool:
            return any(region.buffer in buffers for region in regions)

        self._sequences.discard(lambda stage: any(is_stale(d.regions) for d in stage))
        self._algorithms.discard(lambda key: is_stale(key[1]))

    def clear(self) -> None:
        self._sequences.clear()
        self._algorithms.clear()

    def _algorithm(self, dispatch: BoundDispatch) -> Any:
        key = _key(dispatch)
        algorithm = self._algorithms.get(key)
        if algorithm is None:
            tensors = [region.buffer.native for region in dispatch.regions]
            pipeline = dispatch.pipeline
            algorithm = self._manager.algorithm(
                tensors, pipeline.spirv, dispatch.workgroups, pipeline.constants, _push(dispatch)
            )
            self._algorithms.put(key, algorithm)
            self.algorithms_built += 1
        return algorithm

    def _evicted(self, key: _Key) -> None:
        """A sequence would keep the algorithm alive."""
        self._sequences.discard(lambda stage: key in map(_key, stage))


def _key(dispatch: BoundDispatch) -> _Key:
    return dispatch.pipeline, dispatch.regions, dispatch.workgroups


def _push(dispatch: BoundDispatch) -> Any:
    return np.frombuffer(dispatch.push, np.uint32)
