"""Trains a GAN on two engines. Each step gives one engine the other's model, which stays sharded."""

import jax
import numpy as np
from flax import nnx

import zerojax

ROWS, MEAN, SPREAD = 128, np.array([2.0, -1.0]), 0.5


def mlp(inputs, outputs, seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(inputs, 32, rngs=rngs), nnx.leaky_relu, nnx.Linear(32, outputs, rngs=rngs))


def discriminator_loss(discriminator, batch, key):
    fake = batch["generator"](batch["noise"])
    return (jax.nn.softplus(-discriminator(batch["real"])) + jax.nn.softplus(discriminator(fake))).mean()


def generator_loss(generator, batch, key):
    fake = generator(batch["noise"])
    return jax.nn.softplus(-batch["discriminator"](fake)).mean(), {"fake": zerojax.PerRow(fake)}


def main():
    config = {"optimizer": {"name": "adamw", "lr": 3e-3, "betas": [0.5, 0.99]}}
    generator = zerojax.initialize(lambda: mlp(4, 2, 0), generator_loss, config)
    discriminator = zerojax.initialize(lambda: mlp(2, 1, 1), discriminator_loss, config)
    random, errors = np.random.default_rng(0), []
    for _ in range(400):
        real, noise = random.normal(MEAN, SPREAD, (ROWS, 2)), random.normal(size=(ROWS, 4))
        discriminator.step({"real": real, "noise": noise, "generator": zerojax.Shared(generator.model)})
        metrics = generator.step({"noise": noise, "discriminator": zerojax.Shared(discriminator.model)})
        fake = np.asarray(metrics["fake"])
        errors.append(np.abs(fake.mean(0) - MEAN).sum() + np.abs(fake.std(0) - SPREAD).sum())
    print(f"the error in the samples' mean and spread falls from {errors[0]:.2f} to {errors[-1]:.2f}")
    return errors


if __name__ == "__main__":
    main()
