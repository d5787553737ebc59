"""Lists the tensors in a Hugging Face model's safetensors files, and reads parts of them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from zerojax import hub
from zerojax.errors import ConfigError, format_list
from zerojax.families import Family
from zerojax.models.tensor_names import usual_name

INDEX = "model.safetensors.index.json"
ONE_FILE = "model.safetensors"
_BLOCK_ROWS = 4096


class StoredTensor(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def is_float(self) -> bool:
        return self.dtype in ("F64", "F32", "F16", "BF16")

    def read(self, index: tuple[slice, ...]) -> np.ndarray:
        with safetensors.safe_open(self.file, "numpy") as opened:  # closing it frees the mapped pages
            return opened.get_slice(self.key)[index]

    def blocks(self) -> Iterator[np.ndarray]:
        """All its rows in float32, a few thousand at a time."""
        for start in range(0, self.shape[0], _BLOCK_ROWS):
            yield np.asarray(self.read((slice(start, min(start + _BLOCK_ROWS, self.shape[0])),)), np.float32)

    def equals(self, other: "StoredTensor") -> bool:
        is_alike = bool(self.shape) and self.shape == other.shape and self.is_float and other.is_float
        return is_alike and all(map(np.array_equal, self.blocks(), other.blocks()))


def list_tensors(name: str, family: Family) -> dict[str, StoredTensor]:
    """The tensors of the model `name` by their usual names, without those that `family` has no use for."""
    folder = hub.fetch(name, [INDEX, ONE_FILE])
    files = [ONE_FILE]
    if not (folder / ONE_FILE).exists():
        if not (folder / INDEX).exists():
            raise ConfigError(
                f"{name} has no {ONE_FILE} or {INDEX}; zerojax does not open pickled weights, so load them with "
                "transformers and write them again with save_pretrained"
            )
        files = sorted(set(map(str, hub.read_json(folder / INDEX).get("weight_map", {}).values())))
        if outside := [file for file in files if Path(file).name != file]:
            raise ConfigError(f"{folder / INDEX} names {format_list(outside)}, outside its folder; fetch it again")
        folder = hub.fetch(name, files)
    tensors = []
    for file in files:
        try:
            with safetensors.safe_open(folder / file, "numpy") as opened:
                for key in opened.keys():  # noqa: SIM118
                    view = opened.get_slice(key)
                    tensors.append(StoredTensor(folder / file, key, tuple(view.get_shape()), view.get_dtype()))
        except (OSError, safetensors.SafetensorError) as error:
            raise ConfigError(f"{folder / file} is missing or damaged ({error}); fetch it again") from None
    return {usual_name(t.key, family): t for t in tensors if not re.search(family.unused_tensors, t.key)}
