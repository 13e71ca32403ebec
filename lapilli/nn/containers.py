"""Modules that hold a numbered row of others."""

from collections.abc import Iterable, Iterator, Mapping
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
        if not isinstance(module, Module):
            kind = f"{type(module).__module__}.{type(module).__name__}"
            raise DTypeError(f"{type(self).__name__}: expected a lapilli.nn.Module, got a {kind}")
        setattr(self, name, module)


class ModuleList(_Row[Child]):
    """A list of modules, whose paths are their indices."""

    def __init__(self, modules: Iterable[Child] | None = None) -> None:
        self.extend(modules or ())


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
