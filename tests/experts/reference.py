"""A mixture of experts as a plain loop over the experts, and a model written around the layer as a user would."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from zerojax import Loss, Sum
from zerojax.models import MixtureOfExperts
from zerojax.params.trees import by_path

WIDTH = 8


def plain_layer(weights, x, mask, active=2, renormalize=True):
    """The output, the totals of the balance loss and the z-loss, and each expert's tokens."""

    def mlp(group, *index):
        def project(name, x):
            own = {key: weights.get(f"{group}/{name}/{key}") for key in ("kernel", "lora/a/kernel", "lora/b/kernel")}
            kernel, a, b = (None if each is None else each[index] for each in own.values())
            return x @ (kernel if a is None else kernel + a @ b)

        return project("down", jax.nn.silu(project("gate", x)) * project("up", x))

    logits = x @ weights["router/kernel"]
    probabilities, experts = jax.nn.softmax(logits), logits.shape[-1]
    scores = probabilities + weights.get("routing_bias", 0)
    is_chosen = (scores[..., None, :] > scores[..., None]).sum(-1) < active
    factors = jnp.where(is_chosen, probabilities, 0)
    factors /= factors.sum(-1, keepdims=True) if renormalize else 1
    y = sum(factors[..., expert, None] * mlp("routed_experts", expert) for expert in range(experts))
    y += mlp("shared_experts") if "shared_experts/up/kernel" in weights else 0
    tokens = jnp.maximum(mask.sum(1), 1)
    shares, means = ((each * mask[..., None]).sum(1) / tokens[:, None] for each in (is_chosen / active, probabilities))
    balance = jnp.sum(tokens * experts * (shares * means).sum(-1))
    return y, balance, jnp.sum(mask * jax.nn.logsumexp(logits, -1) ** 2), (is_chosen * mask[..., None]).sum((0, 1))


class Net(nnx.Module):
    """A list of layers, whose weights are large enough for the routing to matter."""

    def __init__(self, layers=1, hidden=6, **options):
        rngs, options = nnx.Rngs(0), {"experts": 4, "active": 2} | options
        self.first = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.blocks = nnx.List([MixtureOfExperts(WIDTH, hidden, **options, rngs=rngs) for _ in range(layers)])
        random = np.random.default_rng(0)
        for path, variable in nnx.to_flat_state(nnx.state(self.blocks, nnx.Param)):
            scale = 0.05 if path[-1] == "routing_bias" else 0.4
            variable[...] = jnp.asarray(random.normal(0, scale, variable.shape), jnp.float32)


def build(**options):
    """Without the cost of compiling each initialiser."""
    return nnx.jit(lambda: Net(**options))()


def weights_of(model):
    return {path: np.array(leaf) for path, leaf in by_path(nnx.state(model, nnx.Param)).items()}


def net_loss(model, batch, key):
    x, routings = model.first(batch["x"]), []
    for block in model.blocks:
        y, routing = block(x, batch["mask"])
        x, routings = x + y, [*routings, routing]
    total = jnp.sum(jnp.sin(x).sum(-1) * batch["mask"])
    total += sum(0.3 * routing.balance_total + 0.1 * routing.z_total for routing in routings)
    return Loss(total, batch["mask"].sum(), {"expert_load": Sum(jnp.stack([routing.load for routing in routings]))})


def plain_loss(weights, batch, **options):
    """`net_loss`'s mean, and the loads."""
    x, total, loads = batch["x"] @ weights["first/kernel"] + weights["first/bias"], 0.0, []
    for prefix in sorted(path.removesuffix("router/kernel") for path in weights if path.endswith("router/kernel")):
        own = {path.removeprefix(prefix): weight for path, weight in weights.items() if path.startswith(prefix)}
        y, balance, z, load = plain_layer(own, x, batch["mask"], **options)
        x, total, loads = x + y, total + 0.3 * balance + 0.1 * z, [*loads, load]
    return (total + jnp.sum(jnp.sin(x).sum(-1) * batch["mask"])) / batch["mask"].sum(), jnp.stack(loads)


def batch_of(rows, length, seed=0):
    random = np.random.default_rng(seed)
    mask = random.random((rows, length)) < 0.8
    mask[0] = False
    return {"x": random.standard_normal((rows, length, WIDTH), np.float32), "mask": mask}
