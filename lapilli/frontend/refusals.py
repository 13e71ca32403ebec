"""Everything in a model that cannot be run, gathered into one message."""

from lapilli.base.errors import UnsupportedError

_LISTED = 2  # users named for each cause


class Refusals:
    def __init__(self, model: str) -> None:
        self._model = model
        self._users: dict[str, dict[str, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._users)

    def add(self, cause: str, user: str) -> None:
        self._users.setdefault(cause, {})[user] = None

    def __str__(self) -> str:
        lines = [f"  {cause}: {_listing(list(users))}" for cause, users in self._users.items()]
        return "\n".join([f"{self._model} uses what Lapilli does not support:", *lines])

    def raise_any(self) -> None:
        if self._users:
            raise UnsupportedError(str(self))


def _listing(users: list[str]) -> str:
    more = ", ..." if len(users) > _LISTED else ""
    return f"{', '.join(map(repr, users[:_LISTED]))}{more} ({len(users)} in all)"
