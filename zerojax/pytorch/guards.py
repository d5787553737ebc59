"""Refuses what a module may do that an exported graph would leave out in silence, or would take hours to hold."""

import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch

from zerojax.errors import ConfigError

_APPLY = torch.autograd.Function.apply.__code__
_MOST_OPERATIONS = 40_000  # in one call. A transformer has one or two hundred in each layer
_NO_HOOKS = "hooks on gradients are not translated; remove it, and use detach to change a gradient"


def check_module(module: Any) -> None:
    """Before it is exported."""
    if not isinstance(module, torch.nn.Module):
        raise ConfigError(f"from_torch takes a torch.nn.Module; got a {type(module).__name__}")
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise ConfigError("from_torch cannot read TorchScript; give it the module as it was before torch.jit")
    named = dict(module.named_parameters()) | dict(module.named_buffers())
    if empty := [name for name, x in named.items() if x.is_meta or torch.nn.parameter.is_lazy(x)]:
        raise ConfigError(
            f"the module's {empty[0]} has no values yet; load its weights, or run it once, before from_torch"
        )
    for name, each in (*module.named_modules(), *named.items()):
        if each._backward_hooks or getattr(each, "_backward_pre_hooks", None):
            raise ConfigError(f"{name or 'the module'} has a backward hook, and {_NO_HOOKS}")


class Guards(torch.overrides.TorchFunctionMode):
    """While it is exported. This must be the innermost mode."""

    def __init__(self) -> None:
        super().__init__()
        self._operations = 0

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, attribute = getattr(func, "__name__", ""), getattr(getattr(func, "__self__", None), "__name__", "")
        if name == "__set__" and attribute == "data":
            raise ConfigError("it assigns to a tensor's data; use copy_ under torch.no_grad()")
        # Nothing requires a gradient in an export, so `if x.requires_grad: x.register_hook(...)` gets no further.
        if name == "register_hook" or (
            attribute == "requires_grad" and "register_hook" in sys._getframe(1).f_code.co_names
        ):
            raise ConfigError(f"it calls register_hook, and {_NO_HOOKS}")
        if not torch.is_grad_enabled():
            _refuse_own_derivative()
        result = func(*args, **(kwargs or {}))
        self._operations += isinstance(result, torch.Tensor)
        if self._operations > _MOST_OPERATIONS:
            raise ConfigError(
                f"one call takes more than {_MOST_OPERATIONS:,} operations, as a Python loop over positions does; use "
                "shorter rows"
            )
        return result


def _refuse_own_derivative() -> None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is _APPLY:
            kind = frame.f_locals["cls"].__name__
            raise ConfigError(f"{kind} is an autograd.Function, whose backward is not exported")
