"""Cases of the optimisers' steps: a first one, and later ones, with each of the options."""

from typing import Any

from lapilli.engine.call import apply
from lapilli.engine.contract import REGISTRY
from lapilli.engine.matrix import Matrix
from lapilli.ops.case import Case, Input

_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd_step": {"momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0, "nesterov": False},
    "adamw_step": {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01},
}


def _step(op: str, grad: Input, step: int, *state: Input | None, **options: Any) -> Case:
    def call(*inputs: Matrix | None, **attributes: Any) -> tuple[Matrix, ...]:
        return apply(REGISTRY[op], inputs, attributes)

    schedule = Input((2,), values=[0.1, step])
    attributes = {"maximize": False, **_DEFAULTS[op], **options}
    return Case(op, Input(grad.shape), grad, schedule, *state, call=call, **attributes)


_ODD, _QUADS = (7, 43), (8, 40)
CASES = [
    _step("sgd_step", Input(_ODD, "bfloat16", "transposed"), 2, None, maximize=True),
    _step("sgd_step", Input(_QUADS), 1, Input(_QUADS), momentum=0.9, dampening=0.5),
    _step("sgd_step", Input(_ODD), 5, Input(_ODD), momentum=0.9, nesterov=True, weight_decay=0.1),
    _step("adamw_step", Input(_QUADS), 1, Input(_QUADS), Input(_QUADS, low=0), None),
    _step(
        "adamw_step",
        Input(_ODD, "float16", "offset"),
        700,
        Input(_ODD),
        Input(_ODD, low=0),
        Input(_ODD, low=0),
        betas=(0.0, 0.95),
        maximize=True,
    ),
]
