"""Lists the tensors in a Hugging Face model's files, and reads parts of them."""

import collections
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import safetensors

from zerojax.config.families import Family
from zerojax.errors import ConfigError, format_list
from zerojax.files import hub
from zerojax.models.pickled_weights import View, list_views
from zerojax.models.tensor_names import expert_names, usual_name

INDEX = "model.safetensors.index.json"
ONE_FILE = "model.safetensors"
_ENTRY_FILES = (ONE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")  # as transformers prefers them
_FLOATS = ("F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16")
_BLOCK_ROWS = 4096


class StoredTensor(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    view: View | None = None  # if the file is PyTorch's
    expert: tuple[int, int] | None = None  # if it is part of a stack of experts, its index there and its first row

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    def read(self, index: tuple[slice, ...]) -> np.ndarray:
        """Its first slice, if there is one, must have a start and a stop."""
        where: tuple[int | slice, ...] = index
        if self.expert:
            (number, first), (rows, *others) = self.expert, index
            where = (number, slice(first + rows.start, first + rows.stop), *others)
        if self.view:
            return np.array(self.view.open(self.file)[where], order="C")
        with safetensors.safe_open(self.file, "numpy") as opened:  # closing it frees the mapped pages
            return opened.get_slice(self.key)[where] if where else opened.get_tensor(self.key)

    def blocks(self) -> Iterator[np.ndarray]:
        """All its rows in float32, a few thousand at a time."""
        for start in range(0, self.shape[0], _BLOCK_ROWS):
            yield np.asarray(self.read((slice(start, min(start + _BLOCK_ROWS, self.shape[0])),)), np.float32)

    def equals(self, other: "StoredTensor") -> bool:
        if self.shape != other.shape:
            return False
        if not self.shape:
            return bool(self.read(()) == other.read(()))
        return all(map(np.array_equal, self.blocks(), other.blocks()))


def list_tensors(name: str, family: Family | None) -> dict[str, StoredTensor]:
    """The tensors of the model `name` by their usual names, without those that transformers computes for itself.

    Without a `family`, they are all there, by their own keys.
    """
    folder, files, index = _find_files(name)
    by_key = collections.defaultdict(list)
    for file in files:
        for tensor in tensors_in(folder / file):
            by_key[tensor.key].append(tensor)
    tensors: dict[str, StoredTensor] = {}
    for key, copies in by_key.items():
        if family and re.search(family.buffers, key):
            continue
        indexed = [copy for copy in copies if key in index and copy.file == folder / index[key]]
        for copy in indexed or copies:
            for usual, part in (_by_usual_name(copy, family) if family else {key: copy}).items():
                if (first := tensors.setdefault(usual, part)) is not part and not first.equals(part):
                    raise ConfigError(
                        f"{name} has two values for {usual}: {first.key} in {first.file.name}, and {key} in "
                        f"{part.file.name}; remove the one that is out of date"
                    )
    return tensors


def _find_files(name: str) -> tuple[Path, list[str], Mapping[str, str]]:
    """The folder, the files that hold the weights, and the file that the index names for each tensor."""
    named = hub.read_config(name).get("transformers_weights")
    entries = _inside([str(named)], f"the config.json of {name}") if named else _ENTRY_FILES
    for entry in entries:
        if ((folder := hub.fetch(name, [entry])) / entry).exists():
            break
    else:
        raise ConfigError(f"{name} has none of {format_list(entries)}; give a folder that save_pretrained wrote")
    if not entry.endswith(".json"):
        return folder, [entry], {}
    listed: Any = hub.read_json(folder / entry).get("weight_map")
    if not isinstance(listed, dict):
        raise ConfigError(f"{folder / entry} has no weight_map; fetch it again")
    index = {key: str(file) for key, file in listed.items()}
    files = _inside(sorted(set(index.values())), folder / entry)
    return hub.fetch(name, files), files, index


def _inside(files: list[str], origin: object) -> list[str]:
    if outside := [file for file in files if PurePath(file).is_absolute() or ".." in PurePath(file).parts]:
        raise ConfigError(f"{origin} names {format_list(outside)}, outside its folder; fetch it again")
    return files


def tensors_in(file: Path) -> list[StoredTensor]:
    try:
        if file.suffix == ".bin":
            return [StoredTensor(file, key, view.shape, view.dtype, view) for key, view in list_views(file).items()]
        with safetensors.safe_open(file, "numpy") as opened:
            slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            return [StoredTensor(file, key, tuple(one.get_shape()), one.get_dtype()) for key, one in slices.items()]
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{file} is missing or damaged ({error}); fetch it again") from None


def _by_usual_name(tensor: StoredTensor, family: Family) -> dict[str, StoredTensor]:
    """A layer's experts may be stacked in one tensor, with the rows of each `gate` above those of its `up`."""
    name = usual_name(tensor.key, family)
    patterns = expert_names(name, family)
    if not patterns or len(tensor.shape) != 3 or 0 in tensor.shape or tensor.shape[1] % len(patterns):
        return {name: tensor}
    experts, rows, columns = tensor.shape[0], tensor.shape[1] // len(patterns), tensor.shape[2]
    return {
        pattern.format(expert): tensor._replace(shape=(rows, columns), expert=(expert, share * rows))
        for share, pattern in enumerate(patterns)
        for expert in range(experts)
    }
