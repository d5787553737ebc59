"""Imports the code that a flag such as `--task` names. Nothing in a config ever comes here."""

import importlib
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from zerojax.errors import ConfigError, close_match


def import_named(name: str, flag: str) -> Any:
    """The object named by `package.module:name` or `folder/file.py:name`. An error in that code is left as it is."""
    where, _, attribute = name.rpartition(":")
    is_file = where.endswith(".py")
    if not all(part.isidentifier() for part in [*attribute.split("."), *([] if is_file else where.split("."))]):
        raise ConfigError(f"{flag} should be module:name or file.py:name, such as my_code:main; got {name!r}")
    found: Any = _from_file(Path(where).expanduser(), flag) if is_file else _from_module(where, flag)
    for part in attribute.split("."):
        if not hasattr(found, part):
            near = close_match(part, dir(found))
            raise ConfigError(
                f"{flag}: {where} has no '{attribute}'; " + (f"did you mean '{near}'?" if near else "define it")
            )
        found = getattr(found, part)
    return found


def _from_module(name: str, flag: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"{flag}: there is no module '{name}'; run in the folder that holds it, or give its file, as in "
            "folder/file.py:name"
        ) from None


def _from_file(path: Path, flag: str) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"{flag}: the file {path} does not exist")
    path = path.resolve()
    name = f"{path.stem}_{zlib.crc32(bytes(path)):08x}"  # the stem alone may be an installed module's, like `datasets`
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
