"""Tells from the paths of a folder's files which are its training, validation and test splits."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from zerojax.data import files
from zerojax.data.remote import DataFile

_SPLITS = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("testing", "test", "evaluation", "eval", "holdout", "heldout"), "test"),
}
_FILLERS = ("of", "set", "data", "split", "part", "shard")
_PROSE_SUFFIXES = (".txt", ".text", ".md")
# In a corpus of source code, train.py and test.py are no splits.
_CODE = re.compile(r"\.(pyi?|ipynb|sh|ya?ml|toml|cfg|[jt]sx?|[ch](pp)?|cc|cu|cs|go|rs|java|rb|php|lua|jl|r)")


class _Name(NamedTuple):
    """The name of a file or folder that has a split's word."""

    split: str
    before: tuple[str, ...]  # the folders above it
    others: tuple[str, ...]  # its other words


def find_splits(paths: Mapping[DataFile, PurePosixPath]) -> tuple[dict[DataFile, str], list[DataFile]]:
    """Returns the split of each file that has one, and the files whose names may be a held-out split's or a topic's.

    `paths` has each file's path below the folder. A name gives a split if it says nothing else, as
    `test-00000-of-00002.parquet` does, or if it differs from another only by its split, as `wiki.test.txt` does from
    `wiki.train.txt`.
    """
    paths = {file: path for file, path in paths.items() if not _CODE.fullmatch(files.suffix(file))}
    names = {file: _names(path) for file, path in paths.items()}
    present = {name for found in names.values() for name in found}

    def is_clear(name: _Name, file: DataFile) -> bool:
        counterparts = ("validation", "test") if name.split == "train" else ("train",)
        if any(name._replace(split=split) in present for split in counterparts):
            return True
        return not name.others and (files.is_structured(file) or not name.before)

    splits = {file: name.split for file, found in names.items() for name in found if is_clear(name, file)}
    has_training = "train" in splits.values()
    unsplit = {(path.parent.parts, _words(path.name)) for path in paths.values()}
    unclear = []
    for file, found in names.items():
        if file in splits or not found or (name := found[-1]).split == "train":
            continue
        if has_training and files.is_structured(file):
            splits[file] = name.split
        elif has_training or files.is_structured(file) or (name.others and (name.before, name.others) in unsplit):
            unclear.append(file)
    return splits, unclear


def names_a_split(text: str) -> bool:
    return any(word in _SPLITS for word in _words(text))


def is_split_name(text: str) -> bool:
    return text.lower() in _SPLITS


def _names(path: PurePosixPath) -> list[_Name]:
    names = []
    for depth, part in enumerate(path.parts):
        words = _words(part)
        if splits := [_SPLITS[word] for word in words if word in _SPLITS]:
            names.append(_Name(splits[-1], path.parts[:depth], tuple(word for word in words if word not in _SPLITS)))
    return names


def _words(name: str) -> tuple[str, ...]:
    """The words of a name, without its format, its numbers and hashes, and words that any split's name may have."""
    stem = files.without_compression(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    if (suffix := PurePosixPath(stem).suffix) in (*files.STRUCTURED_SUFFIXES, *_PROSE_SUFFIXES):
        stem = stem.removesuffix(suffix)
    stem = re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", re.sub(r"[0-9a-f]{16,}", "", stem))
    stem = re.sub(rf"({'|'.join(_SPLITS)})(set|data)", r"\1", stem)
    return tuple(word for word in re.findall(r"[^\W\d_]+", stem) if word not in _FILLERS)
