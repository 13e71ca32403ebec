"""Where a family's lowering lets `ops/software/` add candidates, or size its work otherwise."""

import functools
from collections.abc import Callable
from typing import Concatenate, Generic, ParamSpec, TypeVar

from lapilli.engine.lowering.builder import Builder

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


class Overridable(Generic[Arguments, Returned]):
    """Decorates a function of a builder that is written for GPUs. `usual` is that function."""

    def __init__(self, usual: Callable[Concatenate[Builder, Arguments], Returned]) -> None:
        functools.update_wrapper(self, usual)
        self.usual = self._special = usual

    def on_processors(
        self, special: Callable[Concatenate[Builder, Arguments], Returned]
    ) -> Callable[Concatenate[Builder, Arguments], Returned]:
        """Decorates the function that takes its place on a software driver."""
        self._special = special
        return special

    def __call__(
        self, b: Builder, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Returned:
        return (self._special if b.target.processor else self.usual)(b, *args, **kwargs)
