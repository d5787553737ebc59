"""Exports one call of a PyTorch module as a graph, with the gradient stopped wherever autograd would stop it."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import io
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from zerojax.errors import ConfigError
from zerojax.pytorch.guards import Guards
from zerojax.pytorch.operations import OWN, RANDOM
from zerojax.runtime.compat import replacing

_functions: contextvars.ContextVar[list[Callable[..., jax.Array]]] = contextvars.ContextVar("functions")


class Exported(NamedTuple):
    program: torch.export.ExportedProgram
    functions: list[Callable[..., jax.Array]]  # those that it calls by `in_jax`
    result: Callable[[Sequence[Any]], Any]  # puts the module's result together around its arrays


@torch.library.custom_op("zerojax::call", mutates_args=())
def call(tensors: list[torch.Tensor | None], number: int, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise NotImplementedError("it exists only in exported graphs")


call.register_fake(lambda tensors, number, shape, dtype: torch.empty(shape, dtype=dtype))


def in_jax(function: Callable[..., jax.Array], like: torch.Tensor, *tensors: torch.Tensor | None) -> torch.Tensor:
    """While a module is exported: the result of `function` for the arrays of `tensors`, which is `like` that one."""
    _functions.get().append(function)
    return call(list(tensors), len(_functions.get()) - 1, list(like.shape), like.dtype)


def export(
    module: torch.nn.Module,
    tensors: Mapping[str, tuple[Sequence[int], torch.dtype]],
    inputs: Sequence[tuple[Sequence[int], torch.dtype]],
    arguments: Callable[..., tuple[tuple[Any, ...], dict[str, Any]]],
) -> Exported:
    """The graph takes the module's named `tensors`, and then the `inputs`, from which `arguments` makes the call."""
    results: list[Any] = []

    class Call(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, *given: torch.Tensor) -> list[torch.Tensor]:
            own = dict(zip(tensors, given, strict=False))
            with _StoppingGradients(), Guards():
                results.append(torch.func.functional_call(module, own, *arguments(*given[len(own) :])))
            found = [tensor.clone() for tensor in tensors_in(results[-1])]  # which may be a buffer's old value
            _write_back(dict(zip(tensors, given, strict=False)), own)
            return found

    with FakeTensorMode(allow_non_fake_inputs=True):
        examples = tuple(torch.empty(tuple(shape), dtype=dtype) for shape, dtype in (*tensors.values(), *inputs))
    token = _functions.set(functions := list[Callable[..., jax.Array]]())
    try:
        with quietly(), _without_checks_of_values(), torch.enable_grad():
            program = torch.export.export(Call(), examples, strict=False).run_decompositions(_decompositions())
    except Exception as error:
        raise ConfigError(_explain(module, error)) from error
    finally:
        _functions.reset(token)

    def result(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return _map_tensors(lambda _: next(remaining), results[-1])

    return Exported(program, functions, result)


def tensors_in(result: Any) -> list[torch.Tensor]:
    found = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    _map_tensors(note, result)
    return found


def _map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Over PyTorch's pytrees, and any dataclass."""

    def mapped(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, _map_tensors(function, getattr(leaf, field.name)))
        return function(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return pytree.tree_map(mapped, tree)


def _write_back(before: Mapping[str, torch.Tensor], after: Mapping[str, Any]) -> None:
    """Turns each assignment to a buffer, as in `self.mean = ...`, into a write to it."""
    assigned = {name: tensor for name, tensor in after.items() if tensor is not before[name]}
    if resized := [name for name, x in assigned.items() if getattr(x, "shape", None) != before[name].shape]:
        raise ConfigError(
            f"it gives {resized[0]} another shape; if that is a cache, run the module on its longest input first"
        )
    for name, tensor in {name: tensor.clone() for name, tensor in assigned.items()}.items():
        before[name].copy_(tensor)


@contextlib.contextmanager
def _without_checks_of_values() -> Iterator[None]:
    """PyTorch would check a distribution's arguments, and look whether a mask is causal, to save time."""
    distribution = torch.distributions.Distribution
    validates, distribution._validate_args = distribution._validate_args, False
    try:
        with replacing(vars(torch.nn.modules.transformer), _detect_is_causal_mask=lambda _, hint, *size: bool(hint)):
            yield
    finally:
        distribution._validate_args = validates


@functools.cache
def _decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    return {op: function for op, function in table.items() if op not in OWN and op not in RANDOM}


class _StoppingGradients(torch.overrides.TorchFunctionMode):
    """A decomposed graph has neither `detach` nor `no_grad`, so their results are marked.

    A marked result is a copy. If PyTorch would let it share another's memory, a write to it goes to that one too.
    """

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each with its original

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, attribute = getattr(func, "__name__", ""), getattr(getattr(func, "__self__", None), "__name__", "")
        writes = name == "__setitem__" or re.fullmatch(r"__i(add|sub|mul|truediv)__|[a-z]\w*[^_]_", name)
        if writes and args and id(args[0]) in self._copies:  # as in `buffer.data.mul_(0.9)`
            func(self._copies[id(args[0])][1], *args[1:], **(kwargs or {}))
        # What `data` gives is cut off from the graph.
        result = args[0].detach() if attribute == "data" else func(*args, **(kwargs or {}))
        detaches = name in ("detach", "detach_") or attribute == "data"
        if (torch.is_grad_enabled() and not detaches) or (name == "__get__" and not detaches):
            return result
        if writes:
            is_float = isinstance(args[0], torch.Tensor) and args[0].is_floating_point()
            return args[0].copy_(in_jax(jax.lax.stop_gradient, args[0], args[0])) if is_float else result
        return pytree.tree_map_only(torch.Tensor, functools.partial(self._stopped, detaches, args), result)

    def _stopped(self, detaches: bool, args: Sequence[Any], tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or (not detaches and any(tensor is each for each in args)):
            return tensor
        stopped = in_jax(jax.lax.stop_gradient, tensor, tensor)
        if detaches or tensor._base is not None:
            self._copies[id(stopped)] = stopped, tensor
        return stopped


def _explain(module: torch.nn.Module, error: Exception) -> str:
    """Names the innermost module that was running, and its line."""
    names, place, line = {id(each): name for name, each in module.named_modules()}, type(module).__name__, ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        if (
            id(owner := frame.f_locals.get("self")) in names
            and "/torch/nn/modules/module.py" not in frame.f_code.co_filename
        ):
            place = f"{names[id(owner)]} ({type(owner).__name__})" if names[id(owner)] else place
            line = f" at {frame.f_code.co_filename}, line {number}"
    cause = str(error).strip().partition("\n")[0][:300]
    fix = "a traced module cannot branch on its tensors' values, or have shapes that depend on them"
    return f"cannot translate {place}{line}: {cause}" + (f"; {fix}" if "data-dependent" in cause else "")


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A failed export would print its graph so far, and transformers would advise on kernels that are not used."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
