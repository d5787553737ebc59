"""Reads the tensors of a `pytorch_model.bin` without PyTorch, and without running anything that the file names.

The file is an uncompressed zip archive. It holds a pickle, which describes each tensor as a view of a storage, and the
bytes of each storage.
"""

import collections
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_STORAGES = {
    f"{name}Storage": dtype
    for name, dtype in {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"}.items()
} | {"LongStorage": "int64", "IntStorage": "int32", "ByteStorage": "uint8", "BoolStorage": "bool"}
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields that lie before an entry's bytes


class View(NamedTuple):
    """Where a tensor lies in its file. `offset` and `strides` count elements."""

    dtype: str
    start: int
    size: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def open(self, file: Path) -> np.ndarray:
        """NumPy checks that the view stays within its storage."""
        storage, dtype = np.memmap(file, mode="r")[self.start : self.start + self.size], jnp.dtype(self.dtype)
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, storage, self.offset * dtype.itemsize, strides)


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, file: Path) -> None:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(archive.open(name))
        self._archive, self._file, self._root = archive, file, name.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, *layout: View._make([*storage, *layout[:3]])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise pickle.UnpicklingError(f"it calls {module}.{name}, and zerojax runs no code from a file")

    def persistent_load(self, reference: Any) -> tuple[str, int, int]:
        _, dtype, key, *_ = reference
        entry = self._archive.getinfo(f"{self._root}data/{key}")
        with self._file.open("rb") as stream:
            stream.seek(entry.header_offset)
            fields = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
        return dtype, entry.header_offset + _LOCAL_HEADER.size + sum(fields), entry.file_size


def list_views(file: Path) -> dict[str, View]:
    """Raises a `ValueError` for any file but a plain dict of tensors, as PyTorch has saved them since version 1.6."""
    try:
        with zipfile.ZipFile(file) as archive:
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                raise ValueError("it is compressed")
            views = {str(name): view for name, view in _Unpickler(archive, file).load().items()}
        for view in views.values():
            view.open(file)
    except Exception as error:  # a pickle can raise anything
        raise ValueError(f"{str(error)[:200]}; if transformers loads it, write it again with save_pretrained") from None
    return views
