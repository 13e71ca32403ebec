"""The `LAPILLI_*` environment variables, read when they are needed."""

import os
from pathlib import Path

import platformdirs

from lapilli.base.errors import ArgumentError


def text(name: str) -> str | None:
    """The value of `LAPILLI_<name>`, or None where it is unset or blank."""
    return os.environ.get(f"LAPILLI_{name}", "").strip() or None


def choice(name: str, options: tuple[str, ...]) -> str:
    """One of `options`; the first is the default."""
    value = (text(name) or options[0]).lower()
    if value not in options:
        raise ArgumentError(f"LAPILLI_{name} is {value!r}; expected one of {', '.join(options)}")
    return value


def flag(name: str, *, default: bool = False) -> bool:
    if text(name) is None:
        return default
    return choice(name, ("0", "1", "false", "true", "off", "on")) in ("1", "true", "on")


def megabytes(name: str) -> int | None:
    """A size given in MiB, as bytes."""
    value = text(name)
    if value is None:
        return None
    try:
        size = int(float(value) * 2**20)
    except (ValueError, OverflowError):
        size = 0
    if size <= 0:
        raise ArgumentError(f"LAPILLI_{name} is {value!r}; expected a positive number of MiB")
    return size


def cache_dir() -> Path:
    """Where compiled shaders, pipelines and tuning results live. It need not exist."""
    folder = text("CACHE_DIR") or platformdirs.user_cache_dir("lapilli", appauthor=False)
    return Path(os.path.expanduser(folder))
