"""What an emulated card is told about each dispatch, so that it can check it and name a fault."""

from functools import partial

from lapilli.base.integers import aligned
from lapilli.engine.bindings.protocol import DispatchOrigin
from lapilli.engine.lowering.recipe import Dispatch, Recipe
from lapilli.engine.runtime.compiler import Compiler

_GRANULE = 16  # every buffer is a multiple of this many bytes


def origins_of(recipe: Recipe, compiler: Compiler) -> dict[Dispatch, DispatchOrigin]:
    """A kernel may reach no further than its operand's end, since a buffer may end there too."""
    ends = [view.byte_span[1] if view else 0 for view in recipe.inputs + recipe.outputs]
    ends += [extra.nbytes for extra in recipe.extras]
    ends.append(0)  # for slot -1, which stands in for absent inputs
    origins = {}
    for dispatch in recipe.dispatches:
        kernel = dispatch.variant.kernel
        has_source = bool(kernel.text.strip())  # that of a trace's kernel may be unknown
        starts = dispatch.windows or (0,) * len(dispatch.slots)
        origins[dispatch] = DispatchOrigin(
            op=recipe.op.contract.name,
            kernel=kernel.name,
            bindings=tuple(kernel.interface.bindings) if has_source else (),
            extents=tuple(
                max(aligned(ends[slot], _GRANULE) - start, _GRANULE)
                for slot, start in zip(dispatch.slots, starts, strict=True)
            ),
            fills_repack=dispatch.packs is not None,
            files=kernel.files,
            debug_module=partial(compiler.with_debug_info, dispatch.variant)
            if has_source
            else None,
            flops=dispatch.flops,
        )
    return origins
