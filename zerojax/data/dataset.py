"""Splits a run's data into training rows and held-out rows."""

import os
import warnings
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from zerojax.config.schema import DataConfig, EvalConfig
from zerojax.config.schema.fields import as_list
from zerojax.data import remote
from zerojax.data.corpus import Corpus, python_documentation, read_corpus
from zerojax.data.documents import DocumentReader, starts_with_pair
from zerojax.data.globs import file_key, find_files
from zerojax.data.held_out import Split, apply_split, choose_split
from zerojax.data.identity import DataIdentity
from zerojax.data.mixture import Mixture
from zerojax.data.remote import DataFile
from zerojax.data.rows import Rows, Subset
from zerojax.data.token_files import TokenFile
from zerojax.data.tokenizer import Tokenizer
from zerojax.errors import ConfigError


class Dataset(NamedTuple):
    training: Subset | Mixture
    held_out: Subset | Mixture  # empty if evaluation is off
    reader: DocumentReader
    split: Split

    @property
    def identity(self) -> DataIdentity:
        return DataIdentity(self.training.corpus)

    @property
    def amount(self) -> str:
        """The number of tokens, and in a mixture each source's share and training rows, for the log."""
        tokens = f"{self.training.corpus.tokens:,} tokens"
        if not isinstance(self.training, Mixture):
            return tokens
        sources = (
            f"{float(100 * share):.3g}% from the {source.size:,} rows of {source.corpus.name.split(' ', 1)[1]}"
            for source, share in zip(self.training.sources, self.training.shares, strict=True)
        )
        return f"{tokens} ({', '.join(sources)})"


def open_dataset(
    config: DataConfig,
    evaluation: EvalConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    *,
    outputs: Sequence[str | os.PathLike[str]] = (),
    split: Split | None = None,
    packs: bool = True,
) -> Dataset:
    """Opens the rows of `config.path`. What is in the folders `outputs`, which the run writes to, is not data.

    A run that resumes gives the `split` that it began with. Unless it `packs` them, documents share no row.
    """
    reader, length = DocumentReader(config, tokenizer), config.sequence_length
    written = [Path(folder) for folder in (*outputs, config.cache_dir) if folder]
    held_files = find_files(as_list(evaluation.path or ()), "eval.path", written)

    corpora: list[Corpus] = []

    def read(key: str, paths: Sequence[str], found: list[DataFile]) -> Corpus:
        places = [path if path.startswith(remote.PREFIX) else Path(path).expanduser().absolute() for path in paths]
        corpus = read_corpus(f"{key} {', '.join(paths)}", [key, places, held_files], found, config, reader, vocab_size)
        if not packs and corpus.has_boundaries and any(isinstance(part, TokenFile) for part in corpus.parts):
            raise ConfigError(
                f"this model cannot keep apart the documents in {corpus.name}; give it text, and no tokens"
            )
        corpus = corpus._replace(packs=packs)
        if any(other.has_pairs != corpus.has_pairs for other in corpora):
            raise ConfigError(f"only one of {corpora[0].name} and {corpus.name} has preference pairs; use one kind")
        return corpus

    if config.path is None:
        corpora = [python_documentation(reader, vocab_size)]
    else:
        groups = [[path] for path in as_list(config.path)] if config.weights else [as_list(config.path)]
        for source in _find_sources(groups, held_files, written):
            corpora.append(read("data.path", *source))
    sources = [_whole_rows(corpus, length) for corpus in corpora]

    def mixed(subsets: Sequence[Subset]) -> Subset | Mixture:
        return Mixture(subsets, config.weights) if config.weights and len(subsets) > 1 else subsets[0]

    if split is None:
        split = choose_split(sources, evaluation) if evaluation.every and not evaluation.path else Split()
    training, held_out = zip(*apply_split(sources, split), strict=True)
    if evaluation.every and evaluation.path:
        others = Rows(read("eval.path", as_list(evaluation.path), held_files), length)
        return Dataset(mixed(training), Subset(others, len(others)), reader, split)
    held_out = held_out if evaluation.every else tuple(rows._replace(size=0) for rows in held_out)
    return Dataset(mixed(training), mixed(held_out), reader, split)


def has_pairs(config: DataConfig, outputs: Sequence[str]) -> bool:
    """Whether the data is preference pairs, by its first record. `open_dataset` repeats the warnings of this."""
    with warnings.catch_warnings(action="ignore"):
        written = [Path(folder) for folder in (*outputs, config.cache_dir) if folder]
        return starts_with_pair(find_files(as_list(config.path or ()), "data.path", written), config)


def _find_sources(
    groups: Sequence[Sequence[str]], held_files: Sequence[DataFile], written: Sequence[Path]
) -> list[tuple[Sequence[str], list[DataFile]]]:
    """Returns each source's paths with the files that it trains on."""
    held, sources = set(map(file_key, held_files)), []
    owners: dict[Hashable, int] = {}
    for number, paths in enumerate(groups):
        found = [file for file in find_files(paths, "data.path", written, held) if file_key(file) not in held]
        if not found:
            raise ConfigError(
                f"every file of data.path {', '.join(paths)} is also in eval.path, and so is held out; give eval.path "
                "other files"
            )
        for file in found:  # one source would train on the rows that the other holds out
            if (owner := owners.setdefault(file_key(file), number)) != number:
                raise ConfigError(
                    f"{file} is in two sources of data.path, {groups[owner][0]} and {paths[0]}; give each file to one "
                    "source, and raise that one's weight"
                )
        sources.append((paths, found))
    return sources


def _whole_rows(corpus: Corpus, length: int) -> Rows:
    rows = Rows(corpus, length)
    if corpus.tokens <= length and not corpus.has_pairs:
        raise ConfigError(
            f"{corpus.name} has {corpus.tokens} tokens, too few for one row of data.sequence_length "
            f"{length} and its last target; use more text or a shorter sequence"
        )
    return rows
