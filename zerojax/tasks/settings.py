"""Checks the config's `task` section against the arguments of the function that makes a task."""

import contextlib
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from typing import Any

import pydantic

from zerojax.errors import ConfigError, close_match

CONFIG = "config"  # the argument that gets the whole config


def check_settings(function: Callable[..., Any], given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the `given` arguments in their types, and with the defaults as JSON, so that resuming sees a change."""
    everything = inspect.signature(function).parameters.values()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in everything)
    named = {
        each.name: each
        for each in everything
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) and each.name != CONFIG
    }
    hints: dict[str, Any] = {}
    with contextlib.suppress(NameError, TypeError):  # a name that is imported only for type checkers, or a partial
        hints = typing.get_type_hints(function, include_extras=True)
    arguments, record = {}, {}
    for name in dict.fromkeys([*given, *named]):
        if name not in named and (name == CONFIG or not takes_any):
            near = close_match(name, named)
            hint = f"did you mean 'task.{near}'?" if near else f"its settings are {', '.join(named) or 'none'}"
            raise ConfigError(f"unknown key 'task.{name}', which the task's function does not take; {hint}")
        default = named[name].default if name in named else None
        if name in given:
            value = arguments[name] = _converted(name, given[name], hints.get(name) or _type_of(default))
        elif (value := default) is inspect.Parameter.empty:
            raise ConfigError(f"the task needs the setting task.{name}; add task.{name}=VALUE")
        try:
            record[name] = _ANY.dump_python(value, mode="json")
        except ValueError:  # such as a function; only the config's own value could be one, through `train`
            if name in given:
                raise ConfigError(f"task.{name} should be something that JSON can hold; got {value!r}") from None
    return arguments, record


_ANY: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(Any)


def _type_of(default: Any) -> Any:
    if default is None or default is inspect.Parameter.empty:
        return Any
    return int | float if type(default) is int else type(default)  # as in `dropout=0`


def _converted(name: str, value: Any, kind: Any) -> Any:
    if kind is Any:
        with contextlib.suppress(ValueError, TypeError):  # on the command line, a number is text
            return number if isinstance(number := json.loads(value), int | float) else value
        return value
    try:
        return pydantic.TypeAdapter(kind).validate_python(str(value) if kind is str and _is_number(value) else value)
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
        key = ".".join(map(str, ["task", name, *error["loc"]]))
        raise ConfigError(f"{key}: {error['msg'].removeprefix('Input ')}; got {error['input']!r}") from None
    except pydantic.PydanticUserError:
        raise ConfigError(
            f"task.{name} has the type {getattr(kind, '__name__', kind)}, which a config cannot give; let the task's "
            "function take a name or a number instead"
        ) from None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
