"""Trains a diffusion model on points of a circle, and samples from the moving average of its weights."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import zerojax

RADIUS, SAMPLING_STEPS = 2.0, 32


class Denoiser(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(3, 64, rngs=rngs), nnx.Linear(64, 64, rngs=rngs)])
        self.out = nnx.Linear(64, 2, rngs=rngs)

    def __call__(self, x, time):
        x = jnp.concatenate([x, time], axis=1)
        for layer in self.layers:
            x = nnx.gelu(layer(x))
        return self.out(x)


def loss_fn(model, points, key):
    """The model learns the velocity along a straight path from noise, at time 0, to a point, at time 1."""
    time_key, noise_key = jax.random.split(key)
    time, noise = jax.random.uniform(time_key, (len(points), 1)), jax.random.normal(noise_key, points.shape)
    return jnp.mean((model(noise + time * (points - noise), time) - (points - noise)) ** 2)


@nnx.jit
def distance_from_circle(model):
    def advance(step, x):
        return x + model(x, jnp.full((len(x), 1), step / SAMPLING_STEPS)) / SAMPLING_STEPS

    samples = jax.lax.fori_loop(0, SAMPLING_STEPS, advance, jax.random.normal(jax.random.key(0), (512, 2)))
    return jnp.abs(jnp.linalg.norm(samples, axis=1) - RADIUS).mean()


def main():
    config = {"optimizer": {"name": "adamw", "lr": 0.02}, "ema": {"decay": 0.98}}
    engine, random = zerojax.initialize(lambda: Denoiser(nnx.Rngs(0)), loss_fn, config), np.random.default_rng(0)
    distances = [float(distance_from_circle(engine.ema_model))]
    for _ in range(600):
        angles = random.uniform(0, 2 * np.pi, 128)
        engine.step(RADIUS * np.stack([np.cos(angles), np.sin(angles)], axis=1))
    distances.append(float(distance_from_circle(engine.ema_model)))
    print(f"the samples' distance from the circle falls from {distances[0]:.3f} to {distances[1]:.3f}")
    print(f"with the last weights in place of their average, it is {distance_from_circle(engine.model):.3f}")
    return distances


if __name__ == "__main__":
    main()
