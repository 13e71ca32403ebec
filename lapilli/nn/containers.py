"""Modules that hold others by number or by name."""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Generic, Self, TypeVar, overload

from lapilli.base.errors import DTypeError, OutOfRangeError
from lapilli.nn.module import Module, share_child

Child = TypeVar("Child", bound=Module)


class _Row(Module, Generic[Child]):
    def append(self, module: Child) -> Self:
        self._put(str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Child]) -> Self:
        for module in list(modules):
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(self._names())

    def __iter__(self) -> Iterator[Child]:
        return (getattr(self, name) for name in self._names())

    @overload
    def __getitem__(self, index: int) -> Child: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return getattr(self, self._name(index))
        part = type(self)()
        part.training = self.training
        for place, name in enumerate(self._names()[index]):
            kept = name if isinstance(self, Sequential) else str(place)  # as in PyTorch
            share_child(part, kept, getattr(self, name))
        return part

    def __setitem__(self, index: int, module: Child) -> None:
        self._put(self._name(index), module)

    def _names(self) -> list[str]:
        return [name for name, _ in self.named_children()]

    def _name(self, index: int) -> str:
        names = self._names()
        if not -len(names) <= index < len(names):
            raise OutOfRangeError(f"{type(self).__name__} has {len(names)} modules, so no {index}")
        return names[index]

    def _put(self, name: str, module: Child) -> None:
        _add(self, name, module)


class ModuleList(_Row[Child]):
    """A list of modules, whose paths are their indices."""

    def __init__(self, modules: Iterable[Child] | None = None) -> None:
        self.extend(modules or ())


class ModuleDict(Module, Generic[Child]):
    """A dict of modules, whose paths are their keys."""

    def __init__(
        self, modules: Mapping[str, Child] | Iterable[tuple[str, Child]] | None = None
    ) -> None:
        self.update(modules or ())

    def update(self, modules: Mapping[str, Child] | Iterable[tuple[str, Child]]) -> None:
        for key, module in dict(modules).items():
            self[key] = module

    def keys(self) -> KeysView[str]:
        return self._by_key().keys()

    def values(self) -> ValuesView[Child]:
        return self._by_key().values()

    def items(self) -> ItemsView[str, Child]:
        return self._by_key().items()

    def pop(self, key: str) -> Child:
        module = self[key]
        delattr(self, key)
        return module

    def __getitem__(self, key: str) -> Child:
        return self._by_key()[key]

    def __setitem__(self, key: str, module: Child) -> None:
        _add(self, key, module)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_key())

    def __len__(self) -> int:
        return len(self._by_key())

    def _by_key(self) -> dict[str, Child]:
        return {key: getattr(self, key) for key, _ in self.named_children()}


class Sequential(_Row[Module]):
    """Modules that are called in turn, each on the result of the last. A dict gives them names."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        for each in modules:
            if isinstance(each, Mapping):
                for name, module in each.items():
                    self._put(name, module)
            else:
                self.append(each)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


def _add(container: Module, name: str, module: Module | None) -> None:
    if module is None:
        raise DTypeError(f"{type(container).__name__}: expected a module, got None; use Identity()")
    container.add_module(name, module)
