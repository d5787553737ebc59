"""Copies of the weights from the user, and for the user, which outlast the donation of the engine's buffers."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from zerojax.errors import ConfigError, nearest
from zerojax.params.adapters import ModelAdapter, ModelArrays
from zerojax.params.additions import Additions
from zerojax.params.construction import to_stored
from zerojax.params.spec import ParamSpecs
from zerojax.params.stacks import unstacked
from zerojax.params.trees import Arrays
from zerojax.params.weights import Weights
from zerojax.sharding.layers import reader_of, take_layer, with_layers
from zerojax.sharding.placement import Placement
from zerojax.sharding.stored import shardings, unpack
from zerojax.sharding.transfer import as_numpy, spans_hosts, to_host


class Params(Mapping[str, np.ndarray]):
    """The parameters at one step, by path. Each look-up copies one to the host, in its logical shape."""

    def __init__(
        self, stored: Arrays, placements: Mapping[str, Placement], params: ParamSpecs, additions: Additions
    ) -> None:
        self._stored, self._placements, self._params, self._additions = stored, placements, params, additions
        homes = {path: (name, index) for name, param in params.items() for index, path in enumerate(param.members)}
        self._homes: dict[str, tuple[str, int | None]] = {
            name: (name, None) for name in params if not params[name].members
        }
        self._homes = dict(sorted((self._homes | homes).items()))

    def detach(self) -> None:
        """Takes its own copy of the shards, which the next step is about to overwrite."""
        self._stored = jax.device_put(self._stored, shardings(self._placements), may_alias=False)

    def __getitem__(self, path: str) -> np.ndarray:
        if path not in self._homes:
            raise KeyError(f"no parameter {path!r}; the nearest is {nearest(str(path), self._homes)[0]!r}")
        form, stored = self._params[self._homes[path][0]].quantised, self._read(path)
        return form.expand(stored) if form else stored.astype(np.float32, copy=False)

    @property
    def weights(self) -> Weights:
        """The same parameters, for an export."""
        homes = {path: self._params[name] for path, (name, _) in self._homes.items()}
        forms = {path: param.quantised for path, param in homes.items() if param.quantised}
        trained = {path for path, param in homes.items() if param.update.trainable}
        shapes = {path: self._shape(path) for path, param in homes.items() if not param.is_reference}
        return Weights(shapes, self._read, trained, self._additions.adapters, forms)

    def _read(self, path: str) -> np.ndarray:
        name, index = self._homes[path]
        stored = self._stored[name] if index is None else take_layer(self._stored[name], self._placements[name], index)
        return to_host(stored, self._placement(path))

    def __contains__(self, path: object) -> bool:
        return path in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def __repr__(self) -> str:
        return f"Params({ {path: self._shape(path) for path in self} })"

    def _shape(self, path: str) -> tuple[int, ...]:
        name, index = self._homes[path]
        return self._params[name].logical.shape[index is not None :]

    def _placement(self, path: str) -> Placement:
        name, index = self._homes[path]
        return self._placements[name] if index is None else self._placements[name].layer()


def checked_values(values: Mapping[str, Any], by_path: ParamSpecs) -> dict[str, Any]:
    """The user's `values` in the dtypes of the master weights. A shared weight may go by any of its paths."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"set_params takes a dict from paths to arrays, as engine.params is; got {type(values)}")
    names, checked = {alias: path for path, param in by_path.items() for alias in param.paths}, {}
    for alias, value in values.items():
        if alias not in names:
            raise ConfigError(f"set_params: no parameter {alias!r}; the nearest is {nearest(str(alias), names)[0]!r}")
        value = value if spans_hosts(value) else np.asarray(value)
        stored = by_path[names[alias]]
        param, is_real = stored.logical, value.dtype.kind in "fiuV"  # NumPy takes bfloat16 for a void
        if value.shape != param.shape or not is_real:
            raise ConfigError(f"set_params: {alias} should be real and {param.shape}; got {value.dtype} {value.shape}")
        checked[names[alias]] = value.astype(np.float32 if stored.quantised else stored.dtype)
    return checked


def with_values(stored: Arrays, placements: Mapping[str, Any], params: ParamSpecs, values: Mapping[str, Any]) -> Arrays:
    """`stored`, with new arrays for those that hold any of the `values`, which are by path."""
    new = dict(stored)
    for name, old in stored.items():
        form = params[name].quantised
        if name in values:
            new[name] = to_stored(values[name], placements[name], form or old.dtype)
        elif layers := {index: values[path] for index, path in enumerate(params[name].members) if path in values}:
            whole = {index: as_numpy(layer) for index, layer in layers.items()}
            readers = {i: form.streamed(x).read if form else reader_of(x) for i, x in whole.items()}
            new[name] = with_layers(readers, placements[name], old.dtype, old)
    return new


def model_copier(
    adapter: ModelAdapter, placements: ModelArrays, params: ParamSpecs, by_path: ParamSpecs, additions: Additions
) -> Callable[[ModelArrays], Any]:
    """From stored arrays to the model in the form and dtypes it came in, sharded as they are where shapes divide.

    Its adapters are merged.
    """

    def logical(stored: ModelArrays) -> ModelArrays:
        arrays = unpack(placements, stored)
        merged = additions.merged(unstacked(arrays.params, params))
        return _copy(arrays._replace(params=adapter.in_given_dtypes(merged)))

    def placement(path: str) -> Placement:
        stored: Any = placements.params.get(path, by_path[path].placements.master)
        return dataclasses.replace(stored, shape=by_path[path].logical.shape)

    of_params = {path: placement(path) for path in adapter.parameters}
    even = jax.tree.map(Placement.unpadded, ModelArrays(of_params, placements.state))  # type: ignore[arg-type]
    for path in (record.path for record in adapter.records if record.key_impl):  # a key's bits must stay together
        even.state[path] = even.state[path].without(*even.state[path].sharding.mesh.axis_names)
    copy = jax.jit(logical, out_shardings=shardings(even))
    return lambda stored: adapter.join(copy(stored))


@jax.jit
def _copy(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.copy(), tree)
