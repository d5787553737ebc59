"""Splits a run's data into training rows and held-out rows."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from zerojax.config.schema import DataConfig, EvalConfig
from zerojax.data.corpus import Corpus, python_documentation, read_corpus
from zerojax.data.documents import DocumentReader
from zerojax.data.finding import file_key, find_files
from zerojax.data.identity import DataIdentity
from zerojax.data.rows import Rows, Subset, hold_out
from zerojax.data.tokenizer import Tokenizer
from zerojax.errors import ConfigError


class Dataset(NamedTuple):
    training: Subset
    held_out: Subset  # empty if evaluation is off
    reader: DocumentReader

    @property
    def identity(self) -> DataIdentity:
        return DataIdentity(self.training.rows.corpus)

    @property
    def fingerprint(self) -> str:
        return self.identity.fingerprint


def open_dataset(
    config: DataConfig,
    evaluation: EvalConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    *,
    outputs: Sequence[str | os.PathLike[str]] = (),
) -> Dataset:
    """Opens the rows of `config.path`. What is in the folders `outputs`, which the run writes to, is not data."""
    reader, length = DocumentReader(config, tokenizer), config.sequence_length
    written = [Path(folder) for folder in (*outputs, config.cache_dir) if folder]
    held_files = find_files(evaluation.path, "eval.path", written) if evaluation.path else []

    def read(key: str, paths: str | Sequence[str], found: list[Path]) -> Corpus:
        listed = [paths] if isinstance(paths, str) else paths
        identity = [key, [Path(path).expanduser().absolute() for path in listed], held_files]
        return read_corpus(f"{key} {', '.join(listed)}", identity, found, config, reader, vocab_size)

    if config.path is None:
        corpus = python_documentation(reader, vocab_size)
    else:
        held = set(map(file_key, held_files))
        found = [path for path in find_files(config.path, "data.path", written) if file_key(path) not in held]
        if not found:
            raise ConfigError(
                "every file of data.path is also in eval.path, and so is held out; give eval.path other files"
            )
        corpus = read("data.path", config.path, found)
    rows = Rows(corpus, length)
    if corpus.tokens <= length:
        raise ConfigError(
            f"{corpus.name} has {corpus.tokens} tokens, too few for one row of data.sequence_length "
            f"{length} and its last target; use more text or a shorter sequence"
        )
    if evaluation.every and evaluation.path:
        others = Rows(read("eval.path", evaluation.path, held_files), length)
        return Dataset(Subset(rows, len(rows)), Subset(others, len(others)), reader)
    count = min(int(evaluation.fraction * len(rows)), evaluation.max_rows) if evaluation.every else 0
    if evaluation.every and not count and "fraction" in evaluation.model_fields_set:
        raise ConfigError(
            f"eval.fraction {evaluation.fraction} of the {len(rows)} rows of {corpus.name} is less than one; "
            "raise it, set eval.path, or set eval.every to 0"
        )
    return Dataset(*hold_out(rows, count), reader)
