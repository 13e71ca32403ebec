"""The direct binding: Vulkan's C API through cffi, with no compiled code of our own."""

from lapilli.engine.bindings.direct.binding import DirectBinding

__all__ = ["DirectBinding"]
