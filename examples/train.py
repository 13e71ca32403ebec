"""Train a small convolutional net on handwritten digits. It needs `pip install scikit-learn`."""

import numpy as np
from sklearn.datasets import load_digits

import lapilli as lp
from lapilli import nn, ops

EPOCHS, BATCH, HELD_OUT = 5, 64, 261


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU(), nn.MaxPool2d(2)),
        )
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10))

    def forward(self, images: lp.Matrix) -> lp.Matrix:
        return self.head(self.features(images).reshape(len(images), -1))


def loss_of(model: Net, images: lp.Matrix, labels: lp.Matrix) -> lp.Matrix:
    return ops.cross_entropy(model(images), labels)


def main() -> None:
    digits = load_digits()  # 1,797 scans of 8 by 8 pixels, from the UCI Machine Learning Repository
    images, labels = lp.matrix(digits.images[:, None] / 16), lp.matrix(digits.target)
    model = Net()
    optimizer = lp.optim.AdamW(model, lr=5e-3)

    @lp.capture
    def step(rows: lp.Matrix) -> lp.Matrix:
        loss, grads = lp.value_and_grad(loss_of)(model, images[rows], labels[rows])
        optimizer.step(lp.optim.clip_grad_norm(grads, 1.0)[0])
        return loss

    for epoch in range(1, EPOCHS + 1):
        batches = lp.matrix(np.random.permutation(len(images) - HELD_OUT).reshape(-1, BATCH))
        loss = ops.stack([step(rows) for rows in batches]).mean()
        optimizer.lr *= 0.7
        print(f"epoch {epoch}: loss {loss:.3f}")
    guesses = model.eval()(images[-HELD_OUT:]).argmax(axis=1)
    print(f"held-out digits read rightly: {(guesses == labels[-HELD_OUT:]).sum()} of {HELD_OUT}")


if __name__ == "__main__":
    main()
