"""Chooses the data among the files of a folder or a glob, which may also hold metadata and other splits."""

import glob
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from zerojax.data import files
from zerojax.data.remote import DataFile, location
from zerojax.data.split_names import find_splits, is_split_name, names_a_split
from zerojax.errors import ConfigError, format_list

_ABOUT_THE_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|copying|notice|changelog|citation|authors|(md5|sha\d*|check)sums?|data(set)?[-_]?card)"
    r"([-_.].*)?|.*\.(md5|sha\d+)"
)
# The scripts, settings and figures of a data set's repository.
_TOOLS = re.compile(
    r"(?i)requirements.*\.txt|makefile|.*\.(pyc?|ipynb|sh|ya?ml|toml|cfg|lock|log|bib|svg|png|jpe?g|gif|webp|pdf)"
)
# What Hugging Face's `datasets` and Spark write beside the rows. A cache file is left by `map` or `filter`.
_BOOKKEEPING = re.compile(
    r"dataset_(infos?|dict)\.json|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow|_SUCCESS|_(common_)?metadata"
)
_ALL_SPLITS = re.compile(r"(?i)(?<![a-z])(all|full|complete|combined|merged)(?![a-z])")


def select(
    found: list[DataFile], root: PurePosixPath, key: str, pattern: str, is_named: Callable[[DataFile], bool]
) -> list[DataFile]:
    """Returns the files to read, and warns of those that someone might have expected to be read, or not to be.

    Args:
        root: the folder that the search started from.
        key: the config key that `pattern` came from, which is `data.path` or `eval.path`.
        is_named: whether the config says elsewhere what the file is for, so that it needs no warning or error.
    """

    def listed(named: Iterable[DataFile]) -> str:
        return format_list((str(file) for file in named if not is_named(file)), 3)

    def warn(message: str, named: Iterable[DataFile]) -> None:
        if names := listed(named):
            warnings.warn(f"{key} {pattern}{message.format(names)}", stacklevel=1)

    def refuse(message: str, named: Iterable[DataFile]) -> None:
        if names := listed(named):
            raise ConfigError(f"{key} {pattern}{message.format(names)}")

    data, about, has_card = _without_metadata(found)
    has_records = any(map(files.is_structured, data))
    splits, unclear = find_splits({file: location(file).relative_to(root) for file in data})
    present = set(splits.values())
    held = [file for file in data if splits.get(file) in ("validation", "test")]
    unsplit = [file for file in data if file not in splits]
    if has_card and "train" in present:
        statistics = [file for file in unsplit if _holds_no_records(file)]
        data, unsplit, about = _without(data, statistics), _without(unsplit, statistics), about + statistics

    kept, wanted = data, "train"
    if key == "eval.path":
        if "train" in present:
            wanted = next(split for split in ("validation", "test", "train") if split in present)
            kept = [file for file in data if splits.get(file) == wanted]
    elif len(held) + len(unclear) < len(data):
        choose = "; to train on such a file, name it in data.path too, and to hold it out, name it in eval.path"
        refuse(" has what may be a test or validation split: {}" + choose, unclear)
        if held and "train" in present:
            copies = (f for f in unsplit if (has_card and files.is_structured(f)) or _ALL_SPLITS.search(f.name))
            refuse(
                " has data beside its splits, which may repeat the held-out rows: {}; to train on such a file, name "
                "it in data.path too, and otherwise use a glob that matches only the training split",
                copies,
            )
        kept = _without(data, held)
    elif has_records and not _asks_for_split(pattern, root):
        refuse(" has only what looks like a test or validation split: {}; to train on it, name its files", data)

    warn(f": took the {wanted} split, and left out {{}}; to read such a file, name it", _without(data, kept))
    warn(": left out {}; to train on such a file, name it in the list", about)
    if has_records:
        warn(
            " has plain text beside its records or tokens, which is read too: {}; to leave it out, use a glob such as "
            "*.jsonl",
            (file for file in kept if not files.is_structured(file)),
        )
    return kept


def _without_metadata(found: list[DataFile]) -> tuple[list[DataFile], list[DataFile], bool]:
    """Returns the data, the files that describe it, and whether these make the folder a data set's repository."""
    saved = {location(file).with_name("state.json") for file in found if file.name == "dataset_info.json"}
    bookkeeping = [file for file in found if _BOOKKEEPING.fullmatch(file.name) or location(file) in saved]
    others = _without(found, bookkeeping)
    if not any(map(files.is_structured, others)):  # among plain text, a README may be part of the corpus
        return found, [], False
    has_card = bool(bookkeeping) or any(file.name == "README.md" for file in found)
    about = [
        file
        for file in others
        if not files.is_structured(file)
        if _ABOUT_THE_DATA.fullmatch(file.name) or (has_card and _TOOLS.fullmatch(file.name))
    ]
    return _without(others, about), about, has_card


def _holds_no_records(file: DataFile) -> bool:
    """Whether it is a `.json` file with neither an array of objects nor a line for each."""
    if files.suffix(file) != ".json":
        return False
    lines = files.read_lines(file, lambda _: None)
    start = "".join(line for line, _ in zip(lines, range(4), strict=False))
    return not re.match(r"\s*(\[\s*\{|\{.*\}\s*\n\s*\{)", start)


def _asks_for_split(pattern: str, root: PurePosixPath) -> bool:
    globs = filter(glob.has_magic, PurePosixPath(pattern).parts)
    return is_split_name(root.name) or any(map(names_a_split, globs))


def _without(found: list[DataFile], others: list[DataFile]) -> list[DataFile]:
    excluded = set(others)
    return [file for file in found if file not in excluded]
