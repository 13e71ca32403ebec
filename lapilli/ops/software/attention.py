"""A software driver's attention kernels, in which an invocation holds whole queries."""

from lapilli.base.integers import aligned, ceil_div
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.builder import Builder
from lapilli.engine.lowering.kernel import Kernel
from lapilli.ops.attention.tiles import Operands, Tiling, candidates
from lapilli.ops.software import strips
from lapilli.ops.software.lanes import (
    address_lanes,
    addressable,
    is_addressable,
    shuffle_lanes,
)

REGISTER = Kernel("attention/register", "software/attention_register.comp")
ADDRESSED = Kernel("attention/addressed", "software/attention_addressed.comp")


@candidates.on_processors
def _candidates(b: Builder, operands: Operands) -> dict[str, Tiling]:
    usual, (queries, head_dim) = candidates.usual(b, operands), operands["q"].shape[2:]
    lanes, key_vec4s = shuffle_lanes(b.target), ceil_div(head_dim, 4)
    if not lanes or key_vec4s > 32:
        return usual
    value_vec4s = min(ceil_div(operands["v"].shape[-1], 4), 32)

    def tiling(kernel: Kernel, rows: int) -> Tiling:
        return Tiling(kernel, lanes, rows, rows * lanes, key_vec4s, value_vec4s, 1 / lanes, lanes)

    # More rows share each loaded key, until the unrolled code outgrows the processor's caches.
    most = max(1, min(4, 1024 // (lanes * (key_vec4s + value_vec4s)), ceil_div(queries, lanes)))
    others = {f"register-{n}": tiling(REGISTER, n) for n in (most, ceil_div(most, 2))} | usual
    addressed = tiling(ADDRESSED, 1)._replace(prepare=_make_addressable, reads_all_keys=True)
    copies = [
        (*operands[name].shape[:-1], length)
        for name, length in _lengths(addressed, operands["v"]).items()
        if not is_addressable(operands[name], length)
    ]
    if not address_lanes(b.target) or not strips.fits(b.target, *copies):
        return others
    own = {"addressed": addressed}
    return others | own if copies and queries < 32 else own | others  # few would wait for the copy


def _lengths(tiling: Tiling, v: Layout) -> dict[str, int]:
    """Return how much of each key and of each value the kernel reads."""
    return {"k": 4 * tiling.key_vec4s, "v": aligned(v.shape[-1], 4 * tiling.value_vec4s)}


def _make_addressable(b: Builder, tiling: Tiling, operands: Operands) -> dict[str, int]:
    for name, length in _lengths(tiling, operands["v"]).items():
        operands[name] = addressable(b, operands[name], length)
    return {"RAGGED": operands["k"].shape[2] % tiling.invocations > 0}
