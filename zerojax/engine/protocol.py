"""`Pipeline`: a loss in parts, which runs as an ordinary loss function or across pipeline stages."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from zerojax.engine.adapters import split
from zerojax.engine.parts import Parts, is_under
from zerojax.engine.remat import POLICIES
from zerojax.errors import ConfigError
from zerojax.optim.treatment import Treatment
from zerojax.sharding import gather, shard_rows
from zerojax.trees import Arrays, PyTree


@dataclasses.dataclass(frozen=True)
class Unit:
    """What each part of a `Pipeline` is told about the rows and positions that it works on.

    Attributes:
        batch: those rows, cut to those positions.
        whole: the same rows with all their positions.
        key: a random key for this part and unit alone.
        chunk: the number of this chunk, from 0.
        start: its first position.
        past: in a block, what it kept of each chunk, stacked along a new first dim, with zeros from
            this chunk on. None unless the sequence is cut.
    """

    batch: Any
    whole: Any
    key: jax.Array
    chunk: jax.Array | int = 0
    start: jax.Array | int = 0
    past: PyTree = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline:
    """A loss function made of what comes before a stack of layers, one layer, and what comes after.

    Pass it to `initialize` as the `loss_fn`. docs/pipelines.md has an example.

    Attributes:
        layers: the path of the part of the model whose arrays have a first dim of layers.
        before: `(model, unit) -> x`, a pytree of floating-point arrays with rows first.
        block: `(layer, x, unit) -> x`; with `keeps`, `-> (x, kept)`.
        after: `(model, x, unit) ->` whatever a loss function may return.
        keeps: `(layer, x) ->` a pytree shaped like what `block` keeps of a chunk for the later ones.
            Giving it declares that the parts are exact on chunks of the sequence.
        remat: what a layer keeps for its backward pass when there are no stages or chunks: `none`
            (all but elementwise results), `dots` or `full` (its input); or a function of the model that says so.
        frozen_layers: how many of the first layers get no gradient. The engine sets it from the rules,
            and if what comes before is frozen too, the backward pass stops short of them.
        fetch: `(stand-ins, index) ->` a layer's weights. The engine sets it, to cast or fetch them one by one.
    """

    layers: str
    before: Callable[[Any, Unit], PyTree]
    block: Callable[[Any, PyTree, Unit], Any]
    after: Callable[[Any, PyTree, Unit], Any]
    keeps: Callable[[Any, PyTree], PyTree] | None = None
    remat: str | Callable[[Any], str] = "none"
    frozen_layers: int = 0
    fetch: Callable[[Arrays, jax.Array], Arrays] | None = None

    def __call__(self, model: Any, batch: Any, key: jax.Array) -> Any:
        """The loss, with the layers scanned in one place."""
        remat = self.remat_of(model)
        fetch = None if remat == "none" else self.fetch  # which would keep each layer that was fetched
        adapter, arrays = split(model)
        parts = Parts.of(self.layers, adapter, arrays)
        outer, stacked = parts.divide(arrays.params)
        bound, unit = BoundPipeline(self, parts, arrays.state), Unit(batch, batch, key)

        @functools.partial(jax.checkpoint, policy=POLICIES[remat], prevent_cse=False)
        def layer(x: PyTree, inputs: tuple[Arrays, jax.Array]) -> tuple[PyTree, None]:
            weights, index = inputs
            weights = fetch(weights, index) if fetch else weights
            return shard_rows(bound.block(gather(weights), index, x, unit)[0]), None

        # On GPUs, XLA peels the first layer's backward pass off the loop. Fused into an embedding's gradient, it would
        # keep all the layers' inputs alive beside that gradient.
        x = jax.lax.optimization_barrier(shard_rows(bound.before(outer, unit)))
        layers = stacked, jnp.arange(parts.layers)
        if frozen := self.frozen_layers:
            x, _ = jax.lax.scan(layer, x, jax.lax.stop_gradient(jax.tree.map(lambda leaf: leaf[:frozen], layers)))
            layers = jax.tree.map(lambda leaf: leaf[frozen:], layers)
        x, _ = jax.lax.scan(layer, x, layers)
        return bound.after(outer, x, unit)

    def remat_of(self, model: Any) -> str:
        remat = self.remat(model) if callable(self.remat) else self.remat
        if remat not in POLICIES:
            raise ConfigError(f"Pipeline's remat should be one of {', '.join(POLICIES)}; got {remat!r}")
        return remat

    def for_training(self, trained: Mapping[str, Treatment]) -> "Pipeline":
        """The same loss, for an engine that trains these parameters."""
        firsts = [treatment.trained_layers.start for path, treatment in trained.items() if self.stacks(path)]
        return dataclasses.replace(self, frozen_layers=min(firsts, default=0))

    def stacks(self, path: str) -> bool:
        return is_under(path, self.layers)


@dataclasses.dataclass(frozen=True)
class BoundPipeline:
    """A pipeline's parts as checked functions of weights by path. Each gets a key of its own."""

    pipeline: Pipeline
    parts: Parts
    state: Arrays
    evaluating: bool = False

    def before(self, weights: Arrays, unit: Unit) -> PyTree:
        x = self._call(self.pipeline.before, weights, None, unit, 0)
        if not all(
            isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(x)
        ):
            raise ConfigError(
                f"Pipeline's before should return floating-point arrays, but returns {_describe(x)}; "
                "let the blocks take masks and ids from unit.batch"
            )
        return x

    def block(self, weights: Arrays, index: jax.Array, x: PyTree, unit: Unit) -> tuple[PyTree, PyTree]:
        """The output of layer `index`, and what it keeps if the sequence is cut."""
        result = self._call(self.pipeline.block, weights, index, unit, 2 + index, x)
        if self.pipeline.keeps and not (isinstance(result, tuple) and len(result) == 2):
            raise ConfigError(f"a Pipeline with keeps needs a block that returns (x, kept); got {_describe(result)}")
        y, kept = result if self.pipeline.keeps else (result, None)
        _check_like(y, x, "what it is given")
        if unit.past is None:
            return y, None
        _check_like(kept, jax.tree.map(lambda past: past[0], unit.past), "what keeps declares")
        return y, kept

    def keeps(self, weights: Arrays, x: PyTree, unit: Unit) -> PyTree:
        keeps = self.pipeline.keeps
        assert keeps
        return self._call(lambda layer, x, _: keeps(layer, x), weights, 0, unit, 0, x)

    def after(self, weights: Arrays, x: PyTree, unit: Unit) -> Any:
        result = self._call(self.pipeline.after, weights, None, unit, 1, x)
        if getattr(result, "state", None):
            raise ConfigError("a Pipeline cannot update the model's state; leave state out of its Loss")
        return result

    def _call(
        self, function: Callable[..., Any], weights: Arrays, layer: Any, unit: Unit, part: Any, *x: PyTree
    ) -> Any:
        key, streams = jax.random.split(jax.random.fold_in(unit.key, part))
        with self.parts.opened(weights, self.state, layer, streams, evaluating=self.evaluating) as model:
            return function(model, *x, dataclasses.replace(unit, key=key))


def _describe(tree: PyTree) -> str:
    return str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__, tree))


def _check_like(tree: PyTree, like: PyTree, name: str) -> None:
    if _describe(tree) != _describe(like):
        raise ConfigError(
            f"Pipeline's block should return arrays like {name}, {_describe(like)}, but returns {_describe(tree)}"
        )
