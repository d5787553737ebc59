"""The schema of `manifest.json`, which lists what a checkpoint contains."""

import json
from collections.abc import Mapping
from typing import Any

import pydantic

from zerojax.errors import CheckpointError, format_list

FORMAT_VERSION = 1
WEIGHTS = "weights"
STATE = "state"


class ArrayRecord(pydantic.BaseModel, frozen=True):
    shape: tuple[pydantic.NonNegativeInt, ...]
    dtype: str
    checksum: int = 0  # the sum of its elements' bits as unsigned integers, modulo 2**32

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Training(pydantic.BaseModel, frozen=True):
    """A parameter's optimizer group and frozen layers, which are needed to interpret its optimizer state."""

    group: str
    frozen_layers: tuple[int, ...] = ()


class Manifest(pydantic.BaseModel, frozen=True):
    """A checkpoint's table of contents.

    Attributes:
        step: how many times `Engine.step` had been called.
        rows_seen: the total number of rows in those steps' batches, which is the position in the data.
        config: the engine's whole config.
        extra: what the caller passed to `Engine.save`.
        arrays: the shape, dtype and checksum of each array, by item (`weights` or `state`) and then by name.
        training: each parameter's optimizer group and frozen layers.
        tables: the parameters that the loss was seen to use as embeddings, which Muon leaves to AdamW.
        files: the size in bytes of every other file.
    """

    format_version: int = FORMAT_VERSION
    step: pydantic.NonNegativeInt
    rows_seen: pydantic.NonNegativeInt
    config: dict[str, Any]
    extra: Any = None
    arrays: dict[str, dict[str, ArrayRecord]]
    training: dict[str, Training]
    tables: tuple[str, ...] = ()
    files: dict[str, int] = {}


def parse(text: str | bytes, origin: object) -> Manifest:
    try:
        fields = json.loads(text)
        version = fields["format_version"]
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{origin} has format version {version}, and this zerojax reads up to version {FORMAT_VERSION}; "
                "upgrade zerojax"
            )
        manifest = Manifest.model_validate(fields)
        if manifest.arrays.keys() != {WEIGHTS, STATE} or manifest.training.keys() != manifest.arrays[WEIGHTS].keys():
            raise ValueError("its tables of arrays do not agree")
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{origin} is damaged: {' '.join(str(error).split())[:200]}") from None
    return manifest


def differences(saved: Mapping[str, ArrayRecord], wanted: Mapping[str, ArrayRecord], item: str) -> list[str]:
    """Describes how a checkpoint's arrays differ from a model's. A weight's dtype may differ, as after freezing."""
    kinds = {
        "only in the checkpoint": [name for name in saved if name not in wanted],
        "only in the model": [name for name in wanted if name not in saved],
        "different": [
            f"{name} ({saved[name]} saved, {record} in the model)"
            for name, record in wanted.items()
            if name in saved
            and (saved[name].shape != record.shape or (item == STATE and saved[name].dtype != record.dtype))
        ],
    }
    return [f"{kind}: {format_list(names, 12)}" for kind, names in kinds.items() if names]
