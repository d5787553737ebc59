"""Opens the data files as a `Corpus`. Text is tokenised once into the cache, and read from there."""

import contextlib
import io
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich import console, progress

from zerojax.config.schema import DataConfig
from zerojax.data import files
from zerojax.data.cache import cached, stamp
from zerojax.data.documents import DocumentReader, Notes
from zerojax.data.examples import Examples, check_examples_fit
from zerojax.data.remote import DataFile, RemoteFile, size_of
from zerojax.data.sequences import CachedText, Part, Summary, Tokenized, blocks, summarize, write_spans
from zerojax.data.token_files import TokenFile
from zerojax.errors import ConfigError

_CACHE_VERSION = 6  # increase this when the same files would give other tokens


class Corpus(NamedTuple):
    name: str
    parts: list[Part]
    checksums: list[str]  # of each part
    files: dict[DataFile, str]  # the checksum of each file's tokens
    has_boundaries: bool = False  # whether a part can contain several documents
    has_prompts: bool = False  # whether the loss leaves out some tokens
    has_chats: bool = False
    packs: bool = True  # whether several documents may share a row
    has_pairs: bool = False  # whether its documents are preference pairs
    stop_tokens: Sequence[int] = ()  # those that end the assistant's turn in its chats
    notes: Sequence[str] = ()  # what was left out of it
    cache: Path | None = None  # the folder with the tokens of its text
    shares: Sequence[str] = ()  # in a mixture, each source's fraction of the rows

    @property
    def tokens(self) -> int:
        return sum(map(len, self.parts))


def read_corpus(
    name: str, identity: Any, found: Sequence[DataFile], config: DataConfig, reader: DocumentReader, vocab_size: int
) -> Corpus:
    """Opens the files `found`.

    Args:
        name: what messages call the corpus.
        identity: JSON values that name its entry in the cache, and stay the same when its files change.
    """
    tokenizer = reader.tokenizer
    dtype = np.min_scalar_type(tokenizer.size - 1)
    text_files = [path for path in found if files.suffix(path) not in files.TOKEN_SUFFIXES]
    token_paths = [path for path in found if files.suffix(path) in files.TOKEN_SUFFIXES]
    token_files = [TokenFile.open(_on_disk(path, config), config, vocab_size, tokenizer) for path in token_paths]
    limit = config.sequence_length if config.skip_long_examples else None
    settings = [config.text_field, *([config.ignore_fields, limit] if config.ignore_fields or limit else [])]
    folder, facts = cached(
        config.cache_dir,
        [identity, tokenizer.fingerprint, reader.template, reader.tool_template, *settings],
        [_CACHE_VERSION, [stamp(path) for path in text_files]],
        lambda draft: _build(draft, text_files, reader, dtype, limit),
    )
    if facts["pairs"] and (others := facts["documents"] - facts["pairs"] + len(token_files)):
        raise ConfigError(
            f"{name} has {facts['pairs']:,} records with 'chosen' and 'rejected', and {others:,} other documents; "
            "a run trains on one kind, so keep them in separate files"
        )
    check_examples_fit(facts["longest_example"], config.sequence_length)
    for note in facts["notes"]:
        warnings.warn(note, stacklevel=1)

    with _progress("checking", sum(file.status.st_size for file in token_files)) as advance:
        summaries = [file.summary(config.cache_dir, advance) for file in token_files]
    text_summary = Summary(*facts["summary"])
    _check_ids(name, text_summary, vocab_size)
    parts: list[Part] = [CachedText(folder, dtype)] if facts["sizes"]["tokens"] else []
    checksums = [text_summary.checksum] * len(parts)
    by_file = dict(zip(text_files, facts["checksums"], strict=True))
    for path, file, summary in zip(token_paths, token_files, summaries, strict=True):
        _check_ids(str(path), summary, vocab_size)
        by_file[path] = summary.checksum + "".join(f"x{width}" for width in file.shape[1:])
        if len(file) > 1:
            parts.append(file)
            checksums.append(by_file[path])
    return Corpus(
        name,
        parts,
        checksums,
        by_file,
        has_boundaries=facts["documents"] > 1 or any(file.has_boundaries for file in token_files),
        has_prompts=facts["uncounted"] > 0,
        has_chats=facts["chats"] > 0,
        has_pairs=facts["pairs"] > 0,
        stop_tokens=facts["stop_tokens"],
        notes=facts["notes"],
        cache=folder,
    )


def _on_disk(path: DataFile, config: DataConfig) -> Path:
    """A token file is read a row at a time, so one in a bucket is first copied into the cache."""
    if not isinstance(path, RemoteFile):
        return path

    def download(draft: Path) -> None:
        with _progress(f"downloading {path.name}", path.size) as advance, (draft / path.name).open("wb") as copy:
            for block in files.read_bytes(path):
                advance(copy.write(block))

    return cached(config.cache_dir, ["download", path], stamp(path), download).folder / path.name


def _build(
    folder: Path, text_files: list[DataFile], reader: DocumentReader, dtype: np.dtype, limit: int | None
) -> dict[str, Any]:
    notes = Notes()
    examples = Examples(limit, notes)
    with (
        _progress("tokenising", sum(map(size_of, text_files))) as advance,
        (folder / "tokens").open("wb") as tokens,
        (folder / "flags").open("wb") as flags,
    ):
        facts = write_spans(examples.measure(reader.read_files(text_files, advance, notes)), dtype, tokens, flags)
    text = CachedText(folder, dtype)
    extents = itertools.pairwise([*facts.pop("file_starts"), len(text)])
    facts["checksums"] = [summarize(blocks(text, *extent)).checksum for extent in extents]
    facts["longest_example"] = examples.longest
    return facts | {"summary": summarize(blocks(text, 0, len(text))), "notes": notes.messages()}


def _check_ids(name: str, summary: Summary, vocab_size: int) -> None:
    smallest, largest, _ = summary
    if smallest < 0 or largest >= vocab_size:
        raise ConfigError(
            f"{name} has the token id {smallest or largest}, beyond model.vocab_size {vocab_size}; use the model's "
            "own tokenizer or a larger vocabulary, and for a .bin file check data.token_dtype"
        )


@contextlib.contextmanager
def _progress(label: str, size: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar on a terminal or in a notebook. Elsewhere, prints a line per tenth of a large corpus."""
    screen = console.Console()
    is_live = size and (sys.stdout.isatty() or screen.is_jupyter)
    columns = label, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=screen, transient=True) if is_live else contextlib.nullcontext() as bar:
        task, done = bar.add_task("", total=size) if bar else None, 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if bar and task is not None and count:
                bar.advance(task, count)
            elif size > 2**24 and done * 10 // size > (done - count) * 10 // size:
                print(f"{label}: {done / size:.0%}", flush=True)

        yield advance


def python_documentation(reader: DocumentReader, vocab_size: int) -> Corpus:
    """The corpus of a run that names no files."""
    name, dtype = "Python's documentation", np.min_scalar_type(reader.tokenizer.size - 1)
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError(
            "this Python came without pydoc_data, the default text; set data.path to a text file"
        ) from None
    tokens, flags = io.BytesIO(), io.BytesIO()
    write_spans(reader.read_text("\n".join(topics[topic] for topic in sorted(topics))), dtype, tokens, flags)
    text = Tokenized(np.frombuffer(tokens.getvalue(), dtype), np.frombuffer(flags.getvalue(), np.uint8))
    summary = summarize(blocks(text, 0, len(text)))
    _check_ids(name, summary, vocab_size)
    return Corpus(name, [text], [summary.checksum], {})
