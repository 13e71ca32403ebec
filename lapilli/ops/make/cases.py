"""Cases of the ops that make a matrix. Each takes its shape, type and engine from an input."""

from math import inf
from typing import Any

from lapilli.engine.call import apply
from lapilli.engine.contract import REGISTRY
from lapilli.engine.matrix import Matrix
from lapilli.ops.case import Case, Input


def _like(name: str, like: Input, **keywords: Any) -> Case:
    def call(x: Matrix, **given: Any) -> Any:
        op = REGISTRY[name]
        scalars = {key: given.pop(key) for key in op.contract.scalars}
        attributes = {"shape": x.shape, "dtype": x.dtype.name, **given}
        return apply(op, (), attributes, scalars, engine=x.engine)[0]

    return Case(name, like, call=call, **keywords)


CASES = [
    Case("full_like", Input((3, 7), "bfloat16"), -inf),
    Case("full_like", Input((3, 8), "int32"), -7),
    _like("arange", Input((1001,), "int32"), start=2**31 - 1, step=-3000001),
    _like("arange", Input((1000,)), start=-1.5, step=0.01),
    _like("uniform", Input((31, 33)), low=-1.0, high=3.0, seed=2**63 + 5),
    _like("normal", Input((1001,)), loc=1.0, scale=2.0, seed=7),
]
