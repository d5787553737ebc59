"""The folder that an export goes to. Its `zerojax.json` says of which run it is, so that no other run replaces it."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from zerojax.checkpoint.lineage import are_in_line, began_in_version_1, is_same_run
from zerojax.checkpoint.manifest import Lineage
from zerojax.errors import ConfigError
from zerojax.export.sources import ASSETS
from zerojax.files import hub

_ORIGIN = "zerojax.json"
_DRAFT = ".zerojax.json"


def check_target(run: Path, lineage: Lineage, out: Path, overwrite: bool = False) -> None:
    """Raises unless the state with this `lineage`, which is empty for a new run, may be exported to `out`."""
    if out.resolve() in (run.resolve(), (run / ASSETS).resolve()) or (out.exists() and not out.is_dir()):
        raise ConfigError(f"cannot export to {out}, which is a file or the run's own folder; name a new folder")
    if overwrite or not out.exists() or all(file.name in (_ORIGIN, _DRAFT) for file in out.iterdir()):
        return
    fix = "name a new folder, or run python -m zerojax.export with --overwrite"
    if not (out / _ORIGIN).exists():
        raise ConfigError(f"{out} is not empty; {fix}")
    if not (lineage and _is_of_run(run, lineage, out / _ORIGIN)):
        raise ConfigError(f"{out} is not empty: it holds the export of another run; {fix}")


def probe_target(run: Path, lineage: Lineage, out: Path, written: Iterable[Path]) -> None:
    """Checks at the start of a run, which writes the paths `written`, that `run.export` can be written at its end.

    It writes a file there, and leaves nothing behind.
    """
    missing: list[Path] = []
    try:
        check_target(run, lineage, out)
        if taken := [path for path in written if path.resolve().is_relative_to(out.resolve())]:
            raise ConfigError(f"run.export {out} would hold {taken[0]}, which the run writes; name another folder")
        missing = [path for path in (out, *out.parents) if not path.exists()]
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=out, buffering=0) as file:
            file.write(b"probe")
    except OSError as error:
        raise ConfigError(
            f"cannot write to run.export {out}: {error.strerror}; free some space, or name a writable folder"
        ) from None
    finally:
        for path in missing:
            with contextlib.suppress(OSError):
                path.rmdir()


def write_origin(run: Path, lineage: Lineage, out: Path) -> None:
    (out / _DRAFT).write_text(json.dumps({"run": _place(run), "step": lineage[-1][1], "lineage": lineage}) + "\n")
    (out / _DRAFT).replace(out / _ORIGIN)


def _is_of_run(run: Path, lineage: Lineage, file: Path) -> bool:
    """Two branches of a run are one run that went back if they are in one folder, and otherwise two experiments."""
    origin = hub.read_json(file)
    is_in_place = origin.get("run") == _place(run)
    if "lineage" not in origin:
        return is_in_place and began_in_version_1(lineage)
    try:
        return are_in_line(origin["lineage"], lineage) or (is_in_place and is_same_run(origin["lineage"], lineage))
    except (TypeError, ValueError, LookupError):  # the file was edited
        return False


def _place(run: Path) -> str:
    """An export is often published, so it does not spell out a path."""
    return hashlib.sha256(os.fsencode(run.resolve())).hexdigest()[:16]
