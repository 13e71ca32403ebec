"""Turning the many ways in which files hold experts into the stacks of `experts.ExpertStack`."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

import lapilli as lp
from lapilli.engine.dtypes import Array
from lapilli.io.checkpoint import Checkpoint
from lapilli.io.stored import StoredTensor
from lapilli.models.experts import ExpertsConfig

_ONE_EXPERT = re.compile(r"(.*\.experts\.)(\d{1,6})\.((?:gate|up|down)_proj\.weight)")
_STACKED = re.compile(r"(.*\.experts\.)(gate_up|gate|up|down)_proj(?:[._](weight|bias|blocks))?")
_MXFP4_BLOCK = 32  # weights


def gguf_names(experts: str = "mlp.experts", router: str = "mlp.gate") -> dict[str, str]:
    """Return the replacements that lead from GGUF's names to these paths within a layer."""
    return {
        r"\.ffn_gate_inp\.": f".{router}.",
        r"\.ffn_(gate_up|gate|up|down)_exps\.": rf".{experts}.\1_proj.",
        r"\.ffn_gate_inp_shexp\.": ".mlp.shared_expert_gate.",
        r"\.ffn_(gate|up|down)_shexp\.": r".mlp.shared_expert.\1_proj.",
    }


GGUF_NAMES = gguf_names()


class _Experts(NamedTuple):
    """A weight or a bias of all the experts, which is read one expert at a time."""

    name: str  # in its file
    type: str
    shape: tuple[int, ...]  # of one expert's
    read: Callable[[int], Array]

    def rows(self, rows: slice) -> "_Experts":
        shape = (len(range(self.shape[0])[rows]), *self.shape[1:])
        return self._replace(shape=shape, read=lambda expert: self.read(expert)[rows])

    def stacked(self, count: int) -> StoredTensor:
        each = self.shape[0]

        def read_rows(start: int, end: int) -> Array:
            result = None
            for expert in range(start // each, (end - 1) // each + 1):
                first = max(start, expert * each)
                part = self.read(expert)[first - expert * each : end - expert * each]
                if result is None:
                    result = np.empty((end - start, *part.shape[1:]), part.dtype)
                result[first - start :][: len(part)] = part
            assert result is not None
            return result

        return StoredTensor(self.name, self.type, (count * each, *self.shape[1:]), read_rows)


def stack_experts(
    tensors: Checkpoint, config: ExpertsConfig, *, interleaved: bool = False
) -> Checkpoint:
    """Give each module named `experts` its gate, up and down projections as stacks of rows.

    A file may have a tensor for each expert or one for all, with the gate and up fused or apart.
    `interleaved` is for gpt-oss's folders, where the gate's and up's outputs alternate, and where
    weights are `[experts, in, out]` unless they are in MXFP4.
    """
    stacks = dict(_from_each_expert(tensors, config))
    used = {name for name in tensors if _ONE_EXPERT.fullmatch(name)}
    result = []
    for name, tensor in tensors.items():
        if not (match := _STACKED.fullmatch(name)):
            continue
        module, projection, kind = match.groups("weight")
        shape = _shape_of(projection, config)[: 1 if kind == "bias" else 2]
        used.add(name)
        if kind == "blocks":
            scales, kind = name.removesuffix("blocks") + "scales", "weight"
            used.add(scales)
            experts = _from_mxfp4(tensors, name, scales, (config.num_experts, *shape))
        else:
            experts = _from_one_tensor(tensors, tensor, config.num_experts, shape, interleaved)
        parts = _gate_and_up(experts, interleaved) if projection == "gate_up" else None
        for part, each in (parts or {projection: experts}).items():
            result.append((f"{module}{part}_proj.{kind}", each.stacked(config.num_experts)))
    result += [(name, experts.stacked(config.num_experts)) for name, experts in stacks.items()]
    others = [(name, tensor) for name, tensor in tensors.items() if name not in used]
    stacked = Checkpoint(tensors.origin, [*others, *result], tensors.metadata)
    return stacked.transformed(r"\.shared_expert_gate\.weight$", _as_one_row)


def _shape_of(projection: str, config: ExpertsConfig) -> tuple[int, ...]:
    if projection == "down":
        return config.hidden_size, config.intermediate_size
    return (2 if projection == "gate_up" else 1) * config.intermediate_size, config.hidden_size


def _check_shape(tensors: Checkpoint, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise lp.FormatError(
            f"{tensors.origin}: {tensor.name} has the shape {list(tensor.shape)}, but the model "
            f"needs {list(shape)}"
        )


def _from_each_expert(tensors: Checkpoint, config: ExpertsConfig) -> Iterator[tuple[str, _Experts]]:
    """Yield the stacks, by name, of the tensors that are named as `experts.7.up_proj.weight`."""
    groups: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if match := _ONE_EXPERT.fullmatch(name):
            groups[match[1] + match[3]][match[2]] = tensor
    for name, parts in groups.items():
        count = config.num_experts
        if len(parts) != count or parts.keys() != set(map(str, range(count))):
            raise lp.FormatError(
                f"{tensors.origin} has {name} for the experts {', '.join(parts):.80}, but the "
                f"model needs it for 0 to {count - 1}"
            )
        shape = _shape_of(name.split(".")[-2].removesuffix("_proj"), config)
        for part in parts.values():
            _check_shape(tensors, part, shape)
        yield name, _joined(parts, shape)


def _joined(parts: Mapping[str, StoredTensor], shape: tuple[int, ...]) -> _Experts:
    name, type = parts["0"].name, parts["0"].type
    if all(part.type == type for part in parts.values()):
        return _Experts(name, type, shape, lambda expert: parts[str(expert)].read())
    return _Experts(name, "float32", shape, lambda expert: parts[str(expert)].read_floats())


def _from_one_tensor(
    tensors: Checkpoint, tensor: StoredTensor, count: int, shape: tuple[int, ...], transposed: bool
) -> _Experts:
    _check_shape(tensors, tensor, (count, *(shape[::-1] if transposed else shape)))

    def read(expert: int) -> Array:
        values: Array = tensor.read_rows(expert, expert + 1)[0]
        return values.T if transposed else values

    return _Experts(tensor.name, tensor.type, shape, read)


def _from_mxfp4(
    tensors: Checkpoint, blocks_name: str, scales_name: str, shape: tuple[int, ...]
) -> _Experts:
    """Join transformers' tensors of 4-bit codes and of exponents into GGUF's MXFP4 blocks."""
    blocks, scales = tensors[blocks_name], tensors.require(scales_name, 3)
    count, rows, width = shape
    _check_shape(tensors, blocks, (count, rows, width // _MXFP4_BLOCK, _MXFP4_BLOCK // 2))
    _check_shape(tensors, scales, blocks.shape[:3])
    if {blocks.type, scales.type} != {"uint8"} or width % _MXFP4_BLOCK:
        raise lp.FormatError(
            f"{tensors.origin}: {blocks.name} and its scales are {blocks.type} and {scales.type}, "
            f"for rows of {width}; MXFP4 needs uint8, and rows of a multiple of {_MXFP4_BLOCK}"
        )

    def read(expert: int) -> Array:
        pairs, exponents = (t.read_rows(expert, expert + 1)[0] for t in (blocks, scales))
        # Byte j holds weights 2j and 2j + 1 in transformers, but j and j + 16 in GGUF.
        first, second = pairs[..., :8], pairs[..., 8:]
        result = np.empty((*exponents.shape, 17), np.uint8)
        result[..., 0] = exponents
        result[..., 1::2] = (first & 0x0F) | (second << 4)
        result[..., 2::2] = (first >> 4) | (second & 0xF0)
        return result.reshape(rows, -1)

    return _Experts(blocks.name, "mxfp4", (rows, width), read)


def _gate_and_up(fused: _Experts, interleaved: bool) -> dict[str, _Experts]:
    half = fused.shape[0] // 2
    gate, up = np.s_[0::2, 1::2] if interleaved else np.s_[:half, half:]
    return {"gate": fused.rows(gate), "up": fused.rows(up)}


def _as_one_row(tensor: StoredTensor) -> StoredTensor:
    """GGUF drops the first axis of the shared expert's gate, which is `[1, hidden_size]`."""
    if len(tensor.shape) != 1:
        return tensor
    return tensor.mapped(lambda values: values[None], (1, *tensor.shape))
