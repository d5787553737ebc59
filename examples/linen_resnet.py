"""An existing Linen ResNet with BatchNorm, moved onto four devices. The model is unchanged.

JAX_NUM_CPU_DEVICES=4 python examples/linen_resnet.py
"""

import jax
import numpy as np
import optax
from flax import linen as nn

import zerojax


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        def convolve(x):
            return nn.BatchNorm(not train, momentum=0.8)(nn.Conv(16, (3, 3), use_bias=False)(x))

        x = nn.relu(convolve(x))
        x = nn.relu(x + convolve(nn.relu(convolve(x))))
        return nn.Dense(3, name="classes")(x.mean((1, 2)))


def loss_fn(variables, batch, key):
    logits, updated = ResNet().apply(variables, batch["image"], train=True, mutable=["batch_stats"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return zerojax.Loss(total=losses.sum(), count=len(losses), state=updated)


def eval_fn(variables, batch, key):
    logits = ResNet().apply(variables, batch["image"], train=False)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
    return loss, {"accuracy": (logits.argmax(-1) == batch["label"]).mean()}


def pictures(seed):
    """Noise that is a little brighter in the channel of its label."""
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=32)
    return {"image": random.normal(size=(32, 8, 8, 3)) + np.eye(3)[labels, None, None], "label": labels}


def build():
    return ResNet().init(jax.random.key(0), pictures(0)["image"], train=False)


def main():
    config = {"zero": {"stage": 3, "min_shard_size": 1024}, "optimizer": {"lr": 0.02}}
    engine = zerojax.initialize(build, loss_fn, config, eval_fn=eval_fn, devices=jax.devices()[:4])
    losses = [float(engine.step(pictures(step))["loss"]) for step in range(20)]
    print(engine.summary())  # after the first step, which finds the layers
    print(
        f"loss {losses[0]:.3f} to {losses[-1]:.3f}; held-out accuracy {engine.evaluate(pictures(99))['accuracy']:.0%}"
    )
    return losses


if __name__ == "__main__":
    main()
