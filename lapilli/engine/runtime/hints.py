"""Taking out of a shader the hints that a driver cannot be trusted with."""

import array
import functools

_HEADER_WORDS = 5
_LOOP_MERGE, _UNROLL = 246, 1  # an opcode, and a bit of its loop control


@functools.lru_cache(maxsize=512)
def without_unrolling(spirv: bytes) -> bytes:
    words, at = array.array("I", spirv), _HEADER_WORDS
    while at < len(words):
        if words[at] & 0xFFFF == _LOOP_MERGE:
            words[at + 3] &= ~_UNROLL
        at += words[at] >> 16
    return words.tobytes()
