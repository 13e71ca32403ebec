"""Train a small classifier with Lapilli's backward ops.

Lapilli has no automatic differentiation, so the backward pass is written out: it is the forward
pass in reverse, one op for each. Run it with `python examples/train.py`.
"""

import numpy as np

import lapilli as lp
from lapilli import ops

CLASSES, HIDDEN = 3, 32
LEARNING_RATE = 0.3


def spirals(points=384):
    """Points on three interleaved arms, and a one-hot row for each point's arm."""
    arm, radius = np.arange(points) % CLASSES, np.linspace(0.1, 1, points)
    angle = 2 * np.pi * arm / CLASSES + 4 * radius + np.random.default_rng(0).normal(0, 0.2, points)
    x = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return x.astype(np.float32), np.eye(CLASSES, dtype=np.float32)[arm]


def initial_parameters():
    random = np.random.default_rng(1)
    parameters = {
        "hidden.weight": random.normal(0, 1, (HIDDEN, 2)),
        "hidden.bias": random.normal(0, 0.5, HIDDEN),
        "norm.weight": np.ones(HIDDEN),
        "norm.bias": np.zeros(HIDDEN),
        "output.weight": random.normal(0, HIDDEN**-0.5, (CLASSES, HIDDEN)),
        "output.bias": np.zeros(CLASSES),
    }
    return {name: array.astype(np.float32) for name, array in parameters.items()}


def step(parameters, x, targets):
    """One step of gradient descent on the cross-entropy. Gives the loss before the step."""
    p, grads = parameters, {}
    hidden = ops.linear(x, p["hidden.weight"], p["hidden.bias"])
    normal, mean, rstd = ops.layer_norm_with_stats(hidden, p["norm.weight"], p["norm.bias"])
    active = ops.relu(normal)
    probabilities = ops.softmax(ops.linear(active, p["output.weight"], p["output.bias"]))
    loss = -ops.mean(ops.log(ops.sum(probabilities * targets, axis=1)))

    grad = (probabilities - targets) / len(x)
    grad, grads["output.weight"], grads["output.bias"] = ops.linear_backward(
        active, p["output.weight"], grad
    )
    grad = ops.where(normal > 0, grad, 0)
    grad, grads["norm.weight"], grads["norm.bias"] = ops.layer_norm_backward(
        hidden, p["norm.weight"], grad, mean, rstd
    )
    # The data needs no gradient, and the mask saves computing one.
    _, grads["hidden.weight"], grads["hidden.bias"] = ops.linear_backward(
        x, p["hidden.weight"], grad, output_mask=(False, True, True)
    )

    for name, parameter in parameters.items():
        parameter.assign(parameter - LEARNING_RATE * grads[name])
    return loss


def train(engine, steps):
    """Yields the loss at each step."""
    x, targets = map(engine.matrix, spirals())
    parameters = {name: engine.matrix(array) for name, array in initial_parameters().items()}
    for _ in range(steps):
        yield float(step(parameters, x, targets))


if __name__ == "__main__":
    with lp.Engine() as engine:
        for number, loss in enumerate(train(engine, 201)):
            if number % 20 == 0:
                print(f"step {number:3}  loss {loss:.4f}")
