"""Sends the calls of some of JAX's functions elsewhere, for the length of a block."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax

_FORWARDER = """
def enclosing({cells}):
    def redirected(*arguments, _redirected_to, **options):
        [{cells}]
        return _redirected_to(*arguments, **options)
    return redirected
"""


@functools.cache
def _forwarding_code(cells: tuple[str, ...]) -> types.CodeType:
    """Python lets a function take only code that closes over as many variables as its own."""
    namespace: dict[str, Any] = {}
    exec(_FORWARDER.format(cells=", ".join(cells)), namespace)
    return namespace["enclosing"](*cells).__code__


class Redirects:
    """A table from functions to their replacements, each of which gets the original function as its first argument.

    Programs and JAX itself import these functions by name, so it is a function's code that is exchanged, and not an
    entry in its module. Other threads still get the original's behaviour.
    """

    def __init__(self, table: Mapping[Callable[..., Any], Callable[..., Any]]) -> None:
        self._table = {inspect.unwrap(function): replacement for function, replacement in table.items()}
        # It is a part of the key of JAX's caches, so no trace from inside a block is used outside one.
        self._setting = jax.make_user_context(None)
        self._lock, self._blocks, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    @property
    def setting(self) -> Any:
        """What this thread's innermost block was given."""
        return self._setting.value

    @contextlib.contextmanager
    def in_force(self, setting: Hashable) -> Iterator[None]:
        try:
            with self._lock:
                self._blocks += 1
                for function, replacement in self._table.items() if self._blocks == 1 else ():
                    self._undo.enter_context(self._redirecting(function, replacement))
            with self._setting(setting):
                yield
        finally:
            with self._lock:
                self._blocks -= 1
                if not self._blocks:
                    self._undo.close()

    @contextlib.contextmanager
    def _redirecting(self, function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
        code = function.__code__
        original = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
        original.__kwdefaults__ = function.__kwdefaults__
        replaced = functools.partial(replacement, original)

        def choose(*arguments: Any, **options: Any) -> Any:
            return (original if self.setting is None else replaced)(*arguments, **options)

        function.__kwdefaults__ = (original.__kwdefaults__ or {}) | {"_redirected_to": choose}
        function.__code__ = _forwarding_code(code.co_freevars)
        try:
            yield
        finally:
            function.__code__ = code
            function.__kwdefaults__ = original.__kwdefaults__
