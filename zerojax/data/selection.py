"""Chooses the data among the files of a folder or a glob, which may also hold metadata and other splits."""

import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from zerojax.data import files
from zerojax.data.remote import DataFile, location
from zerojax.errors import format_list

_STRUCTURED = (*files.RECORD_SUFFIXES, *files.TABLE_SUFFIXES, *files.TOKEN_SUFFIXES)
_ABOUT_THE_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|copying|notice|changelog|citation|authors|(md5|sha\d*|check)sums?|data(set)?[-_]?card)"
    r"([-_.].*)?|.*\.(md5|sha\d+)"
)
# What Hugging Face's `datasets` and Spark write beside the rows. A cache file is left by `map` or `filter`.
_BOOKKEEPING = re.compile(
    r"dataset_(infos?|dict)\.json|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow|_SUCCESS|_(common_)?metadata"
)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def select(
    found: list[DataFile], root: PurePosixPath, name: str, *, for_training: bool, is_held: Callable[[DataFile], bool]
) -> list[DataFile]:
    """Returns the files to read, and warns of those that someone might have expected to be read, or not to be.

    Args:
        root: the folder that the search started from.
        name: the config key and the pattern, for messages.
        is_held: whether `eval.path` has the file, so that it needs no warning.
    """

    def warn(message: str, named: Iterable[DataFile]) -> None:
        if listed := format_list((str(file) for file in named if not is_held(file)), 3):
            warnings.warn(name + message.format(listed), stacklevel=1)

    saved = {location(file).with_name("state.json") for file in found if file.name == "dataset_info.json"}
    bookkeeping = {file for file in found if _BOOKKEEPING.fullmatch(file.name) or location(file) in saved}
    structured = {file for file in found if files.suffix(file) in _STRUCTURED} - bookkeeping
    if not structured:  # among plain text, a README may be part of the corpus
        return found
    about = {file for file in found if _ABOUT_THE_DATA.fullmatch(file.name)} - structured
    data = [file for file in found if file not in about and file not in bookkeeping]
    splits = {file: _split(location(file).relative_to(root).parts) for file in structured}
    has_card = bool(bookkeeping) or any(file.name == "README.md" for file in about)
    has_tables = any(files.suffix(file) in files.TABLE_SUFFIXES for file in structured)

    kept, present = data, set(splits.values())
    if "train" in present and (has_card or has_tables):
        wanted = "train" if for_training else next(s for s in ("validation", "test", "train") if s in present)
        # Beside a data set's card, a file of no split is a script, statistics or the like.
        takes_others = for_training and not has_card
        kept = [file for file in data if splits.get(file) == wanted or (takes_others and not splits.get(file))]
        warn(f": took the {wanted} split, and left out {{}}; to read such a file, name it", _without(data, kept))
    elif has_card and has_tables:
        kept = [file for file in data if file in structured]
        about.update(_without(data, kept))
    warn(": left out {}; to train on such a file, name it in the list", (file for file in found if file in about))
    warn(
        " has plain text beside its records or tokens, which is read too: {}; to leave it out, use a glob such as "
        "*.jsonl",
        (file for file in kept if file not in structured),
    )
    if for_training:
        warn(
            " has what looks like a test or validation split, which is trained on: {}; to hold it out, set eval.path",
            (file for file in kept if splits.get(file) in ("validation", "test")),
        )
    return kept


def _split(parts: Iterable[str]) -> str | None:
    """The split that the last such word in a path names, as in `data/test-00000-of-00001.parquet`."""
    words = re.findall("[a-z]+", "/".join(parts).lower())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def _without(found: list[DataFile], others: list[DataFile]) -> list[DataFile]:
    excluded = set(others)
    return [file for file in found if file not in excluded]
