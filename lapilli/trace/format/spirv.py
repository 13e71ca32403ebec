"""What a stored SPIR-V module asks of a device, read before a driver sees it."""

import shutil
import subprocess
import zlib
from dataclasses import dataclass, field

import numpy as np

from lapilli.engine.bindings.protocol import ADDRESS_CAPABILITY, ADDRESSES_AT
from lapilli.trace.format.container import Frame

LARGEST = 16 * 2**20
_MAGIC, _HEADER_WORDS = 0x07230203, 5
_ENTRY_POINT, _CAPABILITY, _DECORATE, _MEMBER_DECORATE = 15, 17, 71, 72
_BINDING, _DESCRIPTOR_SET, _OFFSET = 33, 34, 35
_COMPUTE = 5
_MAIN = [int.from_bytes(b"main", "little"), 0]
_VALIDATOR_SECONDS = 60
# The device feature that each capability needs. Shader and GroupNonUniform need none.
_FEATURES = {
    1: None,
    9: "float16",
    11: "int64",
    61: None,
    63: "subgroup_arithmetic",
    64: "subgroup_arithmetic",
    65: "subgroup_shuffle",
    4433: "storage16",
    5116: "cooperative_bfloat16",
    5118: "cooperative_bfloat16",
    5345: "cooperative_matrix",
    5346: "cooperative_matrix",
    ADDRESS_CAPABILITY: "buffer_addresses",
    6018: "integer_dot",
    6019: "integer_dot",
    6022: "cooperative_matrix",
}


@dataclass
class Module:
    code: bytes
    features: set[str] = field(default_factory=set)
    bindings: int = 0  # one more than the highest that it declares
    push_bytes: int = 0


def load(stored: bytes | Frame) -> Module:
    """Raises ValueError for anything but a compute shader of the kind that Lapilli runs."""
    module = Module(_inflate(stored) if isinstance(stored, Frame) else stored)
    words = np.frombuffer(module.code, "<u4", len(module.code) // 4).tolist()
    if len(module.code) % 4 or len(words) < _HEADER_WORDS or words[0] != _MAGIC:
        raise ValueError("it is not SPIR-V")
    at, has_main = _HEADER_WORDS, False
    while at < len(words):
        length, opcode = divmod(words[at], 2**16)
        if not 0 < length <= len(words) - at:
            raise ValueError(f"the instruction at word {at} has a length of {length}")
        operands = words[at + 1 : at + length]
        has_main |= opcode == _ENTRY_POINT and operands[:1] + operands[2:4] == [_COMPUTE, *_MAIN]
        _note(module, opcode, operands)
        at += length
    if not has_main:
        raise ValueError("it has no compute entry point named main")
    _validate(module.code)
    return module


def _note(module: Module, opcode: int, operands: list[int]) -> None:
    if opcode == _CAPABILITY and operands:
        if feature := _FEATURES.get(operands[0], f"SPIR-V capability {operands[0]}"):
            module.features.add(feature)
    elif opcode == _DECORATE and len(operands) == 3:
        if operands[1] == _BINDING:
            module.bindings = max(module.bindings, operands[2] + 1)
        if operands[1] == _DESCRIPTOR_SET and operands[2] != 0:
            raise ValueError(f"it uses descriptor set {operands[2]}")
    elif opcode == _MEMBER_DECORATE and len(operands) == 4 and operands[2] == _OFFSET:
        # Buffer blocks have one member, so only the push block has an offset above zero.
        from_binding = operands[3] == ADDRESSES_AT and "buffer_addresses" in module.features
        if not from_binding:
            module.push_bytes = max(module.push_bytes, operands[3] + 4)


def _inflate(frame: Frame) -> bytes:
    if frame.size > LARGEST:
        raise ValueError(f"it is larger than {LARGEST} bytes")
    inflater = zlib.decompressobj()
    try:
        code = inflater.decompress(frame.read(), LARGEST)
    except zlib.error as error:
        raise ValueError(f"it does not inflate: {error}") from None
    if not inflater.eof:
        raise ValueError(f"it is cut, or inflates to more than {LARGEST} bytes")
    return code


def _validate(code: bytes) -> None:
    """A driver may crash on an invalid module, so ask Khronos's validator where there is one."""
    validator = shutil.which("spirv-val")
    if validator is None:
        return
    try:
        run = subprocess.run(
            [validator, "-"], input=code, capture_output=True, timeout=_VALIDATOR_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ValueError(f"spirv-val could not judge it: {error}") from None
    complaint = run.stderr.decode(errors="replace").strip().partition("\n")[0]
    # One that predates a capability cannot speak for a module that uses it.
    if run.returncode and "Invalid capability operand" not in complaint:
        raise ValueError(f"spirv-val refuses it: {complaint}")
