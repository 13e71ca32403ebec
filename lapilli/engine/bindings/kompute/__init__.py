"""The Kompute binding."""

from lapilli.engine.bindings.kompute.binding import KomputeBinding

__all__ = ["KomputeBinding"]
