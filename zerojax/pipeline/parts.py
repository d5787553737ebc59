"""The parts of a `Pipeline`: what each is given, what it may return, and the checks on both."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from zerojax.analysis.writes import changed
from zerojax.errors import ConfigError, format_list
from zerojax.graph.builder import of_type, trace
from zerojax.graph.graph import Value
from zerojax.loss import LossSums, checked_metrics, checked_scalar
from zerojax.metrics import to_arrays
from zerojax.params.trees import Arrays, PyTree
from zerojax.pipeline.stack import LayerStack
from zerojax.shared import rows_in, unwrapped

# What is folded into a unit's key for each part. Layer i takes `_FIRST_BLOCK + i`.
_BEFORE, _AFTER, _FIRST_BLOCK = range(3)


@dataclasses.dataclass(frozen=True)
class Unit:
    """What a part of a `Pipeline` is told about its work. A unit is one sequence chunk of one microbatch.

    Attributes:
        batch: the microbatch's rows, cut to this chunk's positions.
        whole: the same rows with all their positions.
        key: a random key for this part, layer and unit alone.
        chunk: the index of this chunk, from 0.
        start: the chunk's first position.
        past: in a block, what this layer kept of each chunk, stacked along a new first dim, with zeros from
            this chunk on. It is None unless the sequence is cut.
        layer: in a block, the index of its layer in the whole stack, as a traced integer. Elsewhere it is None.
    """

    batch: Any
    whole: Any
    key: jax.Array
    chunk: jax.Array | int = 0
    start: jax.Array | int = 0
    past: PyTree = None
    layer: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BlockSums:
    """What a block adds to the loss and the metrics. The block returns it last, as in `(x, sums)`.

    Each value is added up over layers, chunks and microbatches, and is then divided by the loss's count.

    >>> def block(layer, x, unit):
    ...     y = x @ layer["kernel"]
    ...     return y, BlockSums(total=1e-4 * jnp.sum(y**2), metrics={"negative": jnp.sum(y < 0)})

    Attributes:
        total: a scalar that is added to the loss's total, and differentiated with it.
        metrics: sums by name. They may be arrays, such as a count for each expert. A `Sum`, a `Max` or a
            `PerRow` is not divided by the count.
    """

    total: ArrayLike = 0.0
    metrics: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
    """The user's functions. `Pipeline` documents them."""

    layers: str
    before: Callable[[Any, Unit], PyTree]
    block: Callable[[Any, PyTree, Unit], Any]
    after: Callable[[Any, PyTree, Unit], Any]
    keeps: Callable[[Any, PyTree], PyTree] | None = None


@dataclasses.dataclass(frozen=True)
class BoundParts:
    """The parts as functions of weights by path, with their results checked."""

    parts: Parts
    stack: LayerStack
    model_state: Arrays
    evaluating: bool = False
    replaced: Arrays | None = None  # gets the weights that a part leaves as other arrays, if the caller checks them

    def before(self, weights: Arrays, unit: Unit) -> PyTree:
        x = self._call(self.parts.before, weights, unit, _BEFORE)
        if not all(
            isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)
            for leaf in jax.tree.leaves(x)
        ):
            raise ConfigError(
                f"Pipeline's before should return floating-point arrays, but returns {_describe(x)}; "
                "write a number as jnp.zeros(()), and let the blocks take masks and ids from unit.batch"
            )
        return x

    def block(self, weights: Arrays, x: PyTree, unit: Unit) -> tuple[PyTree, PyTree, LossSums | None]:
        """The output of `unit.layer`, what it keeps if the sequence is cut, and its sums if it returns any."""
        assert unit.layer is not None
        result, sums = _split_off_sums(
            self._call(self.parts.block, weights, unit, _FIRST_BLOCK + unit.layer, x), rows_in(unit.whole)
        )
        if self.parts.keeps and not (isinstance(result, tuple) and len(result) == 2):
            raise ConfigError(f"a Pipeline with keeps needs a block that returns (x, kept); got {_describe(result)}")
        y, kept = result if self.parts.keeps else (result, None)
        _check_like(y, x, "what it is given")
        if unit.past is None:
            return y, None, sums
        _check_like(kept, jax.tree.map(lambda past: past[0], unit.past), "what keeps declares")
        return y, kept, sums

    def keeps(self, weights: Arrays, x: PyTree, unit: Unit) -> PyTree:
        keeps = self.parts.keeps
        assert keeps
        return self._call(lambda layer, x, _: keeps(layer, x), weights, unit, _FIRST_BLOCK, x)

    def after(self, weights: Arrays, x: PyTree, unit: Unit) -> Any:
        result = self._call(self.parts.after, weights, unit, _AFTER, x)
        if getattr(result, "state", None):
            raise ConfigError("a Pipeline cannot update the model's state; leave state out of its Loss")
        return result

    def _call(self, function: Callable[..., Any], weights: Arrays, unit: Unit, part: Any, *x: PyTree) -> Any:
        key, streams = jax.random.split(jax.random.fold_in(unit.key, part))
        unit = dataclasses.replace(unit, key=key, batch=unwrapped(unit.batch), whole=unwrapped(unit.whole))

        def call(weights: Arrays) -> tuple[Any, Arrays]:
            return self.stack.call(
                lambda model: function(model, *x, unit), weights, self.model_state, unit.layer, streams, self.evaluating
            )

        result, replaced = call(weights)
        if self.replaced is not None:
            self.replaced.update(replaced)
        elif replaced:
            graph = trace(lambda weights: call(weights)[1], jax.tree.map(of_type, weights))
            refuse_writes(graph.outputs, *graph.inputs)
        return result


def refuse_writes(after: Mapping[str, Value], before: Mapping[str, Value]) -> None:
    if written := changed(after, before):
        raise ConfigError(
            f"a Pipeline cannot keep a write to a parameter, but a part writes to {format_list(written)}; use a "
            "plain loss function, or if the write need not last, let the part call nnx.clone of its module"
        )


def _split_off_sums(result: Any, rows: int) -> tuple[Any, LossSums | None]:
    if not (isinstance(result, tuple) and len(result) > 1 and isinstance(result[-1], BlockSums)):
        return result, None
    *rest, sums = result
    total = checked_scalar(sums.total, "BlockSums.total", ".sum()")
    metrics = to_arrays(checked_metrics(sums.metrics), rows, lambda total: total)
    return rest[0] if len(rest) == 1 else tuple(rest), LossSums(total, jnp.float32(0), metrics)


def _describe(tree: PyTree) -> str:
    return str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__, tree))


def _check_like(tree: PyTree, like: PyTree, name: str) -> None:
    try:
        chex.assert_trees_all_equal_shapes_and_dtypes(tree, like)
    except (AssertionError, AttributeError):
        raise ConfigError(
            f"Pipeline's block should return arrays like {name}, {_describe(like)}, but returns {_describe(tree)}"
        ) from None
