"""The files that a run writes in `run.dir`."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zerojax.engine import Engine
from zerojax.errors import ConfigError


class RunDirectory:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.metrics = self.path / "metrics.jsonl"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot make run.dir {path}: {error.strerror}; choose another folder") from None
        if self.metrics.exists():
            raise ConfigError(f"run.dir {path} holds a run already; choose another folder")

    def write_layout(self, engine: Engine) -> None:
        layout = {
            "mesh": {"replica": 1, "pipeline": 1, "data": 1} | dict(engine.mesh.shape),
            "ticks": engine.config.batch.microbatches,
            "zero_stage": engine.config.zero.stage,
            "bytes_per_device": engine.summary().bytes_per_device,
        }
        (self.path / "layout.json").write_text(json.dumps(layout, indent=2) + "\n")

    def append_metrics(self, record: Mapping[str, Any]) -> None:
        # JSON has no NaN.
        plain = {name: value if math.isfinite(value) else None for name, value in record.items()}
        with self.metrics.open("a") as file:
            file.write(json.dumps(plain) + "\n")
