"""Divides a model into its stack of layers and the outer rest, and rebuilds either around its own arrays."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.errors import ConfigError, format_list, nearest
from zerojax.params.adapters import ModelAdapter, ModelArrays
from zerojax.params.changes import watching_updates
from zerojax.params.trees import Arrays, by_path, is_linen


@dataclasses.dataclass(frozen=True)
class LayerStack:
    """The part of a model, at `path`, whose arrays have a first dim of `layers`."""

    adapter: ModelAdapter
    path: str
    layers: int
    stacked: frozenset[str]  # the paths of the stack's parameters

    @classmethod
    def of(cls, path: str, adapter: ModelAdapter, params: Mapping[str, Any]) -> Self:
        inside = {name: [is_under(p, path) for p in parameter.paths] for name, parameter in adapter.parameters.items()}
        stacked = [name for name, answers in inside.items() if any(answers)]
        if not stacked:
            prefixes = {name.rsplit("/", cut)[0] for name in inside for cut in range(name.count("/") + 1)}
            raise ConfigError(
                f"Pipeline's layers '{path}' holds no parameter; the nearest is '{nearest(path, prefixes)[0]}'"
            )
        if shared := [name for name in stacked if not all(inside[name])]:
            raise ConfigError(
                f"{format_list(shared)} is shared between the stack '{path}' and the rest of the model; untie it"
            )
        shapes = {name: tuple(params[name].shape) for name in stacked}
        is_list = all(name.removeprefix(f"{path}/").split("/")[0].isdigit() for name in stacked)
        if is_list or len({shape[:1] for shape in shapes.values()}) > 1 or () in shapes.values():
            raise ConfigError(
                f"Pipeline's layers '{path}' should be one layer whose arrays have a first dim of layers, as nnx.vmap "
                f"or linen.scan makes, but has {format_list(f'{name} {shape}' for name, shape in shapes.items())}; "
                "stack a list of like layers with jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)"
            )
        return cls(adapter, path, shapes[stacked[0]][0], frozenset(stacked))

    def divide(self, params: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The outer entries and the stack's."""
        outer = {path: value for path, value in params.items() if path not in self.stacked}
        return outer, {path: value for path, value in params.items() if path in self.stacked}

    def call(
        self, part: Callable[[Any], Any], weights: Arrays, state: Arrays, layer: Any, key: jax.Array, evaluating: bool
    ) -> tuple[Any, Arrays]:
        """`part` of one `layer` of the stack around `weights`, or if `layer` is None, of the model without its stack.

        Parts run out of order and more than once, so the model is read-only. Its random keys are folded
        with `key`, which gives NNX's dropout a new mask without a count that moves on. With the part's result come
        the weights that are other arrays afterwards, as they are after any of NNX's transformations.
        """
        own = dict(state)
        for path, array in state.items() if layer is not None else ():
            in_stack = is_under(path, self.path) or is_under(path.partition("/")[2], self.path)  # or in a collection
            if in_stack and array.shape[:1] == (self.layers,):
                own[path] = jnp.asarray(array)[layer]
        own = self.adapter.reseeded(own, jax.random.bits(key))
        elsewhere = {path: jax.ShapeDtypeStruct(p.shape, jnp.float32) for path, p in self.adapter.parameters.items()}
        model = self.adapter.for_loss(ModelArrays(elsewhere | weights, own), evaluating=evaluating)  # type: ignore[arg-type]
        before = _variables(model)
        with watching_updates(self.adapter, own) as updated:
            result = part(model if layer is None else self._stack_of(model))
        replaced = {path: leaf for path, leaf in _variables(model).items() if leaf is not before.get(path, leaf)}
        if changed := updated.paths() or [path for path in replaced if path in own]:
            raise ConfigError(
                f"a Pipeline cannot update the model's state, but a part changes {format_list(changed)}; "
                "use layers without running statistics, such as LayerNorm or GroupNorm"
            )
        return result, {path: leaf for path, leaf in replaced.items() if path in weights}

    def _stack_of(self, model: Any) -> Any:
        def descend(node: Any) -> Any:
            for key in self.path.split("/"):
                index = int(key) if key.isdigit() and not (isinstance(node, Mapping) and key in node) else key
                node = node[index] if isinstance(node, Mapping) or isinstance(index, int) else getattr(node, key)
            return node

        if not is_linen(model):
            return descend(model)
        has_stack = (name for name in model if any(is_under(path, self.path) for path in by_path(model[name])))
        return {name: descend(model[name]) for name in has_stack}


def is_under(path: str, prefix: str) -> bool:
    return f"{path}/".startswith(f"{prefix}/")


def _variables(model: Any) -> dict[str, Any]:
    return by_path(nnx.state(model, nnx.Not(nnx.RngState))) if isinstance(model, nnx.Module) else {}
