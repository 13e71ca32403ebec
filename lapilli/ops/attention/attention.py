"""Scaled dot-product attention, fused so that its memory grows only with the length."""

import math
from typing import NamedTuple

import numpy as np

from lapilli.base.errors import DTypeError, LimitError, ShapeError
from lapilli.engine.bindings.device import Device
from lapilli.engine.call import apply
from lapilli.engine.contract import UNIT, Contract, Expected, register
from lapilli.engine.dtypes import BOOL, INT32, Array
from lapilli.engine.layout import Layout, Spec, broadcast_shapes
from lapilli.engine.lowering.builder import Builder, aligned
from lapilli.engine.lowering.kernel import Kernel
from lapilli.engine.matrix import Matrix
from lapilli.ops import arguments, bounds
from lapilli.ops.elementwise import strided
from lapilli.ops.linear.tiles import address_lanes, saturation, shuffle_lanes
from lapilli.ops.software import strips

TILED = Kernel("attention/tiled")
REGISTER = Kernel("attention/register", "software/attention_register.comp")
ADDRESSED = Kernel("attention/addressed", "software/attention_addressed.comp")
MERGE = Kernel("attention/merge")
WIDEST_HEAD = 2**16
_TILED_INVOCATIONS, _TILED_KEYS = 128, 32
_LOOP_ROUNDS = 50_000  # lavapipe ends a shader's loops after 65,535 rounds in all
_SCORES_AT_ONCE = 2**22  # in the reference


def attention(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mask: Matrix | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Matrix:
    """`softmax(q @ k.T * scale + mask) @ v` over `[..., heads, length, width]`, in q's type.

    A bool mask is true where a key is kept, and a floating one is added to the scores. `causal`
    aligns the last query with the last key. A query that may see no key gives zeros. `k` and `v`
    may have fewer heads than `q` (a divisor), and `scale` is 1 / sqrt(width) by default.

    >>> ops.attention(q, k, v, keep[:, None, None, :], causal=True)
    """
    attributes = {
        "causal": arguments.flag(causal, "attention", "causal"),
        "scale": None if scale is None else arguments.real(scale, "attention", "scale"),
    }
    result: Matrix = apply(ATTENTION, (q, k, v, mask), attributes)[0]
    return result


def _heads(operand: Spec | Layout | Array) -> int:
    return operand.shape[-3] if operand.ndim > 2 else 1


def _infer(
    q: Spec, k: Spec, v: Spec, mask: Spec | None, *, causal: bool, scale: float | None
) -> Spec:
    arguments.require("attention", q=q, k=k, v=v)
    arguments.floating("attention", q=q, k=k, v=v)
    shapes = f"(q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)})"
    for wrong, why in (
        (min(q.ndim, k.ndim, v.ndim) < 2, "each needs rank 2 or more"),
        (q.shape[-1:] != k.shape[-1:], "q and k differ in width"),
        (k.shape[-2:-1] != v.shape[-2:-1], "k and v differ in length"),
        (0 in q.shape[-1:] + v.shape[-1:] or 0 in map(_heads, (k, v)), "a width or heads is zero"),
    ):
        if wrong:
            raise ShapeError(f"attention: {why} {shapes}; each is [..., heads, length, width]")
    heads = _heads(q) if _heads(q) != 1 else max(_heads(k), _heads(v))
    if heads % _heads(k) or heads % _heads(v):
        raise ShapeError(f"attention: the heads of k and v must divide those of q {shapes}")
    if q.shape[-1] > WIDEST_HEAD:
        raise LimitError(f"attention: a head's width may be at most {WIDEST_HEAD} {shapes}")
    batch = broadcast_shapes([s.shape[:-3] for s in (q, k, v)], f"attention {shapes}")
    rows = (*batch, heads, q.shape[-2]) if max(q.ndim, k.ndim, v.ndim) > 2 else q.shape[:1]
    if mask is not None:
        if mask.dtype == INT32:
            raise DTypeError(f"attention: mask is {mask}, but must be bool (keep) or float (add)")
        scores = (*rows, k.shape[-2])
        pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
        if mask.ndim > len(scores) or any(size not in (1, wanted) for size, wanted in pairs):
            raise ShapeError(
                f"attention: mask {list(mask.shape)} does not broadcast to the scores "
                f"{list(scores)} {shapes}"
            )
    return Spec((*rows, v.shape[-1]), q.dtype)


def _reference(
    q: Array, k: Array, v: Array, mask: Array | None, *, causal: bool, scale: float | None
) -> Expected:
    heads = max(map(_heads, (q, k, v))) if _heads(q) else 0
    k, v = (x.repeat(heads // _heads(x), -3) if x.ndim > 2 else x for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    planes = np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    q = bounds.wide(q) * (q.shape[-1] ** -0.5 if scale is None else scale)
    masks = None if mask is None else np.broadcast_to(mask, (*planes, queries, keys))
    value, error = np.zeros((2, *planes, queries, v.shape[-1]))
    step = max(1, _SCORES_AT_ONCE // max(1, keys * math.prod(planes)))
    for start in range(0, queries if keys else 0, step):
        rows = np.s_[..., start : start + step, :]
        added = np.zeros(1) if masks is None else masks[rows]
        added = np.where(added, 0, -np.inf) if added.dtype == BOOL else bounds.wide(added)
        if causal:
            last_seen = np.arange(queries)[start : start + step, None] + keys - queries
            added = np.where(np.arange(keys) <= last_seen, added, -np.inf)
        value[rows], error[rows] = _attend(q[rows], k, bounds.wide(v), added)
    return Expected(value, error)


def _attend(q: Array, k: Array, v: Array, added: Array) -> Expected:
    products = bounds.product(q, k.swapaxes(-1, -2))
    scores = np.where(np.isneginf(added), -np.inf, products.value + added)
    dropped = np.isneginf(scores)
    gaps = np.where(dropped, 0, scores - scores.max(-1, keepdims=True))
    weights = np.where(dropped, 0, np.exp(gaps))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    value, error = bounds.product(weights, v)
    # A score's error is a relative error of its weight, in the numerator and the denominator.
    slip = products.error + UNIT * (4 * np.abs(scores) + 6 * np.abs(gaps) + 32)
    shaky = weights * np.expm1(np.where(dropped, 0, np.minimum(slip, 20)))
    return Expected(value, 2 * error + shaky @ np.abs(v) + shaky.sum(-1)[..., None] * np.abs(value))


class _Tiling(NamedTuple):
    kernel: Kernel
    invocations: int
    rows: int  # queries per invocation
    queries: int  # per workgroup
    key_quads: int
    value_quads: int
    rounds_per_key: float  # of the shader's loops


def _tilings(
    device: Device, planes: int, queries: int, width: int, values: int
) -> dict[str, _Tiling]:
    """The candidates by name, the default first."""
    found = {}
    lanes, key_quads, value_quads = shuffle_lanes(device), -(-width // 4), min(-(-values // 4), 32)
    if lanes and key_quads <= 32:
        # More rows share each loaded key, until the unrolled code outgrows the processor's caches.
        most = max(1, min(4, 1024 // (lanes * (key_quads + value_quads)), -(-queries // lanes)))
        for rows in dict.fromkeys((most, -(-most // 2))):
            shape = (rows, rows * lanes, key_quads, value_quads, 1 / lanes)
            found[f"register-{rows}"] = _Tiling(REGISTER, lanes, *shape)
    tiled = {}
    for rows in (4, 2, 1):
        tile = rows * _TILED_INVOCATIONS // 8
        for limit in (32, 16, 8):
            held, kept = min(aligned(key_quads, 8), limit), min(aligned(value_quads, 8), limit)
            shared_bytes = 16 * (held * (tile + 1) + max(held, kept) * 33 + tile * 11)
            if shared_bytes <= min(device.limits.shared_bytes, 36 * 1024):
                rounds = (-(-key_quads // held) * (2 * held + 4) + kept + 12) / _TILED_KEYS
                shape = (rows, tile, held, kept, rounds)
                tiled[f"tiled-{tile}"] = _Tiling(TILED, _TILED_INVOCATIONS, *shape)
                break

    def cost(name: str) -> float:
        tiling = tiled[name]
        groups = planes * -(-queries // tiling.queries) * -(-values // (4 * tiling.value_quads))
        return max(groups, saturation(device)) * (tiling.queries + 32)

    return found | {name: tiled[name] for name in sorted(tiled, key=cost)}


def _with_addressed(
    others: dict[str, _Tiling], device: Device, k: Layout, v: Layout, queries: int
) -> dict[str, _Tiling]:
    """With the kernel that reads through addresses: first, unless few queries wait for a copy."""
    lanes, register = address_lanes(device), next(iter(others.values()))
    copies = [
        (*view.shape[:-1], length)
        for view, length in zip((k, v), _addressed_lengths(register, v), strict=True)
        if not strided.is_addressable(view, length)
    ]
    if not lanes or register.kernel is not REGISTER or not strips.fits(device, *copies):
        return others
    own = {"addressed": register._replace(kernel=ADDRESSED, rows=1, queries=lanes)}
    return others | own if copies and queries < 32 else own | others


def _addressed_lengths(tiling: _Tiling, v: Layout) -> tuple[int, int]:
    """How much of each key and of each value the kernel reads."""
    return 4 * tiling.key_quads, aligned(v.shape[-1], 4 * tiling.value_quads)


def _four_axes(b: Builder, view: Layout, batch: tuple[int, ...]) -> Layout:
    """An operand as [batch, heads, length, width]."""
    view = view.select((None,) * max(0, 3 - view.ndim))
    inner = view.shape[-3:]
    return strided.reshaped(b, view.broadcast_to(batch + inner), math.prod(batch), *inner)


def _lower(
    b: Builder,
    q: Layout,
    k: Layout,
    v: Layout,
    mask: Layout | None,
    y: Layout,
    *,
    causal: bool,
    scale: float | None,
) -> None:
    batch, heads, (queries, values), (keys, width) = (
        y.shape[:-3],
        _heads(y),
        y.shape[-2:],
        k.shape[-2:],
    )
    if not keys:
        strided.zero(b, y)
        return
    planes = math.prod(batch) * heads
    q, k, v = (_four_axes(b, view, batch) for view in (q, k, v))
    operands = {"q": q.broadcast_to((q.shape[0], heads, queries, width)), "k": k, "v": v}
    if mask is not None:
        operands["mask"] = _four_axes(b, mask, batch).broadcast_to(
            (q.shape[0], heads, queries, keys)
        )
    candidates = _tilings(b.device, planes, queries, width, values)
    candidates = _with_addressed(candidates, b.device, k, v, queries)
    tiling = candidates[b.choose("attention", list(candidates))]
    if tiling.kernel is ADDRESSED:
        for name, length in zip("kv", _addressed_lengths(tiling, v), strict=True):
            operands[name] = strided.addressable(b, operands[name], length)
    groups = planes * -(-queries // tiling.queries) * -(-values // (4 * tiling.value_quads))
    run = _keys_per_split(b, tiling, groups, keys, y.size)
    splits, rows = -(-keys // run), planes * queries
    partial = y if splits == 1 else b.temporary((rows, splits, values))
    stats = None if splits == 1 else b.temporary((rows, splits, 2))

    push: dict[str, float] = {"heads": heads, "queries": queries, "keys": keys, "width": width}
    push |= {"value_width": values, "keys_per_split": run, "splits": splits}
    push["scale"] = width**-0.5 if scale is None else scale
    for name, view in operands.items():
        axes = (f"{name}_{axis}" for axis in ("batch", "head", "row", "step"))
        push |= dict(zip(axes, view.strides, strict=True))
    constants = {
        "GROUP_SIZE": tiling.invocations,
        "CAUSAL": causal,
        "HEADS_PER_KEY": heads // k.shape[1],
        "HEADS_PER_VALUE": heads // v.shape[1],
        "TILE_QUERIES": tiling.queries,
        "VALUE_QUADS": tiling.value_quads,
        "KEY_QUADS": tiling.key_quads,
        "ROWS": tiling.rows,
    }
    if tiling.kernel is ADDRESSED:
        constants["RAGGED"] = keys % tiling.invocations > 0
    buffers = {**operands, "y": partial, "stats": stats}
    flops = 2.0 * rows * keys * (width + values)
    b.dispatch(tiling.kernel, groups * splits, buffers, push, constants, flops=flops)
    if splits > 1:
        quads, size = rows * -(-values // 4), b.group_size()
        buffers = {"partial": partial, "stats": stats, "y": y}
        push = {"quads": quads, "width": values, "splits": splits}
        b.dispatch(MERGE, -(-quads // size), buffers, push, {"GROUP_SIZE": size})


def _keys_per_split(b: Builder, tiling: _Tiling, groups: int, keys: int, outputs: int) -> int:
    """Few queries share out their keys to fill the device; very many keys must be cut anyway."""
    room = b.device.limits.storage_range // (8 * outputs)
    longest = max(_TILED_KEYS, int(_LOOP_ROUNDS / tiling.rounds_per_key))
    splits = max(-(-keys // longest), min(-(-keys // (2 * bounds.LONGEST_CHAIN)), room))
    useful = min(saturation(b.device) // groups, keys // 128, room, 32)
    if useful > splits and b.choose("attention-splits", ["many", "few"]) == "many":
        splits = useful
    return aligned(-(-keys // splits), _TILED_KEYS)


ATTENTION = register(
    Contract(
        "attention",
        _infer,
        _reference,
        "each score's error as a sum over the width, as a relative error of its weight, plus "
        "twice the error of the sum over the keys",
    ),
    _lower,
)
