"""A recipe made ready for one device. Eager calls, captured programs and replays all run these."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lapilli.engine.bindings.protocol import BoundDispatch, DispatchOrigin, Region, Timing
from lapilli.engine.lowering.recipe import Dispatch, Recipe


class Executable:
    """It holds no reference to its recipe, which is its key in a weak cache."""

    def __init__(
        self,
        recipe: Recipe,
        pipelines: Sequence[Any],
        absent: Region,
        unused: set[int],
        origins: Mapping[Dispatch, DispatchOrigin],
    ) -> None:
        """`unused` has the ids of the device's pipelines that have not been bound yet."""
        self._absent, self._unused, self._origins = absent, unused, origins
        self._pipelines = dict(zip(recipe.dispatches, pipelines, strict=True))
        first_extra = len(recipe.inputs) + len(recipe.outputs)
        extras = list(enumerate(recipe.extras, first_extra))
        # Each kind of extra, by slot.
        self.temporaries = {slot: extra for slot, extra in extras if extra.kind == "temporary"}
        self.packed = {slot: extra for slot, extra in extras if extra.kind == "packed"}
        self.faults = [slot for slot, extra in extras if extra.kind == "fault"]
        self.slots = first_extra + len(extras)

    def dispatches(self, fresh: Collection[int] = ()) -> list[Dispatch]:
        """All but those that fill the packed slots in `fresh`."""
        return [dispatch for dispatch in self._pipelines if dispatch.packs not in fresh]

    def filling(self, slot: int) -> list[Dispatch]:
        return [dispatch for dispatch in self._pipelines if dispatch.packs == slot]

    def bind(
        self,
        dispatches: Sequence[Dispatch],
        regions: Sequence[Region | None],
        scalars: Mapping[str, Any],
        timings: Mapping[Dispatch, Timing] | None = None,
    ) -> list[BoundDispatch]:
        """`regions` has one for each slot, or None where that has no memory."""
        filled = [region or self._absent for region in (*regions, None)]
        bound = []
        for dispatch in dispatches:
            if self._unused and (key := id(self._pipelines[dispatch])) in self._unused:
                self._unused.remove(key)
                if timings:
                    timings[dispatch].first_use = True
            own = [filled[slot] for slot in dispatch.slots]
            for index, start in enumerate(dispatch.windows):
                buffer, offset, size = own[index]
                own[index] = Region(buffer, offset + start, size - start)
            bound.append(
                BoundDispatch(
                    self._pipelines[dispatch],
                    tuple(own),
                    dispatch.writes,
                    dispatch.push_bytes(scalars) if dispatch.scalars else dispatch.push,
                    dispatch.workgroups,
                    dispatch.cost,
                    timings[dispatch] if timings else None,
                    self._origins.get(dispatch),
                )
            )
        return bound
