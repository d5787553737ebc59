"""Routes tokens to their experts, across the devices.

The devices that hold a layer's experts and the parts of their hidden features all-gather their tokens. Each runs its
own experts on the tokens that chose them, and a reduce-scatter adds up the results and returns them.
"""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.ad_checkpoint
import jax.numpy as jnp

from zerojax.graph.graph import Op
from zerojax.graph.operations import EXPERTS, PREFIX, as_operation, costly_name
from zerojax.kernels.dispatch import run_experts
from zerojax.kernels.grouped import choose_kernel
from zerojax.kernels.grouped_float8 import expert_product
from zerojax.params.trees import Arrays
from zerojax.sharding.axes import EXPERT, TENSOR, Dim, partition_spec
from zerojax.sharding.experts import ROUTED, expert_dims
from zerojax.sharding.hints import can_run_per_shard, per_shard, shard_count

_SHORTEST_HALF = 1024  # of a device's tokens. Each half reads all the weights, which costs too much for fewer
_GATE_AND_UP = "gate and up"
EXPERT_LAYER, WEIGHTS = f"{PREFIX}expert_layer", ("down/kernel", "gate/kernel", "up/kernel")

awaiting_adapters = jax.make_user_context(False)
"""Whether the loss that is being traced goes on to the pass that adds adapters."""


class ExpertOptions(NamedTuple):
    """`zerojax.models.MixtureOfExperts` describes them."""

    active: int
    renormalize: bool
    kernel: str
    lora_scale: float


class RowSums(NamedTuple):
    """Each attribute is a sum over a row's tokens, weighted by the mask.

    Attributes:
        tokens: [rows], the mask's weights.
        assignments: [rows, experts], how often each expert was chosen, divided by the number of active experts.
        probabilities: [rows, experts], the router's probabilities.
        squared_log_sums: [rows], the squared log-sum-exp of the router's logits.
        counts: [rows, experts], how many tokens chose each expert, of those whose weight is not zero.
    """

    tokens: jax.Array
    assignments: jax.Array
    probabilities: jax.Array
    squared_log_sums: jax.Array
    counts: jax.Array


def expert_layer(options: ExpertOptions, *arrays: Any) -> tuple[jax.Array, RowSums]:
    """`routed_experts`. For the pass that adds adapters it is one operation, whose scope holds the `options`."""
    if not awaiting_adapters.value or options.lora_scale:
        return routed_experts(options, *arrays)
    with jax.named_scope(json.dumps(options)):
        return as_operation(EXPERT_LAYER, functools.partial(routed_experts, options))(*arrays)


def read_options(layer: Op) -> ExpertOptions:
    return ExpertOptions(*json.loads(layer.scope[layer.scope.rindex("[") : layer.scope.rindex("]") + 1]))


def routed_experts(
    options: ExpertOptions, x: jax.Array, mask: jax.Array, router: jax.Array, bias: Any, weights: Arrays
) -> tuple[jax.Array, RowSums]:
    """The outputs for `x` [rows, length, width], and the router's sums.

    Rows, positions and hidden features that do not divide among the devices are padded with zeros.
    """
    (rows, length), dtype = mask.shape, weights["up/kernel"].dtype
    is_sharded = shard_count(Dim.ROWS) * shard_count(Dim.TOKENS) > 1
    group = tuple(axis for axis, dim in {EXPERT: Dim.EXPERTS, TENSOR: Dim.HIDDEN}.items() if shard_count(dim) > 1)
    kernel = choose_kernel(options.kernel, dtype, is_per_device=is_sharded or can_run_per_shard(x))
    on_a_device = functools.partial(_on_a_device, options._replace(kernel=kernel), group)
    if not is_sharded:
        y, by_shard = as_operation(EXPERTS, on_a_device)(x, mask, router, bias, weights)
    else:
        dims = {path: expert_dims(f"{ROUTED}/{path}", 3) or () for path in weights}
        weights = {path: _padded(weight, *dims[path]) for path, weight in weights.items()}
        tokens, whole = partition_spec(Dim.ROWS, Dim.TOKENS), partition_spec()
        specs = tokens, tokens, whole, whole, {path: partition_spec(*dims[path]) for path in dims}
        x, mask = (_padded(array, Dim.ROWS, Dim.TOKENS) for array in (x, mask))
        y, by_shard = per_shard(on_a_device, specs, tokens)(x, mask, router, bias, weights)
    return y[:rows, :length], jax.tree.map(lambda sums: sums[:rows].sum(1), by_shard)


def chosen_experts(
    experts: Callable[..., jax.Array], weights: Arrays, x: jax.Array, choices: jax.Array, factors: jax.Array
) -> jax.Array:
    """Any experts, for tokens [rows, length, ...] that a model's own router has assigned. The tensor axis splits none.

    Args:
        experts: `(multiply, weights, rows, sizes)` to the results for `rows` that are sorted by their experts.
        weights: each with a first dim of experts.
    """
    (rows, length), total = x.shape[:2], len(next(iter(weights.values())))
    is_sharded, group = shard_count(Dim.ROWS) * shard_count(Dim.TOKENS) > 1, (EXPERT,) * (shard_count(Dim.EXPERTS) > 1)
    kernel = choose_kernel("auto", x.dtype, is_per_device=is_sharded or can_run_per_shard(x))

    def in_order(weights: Arrays, rows: jax.Array, factors: jax.Array, sizes: jax.Array) -> jax.Array:
        multiply = functools.partial(_multiply, kernel, sizes)
        return (experts(multiply, weights, rows, sizes) * factors).astype(rows.dtype)

    def on_a_device(weights: Arrays, *tokens: jax.Array) -> jax.Array:
        held, flat = len(next(iter(weights.values()))), [array.reshape(-1, array.shape[-1]) for array in tokens]
        first = jax.lax.axis_index(EXPERT) * held if group else 0

        def run(inputs: jax.Array, choices: jax.Array, factors: jax.Array) -> jax.Array:
            return run_experts(in_order, weights, inputs, choices - first, factors, held, total // held)

        return (_exchanging(run, flat, group) if group else run(*flat)).reshape(tokens[0].shape)

    if not is_sharded:
        return as_operation(EXPERTS, on_a_device)(weights, x, choices, factors)
    tokens, padded = (
        partition_spec(Dim.ROWS, Dim.TOKENS),
        (_padded(each, Dim.ROWS, Dim.TOKENS) for each in (x, choices, factors)),
    )
    return per_shard(on_a_device, (partition_spec(Dim.EXPERTS), *[tokens] * 3), tokens)(weights, *padded)[
        :rows, :length
    ]


def _multiply(
    kernel: str, sizes: jax.Array, rows: jax.Array, matrices: jax.Array, split: int | None = None
) -> jax.Array:
    result = expert_product(kernel, rows, matrices, sizes, split)
    return jax.ad_checkpoint.checkpoint_name(result, costly_name("experts", 2 * rows.shape[1]))


def route(
    x: jax.Array, router: jax.Array, bias: jax.Array | None, mask: jax.Array, active: int, renormalize: bool
) -> tuple[jax.Array, jax.Array, RowSums]:
    """For `x` [rows, length, width], each token's experts and their factors, both [rows, length, active]."""
    logits = jnp.dot(x.astype(jnp.float32), router.astype(jnp.float32), precision=jax.lax.Precision.HIGHEST)
    probabilities = jax.nn.softmax(logits)
    scores = logits if bias is None else probabilities + bias
    choices = jax.lax.top_k(jax.lax.stop_gradient(scores), active)[1]
    is_choice = choices[..., None] == jnp.arange(router.shape[1])
    # Taken from the logits, the factors stay finite if the bias picks experts whose probabilities have underflowed.
    # With a sum in place of the maximum, XLA for GPUs makes a gather of this, and then aborts on it.
    chosen = jnp.where(is_choice, (logits if renormalize else probabilities)[..., None, :], -jnp.inf).max(-1)
    is_chosen, weights = is_choice.any(-2), mask[..., None]
    sums = RowSums(
        tokens=mask.sum(1),
        assignments=(weights * is_chosen).sum(1) / active,
        probabilities=(weights * probabilities).sum(1),
        squared_log_sums=(mask * jax.nn.logsumexp(logits, -1) ** 2).sum(1),
        counts=(is_chosen & (weights != 0)).sum(1, dtype=jnp.float32),
    )
    return choices, jax.nn.softmax(chosen) if renormalize else chosen, sums


def _padded(array: jax.Array, *dims: Dim | None) -> jax.Array:
    widths = [(0, -size % shard_count(dim)) for size, dim in zip(array.shape, (*dims, None), strict=False)]
    return jnp.pad(array, widths) if any(after for _, after in widths) else array


def _on_a_device(
    options: ExpertOptions,
    group: tuple[str, ...],
    x: jax.Array,
    mask: jax.Array,
    router: jax.Array,
    bias: jax.Array | None,
    weights: Arrays,
) -> tuple[jax.Array, RowSums]:
    """The outputs of this device's tokens, and their sums with a second dim of one shard."""
    choices, factors, by_row = route(x, router, bias, mask, options.active, options.renormalize)
    held, dtype = len(weights["up/kernel"]), weights["up/kernel"].dtype
    tokens = [array.reshape(-1, array.shape[-1]) for array in (x.astype(dtype), choices, factors)]
    first = jax.lax.axis_index(EXPERT) * held if EXPERT in group else 0
    experts = functools.partial(_routed, options, TENSOR in group)
    if choices.size >= weights["up/kernel"].shape[2]:  # with fewer, as in sampling, the copy costs more than it saves
        weights = dict(weights)
        weights[_GATE_AND_UP] = jnp.concatenate([weights.pop("gate/kernel"), weights.pop("up/kernel")], axis=2)

    def run(inputs: jax.Array, choices: jax.Array, factors: jax.Array) -> jax.Array:
        return run_experts(experts, weights, inputs, choices - first, factors, held, router.shape[1] // held)

    y = _exchanging(run, tokens, group) if group else run(*tokens)
    return y.reshape(x.shape), jax.tree.map(lambda sums: sums[:, None], by_row)


def _exchanging(run: Callable[..., jax.Array], tokens: list[jax.Array], group: tuple[str, ...]) -> jax.Array:
    """`run` on the whole group's `tokens`, in two halves, so that one travels while the experts work on the other."""
    gather = functools.partial(jax.lax.all_gather, axis_name=group, tiled=True)
    scatter = functools.partial(jax.lax.psum_scatter, axis_name=group, tiled=True)
    if (half := len(tokens[0]) // 2) < _SHORTEST_HALF:
        return scatter(run(*gather(tokens)))
    # Without the barriers, XLA would combine the two halves' collectives into one, and their kernels too.
    first, second = jax.lax.optimization_barrier((gather([x[:half] for x in tokens]), [x[half:] for x in tokens]))
    first, second = jax.lax.optimization_barrier((run(*first), gather(second)))
    first, second = jax.lax.optimization_barrier((scatter(first), run(*second)))
    return jnp.concatenate([first, scatter(second)])


def _routed(
    options: ExpertOptions, is_split: bool, weights: Arrays, x: jax.Array, factors: jax.Array, sizes: jax.Array
) -> jax.Array:
    def multiply(rows: jax.Array, matrices: jax.Array, hidden_dim: int | None) -> jax.Array:
        return _multiply(options.kernel, sizes, rows, matrices, hidden_dim if is_split else None)

    return swiglu(multiply, options.lora_scale, weights, x, factors)


def swiglu(multiply: Any, lora_scale: float, weights: Arrays, x: jax.Array, factors: Any = 1.0) -> jax.Array:
    """The `factors` go before the last product, so that their gradient does not need its result.

    `multiply` also gets the dim of a stack of matrices that is their hidden features, or None for an adapter's.
    """

    def adapted(name: str, x: jax.Array, y: jax.Array) -> jax.Array:
        if f"{name}/lora/a/kernel" not in weights:
            return y
        thin = multiply(x, weights[f"{name}/lora/a/kernel"], None) * lora_scale
        return y + multiply(thin, weights[f"{name}/lora/b/kernel"], None)

    if _GATE_AND_UP in weights:  # one product reads the tokens once, and gives their gradient without a sum
        gate, up = jnp.split(multiply(x, weights[_GATE_AND_UP], 2), 2, axis=-1)
    else:
        gate, up = (multiply(x, weights[f"{name}/kernel"], 2) for name in ("gate", "up"))
    hidden = (jax.nn.silu(adapted("gate", x, gate)) * adapted("up", x, up) * factors).astype(x.dtype)
    return adapted("down", hidden, multiply(hidden, weights["down/kernel"], 1))
