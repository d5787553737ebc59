"""What LoRA has trained of any model, as one safetensors file of arrays by path."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydantic

from zerojax.checkpoint.forms import adapter_records, from_records
from zerojax.checkpoint.manifest import AdapterRecord
from zerojax.errors import CheckpointError
from zerojax.params.additions import Adapter
from zerojax.params.weights import Weights

FILE = "adapters.safetensors"


class _Header(pydantic.BaseModel):
    step: pydantic.NonNegativeInt
    adapters: dict[str, AdapterRecord]


class SavedAdapters(NamedTuple):
    step: int
    adapters: dict[str, Adapter]
    arrays: dict[str, np.ndarray]  # A and B, and whatever was trained beside them


def metadata(weights: Weights, step: int) -> dict[str, str]:
    """That of the file."""
    return {"zerojax": _Header(step=step, adapters=adapter_records(weights.adapters)).model_dump_json()}


def read_adapters(place: object) -> SavedAdapters | None:
    """None unless `place` is such a file, or a local folder with one."""
    if not isinstance(place, str | os.PathLike):
        return None
    file = path if (path := Path(place).expanduser()).suffix == ".safetensors" else path / FILE
    if not file.is_file():
        return None
    import safetensors

    try:
        with safetensors.safe_open(file, "numpy") as opened:
            header = _Header.model_validate(json.loads((opened.metadata() or {})["zerojax"]))
            arrays = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except (OSError, ValueError, KeyError, safetensors.SafetensorError):
        raise CheckpointError(f"{file} is damaged, or no export of adapters; write it again with --adapters") from None
    return SavedAdapters(header.step, from_records(header.adapters), arrays)
