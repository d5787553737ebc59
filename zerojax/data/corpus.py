"""Opens the data as a `Corpus`: tokenised once into the cache, checked, and mapped into memory."""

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
from zerojax.data.parts import TOKEN_SUFFIXES, Part, TokenFile, Tokenized, write_runs
from zerojax.errors import ConfigError

_FORMAT = 2  # of the cache; raise it when the same files would give other tokens


class Corpus(NamedTuple):
    name: str
    parts: list[Part]
    has_boundaries: bool  # between documents within a part
    has_prompts: bool  # tokens that the loss leaves out
    has_chats: bool

    @property
    def tokens(self) -> int:
        return sum(map(len, self.parts))

    @property
    def fingerprint(self) -> str:
        """Tells corpora apart without reading all of a large one: its length, and a checksum of both ends."""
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
    """The files that the config's `key` names as `paths`, or by default the documentation that comes with Python."""
    dtype = np.min_scalar_type(reader.tokenizer.size - 1)
    if paths is None:
        text = _python_documentation(reader, dtype)
        _check_ids("Python's documentation", 0, int(text.tokens.max()), vocab_size)
        return Corpus("Python's documentation", [text], has_boundaries=False, has_prompts=False, has_chats=False)

    left_out = {path.resolve() for path in without}
    found = [path for path in files.find_files(paths, key) if path.resolve() not in left_out]
    if not found:
        raise ConfigError(f"every file of {key} is also in eval.path, and so is held out; give eval.path other files")
    texts = [path for path in found if files.suffix(path) not in TOKEN_SUFFIXES]
    ready = [
        TokenFile.open(path, config, vocab_size, reader.tokenizer.eos)
        for path in found
        if files.suffix(path) in TOKEN_SUFFIXES
    ]
    listed = [paths] if isinstance(paths, str) else paths
    identity: list[Any] = [[Path(path).expanduser().absolute() for path in listed], reader.tokenizer.fingerprint]
    identity += [reader.template, config.text_field, [file.dtype for file in ready[:1]], sorted(left_out)]
    stamps = [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path in found for s in [path.stat()]]
    folder = cached(
        config.cache_dir, identity, [_FORMAT, stamps], lambda draft: _build(draft, texts, ready, reader, dtype)
    )

    name, facts = f"{key} {', '.join(listed)}", _read_facts(folder)
    for index, (smallest, largest) in enumerate(facts["ranges"]):
        _check_ids(str(ready[index - 1].path) if index else name, smallest, largest, vocab_size)
    parts: list[Part] = [file for file in ready if len(file) > 1]
    if facts["sizes"]["tokens"]:
        parts.insert(0, Tokenized(np.memmap(folder / "tokens", dtype, "r"), np.memmap(folder / "flags", np.uint8, "r")))
    has_boundaries = facts["documents"] > 1 or any(file.eos is not None or len(file.shape) > 1 for file in ready)
    return Corpus(name, parts, has_boundaries, facts["uncounted"] > 0, facts["chats"] > 0)


def _build(folder: Path, texts: list[Path], ready: list[TokenFile], reader: DocumentReader, dtype: np.dtype) -> None:
    with _progress(sum(path.stat().st_size for path in [*texts, *(file.path for file in ready)])) as advance:
        with (folder / "tokens").open("wb") as tokens, (folder / "flags").open("wb") as flags:
            facts: dict[str, Any] = write_runs(reader.read_files(texts, advance), dtype, tokens, flags)
        written = TokenFile(folder / "tokens", dtype, 0, (), None, 0)
        facts["ranges"] = [_id_range(written, lambda _: None), *(_id_range(file, advance) for file in ready)]
    facts["sizes"] = {name: (folder / name).stat().st_size for name in ("tokens", "flags")}
    (folder / "facts.json").write_text(json.dumps(facts))


def _read_facts(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        facts = json.loads((folder / "facts.json").read_text())
        if all((folder / name).stat().st_size == size for name, size in facts["sizes"].items()):
            return facts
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
    """A bar on a terminal or in a notebook, and otherwise a line for each tenth of a large corpus."""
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
    write_runs(reader.read_text("\n".join(topics[name] for name in sorted(topics))), dtype, tokens, flags)
    return Tokenized(np.frombuffer(tokens.getvalue(), dtype), np.frombuffer(flags.getvalue(), np.uint8))
