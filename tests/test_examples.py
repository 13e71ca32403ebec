"""The programs in examples/."""

import runpy

import numpy as np
import torch
import torch.nn.functional as functional

from examples import train


def pytorch_losses(steps):
    layers = torch.nn.ModuleDict(
        {
            "hidden": torch.nn.Linear(2, train.HIDDEN),
            "norm": torch.nn.LayerNorm(train.HIDDEN),
            "relu": torch.nn.ReLU(),
            "output": torch.nn.Linear(train.HIDDEN, train.CLASSES),
        }
    )
    layers.load_state_dict({k: torch.tensor(v) for k, v in train.initial_parameters().items()})
    network = torch.nn.Sequential(*layers.values()).double()
    optimizer = torch.optim.SGD(network.parameters(), train.LEARNING_RATE)
    x, targets = (torch.tensor(array).double() for array in train.spirals())
    for _ in range(steps):
        optimizer.zero_grad()
        loss = functional.cross_entropy(network(x), targets)
        loss.backward()
        optimizer.step()
        yield loss.item()


def test_training_follows_pytorch_step_by_step(engine):
    np.testing.assert_allclose(list(train.train(engine, 30)), list(pytorch_losses(30)), rtol=1e-4)


def test_the_script_learns(capsys):
    runpy.run_path(train.__file__, run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 4
