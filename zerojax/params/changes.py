"""What a loss changes in its model: its state, and any parameter that it writes to."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from zerojax.errors import ConfigError, format_list, nearest
from zerojax.params import equinox
from zerojax.params.adapters import ModelAdapter, ModelArrays, as_bits
from zerojax.params.linen import Updates
from zerojax.params.trees import Arrays, PyTree, by_path, is_linen

_KEEP = "To keep them as they are, return zerojax.Loss(total=, count=, state={})"


@contextlib.contextmanager
def watching_updates(adapter: ModelAdapter, state: Arrays) -> Iterator[Updates]:
    """Notes which of the `state` Linen's modules update. An NNX module shows its own changes."""
    updates, has_collections = Updates(state), adapter.graph is None and any("/" in path for path in state)
    with updates.watching() if has_collections else contextlib.nullcontext():
        yield updates


def arrays_after(adapter: ModelAdapter, model: Any, before: ModelArrays, returned: PyTree) -> ModelArrays:
    """The whole state once the loss has run, and the parameters that are no longer the arrays that it was given.

    They come from what it did to an NNX `model`, and from what it `returned` as its state.
    """
    after = ModelArrays({}, dict(before.state))
    static = {record.path for record in adapter.records if record.kind == "static"}
    # Variables that the loss added, as `sow` does, are not kept.
    in_module = by_path(nnx.state(model)) if adapter.graph is not None else {}
    known = {path: leaf for path, leaf in in_module.items() if path in before.state or path in before.params}
    for path, leaf in (known | _by_model_path(adapter, returned)).items():
        name = path.removeprefix("params/") if is_linen(model) else path
        if path in before.state:
            after.state[path] = _like(before.state[path], as_bits(leaf), path)
        elif name in before.params:
            if leaf is not before.params[name]:
                after.params[name] = _like(before.params[name], leaf, path)
        elif path not in static:
            hint = f"the nearest is {nearest(path, before.state)[0]}" if before.state else "it has none"
            raise ConfigError(
                f"Loss(state=...) has {path}, which is not in the model's state ({hint}); return "
                "collections by name, as in {'batch_stats': ...}, and only those that the model came with"
            )
    return after


def check_metrics(adapter: ModelAdapter, names: Iterable[str]) -> None:
    """Refuses Linen's habit of `return loss, updates`, which here would never update the model."""
    for name in names if adapter.graph is None else ():
        if any(record.kind == "state" and record.path.startswith(f"{name}/") for record in adapter.records):
            raise ConfigError(
                f"the loss returns the model's collection '{name}' as a metric; to update it, return "
                f"zerojax.Loss(total=, count=, state={{'{name}': ...}})"
            )


def check_nothing_is_dropped(
    adapter: ModelAdapter, model: Any, state: Arrays, updated: Updates, returned: PyTree
) -> None:
    """Refuses a training loss under which an array that is meant to move would keep its first value."""
    if adapter.graph is not None or _keeps_state(returned):
        return
    kept = _by_model_path(adapter, returned)
    if dropped := updated.paths(apart_from=kept) or sorted(equinox.updated_paths(model) - kept.keys()):
        raise ConfigError(
            f"the model runs in training mode, and the loss drops its new values of {format_list(dropped, 3)}; return "
            f"them, as in zerojax.Loss(total=, count=, state=updated). {_KEEP}"
        )
    if returned is None and is_linen(model):
        check_no_loose_arrays(state)


def check_no_loose_arrays(state: Arrays) -> None:
    if loose := [path for path, x in state.items() if "/" not in path and jnp.issubdtype(x.dtype, jnp.floating)]:
        raise ConfigError(
            f"the arrays beside 'params' ({format_list(loose)}) would never change; to train them, move them inside "
            f"it. {_KEEP}"
        )


def check_evaluation_mode(updated: Updates, returned: PyTree) -> None:
    statistics = [path for path in updated.paths() if "batch_stats" in path.split("/")]
    if statistics and not _keeps_state(returned):
        raise ConfigError(
            f"the loss for evaluation runs the model in training mode, since it updates {format_list(statistics, 3)}; "
            "give an eval_fn that uses the running statistics. To evaluate with those of each batch, let it return "
            "zerojax.Loss(total=, count=, state={})"
        )


def _keeps_state(returned: PyTree) -> bool:
    """Whether the loss says that it means to leave the state as it is."""
    return returned is not None and not by_path(returned)


def _by_model_path(adapter: ModelAdapter, returned: PyTree) -> dict[str, Any]:
    """Equinox's `State` may be returned alone, whatever its place in the model."""
    path = adapter.equinox_states.get(jax.tree.structure(returned))
    return by_path({path: returned} if path else returned)


def _like(old: jax.Array, new: Any, path: str) -> jax.Array:
    if jnp.shape(new) != old.shape:
        raise ConfigError(
            f"the loss changed the shape of {path} from {old.shape} to {jnp.shape(new)}; "
            "a model's arrays must keep their shapes from step to step"
        )
    return jnp.asarray(new, old.dtype)
