"""Splits a run's data into training rows and held-out rows."""

from typing import NamedTuple

from zerojax.config.schema import DataConfig, EvalConfig
from zerojax.data.corpus import read_corpus
from zerojax.data.documents import DocumentReader
from zerojax.data.files import find_files
from zerojax.data.rows import Rows, Subset, hold_out
from zerojax.data.tokenizer import Tokenizer
from zerojax.errors import ConfigError


class Dataset(NamedTuple):
    training: Subset
    held_out: Subset  # empty if evaluation is off
    reader: DocumentReader

    @property
    def fingerprint(self) -> str:
        return self.training.rows.corpus.fingerprint


def open_dataset(config: DataConfig, evaluation: EvalConfig, tokenizer: Tokenizer, vocab_size: int) -> Dataset:
    reader, length = DocumentReader(config, tokenizer), config.sequence_length
    held_files = find_files(evaluation.path, "eval.path") if evaluation.path else []
    corpus = read_corpus(config.path, "data.path", config, reader, vocab_size, without=held_files)
    rows = Rows(corpus, length)
    if corpus.tokens <= length:
        raise ConfigError(
            f"{corpus.name} has {corpus.tokens} tokens, too few for one row of data.sequence_length "
            f"{length} and its last target; use more text or a shorter sequence"
        )
    if evaluation.every and evaluation.path:
        others = Rows(read_corpus(evaluation.path, "eval.path", config, reader, vocab_size), length)
        return Dataset(Subset(rows, len(rows)), Subset(others, len(others)), reader)
    count = min(int(evaluation.fraction * len(rows)), evaluation.max_rows) if evaluation.every else 0
    if evaluation.every and not count and "fraction" in evaluation.model_fields_set:
        raise ConfigError(
            f"eval.fraction {evaluation.fraction} of the {len(rows)} rows of {corpus.name} is less than one; "
            "raise it, set eval.path, or set eval.every to 0"
        )
    return Dataset(*hold_out(rows, count), reader)
