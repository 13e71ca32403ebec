"""A lowered op: dispatches over numbered slots, ready to be bound to buffers.

The slots are the op's inputs, then its outputs, then the recipe's `extras`. Slot -1 is a small
buffer that stands in for absent inputs.
"""

import struct
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lapilli.engine.contract import Arithmetic, Op
from lapilli.engine.layout import Layout
from lapilli.engine.lowering.kernel import Variant


class Scalar(NamedTuple):
    """A push constant that each call fills with `encode(its scalar of this name)`."""

    name: str
    encode: Callable[[Any], int]


class Extra(NamedTuple):
    """A buffer that a lowering asked for.

    A "temporary" lasts for one call. A "packed" one is computed from the inputs in `sources`, and
    is kept until one of those is written. "fault" is where kernels report a bad index.
    """

    kind: str
    nbytes: int
    tag: Hashable = None
    sources: tuple[int, ...] = ()
    part: Hashable = None  # which elements of its first source it stands for


@dataclass(frozen=True, eq=False)
class Dispatch:
    """One run of a kernel, over a recipe's slots."""

    variant: Variant
    constants: tuple[int, ...]
    slots: tuple[int, ...]  # one for each binding
    present: tuple[bool, ...]  # false where a binding is only filled to satisfy Vulkan
    windows: tuple[int, ...]  # the byte at which each binding starts; empty if all are zero
    writes: tuple[bool, ...]
    push: bytes
    scalars: tuple[tuple[int, Scalar], ...]  # by byte offset into `push`
    workgroups: tuple[int, int, int]
    cost: float  # floating-point operations, with memory traffic counted as some
    flops: float = 0.0  # the arithmetic alone
    subgroup_size: int = 0  # the kernel relies on full subgroups of this size
    packs: int | None = None  # the packed slot that it fills; skipped while that is fresh
    spirv: bytes | None = field(default=None, repr=False)  # a trace's, in the variant's place

    def push_bytes(self, scalars: Mapping[str, Any]) -> bytes:
        push = bytearray(self.push)
        for place, scalar in self.scalars:
            struct.pack_into("<I", push, place, scalar.encode(scalars[scalar.name]) & 0xFFFFFFFF)
        return bytes(push)


@dataclass(frozen=True, eq=False)
class Recipe:
    op: Op
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout | None, ...]
    attributes: Mapping[str, Any]
    dispatches: tuple[Dispatch, ...]
    extras: tuple[Extra, ...]
    choices: Mapping[str, str]  # what was picked at each of the lowering's choices
    options: Mapping[str, tuple[str, ...]]  # what could have been, the default first
    output_bytes: tuple[int, ...]
    arithmetic: Arithmetic = field(default_factory=dict)

    @property
    def lowering(self) -> str:
        """The choices as text, such as "gemm=register-32x6"."""
        return ",".join(f"{key}={option}" for key, option in self.choices.items())

    @property
    def has_alternatives(self) -> bool:
        return any(len(options) > 1 for options in self.options.values())

    @property
    def shader_folders(self) -> set[str]:
        return {d.variant.kernel.file.partition("/")[0] for d in self.dispatches}

    @property
    def scratch_bytes(self) -> int:
        return sum(extra.nbytes for extra in self.extras if extra.kind != "fault")
