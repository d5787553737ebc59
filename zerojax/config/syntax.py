"""Parses config files and `key=value` strings into plain mappings."""

import collections
import contextlib
import io
import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson
import yaml
from yaml.composer import Composer

from zerojax.errors import ConfigError
from zerojax.files.text import decode

_TAG = "tag:yaml.org,2002:"
_MAX_BYTES = 2**20
_MAX_VALUES = 100_000  # with YAML aliases expanded
_MAX_DEPTH = 32
_MAX_DUPLICATES = 20  # that are looked up in the text
# Mistakes that come from pasting text, which the parsers' own messages do not point out, and their fixes.
_PASTE_MISTAKES = {
    r"(?m)^ *\t": "indent with spaces, not tabs",
    "\u00a0": "replace the no-break space",
    r"(?m)^```": "remove the Markdown fence",
}


class _Spelled:
    """A number that gives its spelling to a key that takes text, so that `run.dir: 1.10` is not the folder `1.1`."""

    spelling: str

    @classmethod
    def of(cls, value: Any, spelling: str) -> Any:
        number = cls(value)  # type: ignore[call-arg]
        number.spelling = spelling
        return number

    def __str__(self) -> str:
        return self.spelling


class _Float(_Spelled, float): ...


class _Int(_Spelled, int): ...


class _Loader(Composer, yaml.CSafeLoader):
    """Reads numbers as YAML 1.2 does, and notes duplicate keys in `problems`.

    PyYAML follows YAML 1.1, where `3e-4` is text, `010` is eight and `2026-01-01` is a date. libyaml parses, for its
    speed, and the nodes are composed in Python, where they can be counted.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [pair for pair in pairs if pair[0].removeprefix(_TAG) in ("null", "bool", "merge")]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str, origin: str, problems: list[str]) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self.origin, self.problems = origin, problems
        self.depth = self.values = self.pairs = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if index is not None:  # a key has none
            self.values += 1
        if self.depth > _MAX_DEPTH + 1 or self.values > _MAX_VALUES:
            raise _too_large_error(self.origin)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_spelled_int(self, node: Any) -> int:
        return _Int.of(self.construct_yaml_int(node), node.value)

    def construct_spelled_float(self, node: Any) -> float:
        return _Float.of(self.construct_yaml_float(node), node.value)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Limits the size while merge keys (`<<`) are expanded, since each line with one can double it."""
        super().flatten_mapping(node)
        self.pairs += len(node.value)
        if self.pairs > _MAX_VALUES:
            raise _too_large_error(self.origin)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines:
                self.problems.append(
                    f"{self.origin}, line {line}: duplicate key '{name}', first on line {lines[name]}; keep one"
                )
            lines.setdefault(name, line)
        return node


# Digits with a leading zero stay text, so that a folder `007` keeps its name. A numeric key still reads it as 7.
_INTEGER = r"(0|[1-9][0-9_]*)"
_FLOAT = rf"({_INTEGER}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?"
_Loader.add_implicit_resolver(_TAG + "int", re.compile(rf"^[-+]?{_INTEGER}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(_TAG + "float", re.compile(rf"^[-+]?{_FLOAT}$"), list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", _Loader.construct_spelled_int)
_Loader.add_constructor(_TAG + "float", _Loader.construct_spelled_float)


def parse_file(path: Path, problems: list[str]) -> Any:
    """Parses a YAML or JSON file. Errors that do not stop the parsing are appended to `problems`."""
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise ConfigError(f"{path} is larger than a config may be, {_MAX_BYTES:,} bytes; for data, set data.path")
    except FileNotFoundError:
        raise ConfigError(
            f"config file {path} does not exist; give the path of a YAML or JSON file, or a key=value setting"
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot read config file {path}: {error.strerror}") from None
    text = "".join(decode(io.BytesIO(raw), f"config file {path}"))
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, **_json_hooks(text, str(path), problems))
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    if path.suffix.lower() in (".json", ".hjson") or (text.lstrip().startswith(("{", "/")) and not is_yaml):
        return _parse_hjson(text, str(path), problems)
    return _parse_yaml(text, str(path), problems)


def within_limits(contents: Any, origin: str, problems: list[str]) -> bool:
    """Whether `contents` is small and shallow enough to traverse. If it is not, or is cyclic, adds to `problems`."""
    level, count = [contents], 0
    for _ in range(_MAX_DEPTH):
        parents = [
            list(n.values()) if isinstance(n, Mapping) else n for n in level if isinstance(n, Mapping | list | tuple)
        ]
        dots = (str(key).count(".") for node in level if isinstance(node, Mapping) for key in node)
        if (count := count + sum(map(len, parents))) > _MAX_VALUES or max(dots, default=0) > _MAX_DEPTH:
            break
        if not (level := [child for parent in parents for child in parent]):
            return True
    problems.append(str(_too_large_error(origin)))
    return False


def _too_large_error(origin: str) -> ConfigError:
    return ConfigError(
        f"{origin}: a config may have {_MAX_VALUES:,} values, aliases spelled out, and {_MAX_DEPTH} levels; simplify it"
    )


def _json_hooks(text: str, origin: str, problems: list[str]) -> dict[str, Any]:
    """The keywords with which a JSON parser notes duplicate keys, and keeps the spelling of floats."""

    def section(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for name, count in collections.Counter(name for name, _ in pairs).items():
            if count > 1 and len(problems) < _MAX_DUPLICATES:
                uses = itertools.islice(re.finditer(rf"(?<!\w){re.escape(name)}[\"']?\s*:", text), _MAX_DUPLICATES)
                lines = ", ".join(str(_line_number(text, use.start())) for use in uses)
                problems.append(f"{origin}: duplicate key '{name}', which is on lines {lines}; keep one")
        return dict(pairs)

    return {"object_pairs_hook": section, "parse_float": lambda spelling: _Float.of(spelling, spelling)}


def _parse_hjson(text: str, origin: str, problems: list[str]) -> Any:
    """Parses Hjson, as DeepSpeed does: JSON that may have comments, trailing commas and unquoted keys."""
    try:
        return hjson.loads(text, **_json_hooks(text, origin, problems))
    except hjson.HjsonDecodeError as error:
        raise ConfigError(
            f"{origin}, line {error.lineno}: not valid JSON: {error.msg}{_paste_hints(text.expandtabs())}"
        ) from None
    except (IndexError, ValueError, OverflowError):
        raise ConfigError(f"{origin}: not valid JSON: it ends inside a comment, or a number is too large") from None
    except RecursionError:
        raise _too_large_error(origin) from None


def parse_setting(setting: str, problems: list[str]) -> dict[str, Any]:
    """Parses `"a.b=value"` into `{"a.b": value}`."""
    key, text = (part.strip() for part in setting.split("=", 1))
    if not text:
        raise ConfigError(f"'{setting}' has no value; write {key}=VALUE, or {key}=null for none")
    if text[0] in "[{'\"" or text in ("null", "None", "~", "true", "false", "True", "False"):
        return {key: None if text == "None" else _parse_yaml(text, f"'{setting}'", problems)}
    # The schema knows whether this is a number or a name, and `run.dir=1e-3` must keep its spelling.
    return {key: text}


def _paste_hints(text: str) -> str:
    found = ((fix, re.search(pattern, text)) for pattern, fix in _PASTE_MISTAKES.items())
    return "".join(f"; {fix} on line {_line_number(text, at.start())}" for fix, at in found if at)


def _line_number(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _parse_yaml(text: str, origin: str, problems: list[str]) -> Any:
    try:
        return _Loader(text, origin, problems).get_single_data()
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml reads ahead, and may reach its own limit first
            raise _too_large_error(origin) from None
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = '; put a value that starts with * in quotes: "*/mlp/*"' if "alias" in str(error) else ""
        hint += "; put text that starts with [ or { in quotes" if origin.startswith("'") else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise ConfigError(f"{origin}{line}: not valid YAML or JSON: {cause}{hint}{_paste_hints(text)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{origin}: not valid YAML or JSON: {error}") from None
