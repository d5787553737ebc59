"""LoRA: a frozen projection plus a trained product of two thin matrices."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from zerojax.config.schema import LoraConfig, Rule


class LoraAdapter(nnx.Module):
    """It starts at zero, so the model starts as it was."""

    def __init__(self, fan_in: int, fan_out: int, config: LoraConfig, key: jax.Array) -> None:
        rngs, self.scale = nnx.Rngs(key), config.scale
        self.a = nnx.Linear(fan_in, config.rank, use_bias=False, rngs=rngs)
        self.b = nnx.Linear(config.rank, fan_out, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.b(self.a(x) * jnp.asarray(self.scale, x.dtype))


def is_adapter(path: str) -> bool:
    return "/lora/" in path


def freeze_base(config: LoraConfig, has_routing_bias: bool) -> Rule:
    """The rule that leaves only the adapters, `config.also_train` and a routing bias to be trained."""
    trained = ["*/lora/*", *config.also_train, *(["*/routing_bias"] if has_routing_bias else [])]
    return Rule.model_validate({"match": "*", "except": trained, "lr_scale": 0})


def merged(read: Callable[[str], np.ndarray], path: str, config: LoraConfig | None) -> np.ndarray:
    """The weight at `path` in float32, with its adapter added if it has one."""
    weight = np.asarray(read(path), np.float32)
    *parents, leaf = path.split("/")
    if config and leaf == "kernel" and parents[-1] in config.targets:
        a, b = (np.asarray(read("/".join([*parents, "lora", side, leaf])), np.float32) for side in "ab")
        return weight + np.float32(config.scale) * (a @ b)
    return weight
