"""Opens the data files as a `Corpus`. Text is tokenised once into the cache, and the tokens are memory-mapped."""

import contextlib
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich import console, progress

from zerojax.config.schema import DataConfig
from zerojax.data import files
from zerojax.data.cache import cached
from zerojax.data.documents import DocumentReader
from zerojax.data.parts import TOKEN_SUFFIXES, Part, TokenFile, Tokenized, write_spans
from zerojax.errors import ConfigError

_CACHE_VERSION = 2  # increase this when the same files would give other tokens


class Corpus(NamedTuple):
    name: str
    parts: list[Part]
    has_boundaries: bool  # whether a part can contain several documents
    has_prompts: bool  # whether the loss leaves out some tokens
    has_chats: bool

    @property
    def tokens(self) -> int:
        return sum(map(len, self.parts))

    @property
    def fingerprint(self) -> str:
        """Identifies the corpus by its length and a checksum of both ends, which avoids reading all of a large one."""
        ends = [*self.parts[0].read(0, 2**20), *self.parts[-1].read(max(0, len(self.parts[-1]) - 2**20), self.tokens)]
        return f"{self.tokens}:{zlib.crc32(b''.join(end.tobytes() for end in ends)):08x}"


def read_corpus(
    paths: str | Sequence[str] | None,
    key: str,
    config: DataConfig,
    reader: DocumentReader,
    vocab_size: int,
    without: Sequence[Path] = (),
) -> Corpus:
    """Opens the files that `paths` names, or Python's own documentation if `paths` is None.

    Args:
        key: the config key that `paths` came from, for error messages.
        without: files to leave out, because they are used for evaluation.
    """
    dtype = np.min_scalar_type(reader.tokenizer.size - 1)
    if paths is None:
        text = _python_documentation(reader, dtype)
        _check_ids("Python's documentation", 0, int(text.tokens.max()), vocab_size)
        return Corpus("Python's documentation", [text], has_boundaries=False, has_prompts=False, has_chats=False)

    excluded = {path.resolve() for path in without}
    found = [path for path in files.find_files(paths, key) if path.resolve() not in excluded]
    if not found:
        raise ConfigError(f"every file of {key} is also in eval.path, and so is held out; give eval.path other files")
    text_files = [path for path in found if files.suffix(path) not in TOKEN_SUFFIXES]
    token_files = [
        TokenFile.open(path, config, vocab_size, reader.tokenizer.eos)
        for path in found
        if files.suffix(path) in TOKEN_SUFFIXES
    ]
    listed = [paths] if isinstance(paths, str) else paths
    identity: list[Any] = [[Path(path).expanduser().absolute() for path in listed], reader.tokenizer.fingerprint]
    identity += [reader.template, config.text_field, [file.dtype for file in token_files[:1]], sorted(excluded)]
    stamps = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path in found for s in [path.stat()]]
    folder = cached(
        config.cache_dir,
        identity,
        [_CACHE_VERSION, stamps],
        lambda draft: _build(draft, text_files, token_files, reader, dtype),
    )

    name, metadata = f"{key} {', '.join(listed)}", _read_metadata(folder)
    for index, (smallest, largest) in enumerate(metadata["ranges"]):
        _check_ids(str(token_files[index - 1].path) if index else name, smallest, largest, vocab_size)
    parts: list[Part] = [file for file in token_files if len(file) > 1]
    if metadata["sizes"]["tokens"]:
        parts.insert(0, Tokenized(np.memmap(folder / "tokens", dtype, "r"), np.memmap(folder / "flags", np.uint8, "r")))
    has_boundaries = metadata["documents"] > 1 or any(
        file.eos is not None or len(file.shape) > 1 for file in token_files
    )
    return Corpus(name, parts, has_boundaries, metadata["uncounted"] > 0, metadata["chats"] > 0)


def _build(
    folder: Path, text_files: list[Path], token_files: list[TokenFile], reader: DocumentReader, dtype: np.dtype
) -> None:
    with _progress(sum(path.stat().st_size for path in [*text_files, *(file.path for file in token_files)])) as advance:
        with (folder / "tokens").open("wb") as tokens, (folder / "flags").open("wb") as flags:
            metadata: dict[str, Any] = write_spans(reader.read_files(text_files, advance), dtype, tokens, flags)
        written = TokenFile(folder / "tokens", dtype, 0, (), None, 0)
        metadata["ranges"] = [_id_range(written, lambda _: None), *(_id_range(file, advance) for file in token_files)]
    metadata["sizes"] = {name: (folder / name).stat().st_size for name in ("tokens", "flags")}
    (folder / "facts.json").write_text(json.dumps(metadata))


def _read_metadata(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        metadata = json.loads((folder / "facts.json").read_text())
        if all((folder / name).stat().st_size == size for name, size in metadata["sizes"].items()):
            return metadata
    raise ConfigError(f"the token cache {folder} is damaged; delete that folder, and it will be built again")


def _id_range(file: TokenFile, advance: Callable[[int], None]) -> tuple[int, int]:
    smallest = largest = 0
    for block in file.blocks():
        smallest, largest = min(smallest, int(block.min())), max(largest, int(block.max()))
        advance(block.nbytes)
    return smallest, largest


def _check_ids(name: str, smallest: int, largest: int, vocab_size: int) -> None:
    if smallest < 0 or largest >= vocab_size:
        raise ConfigError(
            f"{name} has the token id {smallest or largest}, beyond model.vocab_size {vocab_size}; use the model's "
            "own tokenizer or a larger vocabulary, and for a .bin file check data.token_dtype"
        )


@contextlib.contextmanager
def _progress(size: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar on a terminal or in a notebook. Elsewhere, prints a line per tenth of a large corpus."""
    screen = console.Console()
    is_live = sys.stdout.isatty() or screen.is_jupyter
    columns = "tokenising", progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=screen) if is_live else contextlib.nullcontext() as bar:
        task, done = bar.add_task("", total=size) if bar else None, 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if bar and task is not None and count:
                bar.advance(task, count)
            elif size > 2**24 and done * 10 // size > (done - count) * 10 // size:
                print(f"tokenising: {done / size:.0%}", flush=True)

        yield advance


def _python_documentation(reader: DocumentReader, dtype: np.dtype) -> Tokenized:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError(
            "this Python came without pydoc_data, the default text; set data.path to a text file"
        ) from None
    tokens, flags = io.BytesIO(), io.BytesIO()
    write_spans(reader.read_text("\n".join(topics[name] for name in sorted(topics))), dtype, tokens, flags)
    return Tokenized(np.frombuffer(tokens.getvalue(), dtype), np.frombuffer(flags.getvalue(), np.uint8))
