"""Copies of the weights from the user, and for the user, which outlast the donation of the engine's buffers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from zerojax.errors import ConfigError, nearest
from zerojax.params.adapters import ModelAdapter, ModelArrays
from zerojax.params.spec import ParamSpecs
from zerojax.sharding.placement import Placement
from zerojax.sharding.stored import shardings, unpack
from zerojax.sharding.transfer import to_devices, to_host
from zerojax.trees import Arrays


class Params(Mapping[str, np.ndarray]):
    """The parameters at one step, by path. Each look-up copies one to the host, in its logical shape."""

    def __init__(self, stored: Arrays, placements: Mapping[str, Placement]) -> None:
        self._stored, self._placements = stored, placements

    def detach(self) -> None:
        """Takes its own copy of the shards, which the next step is about to overwrite."""
        self._stored = jax.device_put(self._stored, shardings(self._placements), may_alias=False)

    def __getitem__(self, path: str) -> np.ndarray:
        if path not in self._stored:
            raise KeyError(f"no parameter {path!r}; the nearest is {nearest(str(path), self._stored)[0]!r}")
        return to_host(self._stored[path], self._placements[path]).astype(np.float32, copy=False)

    def __contains__(self, path: object) -> bool:
        return path in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __repr__(self) -> str:
        return f"Params({ {path: self._placements[path].shape for path in self} })"


def stored_params(values: Mapping[str, Any], params: ParamSpecs, compute_dtype: np.dtype) -> tuple[Arrays, Arrays]:
    """The user's `values` as master weights and as working copies. A shared weight may go by any of its paths."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"set_params takes a dict from paths to arrays, as engine.params is; got {type(values)}")
    names, masters, working = {alias: path for path, param in params.items() for alias in param.paths}, {}, {}
    for alias, value in values.items():
        if alias not in names:
            raise ConfigError(f"set_params: no parameter {alias!r}; the nearest is {nearest(str(alias), names)[0]!r}")
        spans_hosts = isinstance(value, jax.Array) and not value.is_fully_addressable
        path, value = names[alias], value if spans_hosts else np.asarray(value)
        param, is_real = params[path], value.dtype.kind in "fiuV"  # NumPy takes bfloat16 for a void
        if value.shape != param.shape or not is_real:
            raise ConfigError(f"set_params: {alias} should be real and {param.shape}; got {value.dtype} {value.shape}")
        masters[path] = to_devices(value := value.astype(param.dtype), param.placements.master, param.dtype)
        if param.placements.working:
            working[path] = to_devices(value, param.placements.working, compute_dtype)
    return masters, working


def model_copier(adapter: ModelAdapter, placements: ModelArrays) -> Callable[[ModelArrays], Any]:
    """From stored arrays to the model in the form and dtypes it came in, sharded as they are where shapes divide."""

    def logical(stored: ModelArrays) -> ModelArrays:
        arrays = unpack(placements, stored)
        return _copy(arrays._replace(params=adapter.in_given_dtypes(arrays.params)))

    even = jax.tree.map(Placement.unpadded, placements)
    for path in (record.path for record in adapter.records if record.key_impl):  # a key's bits must stay together
        even.state[path] = even.state[path].without(*even.state[path].sharding.mesh.axis_names)
    copy = jax.jit(logical, out_shardings=shardings(even))
    return lambda stored: adapter.join(copy(stored))


@jax.jit
def _copy(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.copy(), tree)
