"""Adapting what a SPIR-V module asks of a driver's compiler, without changing its code."""

import array
import functools

_HEADER_WORDS = 5
_LOOP_MERGE, _UNROLL = 246, 1  # an opcode, and a bit of its loop control
_EXTENSION, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 10, 15, 16, 17  # opcodes
_DENORM_PRESERVE_CAPABILITY, _DENORM_PRESERVE_MODE = 4464, 4459


@functools.lru_cache(maxsize=512)
def without_unrolling(spirv: bytes) -> bytes:
    words, at = array.array("I", spirv), _HEADER_WORDS
    while at < len(words):
        if words[at] & 0xFFFF == _LOOP_MERGE:
            words[at + 3] &= ~_UNROLL
        at += words[at] >> 16
    return words.tobytes()


@functools.lru_cache(maxsize=512)
def keeping_denormals(spirv: bytes) -> bytes:
    """The module with `DenormPreserve 16`, without which a driver may flush tiny float16 values.

    Most of the scales in a real Q6_K weight are that small.
    """
    words, at = array.array("I", spirv), _HEADER_WORDS
    while words[at] & 0xFFFF == _CAPABILITY:
        at += 2
    extensions_at = at
    while words[at] & 0xFFFF != _ENTRY_POINT:
        at += words[at] >> 16
    function, modes_at = words[at + 2], at + (words[at] >> 16)
    words[modes_at:modes_at] = _instruction(_EXECUTION_MODE, function, _DENORM_PRESERVE_MODE, 16)
    capability = _instruction(_CAPABILITY, _DENORM_PRESERVE_CAPABILITY)
    extension = _instruction(_EXTENSION, *array.array("I", b"SPV_KHR_float_controls\0\0"))
    words[extensions_at:extensions_at] = capability + extension
    return words.tobytes()


def _instruction(opcode: int, *operands: int) -> "array.array[int]":
    return array.array("I", [((1 + len(operands)) << 16) | opcode, *operands])
