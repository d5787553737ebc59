"""Checks at the start of a run that `run.export` can be written at its end."""

import contextlib
import tempfile
from pathlib import Path

from zerojax.config.schema import ModelConfig
from zerojax.errors import ConfigError
from zerojax.export.origin import check_target
from zerojax.export.run import fits_transformers
from zerojax.files.paths import local_folder
from zerojax.train.run_directory import RunDirectory


def check_export(folder: RunDirectory, target: str, model: ModelConfig) -> None:
    """Writes a file there, and leaves nothing behind."""
    fits_transformers(model)
    out = local_folder(target, "run.export")
    missing: list[Path] = []
    try:
        check_target(folder.path, folder.lineage(), out)
        if taken := [own for own in folder.own_paths() if own.resolve().is_relative_to(out.resolve())]:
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
