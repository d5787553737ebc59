"""`zerojax.json`, which says of which run an export is, so that no other run replaces it."""

import hashlib
import json
import os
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
    if not (lineage and _is_own(run, lineage, out / _ORIGIN)):
        raise ConfigError(f"{out} is not empty: it holds the export of another run; {fix}")


def write_origin(run: Path, lineage: Lineage, out: Path) -> None:
    (out / _DRAFT).write_text(json.dumps({"run": _place(run), "step": lineage[-1][1], "lineage": lineage}) + "\n")
    (out / _DRAFT).replace(out / _ORIGIN)


def _is_own(run: Path, lineage: Lineage, file: Path) -> bool:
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
