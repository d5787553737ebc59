"""Config files and `key=value` strings, as plain mappings."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from zerojax.errors import ConfigError

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does, and notes duplicate keys in `problems`.

    PyYAML follows YAML 1.1, where `3e-4` is text, `010` is eight and `2026-01-01` is a date.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [pair for pair in pairs if pair[0].removeprefix(_TAG) in ("null", "bool", "merge")]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str, origin: str, problems: list[str]) -> None:
        super().__init__(text)
        self.origin, self.problems = origin, problems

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


# Digits with a leading zero stay text, so that a folder `007` keeps its name. As a number it is still 7.
_WHOLE = r"(0|[1-9][0-9_]*)"
_Loader.add_implicit_resolver(_TAG + "int", re.compile(rf"^[-+]?{_WHOLE}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _TAG + "float",
    re.compile(rf"^[-+]?({_WHOLE}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?$"),
    list("-+.0123456789"),
)


def parse_file(path: Path, problems: list[str]) -> Any:
    """The contents of a YAML or JSON file. Faults that do not stop the reading go to `problems`."""
    try:
        raw = path.expanduser().read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except FileNotFoundError:
        raise ConfigError(
            f"config file {path} does not exist; give the path of a YAML or JSON file, or a key=value setting"
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot read config file {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"config file {path} is not text (byte {error.start}); save it as UTF-8") from None
    if path.suffix.lower() == ".json" or _is_json(text):
        # JSON is YAML but for its tabs, and one parser gives both formats line numbers for duplicates.
        text = text.replace("\t", " ")
    return _parse(text, str(path), problems)


def parse_setting(setting: str, problems: list[str]) -> dict[str, Any]:
    """`"a.b=value"` as `{"a.b": value}`."""
    key, text = (part.strip() for part in setting.split("=", 1))
    if not text:
        raise ConfigError(f"'{setting}' has no value; write {key}=VALUE, or {key}=null for none")
    if text[0] in "[{'\"" or text in ("null", "None", "~", "true", "false", "True", "False"):
        return {key: None if text == "None" else _parse(text, f"'{setting}'", problems)}
    # The schema knows whether this is a number or a name, and `run.dir=1e-3` must keep its spelling.
    return {key: text}


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _parse(text: str, origin: str, problems: list[str]) -> Any:
    try:
        return _Loader(text, origin, problems).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = '; put a value that starts with * in quotes: "*/mlp/*"' if "alias" in str(error) else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise ConfigError(f"{origin}{line}: not valid YAML or JSON: {cause}{hint}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin}: not valid YAML or JSON: {error}") from None
