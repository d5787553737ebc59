"""The schema of `manifest.json`, which lists what a checkpoint contains."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal

import pydantic

from zerojax.errors import CheckpointError, format_list

FORMAT_VERSION = 2
WEIGHTS = "weights"
STATE = "state"
ATTACHMENTS = "attachments"
FROZEN_FOLDER = "frozen-[0-9a-f]{16}"
REPAIR = "restore it from a copy, or delete that step's folder to fall back on an earlier one"

Lineage = tuple[tuple[str, int], ...]
"""The id and the last step of each session of training that led to a state, oldest first."""


class ArrayRecord(pydantic.BaseModel, frozen=True):
    shape: tuple[pydantic.NonNegativeInt, ...]
    dtype: str
    checksum: int = 0
    shard: tuple[pydantic.NonNegativeInt, ...] | None = None  # the shape of the saved shards; None in format version 1

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Training(pydantic.BaseModel, frozen=True):
    """A parameter's optimizer group and frozen layers, which are needed to interpret its optimizer state."""

    group: str
    frozen_layers: tuple[int, ...] = ()


class MatrixRecord(pydantic.BaseModel, frozen=True):
    """The dims of a parameter that the loss multiplies by, and whether it is hidden, so that Muon trains it."""

    in_dims: tuple[pydantic.NonNegativeInt, ...]
    out_dims: tuple[pydantic.NonNegativeInt, ...]
    is_hidden: bool


class AdapterRecord(pydantic.BaseModel, frozen=True):
    """A LoRA adapter, which adds `scale` · A · B to the matrix that these dims of its weight form."""

    in_dims: tuple[pydantic.NonNegativeInt, ...]
    out_dims: tuple[pydantic.NonNegativeInt, ...]
    rank: pydantic.PositiveInt
    scale: float


class QuantisedRecord(pydantic.BaseModel, frozen=True):
    """The fields of a `zerojax.params.quantised.Quantised`."""

    code: Literal["nf4", "int8"]
    shape: tuple[pydantic.PositiveInt, ...]
    in_dims: tuple[pydantic.NonNegativeInt, ...]


class FrozenRecord(pydantic.BaseModel, frozen=True):
    """The weights that several steps share, in a folder beside theirs, and the sizes of its files."""

    folder: str = pydantic.Field(pattern=f"^{FROZEN_FOLDER}$")
    paths: tuple[str, ...]
    files: dict[str, int] = {}


class Manifest(pydantic.BaseModel, frozen=True):
    """A checkpoint's table of contents.

    Attributes:
        step: how many times `Engine.step` had been called.
        rows_seen: the total number of rows in those steps' batches, which is the position in the data.
        applied_updates: how many of those steps were not skipped. None if an older version saved it.
        lineage: which run this is, and which of its checkpoints led here. Empty in format version 1.
        config: the engine's whole config.
        extra: what the caller passed to `Engine.save`.
        is_best: whether it was saved as the best so far. The newest such checkpoint is never pruned.
        is_interim: whether it does not count among the checkpoints to keep.
        has_blown_up: whether a trained weight is huge or not finite.
        arrays: the shape, dtype and checksum of each array, by item (`weights` or `state`) and then by name.
        training: each parameter's optimizer group and frozen layers.
        roles: the matrices as the run's first step found them, before any rule. None if the loss had not been read,
            or if an older version saved it.
        tables: what an older version recorded in place of `roles`: the parameters that the loss used as embeddings.
        adapters: LoRA's, by the paths of their weights. None if an older version saved it.
        references: the parameters of whose first values it has a copy.
        quantised: the form of each weight that is stored as blocks of bytes.
        frozen: where the frozen weights are, unless they are in `weights`.
        architecture: the `model` keys of a built-in model.
        attachments: the SHA-256 of each file that the caller passed to `Engine.save`.
        files: the size in bytes of every other file.
        digest: the SHA-256 of all the other fields. None if an older version saved it.
    """

    format_version: int = FORMAT_VERSION
    step: pydantic.NonNegativeInt
    rows_seen: pydantic.NonNegativeInt
    applied_updates: pydantic.NonNegativeInt | None = None
    lineage: Lineage = ()
    config: dict[str, Any]
    extra: Any = None
    is_best: bool = False
    is_interim: bool = False
    has_blown_up: bool = False
    arrays: dict[str, dict[str, ArrayRecord]]
    training: dict[str, Training]
    roles: dict[str, MatrixRecord] | None = None
    tables: tuple[str, ...] = ()
    adapters: dict[str, AdapterRecord] | None = None
    references: tuple[str, ...] = ()
    quantised: dict[str, QuantisedRecord] = {}
    frozen: FrozenRecord | None = None
    architecture: dict[str, Any] | None = None
    attachments: dict[str, str] = {}
    files: dict[str, int] = {}
    digest: str | None = None

    @property
    def updates(self) -> int:
        """`applied_updates`, or the step where that is not recorded."""
        return self.step if self.applied_updates is None else self.applied_updates

    @property
    def trainer_record(self) -> dict[str, Any]:
        """`extra` as the trainer writes it, which is a dict. Your own loop's may be any other value."""
        return self.extra if isinstance(self.extra, dict) else {}

    @property
    def held_out(self) -> dict[str, Any]:
        """The trainer's evaluation of this step, if it made one: the `loss`, and the fingerprint of the `data`."""
        found = self.trainer_record.get("held_out")
        return found if isinstance(found, dict) else {}


def serialize(manifest: Manifest) -> bytes:
    fields = json.loads(json.dumps(manifest.model_dump()))
    return json.dumps(fields | {"digest": _digest(fields)}, indent=1).encode()


def _digest(fields: Mapping[str, Any]) -> str:
    """It covers the values and not the text, so a change of line endings or indentation is no damage."""
    others = {name: value for name, value in fields.items() if name != "digest"}
    return hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()


def parse(text: str | bytes, origin: object) -> Manifest:
    try:
        fields = json.loads(text)
        version = fields["format_version"]
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{origin} has format version {version}, and this zerojax reads up to version {FORMAT_VERSION}; "
                "upgrade zerojax"
            )
        # No manifest has had the other fields without a digest, so one that does has lost it.
        if fields.keys() & {"digest", "applied_updates", "lineage"} and fields.get("digest") != _digest(fields):
            raise ValueError("its contents do not match its digest")
        manifest = Manifest.model_validate(fields)
        if manifest.arrays.keys() != {WEIGHTS, STATE} or manifest.training.keys() != manifest.arrays[WEIGHTS].keys():
            raise ValueError("its tables of arrays do not agree")
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{origin} is damaged: {' '.join(str(error).split())[:200]}; {REPAIR}") from None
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
