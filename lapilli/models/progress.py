"""A progress bar on standard error, which appears only once work has taken a while."""

import sys
from typing import Any

from lapilli.base.extras import needs

_DELAY_SECONDS = 2.0
_LOG_SECONDS = 10.0


def progress_bar(unit: str, total: int | None, shown: bool | None) -> Any:
    """A tqdm bar. `shown=None` means on a terminal only; a log gets few updates."""
    with needs("models"):
        from tqdm import tqdm  # type: ignore[import-untyped,unused-ignore]
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        total=total,
        unit=f" {unit}",
        delay=_DELAY_SECONDS,
        mininterval=0.2 if on_terminal else _LOG_SECONDS,
        disable=not (on_terminal if shown is None else shown),
    )
