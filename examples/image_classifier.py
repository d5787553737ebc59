"""An image classifier as a task for the trainer, which adds resuming, several hosts, logs and checkpoints.

python -m zerojax.train --task examples/image_classifier.py:task configs/classifier.yaml task.width=32
"""

import numpy as np
import optax
from flax import nnx

import zerojax
from zerojax.train import train

SHAPES = ("disc", "ring", "square", "cross")


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.convolve = nnx.Conv(width, width, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.8, rngs=rngs)

    def __call__(self, x):
        return x + nnx.relu(self.norm(self.convolve(x)))


class Classifier(nnx.Module):
    def __init__(self, width, depth, rngs):
        self.stem = nnx.Conv(1, width, (4, 4), strides=2, rngs=rngs)
        self.blocks = nnx.List(Block(width, rngs) for _ in range(depth))
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, len(SHAPES), rngs=rngs)

    def __call__(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        return self.head(self.dropout(x.mean((1, 2))))


def loss_fn(model, batch, key):
    logits = model(batch["image"])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
    return loss, {"accuracy": (logits.argmax(-1) == batch["label"]).mean()}


class Drawings:
    """Noisy pictures of shapes. A data set of your own would read a file in `__getitem__`."""

    def __init__(self, count, seed):
        self.count, self.seed = count, seed

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        random = np.random.default_rng([self.seed, index])
        label, size = random.integers(len(SHAPES)), random.uniform(4, 6)
        x, y = np.abs(np.mgrid[:16, :16] - random.uniform(6, 9, size=(2, 1, 1)))
        radius, edge = np.hypot(x, y), np.maximum(x, y)
        ink = [radius < size, abs(radius - size) < 1, abs(edge - size) < 1, (np.minimum(x, y) < 1) & (edge < size)]
        image = ink[label] + random.normal(0, 0.2, size=(16, 16))
        return {"image": np.float32(image[..., None]), "label": label}


def flip(record, rng):
    return record | {"image": record["image"][:, ::-1]} if rng.random() < 0.5 else record


def task(config, width: int = 16, depth: int = 2, images: int = 1024):
    """`task.width`, `task.depth` and `task.images` are this task's own settings."""
    return zerojax.Task(
        lambda: Classifier(width, depth, nnx.Rngs(config.seed)),
        loss_fn,
        Drawings(images, seed=0),
        eval_data=Drawings(101, seed=1),
        augment=flip,
    )


def main():
    metrics = []
    train("classifier", task=task, loggers=[lambda step, values: metrics.append(values)])
    return [values["eval/loss"] for values in metrics if "eval/loss" in values]


if __name__ == "__main__":
    main()
