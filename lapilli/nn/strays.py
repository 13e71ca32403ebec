"""Finding weights and layers that a module holds where its tree would overlook them."""

import collections
import sys
from collections.abc import Iterator
from typing import Any

CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)


def pytorch_kinds() -> tuple[type, ...]:
    """PyTorch's classes of modules and parameters. A program that has not imported it has none."""
    nn = sys.modules.get("torch.nn")
    return tuple([getattr(nn, name) for name in ("Module", "Parameter") if hasattr(nn, name)])


def find_in(container: Any, kinds: tuple[type, ...]) -> Iterator[Any]:
    """The instances of `kinds` in a container, at any depth."""
    pending, seen, sought = [container], {id(container)}, (*kinds, *CONTAINERS)
    for holder in pending:
        items = holder.values() if isinstance(holder, dict) else holder
        if not any(issubclass(kind, sought) for kind in set(map(type, items))):
            continue  # so that a long list of numbers or words costs little
        for item in items:
            if isinstance(item, kinds):
                yield item
            elif isinstance(item, CONTAINERS) and id(item) not in seen:
                seen.add(id(item))
                pending.append(item)
