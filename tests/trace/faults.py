"""Kernels broken on purpose, below the record: the trace sees a card that computes wrongly."""

import struct
from contextlib import contextmanager
from dataclasses import replace

from lapilli.engine.lowering.kernel import Kernel, Variant


def _with_push(step, change):
    kinds = step.variant.kernel.interface.push
    layout = "<" + "".join("f" if kind == "float" else "I" for kind in kinds.values())
    values = dict(zip(kinds, struct.unpack(layout, step.push), strict=True))
    changed = values | change(values)
    assert changed.keys() == values.keys()
    assert changed != values
    return replace(step, push=struct.pack(layout, *changed.values()), scalars=())


def wrong_constant(name, value):
    return lambda step: _with_push(step, lambda push: {name: value})


def swapped_index(first, second):
    """The kernel steps along each of two axes by the other's stride."""
    return lambda step: _with_push(step, lambda push: {first: push[second], second: push[first]})


def dropped_tail(step):
    count, height, depth = step.workgroups
    assert count > 1
    return replace(step, workgroups=(count - 1, height, depth))


def one_percent(step):
    kernel, exact = step.variant.kernel, "return floatBitsToUint(v);"
    assert kernel.text.count(exact) == 1
    source = kernel.text.replace(exact, "return floatBitsToUint(v * 1.01);")
    return replace(step, variant=Variant(Kernel(kernel.name, source), step.variant.defines))


@contextmanager
def broken(engine, fault, *, contract=None, index=None, when=None):
    """Spoil the last dispatch of each op of a contract, of the index-th op, or `when(recipe)`."""
    runtime, launched = engine._runtime, []
    launch = runtime.launch

    def spoiled(recipe, *arguments, **keywords):
        chosen = recipe.op.contract.name == contract or len(launched) == index
        if chosen or (when and when(recipe)):
            recipe = replace(
                recipe, steps=(*recipe.steps[:-1], fault(recipe.steps[-1])), ready=False
            )
        launched.append(recipe)
        launch(recipe, *arguments, **keywords)

    runtime.launch = spoiled
    try:
        yield
    finally:
        del runtime.launch


WRONG_EPS = wrong_constant("eps", 0.05)
