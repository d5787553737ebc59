"""Merges config sources, with later ones overriding earlier ones, and validates the result."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pydantic

from zerojax.config.deepspeed import UNSET, refuse_removed_keys, translate
from zerojax.config.messages import explain
from zerojax.config.schema import Config
from zerojax.config.schema.fields import all_keys
from zerojax.config.syntax import parse_file, parse_setting, within_limits
from zerojax.errors import ConfigError, format_problems

_OneSource: TypeAlias = Config | Mapping[str, Any] | str | os.PathLike[str] | None
ConfigSource: TypeAlias = _OneSource | list[Any] | tuple[Any, ...]

# Null switches one of these sections off, and leaves any other section as it was.
_OPTIONAL = {keys[-1] for keys, field in all_keys(Config) if field.default is None}


def load_config(*sources: ConfigSource) -> Config:
    """Merges dicts, YAML or JSON files, DeepSpeed configs, `Config`s and `"a.b=value"` strings into a `Config`.

    Later sources win. Sections merge key by key and lists are replaced whole. A `Config` contributes
    the keys that were set in it, not its defaults.

    >>> load_config({"optimizer": {"lr": 1e-3}}, "zero.stage=1").zero.stage
    1

    Raises:
        ConfigError: with a line for each of the first few problems, naming its source, key and fix.
    """
    problems: list[str] = []
    layers = [layer for source in sources for layer in _read(source, problems)]
    refuse_removed_keys(layers)  # this error comes first, so the other problems have only been collected
    layers = [(origin, _expand_dotted_keys(layer, origin, problems)) for origin, layer in layers]
    if problems:
        raise ConfigError(format_problems(dict.fromkeys(problems)))
    layers = [(origin, _expand_dotted_keys(layer, origin, problems)) for origin, layer in translate(layers)]
    merged: dict[str, Any] = {}
    for _, layer in layers:
        _merge_into(merged, layer)
    try:
        return Config.model_validate(_without_unset(merged))
    except pydantic.ValidationError as invalid:
        raise ConfigError(format_problems(explain(error, layers) for error in invalid.errors())) from None


def is_setting(source: str) -> bool:
    """Whether a string is a `key=value` setting, and so not the path of a file."""
    return bool(re.match(r"\s*[\w.\-\[\]]+\s*=", source)) and not os.path.isfile(source)  # noqa: PTH113


def _read(source: ConfigSource, problems: list[str]) -> list[tuple[str, Mapping[str, Any]]]:
    if source is None:
        return []
    if isinstance(source, list | tuple):
        return [layer for item in source for layer in _read(item, problems)]
    if isinstance(source, Config):
        return [("config", source.model_dump(exclude_unset=True))]
    if isinstance(source, Mapping):
        return [("config", source)] if within_limits(source, "config", problems) else []
    if not isinstance(source, str | os.PathLike):
        problems.append(f"a config is a dict, a file's path, 'key=value' or a Config; got {source!r}")
        return []
    try:
        if isinstance(source, str) and is_setting(source):
            setting = parse_setting(source, problems)
            return [(f"'{source}'", setting)] if within_limits(setting, f"'{source[:60]}'", problems) else []
        contents = parse_file(Path(source), problems)
        if not isinstance(contents, Mapping | None):
            raise ConfigError(f"{source}: should hold keys and values, such as 'zero: {{stage: 3}}'")
        return [(str(source), contents or {})] if within_limits(contents, str(source), problems) else []
    except ConfigError as error:
        problems.append(str(error))
        # A setting whose value is broken still names its key, which may be a removed one.
        return [(f"'{source}'", {str(source).split("=")[0].strip(): None})]


def _expand_dotted_keys(layer: Mapping[Any, Any], origin: str, problems: list[str]) -> dict[str, Any]:
    """Returns a copy of `layer` with dotted keys expanded, so that `{"a.b": 1}` becomes `{"a": {"b": 1}}`."""
    nested: dict[str, Any] = {}
    for dotted, value in layer.items():
        entry = _expand_dotted_keys(value, origin, problems) if isinstance(value, Mapping) else value
        for key in reversed(str(dotted).split(".")):
            entry = {key: entry}
        if _merge_into(nested, entry):
            problems.append(f"{origin}: duplicate key '{dotted}', once with dots and once nested; keep one")
    return nested


def _merge_into(section: dict[str, Any], later: Mapping[str, Any]) -> bool:
    """Returns whether `later` has replaced a value by another. `section` gets copies of its sections."""
    replaced = False
    for key, value in later.items():
        earlier, is_absent = section.get(key), key not in section
        # YAML gives null for a section whose lines are all commented out.
        null_is_empty = key not in _OPTIONAL
        if isinstance(value, dict):
            if not isinstance(earlier, dict):
                replaced |= not (is_absent or (earlier is None and null_is_empty))
                section[key] = {}
            replaced |= _merge_into(section[key], value)
        elif not (value is None and isinstance(earlier, dict) and null_is_empty):
            replaced |= not is_absent and earlier != value
            section[key] = value
    return replaced


def _without_unset(section: dict[str, Any]) -> dict[str, Any]:
    return {k: _without_unset(v) if isinstance(v, dict) else v for k, v in section.items() if v is not UNSET}
