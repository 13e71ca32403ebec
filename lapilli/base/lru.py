"""A mapping of bounded size."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


class Lru(Generic[Key, Item]):
    """Keeps the `capacity` entries that were used last. The caller does the locking."""

    def __init__(self, capacity: int, evicted: Callable[[Key], None] | None = None) -> None:
        self._capacity = capacity
        self._evicted = evicted
        self._entries: OrderedDict[Key, Item] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Key) -> Item | None:
        item = self._entries.get(key)
        if item is not None:
            self._entries.move_to_end(key)
        return item

    def put(self, key: Key, item: Item) -> Item:
        self._entries[key] = item
        if len(self._entries) > self._capacity:
            oldest, _ = self._entries.popitem(last=False)
            if self._evicted:
                self._evicted(oldest)
        return item

    def discard(self, unwanted: Callable[[Key], bool]) -> None:
        for key in [key for key in self._entries if unwanted(key)]:
            del self._entries[key]

    def items(self) -> list[tuple[Key, Item]]:
        return list(self._entries.items())

    def clear(self) -> None:
        self._entries.clear()
