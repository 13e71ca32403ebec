"""Kernels broken on purpose, below the record: the trace sees a card that computes wrongly."""

import struct
from contextlib import contextmanager
from dataclasses import replace

from lapilli.engine.lowering.kernel import Kernel, Variant


def _with_push(dispatch, change):
    kinds = dispatch.variant.kernel.interface.push
    layout = "<" + "".join("f" if kind == "float" else "I" for kind in kinds.values())
    values = dict(zip(kinds, struct.unpack(layout, dispatch.push), strict=True))
    changed = values | change(values)
    assert changed.keys() == values.keys()
    assert changed != values
    return replace(dispatch, push=struct.pack(layout, *changed.values()), scalars=())


def wrong_constant(name, value):
    return lambda dispatch: _with_push(dispatch, lambda push: {name: value})


def swapped_index(first, second):
    """The kernel steps along each of two axes by the other's stride."""
    return lambda dispatch: _with_push(
        dispatch, lambda push: {first: push[second], second: push[first]}
    )


def dropped_tail(dispatch):
    count, height, depth = dispatch.workgroups
    assert count > 1
    return replace(dispatch, workgroups=(count - 1, height, depth))


def one_percent(dispatch):
    kernel, exact = dispatch.variant.kernel, "return floatBitsToUint(v);"
    assert kernel.text.count(exact) == 1
    source = kernel.text.replace(exact, "return floatBitsToUint(v * 1.01);")
    return replace(
        dispatch, variant=Variant(Kernel(kernel.name, source=source), dispatch.variant.defines)
    )


@contextmanager
def broken(engine, fault, *, contract=None, index=None, when=None):
    """Spoil the last dispatch of each op of a contract, of the index-th op, or `when(recipe)`."""
    runtime, launched = engine._runtime, []
    launch = runtime.launch

    def spoiled(recipe, *arguments, **keywords):
        chosen = recipe.op.contract.name == contract or len(launched) == index
        if chosen or (when and when(recipe)):
            recipe = replace(
                recipe, dispatches=(*recipe.dispatches[:-1], fault(recipe.dispatches[-1]))
            )
        launched.append(recipe)
        launch(recipe, *arguments, **keywords)

    runtime.launch = spoiled
    try:
        yield
    finally:
        del runtime.launch


WRONG_EPS = wrong_constant("eps", 0.05)
